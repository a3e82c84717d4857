"""A layer whose feed-forward network is a mixture of experts. No token is dropped, and no shape depends on the routing.

The balancing loss of a layer is that of each sequence: E * sum(f * P), where f is each expert's share of the sequence's
picks and P its mean probability. Each token adds its own term of P, with the weight that it has in the loss. So the
gradient does not depend on which sequences share a rank or a micro-batch.

Shapes: B batch, T time, C width, E experts, K experts of a token, F an expert's width, N = B * T * K picks.
"""

from typing import Any

import torch
from torch import Tensor

from vktrain.model.llama.blocks import self_attention
from vktrain.model.spec import ComputeContext, Weights


def expert_layer(
    ctx: ComputeContext,
    weights: Weights,
    x_BTC: Tensor,
    cos_TD: Tensor,
    sin_TD: Tensor,
    token_weights_BT: Tensor,
    segments_BT: Tensor | None = None,
) -> Tensor:
    ops, config, dtype = ctx.ops, ctx.config, ctx.dtype
    x_BTC = x_BTC + self_attention(ctx, weights, x_BTC, cos_TD, sin_TD, segments_BT, config.sliding_window)
    h_BTC = ops.rms_norm(x_BTC, weights["ffn_norm"], config.norm_eps).to(dtype)

    logits_BTE = ops.linear(h_BTC, weights["router"].to(dtype))
    (experts_BTK, (order_N, places_N, ends_E, picks_BE)), count = ctx.route(logits_BTE.detach()), logits_BTE.shape[-1]
    shares_B1E = picks_BE[:, None].to(x_BTC.dtype) / experts_BTK.shape[1:].numel()
    balancing_BTE = config.balancing_weight * count * token_weights_BT[..., None] * shares_B1E
    gates_BTK = ops.router_softmax(logits_BTE.to(x_BTC.dtype), balancing_BTE).gather(2, experts_BTK)
    if config.normalize_gates:
        gates_BTK = gates_BTK / gates_BTK.sum(2, keepdim=True)

    indices = order_N // config.experts_per_token, places_N.view(-1, config.experts_per_token)

    def by_expert(x: Tensor, key: str) -> Tensor:
        return ops.grouped_linear(x, weights[key].to(dtype).unflatten(0, (count, -1)), ends_E)

    gate_NF, up_NF = by_expert(_Dispatch.apply(h_BTC.flatten(0, 1), *indices), "experts_gate_up").chunk(2, dim=-1)
    # The gates come before the last matmul, whose results then need not be kept.
    hidden_NF = ops.swiglu(gate_NF[None], up_NF[None])[0] * gates_BTK.flatten().index_select(0, order_N)[:, None]
    return x_BTC + _Combine.apply(by_expert(hidden_NF.to(dtype), "experts_down"), *indices).view_as(x_BTC)


def _sum_by_token(rows_NC: Tensor, places_TK: Tensor) -> Tensor:
    wide = torch.promote_types(rows_NC.dtype, torch.float32)
    return rows_NC.index_select(0, places_TK.flatten()).unflatten(0, places_TK.shape).sum(1, dtype=wide)


class _Dispatch(torch.autograd.Function):
    """Each pick's token. Autograd would add the gradients with atomics, in an order that varies."""

    @staticmethod
    def forward(ctx: Any, x_TC: Tensor, tokens_N: Tensor, places_TK: Tensor) -> Tensor:
        ctx.save_for_backward(places_TK)
        return x_TC.index_select(0, tokens_N)

    @staticmethod
    def backward(ctx: Any, dy_NC: Tensor) -> tuple[Tensor, None, None]:
        return _sum_by_token(dy_NC, *ctx.saved_tensors).to(dy_NC.dtype), None, None


class _Combine(torch.autograd.Function):
    """The sum of each token's picks, which is the transpose of `_Dispatch`."""

    @staticmethod
    def forward(ctx: Any, y_NC: Tensor, tokens_N: Tensor, places_TK: Tensor) -> Tensor:
        ctx.save_for_backward(tokens_N)
        ctx.dtype = y_NC.dtype
        return _sum_by_token(y_NC, places_TK)

    @staticmethod
    def backward(ctx: Any, dy_TC: Tensor) -> tuple[Tensor, None, None]:
        return dy_TC.to(ctx.dtype).index_select(0, *ctx.saved_tensors), None, None
