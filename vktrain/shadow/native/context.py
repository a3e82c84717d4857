"""What every check, and the twin, knows about the run that it watches."""

import os
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor

from vktrain.backend import Backend
from vktrain.backend.formats import DTYPES
from vktrain.config.schema import Config, Precision
from vktrain.data.layout import BatchLayout
from vktrain.distributed.world import World
from vktrain.engine.base import Engine
from vktrain.engine.clock import Clock
from vktrain.errors import VktrainError
from vktrain.model.decoder import Block
from vktrain.model.memory import estimate_memory, format_error_bytes
from vktrain.model.spec import ComputeContext
from vktrain.numerics.call import HOST, elements_at_once
from vktrain.numerics.call_site import reference_and_control
from vktrain.numerics.ops import OPS
from vktrain.numerics.reference_step import is_small, paged_bytes, rows_per_chunk


@dataclass(frozen=True)
class ShadowContext:
    """The parts of a run that the checks and the twin may use."""

    config: Config
    precision: Precision
    backend: Backend
    engine: Engine
    world: World
    layout: BatchLayout
    clock: Clock
    eval_windows_NW: np.ndarray

    @property
    def device(self) -> torch.device:
        """Where replays and the twin run."""
        return shadow_device(self.config.shadow.device, self.backend)

    @property
    def rows(self) -> int:
        return rows_per_chunk(self.config.seq_len, self.layout.rows)

    def reference_and_control(self) -> tuple[ComputeContext, ComputeContext]:
        return reference_and_control(self.config.model, self.precision, self.backend.formats, self.device)

    @property
    def declares_formats(self) -> bool:
        return any(self.backend.formats(op, DTYPES[self.precision]) for op in OPS)

    def weights_of(self, block: Block) -> dict[str, Tensor]:
        """The block's weights on `device`. Under an engine that shards them, this is a collective."""
        is_gathered = self.config.engine.shards_weights
        weights = block.spec.select(self.engine.weights()) if is_gathered else dict(block.named_parameters())
        return {key: weight.detach().to(self.device) for key, weight in weights.items()}

    def fits_whole_pass(self, has_run_out: bool = False) -> bool:
        """Whether every rank has room for a paged pass of the reference over one micro-batch. A collective."""
        free, spec = self.free_bytes(), self.engine.model.spec
        needed = paged_bytes(spec, self.layout.rows, self.rows, self.config.seq_len, elements_at_once(self.device))
        return all(self.world.gather(not has_run_out and (free is None or needed <= free)))

    def free_bytes(self) -> int | None:
        """The free memory on `device`, if the backend can tell."""
        memory = self.backend.memory() if self.device == self.backend.device else None
        return memory.free_bytes if memory else None

    def spare_bytes(self) -> int | None:
        """What a step will leave free of the memory on `device`. Ask between steps."""
        layout, free, logits = self.layout, self.free_bytes(), self.engine.model.ctx.ops.logits_per_chunk
        step = estimate_memory(self.config, layout.ranks, layout.rows, layout.passes, logits)
        return None if free is None else free - step.gradients - step.activations - step.buffers

    def errors_device(self) -> torch.device | None:
        """Where there is room for a micro-batch's errors in all quantized linears: `device`, the host, or nowhere."""
        needed = sum(
            format_error_bytes(self.config, layer, self.layout.rows) for layer in self.engine.model.spec.layers
        )
        on_host = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        spare = self.spare_bytes()
        if self.device != HOST and (spare is None or needed <= spare / 2):
            return self.device
        return HOST if needed <= 0.8 * on_host else None

    def paged(self) -> bool:
        """Whether the reference holds only one block on its device at a time. A collective."""
        if self.config.shadow.paged != "auto":
            return self.config.shadow.paged
        if self.config.engine.shards_weights:
            return True
        is_resident = is_small(self.engine.model.spec, self.rows, self.config.seq_len, self.free_bytes())
        # Ranks must agree, since the order in which weights are read is the order of collectives.
        return any(self.world.gather(not is_resident))


def shadow_device(name: str, backend: Backend) -> torch.device:
    if name in ("cpu", "host"):
        return HOST
    if name in ("auto", "device", backend.device.type):
        return backend.device
    raise VktrainError(f"shadow.device must be auto, host or device, not {name!r}.")
