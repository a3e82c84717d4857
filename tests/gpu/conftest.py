"""These tests need an NVIDIA GPU, and are collected only if `--gpu` is given. `make gpu-check` does that.

With `--rehearse` too, all are collected, and those marked `rehearsed` run on a mock.
"""

from contextlib import nullcontext

import pytest
import torch

from tests.backend.standins import cuda_on_cpu


def pytest_ignore_collect(config):
    return None if config.getoption("--gpu") else True


def pytest_runtest_setup(item):
    if item.config.getoption("--rehearse") and not item.get_closest_marker("rehearsed"):
        pytest.skip("not rehearsed")


@pytest.fixture(autouse=True)
def leave_torch_as_it_was(request):
    with cuda_on_cpu.installed() if request.config.getoption("--rehearse") else nullcontext():
        yield
    torch.compiler.reset()
    torch.use_deterministic_algorithms(False)
    torch.cuda.empty_cache()
