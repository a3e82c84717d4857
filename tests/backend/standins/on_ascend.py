"""The real backend on the stand-in. test_vendor_stacks.py runs this file in a process of its own."""

import os
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.backend.test_emulated import TINY
from tests.backend.test_ops import attention_one_query_at_a_time
from tests.backend.test_sliding_window import one_query_at_a_time
from tests.harness import SMALL, column, train
from vktrain.backend import Ops
from vktrain.backend.discovery import load_backend
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.errors import VktrainError
from vktrain.faults.kernels import tamper
from vktrain.model.families import model_spec
from vktrain.model.spec import ComputeContext
from vktrain.optim.adamw import AdamW
from vktrain.verify.replay import ReplayConfig, replay_capsule
from vktrain.verify.verification import verify_backend

WATCHED = ["backend=ascend", "shadow=step", "shadow.every=2", "steps=3", "model.layers=1"]


@pytest.fixture(autouse=True)
def backend():
    backend = load_backend("auto")
    backend.start(0, deterministic=False)
    return backend


class Calls(TorchDispatchMode):
    """Counts the operators that reach the device, by name. Views are left out."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        first = arguments[0][0] if arguments and isinstance(arguments[0], list) and arguments[0] else None
        tensors = [t for t in (first, *arguments) if isinstance(t, torch.Tensor)]
        self.counts[op.overloadpacket.__name__] += not op.is_view and any(not t.is_cpu for t in tensors)
        return op(*arguments, **(keywords or {}))


def copies_in_a_layer(backend, *settings):
    """The copies and concatenations of a layer's forward pass, and those of its backward."""
    config = load_config([*SMALL, "model.heads=4", "model.kv_heads=2", *settings]).model
    spec, device = model_spec(config), backend.device
    layer = spec.blocks["layers.0"]
    weights = {name: torch.randn(each.shape).to(device).requires_grad_() for name, each in layer.weights.items()}
    x = torch.randn(2, 8, config.width).to(device).requires_grad_()
    inputs = layer.bind(x, {name: table.to(device) for name, table in spec.tables(8).items()})
    with Calls() as forward:
        y = layer.function(
            ComputeContext(config=config, ops=backend.ops(), dtype=torch.float32), weights, *inputs.values()
        )
    with Calls() as backward:
        y.backward(y.detach())
    return [(calls.counts["clone"], calls.counts["cat"]) for calls in (forward, backward)]


def calls_in_an_update(backend, shapes):
    masters = {str(n): torch.nn.Parameter(torch.ones(shape).to(backend.device)) for n, shape in enumerate(shapes)}
    for master in masters.values():
        master.grad = torch.ones_like(master)
    optimizer = AdamW(masters, load_config(SMALL).optimizer, backend.fused_optimizer, scale_loss=False)
    with Calls() as calls:
        optimizer.apply(0.1, optimizer.loss_scale, optimizer.halted)
    return calls.counts.total()


@pytest.mark.parametrize("qk_norm", ["false", "true"])
def test_a_layer_copies_only_to_cut_its_projection_up_and_to_join_gradients(backend, qk_norm):
    # q, k and v are slices, which each kernel reads in both passes. The two fused projections get one gradient each.
    assert copies_in_a_layer(backend, f"model.qk_norm={qk_norm}") == [(3, 0), (3, 2)]


def test_an_update_makes_as_many_calls_for_any_number_of_weights(backend):
    assert calls_in_an_update(backend, [(2, 2), (2,)] * 20) == calls_in_an_update(backend, [(2, 2), (2,)])


