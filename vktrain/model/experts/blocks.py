"""A layer whose feed-forward network is a mixture of experts. No token is dropped, and no shape depends on the routing.

The balancing loss of a layer is that of each sequence: E * sum(f * P), where f is each expert's share of the sequence's
picks and P its mean probability. Each token adds its own term of P, with the weight that it has in the loss. So the
gradient does not depend on which sequences share a rank or a micro-batch.

Shapes: B batch, T time, C width, E experts, K experts of a token, F an expert's width, N = B * T * K picks.
"""

from torch import Tensor

from vktrain.model.llama.blocks import self_attention
from vktrain.model.routing import Router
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

    router, logits_BTE = ctx.router or Router(), ops.linear(h_BTC, weights["router"].to(dtype))
    experts_BTK, count = router(ops, logits_BTE.detach(), config.experts_per_token), logits_BTE.shape[-1]
    order_N, places_N, ends_E, picks_BE = router.sort(experts_BTK, count)
    shares_B1E = picks_BE[:, None].to(x_BTC.dtype) / experts_BTK.shape[1:].numel()
    balancing_BTE = config.balancing_weight * count * token_weights_BT[..., None] * shares_B1E
    probabilities_BTE = ops.router_softmax(logits_BTE.to(x_BTC.dtype), balancing_BTE)
    gates_N = router.gates(probabilities_BTE, experts_BTK, order_N, config.normalize_gates)

    indices = order_N // config.experts_per_token, places_N.view(-1, config.experts_per_token)

    def by_expert(x: Tensor, key: str) -> Tensor:
        return ops.grouped_linear(x, weights[key].to(dtype).unflatten(0, (count, -1)), ends_E)

    gate_NF, up_NF = by_expert(router.dispatch(h_BTC.flatten(0, 1), *indices), "experts_gate_up").chunk(2, dim=-1)
    # The gates come before the last matmul, whose results then need not be kept.
    hidden_NF = ops.swiglu(gate_NF[None], up_NF[None])[0] * gates_N[:, None]
    return x_BTC + router.combine(by_expert(hidden_NF.to(dtype), "experts_down"), *indices).view_as(x_BTC)
