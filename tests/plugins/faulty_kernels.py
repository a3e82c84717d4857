"""Backends with faults that `fault=` does not have. They model public bug reports, and are found as plugins."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.optim.optimizer import register_optimizer_step_post_hook

from vktrain.backend import DTYPES
from vktrain.faults.injection import Injection
from vktrain.faults.kernels import tamper
from vktrain_cpu import CpuBackend, CpuOps
from vktrain_emulated import EmulatedBackend
from vktrain_emulated.tensor_core import TENSOR_CORES, TensorCoreOps

#: The steps at which `bucket_race` strikes.
RACES = (31, 44)
_FOREACH_REDUCE = _fsdp_param_group.foreach_reduce


class _Linear(torch.autograd.Function):
    """A linear whose input gradient is `input_gradient(dy, weight)`."""

    @staticmethod
    def forward(ctx, x, weight, input_gradient):
        ctx.save_for_backward(x, weight)
        ctx.input_gradient = input_gradient
        return x @ weight.T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dweight = dy.flatten(0, -2).T @ x.flatten(0, -2)
        return ctx.input_gradient(dy, weight), dweight, None


class StaleWeightsOps(CpuOps):
    """The backward pass reads a copy of each weight that no update refreshes, as in ooples/AiDotNet#1810."""

    def __init__(self):
        self.copies = {}

    def __deepcopy__(self, memo):
        return self

    def linear(self, x, weight):
        _, first = self.copies.setdefault(weight.data_ptr(), (weight.detach(), weight.detach().clone()))
        return _Linear.apply(x, weight, lambda dy, _: dy @ first)


class MaskIgnoredOps(CpuOps):
    """Attention crosses documents, as in huggingface/transformers#46634."""

    def attention(self, q, k, v, segments=None):
        return super().attention(q, k, v)


class OverwritingOps(CpuOps):
    """A square linear reuses its incoming gradient's memory, as in linkedin/Liger-Kernel#376."""

    def linear(self, x, weight):
        is_square = weight.shape[0] == weight.shape[1]
        return _Linear.apply(x, weight, lambda dy, w: dy.copy_(dy @ w) if is_square else dy @ w)


class LastColumnOps(CpuOps):
    def linear(self, x, weight):
        factors = torch.ones(len(weight), dtype=x.dtype)
        factors[-1] = 0.95
        return super().linear(x, weight) * factors


class _Counting(CpuBackend):
    """Knows the step, from the optimizer's. It stops counting when another one starts."""

    step, _hook = 1, None

    def start(self, local_rank, deterministic):
        super().start(local_rank, deterministic)
        if _Counting._hook:
            _Counting._hook.remove()
        _Counting.step = 1
        _Counting._hook = register_optimizer_step_post_hook(lambda *_: setattr(_Counting, "step", _Counting.step + 1))


class BucketRace(_Counting):
    """Now and then, part of a bucket is overwritten before its reduction, as in deepspeedai/DeepSpeed#5606."""

    def start(self, local_rank, deterministic):
        super().start(local_rank, deterministic)
        reduce = dist.all_reduce

        def racing(tensor, *arguments, **options):
            if options.get("async_op") and local_rank == 1 and _Counting.step in RACES:
                first, *_, last = tensor.chunk(4)
                first[: len(last)] = last
            return reduce(tensor, *arguments, **options)

        dist.all_reduce = racing


class LostShare(_Counting):
    """In step 4, rank 1 loses a hundredth of a layer's last gradient before FSDP reduces it: one pass of 100."""

    def start(self, local_rank, deterministic):
        super().start(local_rank, deterministic)
        calls = itertools.count()

        def losing(parameters, gradients, *arguments, **options):
            if local_rank == 1 and _Counting.step == 4 and next(calls) == 0:
                gradients[-1].mul_(0.99)
            return _FOREACH_REDUCE(parameters, gradients, *arguments, **options)

        _fsdp_param_group.foreach_reduce = losing