def test_an_update_in_several_groups_moves_every_weight(backend, monkeypatch):
    monkeypatch.setattr("vktrain.optim.adamw._ELEMENTS_PER_GROUP", 8)
    shapes = [(2, 2), (2, 2), (3, 3), (0, 2), (2, 1), (2,)]
    masters = {str(n): torch.nn.Parameter(torch.ones(shape).to(backend.device)) for n, shape in enumerate(shapes)}
    for master in masters.values():
        master.grad = torch.ones_like(master)
    optimizer = AdamW(masters, load_config([*SMALL, "optimizer.weight_decay=0.5"]).optimizer, False, scale_loss=False)
    optimizer.apply(0.1, optimizer.loss_scale, optimizer.halted)
    # AdamW's first step is the learning rate, and a matrix also decays by 0.1 x 0.5.
    expected = [torch.full(shape, 0.85 if len(shape) > 1 else 0.9) for shape in shapes]
    torch.testing.assert_close([master.detach().cpu() for master in masters.values()], expected)


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.chunk(2, -1),
        lambda x: x.chunk(2, -1)[::-1],
        lambda x: x[1:].chunk(2, -1),
        lambda x: x[..., :8].chunk(2, -1),
        lambda x: (x[..., :6], (2 * x)[..., 6:]),
        lambda x: (x[0, :2], x[0, 1:]),
        lambda x: (x[..., :6], x[..., :6]),
        lambda x: x.transpose(0, 1).chunk(2, -1),
    ],
)
def test_swiglu_is_right_however_its_operands_lie(backend, cut):
    def results(ops, device):
        x = torch.randn(3, 3, 12, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        y = ops.swiglu(*cut(x))
        return y.detach().cpu(), torch.autograd.grad(y, x, y.detach())[0].cpu()

    torch.testing.assert_close(results(backend.ops(), backend.device), results(Ops(), "cpu"))


def test_no_transfer_of_a_step_stalls_the_stream_and_a_download_waits_for_its_copy(backend, tmp_path):
    import torch_npu

    torch_npu.native.stalls.clear()
    train(tmp_path, "backend=ascend", "shadow=off", "steps=2", "model.layers=1")
    assert torch_npu.native.stalls == []
    wait = backend.download(torch.arange(3.0).to(backend.device))
    assert len(torch.npu.queued) == 1
    assert wait().tolist() == [0, 1, 2]
    assert torch_npu.task_queue == backend.provenance()["env.TASK_QUEUE_ENABLE"] == "2"


def test_the_stand_in_is_another_device(backend):
    ones = torch.ones(2, device=backend.device)
    assert (backend.name, ones.device.type, ones.double().dtype) == ("ascend", "npu", torch.float32)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)


def test_a_missing_kernel_is_an_error_and_the_provenance_says_so(backend):
    import torch_npu

    assert torch_npu.fallback_is_an_error
    facts = backend.provenance()
    assert (facts["chip"], facts["cann"], facts["cpu_fallback"]) == ("Ascend910B3", "9.1.0", "an error")


@pytest.mark.parametrize(
    ("version", "setting", "gap"),
    [("2.13.0", None, "loaded before"), ("2.13.0", "0", "is '0'"), ("2.7.1.post2", "1", "older than 2.13")],
)
def test_a_fallback_that_cannot_be_forbidden_is_not_quiet(backend, version, setting, gap, monkeypatch, caplog):
    from vktrain_ascend.backend import _load_torch_npu

    monkeypatch.setattr("torch_npu.__version__", version)
    monkeypatch.setattr("vktrain_ascend.backend._load_torch_npu", _load_torch_npu.__wrapped__)
    for ask in (partial(backend.start, 0, False), backend.provenance):
        monkeypatch.delenv("TORCH_NPU_FALLBACK_CPU_DISABLE")
        os.environ.update({"TORCH_NPU_FALLBACK_CPU_DISABLE": setting} if setting else {})
        facts = ask()
    assert gap in caplog.text and gap in facts["cpu_fallback"]


def test_the_reference_has_no_hf32_even_if_the_run_turned_it_on(backend, monkeypatch):
    assert not torch.npu.matmul.allow_hf32 and not torch.npu.conv.allow_hf32
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", True)
    x = torch.tensor([[1 + 2.0**-20]], device=backend.device)
    with backend.full_precision():
        assert (x @ x).item() == 1 + 2.0**-19
    assert (x @ x).item() == 1


