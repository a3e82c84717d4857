"""Pretraining on a chip built for inference, by matmul offload."""

import importlib.util
import os
import sys
from typing import Any

import torch

from vktrain.backend import VktrainError
from vktrain_offload import OffloadBackend
from vktrain_offload.chip import TILE
from vktrain_rebellions.chip import Atom, rbln

# For one chip in FP16, from press reports.
_ATOM_TFLOPS = 32
# Two names for the list of NPUs that a process sees.
_VISIBLE = ("RBLN_DEVICES", "RBLN_VISIBLE_DEVICES")
# These make one device of several NPUs, which they number within that list.
_GROUPING = ("RBLN_DEVICE_MAP", "RBLN_NPUS_PER_DEVICE")


class RebellionsBackend(OffloadBackend):
    name = "rebellions"
    priority = 5
    deterministic_by_default = False

    def __init__(self) -> None:
        self.chip: Atom = Atom()

    def why_unusable(self) -> str | None:
        if not (sys.modules.get("torch_rbln") or importlib.util.find_spec("torch_rbln")):
            return (
                "torch-rbln is not installed. Install the RBLN driver, rebel-compiler from the RBLN Portal and the "
                "CPU build of torch, then: pip install 'vktrain[rebellions]'"
            )
        # Makes errors of compile failures and missing ops.
        os.environ.setdefault("TORCH_RBLN_DISABLE_FALLBACK", "all")
        # Otherwise every operand comes back to the host to be scanned for NaN, which the offload knows from its norms.
        os.environ.setdefault("TORCH_RBLN_DEPLOY", "ON")
        try:
            importlib.import_module("torch_rbln")
        except (ImportError, OSError, RuntimeError) as error:
            return f"torch-rbln does not load ({error}). `python -m torch_rbln.diagnose` says what it lacks."
        if rbln().is_dummy_device():
            return "the device is a dummy, which computes nothing. Unset RBLN_DUMMY_DEVICE."
        if not rbln().is_available():
            return "torch-rbln sees no NPU. Check the driver and RBLN_DEVICES."
        ranks, chips = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), rbln().device_count()
        if ranks > chips and not _has_own_chip():
            return f"{ranks} ranks on this node need an NPU each, and there are {chips}."
        return None

    def start(self, local_rank: int, deterministic: bool) -> None:
        super().start(local_rank, deterministic)
        self.chip.index = _claim_chip(local_rank)
        rbln().set_device(self.chip.index)
        # Otherwise a run could pass every check without ever having used the chip.
        probe = Atom(self.chip.index)
        probe.mm(torch.ones(TILE, TILE), torch.ones(TILE, TILE))
        if probe.causes:
            raise VktrainError(f"backend={self.name} would run its matmuls on the host: {probe.causes.pop()}.")

    def synchronize(self) -> None:
        rbln().synchronize(self.chip.index)

    def peak_flops(self, precision: str) -> float | None:
        is_atom = rbln().get_device_name(self.chip.index).startswith("RBLN-CA")
        return _ATOM_TFLOPS * 1e12 if is_atom else None

    def provenance(self) -> dict[str, Any]:
        import torch_rbln

        host = super().provenance()
        flags = (*_VISIBLE, "TORCH_RBLN_DEPLOY")
        return host | {
            "chip": rbln().get_device_name(self.chip.index),
            "host_processor": host["chip"],
            "torch_rbln": torch_rbln.__version__,
            **{f"env.{name}": os.environ[name] for name in flags if name in os.environ},
        }


def _has_own_chip() -> bool:
    """Whether the launcher shows this rank a single NPU."""
    return rbln().device_count() == 1 and bool(os.environ.keys() & _VISIBLE)


def _claim_chip(local_rank: int) -> int:
    """Hides the other ranks' NPUs from this process, and returns the index that its own then has.

    A process's first allocation opens every NPU that it sees. From then on, torch-rbln ignores a change of the list.
    """
    names = [name for name in _VISIBLE if os.environ.get(name)]
    visible = os.environ[names[0]].split(",") if names else [str(index) for index in range(rbln().device_count())]
    if local_rank < len(visible) and not os.environ.keys() & _GROUPING:
        os.environ.update(dict.fromkeys(names or _VISIBLE[:1], visible[local_rank].strip()))
    return 0 if _has_own_chip() else local_rank
