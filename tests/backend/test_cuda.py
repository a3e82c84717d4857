"""The cuda backend's choices, which need no GPU, and the rehearsal of the checks that do."""

import json
import os
import time

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tests.backend.standins import cuda_on_cpu
from tests.harness import ROOT, python, train
from vktrain.errors import VktrainError
from vktrain_cuda import CudaBackend, flex
from vktrain_cuda.ops import logits_per_chunk

CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


@pytest.mark.parametrize(
    ("built_for", "capability", "is_usable"),
    [
        (CUDA_12_6, (10, 0), False),
        (CUDA_12_6, (8, 9), True),
        ("sm_90 sm_100 sm_120 compute_120", (10, 3), True),
        ("sm_75 sm_120 compute_120", (7, 0), False),
        ("sm_86", (8, 0), False),
        ("sm_90 compute_90", (10, 0), True),
        ("sm_90a compute_90a sm_100a", (10, 3), False),
    ],
)
def test_a_build_without_this_gpus_kernels_is_refused(monkeypatch, built_for, capability, is_usable):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    facts = {"is_available": True, "device_count": 8, "get_device_name": "GPU"}
    for name, value in (facts | {"get_arch_list": built_for.split(), "get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    problem = CudaBackend().why_unusable()
    assert problem is None if is_usable else "no kernels for the GPU, which is sm_{}{}".format(*capability) in problem


def test_triton_without_pythons_headers_is_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    assert "Python.h" in CudaBackend().why_no_compiler()
    (tmp_path / "Python.h").touch()
    assert CudaBackend().why_no_compiler() is None


def test_the_heads_chunk_follows_the_gpus_memory_but_not_its_last_megabytes():
    assert [logits_per_chunk(mib << 20) for mib in (24_564, 40_960, 40_337, 81_559)] == [2**26, 2**27, 2**27, 2**28]


@pytest.mark.parametrize("length", [640, 700])
def test_the_block_mask_is_the_one_that_torch_makes_from_a_dense_mask(length):
    positions = torch.arange(length)
    ends = ([], [128, 384], [5, 300, 301, 639], list(range(0, length, 50)))
    segments = torch.stack([torch.bucketize(positions, torch.tensor(row), right=True) for row in ends])

    def sees(batch, head, query, key):
        return (query >= key) & (segments[batch, query] == segments[batch, key])

    ours, torchs = flex.block_mask(segments), create_block_mask(sees, len(ends), None, length, length, "cpu")
    # The last row of tiles may list more, if it is not whole.
    rows = length // 128
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name)[:, :, :rows], getattr(torchs, name)[:, :, :rows])
    assert torch.equal(ours.full_kv_num_blocks, torchs.full_kv_num_blocks)
    assert (ours.to_dense() >= torchs.to_dense()).all()
    grid = torch.meshgrid(torch.arange(len(ends)), torch.arange(1), positions, positions, indexing="ij")
    assert torch.equal(ours.mask_mod(*grid), sees(*grid))


def test_the_attention_kernel_that_runs_is_recorded_and_one_that_cannot_is_refused(tmp_path):
    def recorded(kernel):
        train(tmp_path / kernel, "steps=1", "precision=bf16", f"backend=cuda:attention={kernel}")
        return json.loads((tmp_path / kernel / "run.json").read_text())["starts"][0]["provenance"]["attention"]

    # The host has a flash kernel and the math one, and no other.
    with cuda_on_cpu.installed():
        assert [recorded("auto"), recorded("math")] == ["flash", "math"]
        for kernel in ("cudnn", "flex"):
            with pytest.raises(VktrainError, match=f"attention={kernel} cannot compute 32 tokens in bfloat16"):
                recorded(kernel)


@pytest.mark.slow
def test_the_rehearsal_of_gpu_check_gives_every_figure(tmp_path):
    done = python(ROOT / "benchmarks/gpu_check.py", "--rehearse", f"--out={tmp_path}")
    assert done.returncode == 0, done.stdout + done.stderr
    summary = (tmp_path / "summary.md").read_text()
    assert "REHEARSAL" in summary and "not run" not in summary
    for figure in ("verdict | pass", "overhead", "placed | 2 of the 2", "of the bf16 peak", "best of 2", "FP8 over"):
        assert figure in summary


@pytest.mark.parametrize(
    ("job", "seconds", "reason"),
    [
        (lambda setup: time.sleep(60), 0.2, "The part's time ran out"),
        (lambda setup: {"ok": True}, 0, "no time left"),
        (lambda setup: os._exit(7), 60, "ended with code 7"),
        (lambda setup: 1 / 0, 60, "division by zero"),
    ],
)
def test_a_job_of_gpu_check_that_does_not_end_well_leaves_a_failure(tmp_path, monkeypatch, job, seconds, reason):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_check import Setup, run_job

    (tmp_path / "job.json").write_text('{"ok": true}')
    result = run_job("job", job, Setup([], tmp_path, is_rehearsal=True), time.monotonic() + seconds)
    assert (result["ok"], reason in result["reason"]) == (False, True)
    assert json.loads((tmp_path / "job.json").read_text()) == result