@pytest.mark.parametrize(
    ("queries", "keys", "packed"), [(9, 9, False), (9, 9, True), (1, 9, False), (4, 9, False), (4, 9, True)]
)
def test_attention_is_scaled_causal_and_aligned_bottom_right(backend, queries, keys, packed):
    torch.manual_seed(0)
    operands = [torch.randn(2, 4, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)]
    segments = torch.tensor([[-1, -1, 0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0, -1, -1]]) if packed else None
    got = backend.ops().attention(*(t.to(backend.device) for t in [*operands, segments] if t is not None))
    torch.testing.assert_close(got.cpu(), attention_one_query_at_a_time(*operands, segments))
    placed = [None if t is None else t.to(backend.device) for t in [*operands, segments]]
    windowed = backend.ops().sliding_window_attention(*placed, 4)
    torch.testing.assert_close(windowed.cpu(), one_query_at_a_time(*operands, segments, 4))


def test_rope_takes_more_rows_than_the_kernel_does(backend):
    torch.manual_seed(0)
    operands = [torch.randn(1001, 2, 3, 4), torch.randn(3, 2).repeat(1, 2), torch.randn(3, 2).repeat(1, 2)]
    got = backend.ops().rope(*(t.to(backend.device) for t in operands))
    torch.testing.assert_close(got.cpu(), Ops().rope(*operands))


@pytest.mark.parametrize("op", ["embedding", "linear"])
def test_the_invariant_ops_need_no_fp64(backend, op):
    torch.manual_seed(0)
    x, weight = torch.randint(9, (2, 70)) if op == "embedding" else torch.randn(2, 70, 300), torch.randn(9, 300)

    def results(ops, x, device):
        own = weight.to(device, copy=True).requires_grad_()
        out = getattr(ops, op)(x.to(device), own)
        return out.detach().cpu(), torch.autograd.grad(out, own, out.detach())[0].cpu()

    got, flipped = (results(backend.invariant_ops(), rows, backend.device) for rows in (x, x.flip(1)))
    assert torch.equal(got[1], flipped[1])
    torch.testing.assert_close(got, results(Ops(), x, "cpu"), rtol=1e-4, atol=1e-3)


def test_it_trains_and_resumes_like_the_cpu(tmp_path):
    """The optimizer must clip, which the vendor's fused one would not."""
    settings = ["model.qk_norm=true", "optimizer.clip=0.01", "optimizer.eps=1e-3", "activation_checkpointing=true"]
    train(tmp_path / "npu", *WATCHED, *settings, "stop_at=1")
    assert train(tmp_path / "npu", *WATCHED, *settings).shadow.verdict == "pass"
    train(tmp_path / "cpu", "steps=3", "model.layers=1", *settings)
    assert column(tmp_path / "npu", "loss") == pytest.approx(column(tmp_path / "cpu", "loss"), rel=1e-5)


def test_it_trains_in_16_bits_beside_a_twin(tmp_path):
    summary = train(tmp_path, *WATCHED, "precision=fp16", "shadow=twin", "model.mask_documents=true")
    assert (summary.status, summary.shadow.verdict) == ("finished", "pass")
    assert "Ascend910B3" in (tmp_path / "run.json").read_text()


def test_muon_passes_unless_the_chip_is_as_wrong_in_the_replay(tmp_path, monkeypatch):
    settings = [*WATCHED, "optimizer=muon", "steps=1"]
    assert train(tmp_path / "healthy", *settings, "precision=bf16").shadow.verdict == "pass"
    matmul, baddbmm = torch.Tensor.__matmul__, torch.baddbmm

    def small(left, right):
        return matmul(left, right) * (0.99 if left.device.type == "npu" else 1)

    monkeypatch.setattr(torch.Tensor, "__matmul__", small)
    monkeypatch.setattr(torch, "baddbmm", lambda *given, beta, alpha: baddbmm(*given, beta=beta, alpha=0.99 * alpha))
    findings = train(tmp_path / "wrong", *settings).shadow.findings
    (message,) = (finding.message for finding in findings if finding.check == "update")
    assert "in the FP32 matmuls of its replay, is 1% too small" in message


