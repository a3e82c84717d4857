"""Scores fixed windows. Each counts once, whatever the number of ranks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vktrain.engine.world import World


@torch.no_grad()
def window_losses(
    logprobs: Callable[[Tensor, Tensor], Tensor], windows_NW: np.ndarray, rows: int, device: torch.device, world: World
) -> list[float]:
    """Each window's mean loss in nats per token, `rows` windows at a time."""
    losses_N = torch.zeros(len(windows_NW), dtype=torch.float64)
    for start in range(world.rank * rows, len(windows_NW), world.size * rows):
        windows_BW = torch.from_numpy(windows_NW[start : start + rows]).to(device)
        logprobs_BT = logprobs(windows_BW[:, :-1].contiguous(), windows_BW[:, 1:].contiguous())
        losses_N[start : start + rows] = -logprobs_BT.cpu().double().mean(dim=1)
    return world.sum(losses_N).tolist()
