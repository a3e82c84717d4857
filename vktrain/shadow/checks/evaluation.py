"""`evaluation`: the forward pass with gradients off, for which a backend may have other kernels."""

import numpy as np
import torch

from vktrain.shadow.figures import Observation, measure
from vktrain.shadow.setting import Setting
from vktrain.shadow.whole import WholeStep

_WINDOWS = 2


@torch.no_grad()
def check_evaluation(setting: Setting, eval_windows_NW: np.ndarray) -> Observation:
    """Each rank scores a few of the evaluation windows again."""
    rows = (setting.world.rank * _WINDOWS + np.arange(min(_WINDOWS, setting.rows))) % len(eval_windows_NW)
    windows_BW = torch.from_numpy(eval_windows_NW[rows])
    ids_BT, targets_BT = windows_BW[:, :-1].contiguous(), windows_BW[:, 1:].contiguous()
    got = setting.engine.model(ids_BT.to(setting.backend.device), targets_BT.to(setting.backend.device))
    with setting.backend.full_precision():
        reference, control = (
            WholeStep(using, setting.engine.weights(), setting.device, paged=True)
            .forward(ids_BT, targets_BT.to(setting.device))
            .cpu()
            for using in setting.reference_and_control()
        )
    figures = measure(got.cpu(), reference, control)
    return Observation("evaluation", None, "forward", "model", "scoring of evaluation windows", figures)
