"""The real backend on the stand-in. test_vendor_stacks.py runs this file in a process of its own."""

import json
import os
import sys

import pytest
import torch
import torch_rbln
from torch.utils.flop_counter import FlopCounterMode

from tests.backend.test_emulated import TINY
from tests.harness import train
from vktrain.backend.discovery import load_backend
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.errors import VktrainError
from vktrain.verify.verification import verify_backend


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    torch_rbln.opened.clear()


@pytest.fixture
def backend():
    backend = load_backend("rebellions")
    backend.start(0, deterministic=True)
    torch_rbln.ran.clear()
    return backend


def test_it_trains_with_every_matmul_on_the_chip(tmp_path):
    # No size of this model is a multiple of 64.
    shape = ["model.width=48", "model.ffn=100", "seq_len=21", "steps=3"]
    summary = train(tmp_path, "backend=auto", "shadow=step", "shadow.every=2", *shape)
    assert (summary.backend, summary.shadow.verdict) == ("rebellions", "pass")
    assert set(torch_rbln.ran) == {"chip"}
    counters = json.loads((tmp_path / "summary.json").read_text())["counters"]
    # Two layers of four linears and the head, three matmuls each. Evaluation adds some, and the shadow's do not count.
    assert 3 * 9 * 3 <= counters["matmuls_on_chip"] < min(4 * 9 * 3 + 1, torch_rbln.ran["chip"])
    assert counters["matmuls_on_host"] == 0
    assert "RBLN-CA22" in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_passes_verify_though_the_chip_rounds_ties_away_from_zero(precision, tmp_path):
    config = load_config([*TINY, "backend=rebellions", f"precision={precision}", f"out={tmp_path}"])
    assert verify_backend(config, World()).verdict == "pass"


def test_a_matmul_that_falls_back_is_not_counted_as_the_chips(backend, monkeypatch):
    linear, x = backend.ops().linear, torch.ones(3, 5)
    linear(x, x)
    assert not linear(x * torch.inf, x).isfinite().any()
    with FlopCounterMode(display=False):
        linear(x, x)
    sys.settrace(lambda *event: None)
    try:
        linear(x, x)
    finally:
        sys.settrace(None)
    monkeypatch.setattr(torch_rbln, "refusing", True)
    linear(x, x)
    assert backend.counters() == {"matmuls_on_chip": 1, "matmuls_on_host": 4}
    assert torch_rbln.ran == {"chip": 1, "quiet fallback": 2, "counted fallback": 1}


def test_it_does_not_start_if_the_host_would_do_the_work(monkeypatch):
    monkeypatch.setattr(torch_rbln, "refusing", True)
    with pytest.raises(VktrainError, match="would run its matmuls on the host"):
        load_backend("rebellions").start(0, deterministic=True)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("RBLN_DUMMY_DEVICE", "1", "dummy"),
        ("RBLN_DEVICES", "", "sees no NPU"),
        ("LOCAL_WORLD_SIZE", "3", "3 ranks on this node need an NPU each, and there are 2"),
    ],
)
def test_it_refuses_a_machine_without_real_chips(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(VktrainError, match=message):
        load_backend("rebellions")


@pytest.mark.parametrize(
    ("variables", "opened", "own"),
    [
        ({}, [1], 1),
        ({"RBLN_DEVICES": "5"}, [5], 5),
        ({"RBLN_DEVICES": "4,6,7"}, [6], 6),
        ({"RBLN_VISIBLE_DEVICES": "7,4"}, [4], 4),
        ({"RBLN_DEVICES": "4,6", "RBLN_DEVICE_MAP": "[0],[1]"}, [4, 6], 6),
    ],
)
def test_the_second_rank_opens_only_its_own_chip_unless_the_site_maps_them(variables, opened, own, monkeypatch):
    os.environ.update(variables, LOCAL_WORLD_SIZE="2")
    selected = []
    monkeypatch.setattr(torch.rbln, "set_device", selected.append)
    # The stand-in's tensors are all on device 0.
    monkeypatch.setattr("vktrain_rebellions.chip.Atom.upload", lambda self, matrix, is_finite: matrix.to("rbln:0"))
    # A command may start its backend more than once.
    for _ in range(2):
        load_backend("rebellions").start(1, deterministic=True)
    assert (torch_rbln.opened, [torch_rbln.opened[index] for index in selected]) == (opened, [own, own])


def test_a_rank_whose_chips_are_already_open_keeps_to_its_own(monkeypatch):
    torch.ones(1).to("rbln:0")
    selected = []
    monkeypatch.setattr(torch.rbln, "set_device", selected.append)
    monkeypatch.setattr("vktrain_rebellions.chip.Atom.upload", lambda self, matrix, is_finite: matrix.to("rbln:0"))
    for _ in range(2):
        load_backend("rebellions").start(1, deterministic=True)
    assert selected == [1, 1]
