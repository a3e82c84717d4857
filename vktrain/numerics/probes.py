"""Probes: made-up calls in the shapes of a recorded one, for a fault that the real call would hide."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vktrain.numerics.call import Call, Tensors

# A prime, so that repeating the pool repeats no head or row.
_POOL = 65521


def window_edges(inputs: Tensors, window: int) -> Call | None:
    """An attention call whose queries match in turn the oldest key of their window, and the key before that.

    Among thousands of keys, one more or less may change a real result by less than BF16's rounding. Here it has
    about the weight of all the others. There is no probe of a call that is too short to lose a key.
    """
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    if k.shape[2] <= window:
        return None
    pools = _pools(3, q[0, 0, -1])
    keys = F.normalize(_normal(pools[0], k), dim=-1) * math.sqrt(k.shape[3])
    matched = keys.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    head_H, position_S = (torch.arange(size, device=q.device) for size in matched.shape[1:3])
    is_within_HS1 = ((head_H[:, None] + position_S - window) % 2 == 1)[..., None]
    matched = torch.where(is_within_HS1, matched.roll(window - 1, 2), matched.roll(window, 2))
    # The score of the matching key is then log(window), and the others' are near 0.
    queries = matched[:, :, -q.shape[2] :] * (math.log(1 + window) / math.sqrt(k.shape[3]))
    made_up = {"q": queries.to(q.dtype), "k": keys.to(k.dtype), "v": _normal(pools[1], v).to(v.dtype)}
    one_document = {name: torch.zeros_like(tensor) for name, tensor in inputs.items() if name == "segments"}
    return Call(made_up | one_document, tuple(made_up), output_gradients={"out": _normal(pools[2], q).to(q.dtype)})


def even_groups(inputs: Tensors) -> Call:
    """A call of `grouped_linear` whose rows are dealt evenly, to reach the experts that no token has picked."""
    x, weight, ends = (inputs[name].detach() for name in ("x", "weight", "ends"))
    (pool,), count = _pools(1, x[-1]), len(ends)
    # With fewer rows than experts, other experts get them in each call.
    shift = int(pool[:count].argmax())
    sizes = torch.tensor([len(x) // count + ((expert + shift) % count < len(x) % count) for expert in range(count)])
    upstream = _normal(pool.to(x.dtype), x.new_empty(len(x), weight.shape[1]))
    made_up = {"x": x, "weight": weight, "ends": sizes.cumsum(0, dtype=ends.dtype).to(ends.device)}
    return Call(made_up, ("x", "weight"), output_gradients={"out": upstream})


def _pools(count: int, values: Tensor) -> Tensor:
    """Rows of normal deviates, seeded by some `values` of the call. A probe that came again would look like a bias."""
    seed = hash(values.float().sum().nan_to_num().item())
    return torch.randn(count, _POOL, generator=torch.Generator().manual_seed(seed)).to(values.device)


def _normal(pool: Tensor, like: Tensor) -> Tensor:
    return pool.repeat(-(-like.numel() // _POOL))[: like.numel()].view(like.shape)