def test_it_passes_verify_on_its_own_kernels(tmp_path):
    result = verify_backend(load_config([*TINY, "backend=ascend", "model.qk_norm=true", f"out={tmp_path}"]), World())
    assert result.verdict == "pass"
    fused = {row.op for row in result.rows if "AscendOps" in row.implementation}
    assert fused >= {"attention", "rms_norm", "rope", "swiglu"}


@pytest.mark.parametrize("left_out", ["scale", "atten_mask"])
def test_leaving_an_argument_to_the_vendors_default_fails_the_shadow(left_out, tmp_path, monkeypatch):
    import torch_npu

    def forgetful(*given, kernel=torch_npu.npu_fusion_attention, **named):
        del named[left_out]
        return kernel(*given, **named)

    monkeypatch.setattr(torch_npu, "npu_fusion_attention", forgetful)
    shadow = train(tmp_path, *WATCHED, "precision=bf16", "steps=1").shadow
    assert shadow.verdict == "fail"
    assert {finding.op for finding in shadow.findings if finding.check == "op"} == {"attention"}
    capsule = next(tmp_path.glob("capsules/*attention*"))
    assert replay_capsule(capsule, ReplayConfig()).verdict == "fail"
    monkeypatch.undo()
    assert replay_capsule(capsule, ReplayConfig()).verdict == "pass"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("ASCEND_RT_VISIBLE_DEVICES", "", "sees no NPU"), ("LOCAL_WORLD_SIZE", "3", "need an NPU each, and there are 2")],
)
def test_it_refuses_a_machine_with_too_few_chips(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(VktrainError, match=message):
        load_backend("ascend")


def test_only_a_16_bit_peak_is_known():
    assert [load_backend("ascend").peak_flops(precision) for precision in ("bf16", "fp32")] == [354e12, None]


def test_fp8_is_refused_and_int8_says_that_it_is_emulated(tmp_path):
    with pytest.raises(VktrainError, match=r"910B.* has no FP8"):
        train(tmp_path, *WATCHED, "precision=mxfp8")
    summary = train(tmp_path, *WATCHED, "precision=int8", "steps=1", "batch_size=1")
    assert (summary.shadow.verdict, summary.quantization.emulated) == ("pass", True)


def test_experts_run_on_the_grouped_matmul_and_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(Ops, "grouped_linear", lambda *arguments: pytest.fail("the default ran"))
    assert (
        train(tmp_path, *WATCHED, "model.experts=4", "precision=bf16", "steps=1", "batch_size=2").shadow.verdict
        == "pass"
    )


@pytest.mark.parametrize("kernel", ["index_select", "gather"])
def test_a_chip_that_moves_tokens_or_gates_wrongly_does_not_grade_itself(tmp_path, monkeypatch, kernel):
    index_select, gather = torch.Tensor.index_select, torch.Tensor.gather

    def losing_the_last_picks(x, axis, index):
        rows = index_select(x, axis, index)
        return rows if x.is_cpu or rows.shape != (256, 64) else torch.cat((rows[:240], 0 * rows[240:]))

    def losing_half_of_the_gradient(x, axis, index):
        is_right = x.is_cpu or x.shape[-1] != 4 or not x.requires_grad
        return gather(x if is_right else tamper(x, lambda gradient: gradient / 2), axis, index)

    wrong = losing_the_last_picks if kernel == "index_select" else losing_half_of_the_gradient
    monkeypatch.setattr(torch.Tensor, kernel, wrong)
    shadow = train(tmp_path, *WATCHED, "model.experts=4", "precision=bf16", "steps=1", "batch_size=4").shadow
    assert (shadow.findings[0].check, shadow.findings[0].where) == ("block", "layers.0")
