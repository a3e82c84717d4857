import json

import pytest
import torch

from tests.harness import python, vktrain
from vktrain.backend.discovery import load_backend
from vktrain.errors import VktrainError
from vktrain_cpu import CpuBackend
from vktrain_cuda import CudaBackend


def test_a_plugin_does_not_displace_the_backend_that_it_extends():
    assert type(load_backend("auto")) is CpuBackend


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unplugged", "Plug one in"),
        ("broken", "testchips_missing_runtime"),
        ("cuda", "not usable"),
        ("cpuu", "mean cpu"),
    ],
)
def test_an_unusable_backend_is_an_error_and_never_a_fallback(name, message):
    with pytest.raises(VktrainError, match=message):
        load_backend(name)


def test_the_reference_gets_full_precision_whichever_way_tf32_was_turned_on():
    code = """
import torch
from vktrain.backend import Backend
torch.backends.cuda.matmul.fp32_precision = "tf32"
with Backend().full_precision():
    print(torch.backends.cuda.matmul.fp32_precision)
print(torch.backends.cuda.matmul.fp32_precision)
"""
    assert python("-c", code).stdout.split() == ["ieee", "tf32"]


def test_the_listing_says_what_is_usable_and_what_has_run_on_hardware():
    listed = {row["name"]: row for row in json.loads(vktrain("backends", "--json").stdout)["backends"]}
    assert [listed[name]["usable"] for name in ("cpu", "weak", "cuda", "broken")] == [True, True, False, False]
    assert [bool(listed[name]["tested_on"]) for name in ("cpu", "weak", "cuda")] == [True, False, False]


@pytest.mark.parametrize(
    ("chip", "peak"),
    [("NVIDIA GB200", 2500e12), ("NVIDIA H100 PCIe", 756e12), ("NVIDIA H20", None), ("RTX A1000", None)],
)
def test_a_gpu_gets_its_own_peak_or_none(chip, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: chip)
    assert CudaBackend().peak_flops("bf16") == peak