class _StruckOps(CpuOps):
    """Corrupts one gradient of one call, once. A second run of the same call is right."""

    def __init__(self, options):
        self.options, self.calls = options, 0

    def __deepcopy__(self, memo):
        return CpuOps()

    def strike(self, name, tensor):
        if name != self.options.gradient or _Counting.step != self.options.step or not tensor.requires_grad:
            return tensor
        self.calls += 1
        return tamper(tensor, self.corrupt) if self.calls == self.options.call else tensor

    def corrupt(self, gradient):
        rng, wrong = random.Random(self.options.step), gradient.contiguous().clone()
        flat = wrong.view(-1)
        elements = {"element": 1e3 * flat.abs().max(), "huge": 1e18, "nan": torch.nan}
        if self.options.error in elements:
            flat[rng.randrange(len(flat))] = elements[self.options.error]
        else:
            length = len(flat) // 4
            # Most rows of an embedding have no gradient, and to spoil those would be no error.
            part = flat[max(0, int(flat.abs().argmax()) - rng.randrange(length)) :][:length]
            part.copy_(part.flip(0) if self.options.error == "garbage" else 0 * part)
        return wrong

    def linear(self, x, weight):
        return super().linear(self.strike("linear.x", x), self.strike("linear.weight", weight))

    def embedding(self, ids, weight):
        return super().embedding(ids, self.strike("embedding.weight", weight))

    def attention(self, q, k, v, segments=None):
        q, k, v = (self.strike(f"attention.{name}", t) for name, t in zip("qkv", (q, k, v), strict=True))
        return super().attention(q, k, v, segments)

    def rope(self, x, cos, sin):
        return super().rope(self.strike("rope.x", x), cos, sin)

    def swiglu(self, gate, up):
        return super().swiglu(self.strike("swiglu.gate", gate), self.strike("swiglu.up", up))

    def rms_norm(self, x, weight, eps):
        return super().rms_norm(self.strike("rms_norm.x", x), self.strike("rms_norm.weight", weight), eps)


@dataclass(frozen=True)
class _Strike:
    gradient: str = "linear.x"
    #: One element 1,000 times the largest, 1e18 or NaN; or up to a quarter of the tensor zeroed, or reversed.
    error: Literal["element", "huge", "nan", "zeros", "garbage"] = "garbage"
    step: int = 5
    call: int = 1


class Struck(_Counting):
    options = _Strike()

    def ops(self):
        return _StruckOps(self.options)


class _ShrunkHeadOps(TensorCoreOps):
    """Where a tensor core's own shrink is largest, the input gradient is 0.5% too small as well."""

    def token_matmul(self, a_TK, b_NK):
        return super().token_matmul(a_TK, b_NK) * (0.995 if a_TK.shape[1] > 10_000 else 1)


class ShrunkHead(EmulatedBackend):
    def ops(self):
        return _ShrunkHeadOps(TENSOR_CORES[self.options.chip], Counter())


class SaturatingPairsOps(CpuOps):
    """oneDNN's integer matmul without VNNI: `a` is made unsigned, and products are added in pairs, in 16 bits."""

    def scaled_matmul(self, a, a_scales, b, b_scales, dtype):
        a, b = (F.pad(t.float(), (0, t.shape[1] % 2)).double() for t in (a, b))
        pairs = zip((a + 128).split(2, 1), b.split(2, 1), strict=True)
        total = sum((left @ right.T).clamp(-(2**15), 2**15 - 1) for left, right in pairs) - 128 * b.sum(1)
        return (total * a_scales * b_scales.T).to(DTYPES[dtype])


@dataclass(frozen=True)
class _InExpertsOptions:
    fault: str = "backward_shrink"


class InExperts(CpuBackend):
    """A plugin from before `grouped_linear`, whose `linear` has a fault only for the experts: their width is 200."""

    options = _InExpertsOptions()

    def ops(self):
        faulty = Injection(self.options.fault).faulty_ops(CpuOps())

        def linear(ops, x, weight):
            return faulty.linear(x, weight) if {200, 400} & set(weight.shape) else CpuOps.linear(ops, x, weight)

        return type("InExpertsOps", (CpuOps,), {"linear": linear})()


def _backend(ops):
    return type(ops.__name__, (CpuBackend,), {"ops": lambda self: ops()})


StaleWeights, MaskIgnored, Overwriting, LastColumn = map(
    _backend, (StaleWeightsOps, MaskIgnoredOps, OverwritingOps, LastColumnOps)
)
SaturatingPairs = _backend(SaturatingPairsOps)
