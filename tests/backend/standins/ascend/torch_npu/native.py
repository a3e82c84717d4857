"""PyTorch's own ops, where an Ascend chip is documented to do something else."""

from functools import partial

import torch

from torch_npu import npu

#: The copies that were asked not to block, and did, because their host memory was not pinned.
stalls = []


def _with_hf32(matmul):
    def kernel(*operands):
        if npu.matmul.allow_hf32 and operands[0].dtype == torch.float32:
            operands = [(t.view(torch.int32) + 0x800 & -0x1000).view(torch.float32) for t in operands]
        # Widened, because 16-bit matmuls are slow on most processors.
        return matmul(*(t.float() for t in operands)).to(operands[0].dtype)

    return kernel


def _fused_adamw(*arguments, grad_scale=None, found_inf=None, **keywords):
    return torch.ops.aten._fused_adamw_(*arguments, **keywords)


def pin_memory(tensor):
    copy = tensor.clone()
    npu.pinned[copy.data_ptr()] = copy
    return copy


def _copy_from(source, target, non_blocking=False):
    if non_blocking and target.data_ptr() in npu.pinned:
        npu.queued.append(partial(target.fill_(-1).copy_, source.clone()))
        return target
    if non_blocking and source.data_ptr() not in npu.pinned:
        stalls.append(source.shape)
    return target.copy_(source)


KERNELS = {
    "mm": _with_hf32(torch.mm),
    "bmm": _with_hf32(torch.bmm),
    "_fused_adamw_": _fused_adamw,
    "_copy_from": _copy_from,
}
