from functools import partial
from math import sin

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import SMALL, column, train
from tests.support.meter import Meter
from vktrain.backend import Backend, Ops
from vktrain.backend.head import expected_gradient
from vktrain.bench.speed import Bench
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.faults.kernels import tamper
from vktrain_cpu import CpuBackend, CpuOps

WATCHED = ["steps=2", "model.layers=1", "precision=bf16", "shadow=step", "shadow.every=1"]
ONE_MATMUL = 2 * 200 * 500 * 8


@pytest.fixture
def head(monkeypatch):
    """Runs a head of 7 chunks, and returns its result and gradients, and how many matmuls they took."""
    monkeypatch.setattr(CpuOps, "logits_per_chunk", 30 * 500)
    monkeypatch.setattr("vktrain.backend.head._UPCAST_ON_HOST", 7 * 500)
    torch.manual_seed(0)

    def run(expected, given, dtype=torch.float32, ops=None):
        x, weight = (t.to(dtype).clone().requires_grad_() for t in (run.x, run.weight))
        with FlopCounterMode(display=False) as flops:
            with expected_gradient(expected):
                out = (ops or CpuOps()).linear_logprobs(x, weight, run.targets)
            gradients = torch.autograd.grad(out, (x, weight), given() if callable(given) else given)
        return (out, *gradients), flops.get_total_flops() / ONE_MATMUL

    run.x, run.weight = (torch.randn(shape).div(4).bfloat16() for shape in [(2, 100, 8), (500, 8)])
    run.targets, run.upstream = torch.randint(500, (2, 100)), torch.rand(2, 100)
    return run


@pytest.mark.parametrize("multiple", [1, 64])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 6e-3)])
def test_the_head_in_chunks_is_cross_entropy_in_three_matmuls(head, monkeypatch, dtype, limit, multiple):
    monkeypatch.setattr(CpuOps, "vocabulary_multiple", multiple)
    ours, matmuls = head(head.upstream, head.upstream, dtype)
    assert matmuls == pytest.approx(3 if multiple == 1 else 3 * 512 / 500)
    wide = [t.double().requires_grad_() for t in (head.x, head.weight)]
    expected = -F.cross_entropy((wide[0] @ wide[1].T).transpose(1, 2), head.targets, reduction="none")
    for a, b in zip(ours, (expected, *torch.autograd.grad(expected, wide, head.upstream.double())), strict=True):
        assert (a - b).norm() / b.norm() < limit


def test_a_gradient_that_was_not_expected_costs_matmuls_and_changes_no_bit(head):
    right, _ = head(head.upstream, head.upstream)
    changed = torch.ones(2, 100)
    for expected, given, cost in [
        (None, head.upstream, 4),
        (torch.ones(2, 50), head.upstream, 4),
        (torch.ones(2, 100), head.upstream, 6),
        (changed, lambda: changed.copy_(head.upstream), 6),
    ]:
        got, matmuls = head(expected, given)
        assert matmuls == cost
        assert all(map(torch.equal, got, right))


def test_a_plugins_own_two_ops_do_all_of_the_heads_work(head):
    class Doubling(CpuOps):
        def linear(self, x, weight):
            return super().linear(tamper(x, lambda dx: 2 * dx), weight) * (1 if x.shape[1] == 8 else 4)

        def token_logprobs(self, logits, targets):
            return 8 * super().token_logprobs(logits, targets)

    (plain, _), (own, matmuls) = (head(head.upstream, head.upstream, ops=ops) for ops in (CpuOps(), Doubling()))
    torch.testing.assert_close(own, tuple(factor * t for factor, t in zip((8, 16, 32), plain, strict=True)))
    assert matmuls == 3


def test_the_head_holds_a_chunks_logits_and_their_gradient_in_16_bits(monkeypatch):
    monkeypatch.setattr(Ops, "logits_per_chunk", 64 * 1024)
    monkeypatch.setattr("vktrain.backend.head._UPCAST_ON_HOST", 2 * 1024)
    x, weight = (torch.randn(rows, 2).bfloat16().requires_grad_() for rows in (256, 1024))
    targets, upstream = torch.randint(1024, (256,)), torch.rand(256)
    with Meter() as meter, expected_gradient(upstream):
        Ops().linear_logprobs(x, weight, targets).backward(upstream)
    assert meter.peak["host"] < 1.2 * 2 * 2 * 64 * 1024


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_step_does_no_more_matmuls_for_a_head_in_chunks(monkeypatch, engine):
    bench, flops = Bench(load_config([*SMALL, "precision=fp16", f"engine={engine}", "micro_batch_size=4"]), World()), []
    for logits in (1 << 20, 50 * 256):
        monkeypatch.setattr(CpuOps, "logits_per_chunk", logits)
        with Meter() as meter:
            bench.time(1)
        flops.append(meter.flops)
    assert flops[0] == flops[1]


def test_a_padded_vocabulary_changes_no_loss_and_passes(tmp_path, monkeypatch):
    settings = [*WATCHED, "precision=fp32", "model.vocab_size=259", "data.tokenizer=bytes"]
    monkeypatch.setattr(CpuOps, "logits_per_chunk", 100 * 259)
    train(tmp_path / "plain", *settings, "shadow=off")
    monkeypatch.setattr(CpuOps, "vocabulary_multiple", 64)
    assert train(tmp_path / "padded", *settings).shadow.verdict == "pass"
    assert column(tmp_path / "padded", "loss") == pytest.approx(column(tmp_path / "plain", "loss"), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "found"), [("null", []), ("logprob_first_weight", [("token_logprobs", "backward")])])
def test_the_shadow_sees_the_ops_within_the_chunks(tmp_path, monkeypatch, fault, found):
    monkeypatch.setattr(CpuOps, "logits_per_chunk", 50 * 256)
    shadow = train(tmp_path, *WATCHED, f"fault={fault}").shadow
    assert [(finding.op, finding.direction) for finding in shadow.findings[:1]] == found
    assert shadow.verdict == ("fail" if found else "pass")


@pytest.mark.parametrize(("factor", "found"), [(1.0, []), (0.98, [("block", "head", "backward")])])
def test_the_shadow_judges_the_compiled_softmax(tmp_path, monkeypatch, factor, found):
    def compiler(backend, function):
        if function.__name__ == "layer":
            return function
        return lambda logits, targets: function(tamper(logits, lambda gradient: gradient * factor), targets)

    monkeypatch.setattr(CpuOps, "logits_per_chunk", 100 * 1024)
    monkeypatch.setattr(CpuBackend, "why_no_compiler", lambda _: None)
    monkeypatch.setattr(CpuBackend, "compile", compiler)
    shadow = train(tmp_path, *WATCHED, "compile=true", "model.vocab_size=1024", "data.tokenizer=bytes").shadow
    assert [(finding.check, finding.where, finding.direction) for finding in shadow.findings[:1]] == found
    assert shadow.verdict == ("fail" if found else "pass")
    for finding in shadow.findings[:1]:
        assert "with_compiled_softmax(candidate" in (tmp_path / finding.capsule / "reproduce.py").read_text()


def test_a_kernel_that_breaks_the_graph_still_runs_and_is_reported_once(monkeypatch, caplog):
    def old_kernel(x):
        return x.sin() * (2 if x.sum() > 0 else 3)

    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    compiled = Backend().compile(old_kernel)
    assert [compiled(torch.tensor(x)).item() for x in (1.0, -1.0)] == pytest.approx([2 * sin(1), -3 * sin(1)])
    assert sum("not compiled as one graph" in message for message in caplog.messages) == 1
    assert counter.frame_count > 1
