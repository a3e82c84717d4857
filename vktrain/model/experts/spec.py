"""Qwen3-MoE as a model spec. The matrices of a layer's experts lie one below the other in one weight."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vktrain.config.limits import require_size
from vktrain.config.parse import Count, Whole, parse_as
from vktrain.config.schema import ModelConfig
from vktrain.errors import VktrainError
from vktrain.model.experts.blocks import expert_layer
from vktrain.model.llama.spec import Llama
from vktrain.model.llama.variants import Qwen3
from vktrain.model.spec import BlockSpec, ChannelSum, Invariant, WeightSpec

_FP32, _INT64 = 4, 8
_SIZES = {"experts": "num_experts", "experts_per_token": "num_experts_per_tok", "expert_ffn": "moe_intermediate_size"}
# What transformers assumes for keys that the file leaves out.
_DEFAULTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "num_key_value_heads": 4,
    "head_dim": None,
    "decoder_sparse_step": 1,
    "norm_topk_prob": False,
}


class Qwen3Moe(Qwen3):
    """Qwen3 in which each token goes through the few experts that a router picks for it, except in `dense_layers`."""

    family, model_type, architecture = "Qwen3-MoE", "qwen3_moe", "Qwen3MoeForCausalLM"

    @staticmethod
    def describes(config: ModelConfig) -> bool:
        return config.experts > 0

    def make_layer(self, index: int) -> BlockSpec:
        c, dense = self.config, super().make_layer(index)
        if index in c.dense_layers:
            return dense
        experts, module = range(c.experts), f"model.{dense.name}.mlp"

        def stack(like: str, rows: int, columns: int, *parts: str) -> WeightSpec:
            names = {f"{module}.experts.{expert}.{part}.weight": rows for expert in experts for part in parts}
            shape, std = (rows * len(names), columns), dense.weights[like].init_std
            active = rows * len(parts) * c.experts_per_token
            return WeightSpec(shape, names, std, None, (*names.values(),), active, f"{module}.experts.{like}_proj")

        weights = {key: weight for key, weight in dense.weights.items() if key not in ("gate_up", "down")} | {
            "router": WeightSpec((c.experts, c.width), {f"{module}.gate.weight": c.experts}, c.init_std),
            "experts_gate_up": stack("gate_up", c.expert_width, c.width, "gate_proj", "up_proj"),
            "experts_down": stack("down", c.width, c.expert_width, "down_proj"),
        }
        ops = {
            **dense.ops,
            "linear": [{"shape": weights[key].shape} for key in ("qkv", "router")],
            "swiglu": [{"size": c.expert_width}],
            **{op: [] for op in ("top_k", "router_softmax", "grouped_linear")},
        }
        return replace(
            dense,
            kind="expert layers",
            function=expert_layer,
            weights=weights,
            arguments=("x", "cos", "sin", "token_weights", "segments"),
            ops=ops,
            invariants=(*dense.invariants[:3], *self._expert_invariants()),
            linears=(),
        )

    def _expert_invariants(self) -> tuple[Invariant, ...]:
        width, hidden = self.config.width, self.config.expert_width

        def up(channels: Any) -> tuple[ChannelSum]:
            def of_rows(i: Tensor) -> Tensor:
                return torch.where(i // hidden % 2 == 1, channels(i), -1)

            return (ChannelSum("experts_gate_up", 0, of_rows),)

        readers = ChannelSum("experts_gate_up", 1), ChannelSum("router", 1)
        of_each = up(lambda i: i // (2 * hidden)), (ChannelSum("experts_down", 0, lambda i: i // width),)
        return (
            Invariant("ffn_norm, the router and the experts", (ChannelSum("ffn_norm"),), readers),
            Invariant("up and down", up(lambda i: i % hidden), (ChannelSum("experts_down", 1),)),
            Invariant("each expert's up and down", *of_each),
        )

    def saved_bytes(self, block: BlockSpec, itemsize: int) -> int:
        c, dense = self.config, super().saved_bytes(block, itemsize)
        if not block.is_routed:
            return dense
        # A pick keeps its token, four indices, and SwiGLU's four tensors with a fifth for the gate.
        pick = itemsize * (c.width + 5 * c.expert_width) + 4 * _INT64
        return dense - 4 * itemsize * c.ffn + c.experts_per_token * pick + 2 * _FP32 * c.experts

    def reference_elements(self, seq_len: int) -> tuple[int, int]:
        c, (saved, at_once) = self.config, super().reference_elements(seq_len)
        picks, dense = c.experts_per_token, c.ffn * bool(c.dense_layers)
        return (
            saved - 6 * c.ffn + max(6 * dense, picks * (c.width + 8 * c.expert_width) + 4 * c.experts),
            at_once - 2 * c.ffn + max(2 * dense, 2 * picks * (c.width + c.expert_width)),
        )

    @classmethod
    def from_hf_config(cls, content: Mapping[str, Any]) -> tuple[ModelConfig, int]:
        values = {**_DEFAULTS, **content}
        # transformers 5 writes this name, and reads both.
        values["num_experts"] = content.get("num_local_experts", values["num_experts"])
        sizes: dict[str, Any] = {ours: parse_as(Count, values[theirs], theirs) for ours, theirs in _SIZES.items()}
        for ours, theirs in _SIZES.items():
            require_size(theirs, sizes[ours], ours)
        # A sliding window is in every layer.
        config, max_length = super().from_hf_config(values | {"max_window_layers": 0, "layer_types": None})
        step = parse_as(Count, values["decoder_sparse_step"], "decoder_sparse_step")
        listed = parse_as(tuple[Whole, ...], values.get("mlp_only_layers"), "mlp_only_layers")
        dense = tuple(layer for layer in range(config.layers) if layer in listed or (layer + 1) % step)
        if len(dense) == config.layers:
            raise VktrainError("no layer has experts, by mlp_only_layers and decoder_sparse_step.")
        normalize = parse_as(bool, values["norm_topk_prob"], "norm_topk_prob")
        return replace(config, **sizes, dense_layers=dense, normalize_gates=normalize), max_length

    def to_hf_config(self, max_length: int) -> dict[str, Any]:
        c = self.config
        return Llama.to_hf_config(self, max_length) | {
            "use_sliding_window": c.sliding_window is not None,
            "sliding_window": c.sliding_window,
            "num_experts": c.experts,
            "num_experts_per_tok": c.experts_per_token,
            "moe_intermediate_size": c.expert_width,
            "norm_topk_prob": c.normalize_gates,
            "decoder_sparse_step": 1,
            "mlp_only_layers": list(c.dense_layers),
        }
