"""A stand-in for torch-rbln 0.12, with its quiet fallbacks. `ran` holds what the real library does not tell."""

import os
import sys
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pretend_device
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

__version__ = "0.12.0"
ran = Counter()
#: Set this, and matmuls take the fallback that the library's counters do see.
refusing = False
#: The NPUs that this process holds: all that it saw at its first use of one.
opened = []


def _nine_bits(x):
    """Ties go away from zero, as in IBM's DLFloat16. The real rule is not published."""
    return (x.float().view(torch.int32) + 0x2000 & -0x4000).view(torch.float32)


def _mm(a, b):
    operands = (a, b)
    is_finite = all(t.isfinite().all() for t in operands)
    scans = os.environ.get("TORCH_RBLN_DEPLOY") != "ON"
    quiet = (
        sys.gettrace() is not None
        or is_in_torch_dispatch_mode()
        or any(t.dtype != torch.float16 or t.shape[-1] % 64 for t in operands)
        or (scans and not is_finite)
    )
    ran["counted fallback" if refusing else "quiet fallback" if quiet else "chip"] += 1
    if quiet or refusing:
        return (a.float() @ b.float()).to(a.dtype)
    assert is_finite, "the chip cannot take NaN or infinity"
    return _nine_bits(_nine_bits(a) @ _nine_bits(b)).half()


def _copy_from(source, target, non_blocking=False):
    opened[:] = opened or _visible()
    return target.copy_(source)


@contextmanager
def _explain():
    before = ran["counted fallback"]
    yield SimpleNamespace(verdict=lambda: {"cpu_fallbacks": ran["counted fallback"] - before})


def _visible():
    listed = os.environ.get("RBLN_DEVICES", os.environ.get("RBLN_VISIBLE_DEVICES", "0,1"))
    return opened or [int(index) for index in listed.split(",") if index]


def _device_count():
    return len(_visible())


def _set_device(device):
    assert device < _device_count()


class _Device:
    is_available = staticmethod(lambda: _device_count() > 0)
    is_dummy_device = staticmethod(lambda: os.environ.get("RBLN_DUMMY_DEVICE") == "1")
    device_count, set_device, explain = map(staticmethod, (_device_count, _set_device, _explain))
    synchronize = manual_seed_all = staticmethod(lambda device=None: None)
    get_device_name = staticmethod(lambda device=None: "RBLN-CA22")
    _is_in_bad_fork = staticmethod(lambda: False)


pretend_device.install("rbln", _Device(), {"mm": _mm, "_copy_from": _copy_from})
