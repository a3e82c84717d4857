"""`torch.npu`"""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch

# HF32 starts on for matmuls too, as if the site had turned it on.
matmul, conv = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=True)
utils = SimpleNamespace(get_cann_version=lambda module="CANN": {"CANN": "9.1.0"}[module])
_selected = None
#: Pinned host tensors by address, and the copies into them that the stream has not yet made.
pinned, queued = {}, []


def device_count():
    return len([index for index in os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1").split(",") if index])


def is_available():
    return device_count() > 0


def is_initialized():
    return _selected is not None


def set_device(device):
    global _selected
    _selected = device if isinstance(device, int) else torch.device(device).index
    assert _selected < device_count()


def current_device():
    return _selected or 0


def synchronize(device=None):
    while queued:
        queued.pop(0)()


class Event:
    recorded = False

    def record(self):
        self.recorded = True

    def synchronize(self):
        if self.recorded:
            synchronize()


def is_bf16_supported():
    assert _selected is not None, "this would open NPU 0 on every rank"
    return True


def get_device_name(device_name=None):
    return "Ascend910B3"


def memory_allocated(device=None):
    return 1 << 30


def max_memory_allocated(device=None):
    return 2 << 30


def memory_reserved(device=None):
    return 3 << 30


def mem_get_info(device=None):
    return 61 << 30, 64 << 30


def manual_seed_all(seed):
    pass


def get_rng_state(device="npu"):
    return torch.get_rng_state()


def set_rng_state(new_state, device="npu"):
    torch.set_rng_state(new_state)


def device(index):
    return nullcontext()


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork():
    return False
