import json
import os

import pytest
import torch
from typer.testing import CliRunner

from tests.harness import PLUGINS, SMALL, python, vktrain
from vktrain.backend.discovery import load_backend
from vktrain.cli import app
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
        ("exits", "SystemExit: no driver"),
        ("unlinked", "libtestchips_runtime.so"),
        ("cpu:format=bf16", "cpu takes no options"),
        ("auto:format=bf16", "auto takes no options"),
        ("emulated:bf16", "an option is key=value, not 'bf16'. The keys are: format, rounding"),
        ("emulated:formt=bf16", "unknown key formt. Did you mean format?"),
        ("emulated:format=bf16:format=fp16", "format is given twice"),
        ("emulated:rounding=up", "rounding must be nearest or away or truncate"),
        ("emulated:accumulator=e9m30", "accumulator must be dlfloat16, fp16, bf16, fp32, or bits as in e5m2"),
        ("ascend:peak_tflops=313", "ascend takes no options"),
    ],
)
def test_an_unusable_backend_is_an_error_and_never_a_fallback(name, message):
    with pytest.raises(VktrainError, match=message):
        load_backend(name)


def test_auto_never_takes_an_emulator(monkeypatch):
    monkeypatch.setattr(CpuBackend, "why_unusable", lambda self: None if self.name == "emulated" else "switched off")
    with pytest.raises(VktrainError, match="no backend is usable"):
        load_backend("auto")


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("emulated", "emulated"),
        ("emulated:rounding=nearest", "emulated"),
        ("emulated:flush_to_zero=True:format=e5m2", "emulated:format=e5m2:flush_to_zero=true"),
    ],
)
def test_the_stored_name_loads_the_same_backend(typed, stored):
    first, again = load_backend(typed), load_backend(stored)
    assert first.name == again.name == stored
    assert first.chip == again.chip


@pytest.mark.parametrize("name", ["ascend", "rebellions"])
def test_without_its_vendors_stack_a_backend_says_what_to_install(name, tmp_path):
    done = CliRunner().invoke(app, ["train", *SMALL, f"backend={name}", f"out={tmp_path / 'run'}"])
    assert done.exit_code == 2
    assert f"pip install 'vktrain[{name}]'" in done.stderr
    assert not (tmp_path / "run").exists()


def install(folder, package, entry_points):
    (metadata := folder / f"{package}-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(entry_points)


def test_a_name_that_two_packages_claim_is_not_settled_by_chance(tmp_path, monkeypatch):
    install(tmp_path, "rival", "[vktrain.backends]\ncpu = testchips:Nan\nweak = testchips:Nan\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(load_backend("cpu")) is CpuBackend
    with pytest.raises(VktrainError, match="has a backend of this name too"):
        load_backend("weak")


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_listing_says_what_is_usable_and_what_has_run_on_hardware(tmp_path):
    # A vendor's package without its runtime, which would stop `import torch` if torch loaded it by itself.
    install(tmp_path, "torch_npu", "[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    done = vktrain("backends", "--json", env=os.environ | {"PYTHONPATH": f"{PLUGINS}{os.pathsep}{tmp_path}"})
    listed = {row["name"]: row for row in json.loads(done.stdout)["backends"]}
    assert all(listed[name]["usable"] for name in ("cpu", "weak", "emulated"))
    assert not any(listed[name]["usable"] for name in ("cuda", "ascend", "rebellions", "broken", "exits", "unlinked"))
    assert "libhccl.so" in listed["ascend"]["reason"] and "CANN" in listed["ascend"]["reason"]
    assert {name for name, row in listed.items() if row["tested_on"]} == {"cpu", "emulated"}


@pytest.mark.parametrize(
    ("chip", "peak"),
    [
        ("NVIDIA GB300", 2500e12),
        ("NVIDIA B300 SXM6 AC", 2250e12),
        ("NVIDIA GB200", 2500e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA H20", None),
        ("RTX A1000", None),
    ],
)
def test_a_gpu_gets_its_own_peak_or_none(chip, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: chip)
    assert CudaBackend().peak_flops("bf16") == peak


def test_auto_says_when_it_takes_a_plugin(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "vktrain")
    assert (load_backend("auto").name, caplog.messages) == ("cpu", [])
    install(tmp_path, "eager", "[vktrain.backends]\nkeen = keen_chip:Keen\n")
    (tmp_path / "keen_chip.py").write_text("import vktrain_cpu\nclass Keen(vktrain_cpu.CpuBackend): priority = 20")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_backend("auto").name == "keen"
    assert caplog.messages == [
        "backend=auto took keen, a plugin from eager 1.0 with priority 20. For the built-in one, set backend=cpu."
    ]
