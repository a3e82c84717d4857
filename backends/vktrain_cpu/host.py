"""Facts about this machine's processor and memory."""

import os
import platform
import resource
import sys
from pathlib import Path

import psutil
import torch

from vktrain.backend import Memory

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def native_dtypes() -> frozenset[torch.dtype]:
    """The dtypes that the processor has matmul instructions for."""
    features = set((_cpuinfo("flags") or _cpuinfo("Features") or "").split())
    # torch's integer matmul goes to oneDNN only with this. Its own loop is far slower than FP32.
    native = {torch.float32, *[torch.int8] * ("avx512_vnni" in features and torch.backends.mkldnn.is_available())}
    if features & {"avx512_bf16", "amx_bf16", "bf16"} and torch.backends.mkldnn.is_available():
        native.add(torch.bfloat16)
    return frozenset(native)


def processor() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def memory() -> Memory:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    free = min(psutil.virtual_memory().available, _container_limit())
    return Memory(peak, free // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _container_limit() -> int:
    """The memory beyond which a container's processes are killed. psutil reports that of the machine around it."""
    stated = [path.read_text().strip() for path in _CGROUP_LIMITS if path.is_file()]
    return min((int(limit) for limit in stated if limit.isdecimal()), default=sys.maxsize)


def _cpuinfo(name: str) -> str | None:
    path = Path("/proc/cpuinfo")
    for line in path.read_text().splitlines() if path.exists() else []:
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return None
