import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.harness import PLUGINS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="leave the GPU visible, and run tests/gpu")
    parser.addoption("--rehearse", action="store_true", help="with --gpu, run a few of those tests on a mock")


@pytest.fixture(scope="session", autouse=True)
def isolated(request, tmp_path_factory):
    """A cache of the tests' own, the test plugins, loopback only, and one thread for each test worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VKTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        if not request.config.getoption("--gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("PYTHONPATH", str(PLUGINS))
        patch.delenv("VKTRAIN_TRACEBACK", raising=False)
        patch.syspath_prepend(PLUGINS)
        torch.set_num_threads(1)
        # What the collection of the tests has imported need never be searched for garbage.
        gc.freeze()
        yield


@pytest.fixture(autouse=True)
def no_verdict_outlasts_its_test():
    """A shadow that is still alive would print its verdict during some later test, or after the last."""
    yield
    if controller := sys.modules.get("vktrain.shadow.external.controller"):
        controller.finish_all()


@pytest.fixture
def corpora():
    folder = Path(os.environ.get("VKTRAIN_TEST_DATA", "/nonexistent"), "corpora")
    if not folder.is_dir():
        pytest.skip("needs the public test corpora: set VKTRAIN_TEST_DATA to the folder that holds corpora/")
    return folder.resolve()
