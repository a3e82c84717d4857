"""A mock of an H100: the cuda backend's own ops and choices, on the host's tensors, with nothing compiled.

It shows that the code around the kernels runs, and nothing about the kernels.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from vktrain.backend import Backend
from vktrain_cpu import host
from vktrain_cuda import CudaBackend


class CudaOnCpu(CudaBackend):
    process_group = "gloo"
    priority = None
    why_unusable, start, stage = Backend.why_unusable, Backend.start, Backend.stage
    download, synchronize = Backend.download, Backend.synchronize

    def why_no_compiler(self):
        return None

    def compile(self, block):
        return lambda *arguments: block(*arguments)

    def memory(self):
        return host.memory()


@contextmanager
def installed():
    """Within it, `backend=cuda` loads the mock in this process and its forks."""
    with ExitStack() as patches:
        for name, value in {
            "vktrain_cuda.CudaBackend": CudaOnCpu,
            "vktrain_cuda.backend._memory_bytes": lambda: 79 << 30,
            "torch.cuda.get_device_capability": lambda device=None: (9, 0),
            "torch.cuda.get_device_name": lambda device=None: "mock of an H100",
        }.items():
            patches.enter_context(mock.patch(name, value))
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        yield
