"""Llama's blocks, each a pure function of its weights and inputs.

Weights and the residual stream are FP32. Matmuls, and the ops between them, run in `dtype`.
Shapes: B batch, T time, C width, H query heads, K key-value heads, D head size, F feed-forward width.
"""

from torch import Tensor

from vktrain.model.spec import ComputeContext, Weights


def embedding(ctx: ComputeContext, weights: Weights, ids_BT: Tensor) -> Tensor:
    return ctx.ops.embedding(ids_BT, weights["weight"])


def layer(
    ctx: ComputeContext,
    weights: Weights,
    x_BTC: Tensor,
    cos_TD: Tensor,
    sin_TD: Tensor,
    segments_BT: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    x_BTC = x_BTC + self_attention(ctx, weights, x_BTC, cos_TD, sin_TD, segments_BT, window)
    h_BTC = ctx.ops.rms_norm(x_BTC, weights["ffn_norm"], ctx.config.norm_eps).to(ctx.dtype)
    gate_BTF, up_BTF = ctx.linear(h_BTC, weights, "gate_up").chunk(2, dim=-1)
    return x_BTC + ctx.swiglu_linear(gate_BTF, up_BTF, weights, "down")


def self_attention(
    ctx: ComputeContext,
    weights: Weights,
    x_BTC: Tensor,
    cos_TD: Tensor,
    sin_TD: Tensor,
    segments_BT: Tensor | None,
    window: int | None,
) -> Tensor:
    """What a layer's first half adds to the residual stream."""
    ops, config, dtype = ctx.ops, ctx.config, ctx.dtype
    h_BTC = ops.rms_norm(x_BTC, weights["attention_norm"], config.norm_eps).to(dtype)
    qkv = ctx.linear(h_BTC, weights, "qkv")
    if config.qkv_bias:
        qkv = ops.add_bias(qkv, weights["qkv_bias"].to(dtype))
    qkv = qkv.unflatten(-1, (-1, config.head_dim))
    heads = (config.heads, config.kv_heads, config.kv_heads)
    q_BHTD, k_BKTD, v_BKTD = (part.transpose(1, 2) for part in qkv.split(heads, dim=2))
    if config.qk_norm:
        q_BHTD = ops.rms_norm(q_BHTD, weights["q_norm"].to(dtype), config.norm_eps)
        k_BKTD = ops.rms_norm(k_BKTD, weights["k_norm"].to(dtype), config.norm_eps)
    cos_TD, sin_TD = cos_TD.to(dtype), sin_TD.to(dtype)
    q_BHTD, k_BKTD = ops.rope(q_BHTD, cos_TD, sin_TD), ops.rope(k_BKTD, cos_TD, sin_TD)
    if window is None:
        mixed_BHTD = ops.attention(q_BHTD, k_BKTD, v_BKTD, *([] if segments_BT is None else [segments_BT]))
    else:
        mixed_BHTD = ops.sliding_window_attention(q_BHTD, k_BKTD, v_BKTD, segments_BT, window)
    return ctx.linear(mixed_BHTD.transpose(1, 2).flatten(2), weights, "out")


def sliding_window_layer(
    ctx: ComputeContext,
    weights: Weights,
    x_BTC: Tensor,
    cos_TD: Tensor,
    sin_TD: Tensor,
    segments_BT: Tensor | None = None,
) -> Tensor:
    return layer(ctx, weights, x_BTC, cos_TD, sin_TD, segments_BT, ctx.config.sliding_window)


def head(ctx: ComputeContext, weights: Weights, x_BTC: Tensor, targets_BT: Tensor | None = None) -> Tensor:
    """Each target's log-probability, or the logits if there are no targets."""
    h_BTC = ctx.ops.rms_norm(x_BTC, weights["norm"], ctx.config.norm_eps).to(ctx.dtype)
    weight_VC = weights["weight"].to(ctx.dtype)
    if targets_BT is None:
        return ctx.ops.linear(h_BTC, weight_VC)
    return ctx.ops.linear_logprobs(h_BTC, weight_VC, targets_BT)
