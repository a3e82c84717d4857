"""The fused ops. Each computes in FP32 and rounds once. What the documents rule out is an error."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

_NO_LIMIT = 2147483647


class _Kernel(torch.autograd.Function):
    """A kernel that reads and writes contiguous tensors. A dispatch mode sees only the copies that make them so."""

    @staticmethod
    def forward(ctx, formula, *tensors):
        ctx.formula = formula
        ctx.save_for_backward(*tensors)
        dense = [t.contiguous() for t in tensors]
        with _disable_current_modes():
            return formula(*(t.float() for t in dense)).to(tensors[0].dtype).contiguous().detach()

    @staticmethod
    def backward(ctx, gradient):
        gradient, *dense = (t.contiguous() for t in (gradient, *ctx.saved_tensors))
        with _disable_current_modes(), torch.enable_grad():
            leaves = [t.detach().requires_grad_() for t in dense]
            result = ctx.formula(*(t.float() for t in leaves)).to(gradient.dtype)
            return None, *(t.contiguous() for t in torch.autograd.grad(result, leaves, gradient))


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"torch_npu: {rule}")


def _require_floats(*tensors):
    _require(all(t.device.type == "npu" for t in tensors), "only npu tensors are supported")
    _require(len({t.dtype for t in tensors}) == 1, "the inputs must share a dtype")
    _require(tensors[0].dtype in (torch.float16, torch.bfloat16, torch.float32), "the dtype is not supported")


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=_NO_LIMIT, next_tockens=_NO_LIMIT, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0, gen_mask_parallel=True, sync=False, softmax_layout="",
):  # fmt: skip
    _require_floats(query, key, value)
    _require(input_layout in ("BNSD", "BSND"), "the stand-in has no other layout")
    unused = (pse, padding_mask, prefix, actual_seq_qlen, actual_seq_kvlen, keep_prob, pre_tockens, next_tockens)
    _require(unused == (None, None, None, None, None, 1.0, _NO_LIMIT, _NO_LIMIT), "the stand-in has no such option")

    def by_head(tensor):
        return tensor.transpose(1, 2) if input_layout == "BSND" else tensor

    (batch, heads, queries, size), (_, kv_heads, keys, key_size) = by_head(query).shape, by_head(key).shape
    _require(head_num == heads <= 256 and heads % kv_heads == 0, "head_num counts the query heads, up to 256")
    _require(size == key_size <= 768, "head_dim is up to 768, and equal for q and k")
    hidden = None if atten_mask is None else _hidden(atten_mask, sparse_mode, batch, heads, queries, keys)

    def formula(q, k, v):
        k, v = (by_head(t).repeat_interleave(heads // kv_heads, dim=1) for t in (k, v))
        scores = by_head(q) @ k.mT * scale
        return by_head((scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1) @ v)

    statistics = query.new_zeros(batch, heads, queries, 8, dtype=torch.float32)
    return _Kernel.apply(formula, query, key, value), statistics, statistics, query.new_empty(0), 0, 0, 0


def _hidden(mask, sparse_mode, batch, heads, queries, keys):
    _require(mask.device.type == "npu" and mask.dtype in (torch.bool, torch.uint8), "the mask is bool or uint8")
    if sparse_mode in (2, 3):
        # The kernel reads tiles of the pattern, so other contents give other results.
        _require(mask.shape == (2048, 2048), "the causal modes take a 2048 x 2048 mask")
        ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries if sparse_mode == 3 else 0)
        hidden = mask[1024][(1024 + ahead.clamp(-1024, 1023)).to(mask.device)].bool()
    else:
        _require(sparse_mode in (0, 1), "the stand-in has no other mode")
        _require(mask.shape[-2:] == (queries, keys), "the mask has the size of the scores")
        _require(mask.shape[:-2] in ((), (1, 1), (batch, 1), (batch, heads)), "the mask is SS, 11SS, B1SS or BNSS")
        hidden = mask.bool()
    _require(not hidden.all(-1).any(), "no row may be fully hidden")
    return hidden


def npu_rms_norm(self, gamma, epsilon=1e-06):
    _require_floats(self)
    _require_floats(gamma)
    _require(gamma.dtype in (self.dtype, torch.float32), "gamma has the input's dtype or FP32")
    _require(gamma.shape == self.shape[-1:], "the stand-in normalises the last dimension")

    def rstd(x):
        return (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()

    return _Kernel.apply(lambda x, gamma: x * rstd(x) * gamma, self, gamma), rstd(self.detach().float())


def npu_swiglu(self, dim=-1):
    _require_floats(self)
    _require(self.is_contiguous(), "the input must be contiguous")
    _require(self.shape[dim] % 2 == 0, "the dimension must be even")
    return _Kernel.apply(lambda x: torch.nn.functional.silu(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1], self)


def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    _require_floats(self, r1, r2)
    _require(self.ndim == r1.ndim == 4 and r1.shape == r2.shape, "all inputs are 4-D")
    batch, second, third, size = self.shape
    _require(r1.shape in ((1, 1, third, size), (1, second, 1, size)), "the tables are 11SD or 1S1D")
    heads = second if r1.shape == (1, 1, third, size) else third
    _require(size % 2 == 0 and size < 896, "D is even and below 896")
    _require((max(batch, heads) if rotary_mode == "half" else batch * heads) < 1000, "B and N are below 1000")

    def formula(x, cos, sin):
        if rotary_mode == "half":
            return x * cos + torch.cat((-x[..., size // 2 :], x[..., : size // 2]), dim=-1) * sin
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2) * sin

    return _Kernel.apply(formula, self, r1, r2)


@torch.no_grad()
def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    """It has no backward pass."""
    ((x,), (weight,)), ends = (x, weight), group_list.tolist()
    _require_floats(x, weight)
    _require(group_list.dtype == torch.int64 and len(ends) > 1, "group_list is int64, and has two groups or more")
    _require(split_item in (2, 3) and group_list_type == 0, "the stand-in has one result, and running totals")
    _require((group_type, weight.ndim) in ((0, 3), (2, 2)), "the weight is 3-D to cut m, and 2-D to cut k")
    _require(ends == sorted(ends) and ends[-1] == x.shape[group_type // 2], "the groups end where the axis does")
    spans = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    if group_type == 0:
        return [torch.cat([x[rows] @ matrix for rows, matrix in zip(spans, weight, strict=True)])]
    _require(x.T.is_contiguous(), "to cut k, x is transposed")
    return [torch.stack([x[:, rows] @ weight[rows] for rows in spans])]
