"""Muon in one process. test_engines.py has it on several ranks."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import column, train
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.errors import VktrainError
from vktrain.model.families import model_spec
from vktrain.model.memory import estimate_memory, muon_flops
from vktrain.model.spec import WeightSpec
from vktrain.numerics.contract import load_contract
from vktrain.optim.muon import Muon, MuonRule
from vktrain.record.schema import Observation
from vktrain.shadow.native.orthogonalization import measure_step
from vktrain.train.estimate import estimate_run
from vktrain.train.memory_plan import Devices
from vktrain_cpu import CpuBackend

ONE = torch.tensor(1.0)
WATCHED = ["optimizer=muon", "shadow=step", "model.layers=1", "precision=bf16", "steps=2"]


def make(*settings, device="cpu"):
    config = load_config(["optimizer=muon", "model.layers=2", "model.width=32", "model.ffn=48", *settings])
    spec = model_spec(config.model)
    torch.manual_seed(0)
    weights = {name: torch.randn(shape, device=device) / 50 for name, shape in spec.parameter_shapes.items()}
    return Muon(weights, config, CpuBackend(), World()), weights, spec


def unfused(tensors, spec):
    """Views of the tensors as transformers holds them."""
    return {
        part: view
        for name, weight in spec.parameters.items()
        for part, view in zip(weight.hf_rows, tensors[name].split(list(weight.hf_rows.values())), strict=True)
    }


# torch iterates in BF16, which is 2% from FP32 on such matrices.
@pytest.mark.parametrize(
    ("settings", "at_once", "tolerance"),
    [("precision=bf16", 3, 2e-3), ("precision=bf16 exact=true", 9, 2e-3), ("precision=fp16", 1, 3e-2)],
)
def test_it_matches_torchs_muon_and_adamw_on_unfused_weights(monkeypatch, settings, at_once, tolerance):
    monkeypatch.setattr("vktrain.optim.matrices.matrices_at_once", lambda shape: at_once)
    optimizer, ours, spec = make("optimizer.momentum=0.9", *settings.split())
    start = {name: weight.clone() for name, weight in unfused(ours, spec).items()}
    theirs = {name: weight.clone() for name, weight in start.items()}
    matrices = [weight for name, weight in theirs.items() if "_proj" in name]
    norms = [weight for weight in theirs.values() if weight.ndim == 1]
    groups = [{"params": [theirs["model.embed_tokens.weight"]]}, {"params": norms, "weight_decay": 0}]
    oracles = [
        torch.optim.Muon(matrices, 20 * 0.01, 0.1 / 20, momentum=0.9),
        torch.optim.AdamW(groups, 0.01, (0.9, 0.95), weight_decay=0.1),
    ]
    assert len(matrices) == 14
    for size in (3.0, 1e-3, 1.0, 5e-3):
        gradients = {name: torch.randn_like(weight) * size for name, weight in ours.items()}
        for name, gradient in unfused(gradients, spec).items():
            theirs[name].grad = gradient.clone()
        for name, weight in ours.items():
            weight.grad = gradients[name] * optimizer.loss_scale
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        for oracle in oracles:
            oracle.step()
        optimizer.step(ONE, optimizer.grad_norm(), 0.01)
    errors = {
        n: ((w - theirs[n]).norm() / (theirs[n] - start[n]).norm()).item() for n, w in unfused(ours, spec).items()
    }
    # One rounding that falls the other way sends a matrix down another path, as far from torch's as FP32 is.
    assert torch.tensor([error for name, error in errors.items() if "_proj" in name]).median() < tolerance
    assert [name for name, error in errors.items() if error > (3e-2 if "_proj" in name else 1e-5)] == []


def test_a_stack_of_fused_matrices_is_taken_apart():
    assert WeightSpec((2, 5, 4), {}, parts=(3, 2)).matrices == [(3, 4), (2, 4), (3, 4), (2, 4)]
    gradient, zeros = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0)), torch.zeros(2, 5, 4)
    new, _ = MuonRule(1.0, 0.0, 0.95, parts=(3, 2, 3, 2)).apply(zeros, gradient, [zeros])
    left, _, right = torch.linalg.svd(gradient[1, 3:], full_matrices=False)
    assert torch.cosine_similarity(-new[1, 3:].flatten(), (left @ right).flatten(), dim=0) > 0.97


def test_an_overflow_changes_no_weight_and_no_state():
    optimizer, weights, _ = make("precision=fp16")

    def after(value):
        for weight in weights.values():
            weight.grad = torch.randn_like(weight) * value
        optimizer.step(ONE, optimizer.grad_norm(), 0.01)
        return {name: t.clone() for name, t in (weights | optimizer.state()).items() if "scale" not in name}

    first = after(1.0)
    assert first["layers.0.qkv/step"] == 1
    for value in (math.inf, math.nan):
        torch.testing.assert_close(after(value), first, atol=0, rtol=0)
    assert optimizer.loss_scale == 2**14


def test_the_host_reads_nothing_and_the_flops_are_those_that_are_planned():
    optimizer, _, _ = make("precision=bf16", "model.layers=1", device="meta")
    divisor = torch.ones((), device="meta")
    with FlopCounterMode(display=False) as counter:
        optimizer.update_matrices(0.01, divisor, divisor < 0)
    config = load_config(["optimizer=muon", "model.layers=1", "model.width=32", "model.ffn=48"])
    assert counter.get_total_flops() == muon_flops(config, 1)


def test_the_plan_for_8b_counts_one_moment_for_each_matrix():
    adamw, config = (load_config(["qwen3_8b", "precision=bf16", f"optimizer={name}"]) for name in ("adamw", "muon"))
    saved = 4 * 36 * (2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 4096 * 12288)
    assert estimate_memory(adamw, 8, 2, 64).total - estimate_memory(config, 8, 2, 64).total == saved // 8
    sizes = [estimate_run(each, Devices(8, None, 8), 1 << 27, None).checkpoint_bytes for each in (adamw, config)]
    assert sizes[0] - sizes[1] == saved
    assert muon_flops(config, 8) < 1.05 * muon_flops(config, 1) / 8


def test_muons_key_is_refused_under_adamw():
    with pytest.raises(VktrainError, match="Add optimizer=muon"):
        load_config(["optimizer.momentum=0.9"])


@pytest.mark.parametrize("decay", [0, 2, 4, 100])
def test_rounding_raises_no_alarm_and_hides_no_fault_however_low_the_rank(decay):
    """The singular values fall as i^-decay. From 2 on, BF16 alone puts the step 18% to 200% off."""
    torch.manual_seed(decay)
    rule, contract = MuonRule(1.0, 0.0, 0.0), load_contract()
    direction = torch.randn(64, 64) * torch.arange(1.0, 65) ** -decay @ torch.randn(64, 128)

    def score(**settings):
        weight = torch.zeros_like(direction)
        weight.grad = direction.clone()
        torch.optim.Muon([weight], momentum=0.0, **{"lr": 1.0} | settings).step()
        whole, leading = measure_step(-weight, direction, rule, torch.bfloat16)
        assert contract.can_detect(leading)
        return max(contract.score(Observation("update", "newton_schulz", None, "", "", f)) for f in (whole, leading))

    assert score() < 0.7
    assert min(score(ns_steps=4), score(lr=1.3)) > contract.alarm


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "op"), [({"weight_decay": 0.0}, "muon"), ({"momentum": 0.949}, "muon"), ({}, "newton_schulz")]
)
def test_a_slight_fault_is_found_beside_the_iterations_rounding(tmp_path, monkeypatch, change, op):
    update = Muon.update_matrices

    def faulty(self, *arguments):
        self.config = replace(self.config, **change)
        update(self, *arguments)

    monkeypatch.setattr(Muon, "update_matrices", faulty)
    if not change:
        iterate = Muon.newton_schulz
        monkeypatch.setattr(Muon, "newton_schulz", lambda self, batch: iterate(self, batch) * 0.9)
    first = train(tmp_path, *WATCHED).shadow.findings[0]
    assert (first.check, first.op, first.step) == ("update", op, 1)


@pytest.mark.slow
def test_a_spot_check_finds_a_late_fault(tmp_path):
    late = [
        "steps=60",
        "batch_size=2",
        "shadow.budget=1",
        "shadow.on_fail=stop",
        "fault=muon_not_orthogonalized:step=5",
    ]
    first = train(tmp_path, *WATCHED, *late).shadow.findings[0]
    assert (first.op, first.step < 60) == ("newton_schulz", True)


@pytest.mark.slow
def test_the_twin_follows_it_across_a_resume(tmp_path):
    settings = [*WATCHED, "precision=fp32", "shadow=twin", "steps=4", "optimizer.lr=0.01"]
    train(tmp_path, *settings, "optimizer.muon_lr_factor=2", "stop_at=2")
    assert train(tmp_path, *settings, "optimizer.muon_lr_factor=2").shadow.verdict == "pass"
    assert column(tmp_path, "twin_loss") == pytest.approx(column(tmp_path, "loss"), rel=1e-5)
    with pytest.raises(VktrainError, match=r"optimizer.name=muon \(not adamw\)"):
        train(tmp_path, *settings, "optimizer=adamw")
