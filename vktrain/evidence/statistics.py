"""How two loss curves, and two models' losses on the same windows, differ."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Trajectory:
    points: int
    pearson: float | None
    first_gap: float
    mean_gap: float
    max_gap: float


@dataclass(frozen=True)
class Paired:
    windows: int
    difference: float
    se: float | None
    unpaired_se: float | None


def trajectory(candidate: ArrayLike, reference: ArrayLike) -> Trajectory:
    """Compares two curves over the same steps. A flat or one-point curve has no correlation."""
    a, b = np.asarray(candidate, np.float64), np.asarray(reference, np.float64)
    gaps = np.abs(a - b)
    varies = np.isfinite(gaps).all() and np.ptp(a) > 0 and np.ptp(b) > 0
    pearson = float(np.corrcoef(a, b)[0, 1]) if varies else None
    return Trajectory(len(a), pearson, float(gaps[0]), float(gaps.mean()), float(gaps.max()))


def paired(candidate: ArrayLike, reference: ArrayLike) -> Paired:
    """Mean of candidate minus reference. Its errors cover the choice of windows, not run-to-run noise."""
    a, b = np.asarray(candidate, np.float64), np.asarray(reference, np.float64)
    n, difference = len(a), float((a - b).mean())
    if n < 2:
        return Paired(n, difference, None, None)
    return Paired(n, difference, math.sqrt((a - b).var(ddof=1) / n), math.sqrt((a.var(ddof=1) + b.var(ddof=1)) / n))
