"""Llama as a model spec. Its config's options also make it every family in variants.py."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vktrain.config.schema import ModelConfig
from vktrain.errors import VktrainError
from vktrain.model.llama import blocks, huggingface, rope
from vktrain.model.spec import BlockSpec, ChannelSum, Invariant, ModelSpec, OutputSum, WeightSpec

_FP32 = 4
# Shorter than each of the sequences on which `verify` samples an op, and no multiple of a tile.
_SHORT_WINDOW = 45


class Llama(ModelSpec):
    """Pre-norm layers of grouped-query attention with RoPE, and a SwiGLU feed-forward network."""

    family, model_type, architecture = "Llama", "llama", "LlamaForCausalLM"

    @staticmethod
    def describes(config: ModelConfig) -> bool:
        return True

    def make_blocks(self) -> list[BlockSpec]:
        c = self.config
        table = WeightSpec((c.vocab_size, c.width), {"model.embed_tokens.weight": c.vocab_size}, c.init_std)
        head = {
            "norm": WeightSpec((c.width,), {"model.norm.weight": c.width}),
            "weight": replace(
                table, hf_rows={"lm_head.weight": c.vocab_size}, tied_to="embedding.weight" if c.tied else None
            ),
        }
        embedding_ops = {"embedding": [{"width": c.width}]}
        head_ops: dict[str, list[dict[str, Any]]] = {
            "rms_norm": [{"size": c.width, "eps": c.norm_eps, "in_fp32": True}],
            "token_logprobs": [{}],
            "linear_logprobs": [{"width": c.width}],
        }
        # A table's gradient is that of the rows that were looked up, and that of the head if they are tied.
        looked_up, columns = OutputSum("embedding"), ChannelSum("weight", 1)
        first = () if c.tied else (Invariant("the tokens and weight", (looked_up,), (columns,)),)
        invariants = (Invariant("norm and weight", (ChannelSum("norm"), *[looked_up] * c.tied), (columns,)),)
        embedding = BlockSpec(
            "embedding", "embedding", "embedding", blocks.embedding, {"weight": table}, ("ids",), embedding_ops
        )
        return [
            replace(embedding, invariants=first),
            *map(self.make_layer, range(c.layers)),
            BlockSpec("head", "head", "head", blocks.head, head, ("x", "targets"), head_ops, invariants=invariants),
        ]

    def make_layer(self, index: int) -> BlockSpec:
        c, name = self.config, f"layers.{index}"
        window = None if index in c.full_attention_layers else c.sliding_window
        queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
        # `out` and `down` add to the residual stream, whose variance should not grow with depth.
        residual_std = c.init_std / math.sqrt(2 * c.layers)

        def norm(size: int, module: str) -> WeightSpec:
            return WeightSpec((size,), {f"model.{name}.{module}.weight": size})

        def matrix(columns: int, std: float, module: str, **rows: int) -> WeightSpec:
            parts = {f"model.{name}.{module}.{part}.weight": count for part, count in rows.items()}
            return WeightSpec((sum(rows.values()), columns), parts, std, parts=tuple(rows.values()))

        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        biases = {f"model.{name}.self_attn.{part}.bias": count for part, count in projections.items()}
        weights = {
            "attention_norm": norm(c.width, "input_layernorm"),
            "qkv": matrix(c.width, c.init_std, "self_attn", **projections),
            **({"qkv_bias": WeightSpec((queries + 2 * keys,), biases, init_std=0.0)} if c.qkv_bias else {}),
            **{key: norm(c.head_dim, f"self_attn.{key}") for key in ("q_norm", "k_norm") if c.qk_norm},
            "out": matrix(queries, residual_std, "self_attn", o_proj=c.width),
            "ffn_norm": norm(c.width, "post_attention_layernorm"),
            "gate_up": matrix(c.width, c.init_std, "mlp", gate_proj=c.ffn, up_proj=c.ffn),
            "down": matrix(c.ffn, residual_std, "mlp", down_proj=c.width),
        }
        ops: dict[str, list[dict[str, Any]]] = {
            "linear": [{"shape": weights[key].shape} for key in ("qkv", "down")],
            "rms_norm": [
                {"size": c.width, "eps": c.norm_eps, "in_fp32": True},
                *([{"size": c.head_dim, "eps": c.norm_eps}] if c.qk_norm else []),
            ],
            "swiglu": [{"size": c.ffn}],
            "rope": [{"shape": (c.heads, c.head_dim)}],
            "attention": [{"q": (c.heads, c.head_dim), "kv": (c.kv_heads, c.head_dim)}],
        }
        if c.qkv_bias:
            ops["add_bias"] = [{"size": queries + 2 * keys}]
        arguments, tables = ("x", "cos", "sin", "segments"), ("cos", "sin")
        layer = BlockSpec(
            name, "layer", "layers", blocks.layer, weights, arguments, ops, tables, self.layer_invariants()
        )
        layer = replace(layer, linears=("qkv", "out", "gate_up", "down"))
        if window is None:
            return layer
        sizes = [ops["attention"][0] | {"window": size} for size in sorted({window, min(window, _SHORT_WINDOW)})]
        return replace(
            layer,
            kind="sliding-window layers",
            function=blocks.sliding_window_layer,
            ops=ops | {"sliding_window_attention": sizes},
            window=window,
        )

    def layer_invariants(self) -> tuple[Invariant, ...]:
        c = self.config
        size, queries, keys = c.head_dim, c.heads * c.head_dim, c.kv_heads * c.head_dim

        def by_key_head(i: Tensor) -> Tensor:
            """The channel of a key or a value that channel `i` of the queries meets."""
            return i // (queries // c.kv_heads) * size + i % size

        def by_pair(i: Tensor) -> Tensor:
            """RoPE mixes channels in pairs, which must be scaled together."""
            return i // size * (size // 2) + i % (size // 2)

        def rows(
            key: str, first: int, count: int, channels: Callable[[Tensor], Tensor] = lambda i: i
        ) -> tuple[ChannelSum, ...]:
            """Some rows of a matrix. A bias is scaled with its row, and so joins it."""

            def within(i: Tensor) -> Tensor:
                return torch.where((i >= first) & (i < first + count), channels(i - first), -1)

            return tuple(ChannelSum(name, 0, within) for name in (key, *["qkv_bias"] * (key == "qkv" and c.qkv_bias)))

        q, k = rows("qkv", 0, queries, lambda i: by_pair(by_key_head(i))), rows("qkv", queries, keys, by_pair)
        if c.qk_norm:
            q, k = (ChannelSum("q_norm", 0, by_pair),), (ChannelSum("k_norm", 0, by_pair),)
        return (
            _norm_before("attention_norm", "qkv"),
            Invariant("q and k", q, k, is_noisy=True),
            Invariant("v and out", rows("qkv", queries + keys, keys), (ChannelSum("out", 1, by_key_head),)),
            _norm_before("ffn_norm", "gate_up"),
            Invariant("up and down", rows("gate_up", c.ffn, c.ffn), (ChannelSum("down", 1),)),
        )

    def tables(self, length: int) -> dict[str, Tensor]:
        return rope.tables(self.config, length)

    def reference_tables(self, length: int) -> dict[str, Tensor]:
        return rope.reference_tables(self.config, length)

    def flops_per_token(self, seq_len: int) -> float:
        # Attention counts only the keys that a query may see.
        spans = [min(window or seq_len, seq_len) for window in self.config.windows]
        pairs = sum(span * (span + 1) // 2 + (seq_len - span) * span for span in spans)
        attention = 2 * self.config.heads * self.config.head_dim * pairs / seq_len
        return 6.0 * (sum(block.multiplied_size for block in (*self.layers, self.head)) + attention)

    def saved_bytes(self, block: BlockSpec, itemsize: int) -> int:
        c = self.config
        # A norm keeps its input and the normalised input in FP32, and the next matmul keeps the result.
        norm = (2 * _FP32 + itemsize) * c.width
        if block.role != "layer":
            return norm if block.role == "head" else 0
        queries_and_keys = (c.heads + c.kv_heads) * c.head_dim
        # The projection's result, the rotated queries and keys, and attention's result.
        attention = 3 * itemsize * queries_and_keys
        if c.qk_norm:
            # In FP32, the input of these norms is the projection's result itself.
            attention += (1 if itemsize == _FP32 else 2) * _FP32 * queries_and_keys
        # Gate, up, the activated gate, and their product.
        return 2 * norm + attention + 4 * itemsize * c.ffn

    def bytes_spared_by_compiling(self, layer: BlockSpec, itemsize: int) -> int:
        c = self.config
        normalised = 2 * _FP32 * c.width
        if c.qk_norm:
            normalised += (1 if itemsize == _FP32 else 2) * _FP32 * (c.heads + c.kv_heads) * c.head_dim
        # The norms' own tensors, and the activated gate.
        return 0 if layer.is_routed else normalised + itemsize * c.ffn

    def reference_elements(self, seq_len: int) -> tuple[int, int]:
        c = self.config
        # Under a window, the reference takes queries in pieces that see at most twice as many keys.
        keys = min(seq_len, max(2 * window if window else seq_len for window in c.windows))
        saved = 8 * c.width + 6 * c.ffn + c.heads * (6 * c.head_dim + 3 * keys)
        return saved, 2 * c.width + 2 * c.ffn + c.heads * (c.head_dim + keys)

    @classmethod
    def from_hf_config(cls, content: Mapping[str, Any]) -> tuple[ModelConfig, int]:
        return huggingface.read_config({"max_position_embeddings": 2048, **content})

    def to_hf_config(self, max_length: int) -> dict[str, Any]:
        if self.model_type == "llama" and (width := self.config.width) % (heads := self.config.heads):
            raise VktrainError(
                f"transformers has no Llama whose width ({width}) is no multiple of its heads ({heads})."
            )
        names = {"architectures": [self.architecture], "model_type": self.model_type}
        return names | huggingface.write_config(self.config, max_length)


def _norm_before(norm: str, linear: str) -> Invariant:
    return Invariant(f"{norm} and {linear}", (ChannelSum(norm),), (ChannelSum(linear, 1),))
