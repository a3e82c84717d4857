"""The trainers that benchmarks/peers.py times. Each peer is written as its users write it."""

import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vktrain.config.schema import Config, ModelConfig
from vktrain.data.corpus import load_corpus
from vktrain.model.families import model_spec
from vktrain.train.build import Plan

#: Trains some steps, and returns tokens per second.
Timed = Callable[[int], float]


def llama(config: Config, kind: str) -> tuple[nn.Module, Callable[[nn.Module, Tensor], Tensor]]:
    import transformers

    shape = config.model
    experts = {
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.experts_per_token,
        "moe_intermediate_size": shape.expert_width,
        "mlp_only_layers": list(shape.dense_layers),
        "norm_topk_prob": shape.normalize_gates,
        # It is spared the balancing loss.
        "experts_implementation": "eager" if kind.endswith("loop") else "grouped_mm",
    }
    family = "Qwen3Moe" if shape.experts else "Llama"
    llama_config = getattr(transformers, f"{family}Config")(
        **experts if shape.experts else {},
        vocab_size=shape.vocab_size,
        hidden_size=shape.width,
        intermediate_size=shape.ffn,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        tie_word_embeddings=shape.tied,
        use_cache=False,
        attn_implementation="sdpa",
    )

    def loss(model: nn.Module, windows_BW: Tensor) -> Tensor:
        ids_BT = windows_BW[:, :-1].contiguous()
        return model(input_ids=ids_BT, labels=ids_BT).loss

    return getattr(transformers, f"{family}ForCausalLM")(llama_config), loss


class PlainLayer(nn.Module):
    def __init__(self, shape: ModelConfig) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        self.norm1, self.norm2 = nn.RMSNorm(width, shape.norm_eps), nn.RMSNorm(width, shape.norm_eps)
        self.qkv = nn.Linear(width, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, bias=False)
        self.out = nn.Linear(shape.heads * shape.head_dim, width, bias=False)
        self.gate_up, self.down = nn.Linear(width, 2 * shape.ffn, bias=False), nn.Linear(shape.ffn, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(t: Tensor) -> Tensor:
            first, second = t.chunk(2, dim=-1)
            return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).type_as(t)

        shape = self.shape
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, shape.head_dim)).transpose(1, 2)
        q, k, v = heads.split((shape.heads, shape.kv_heads, shape.kv_heads), dim=1)
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Plain(nn.Module):
    """The same decoder as one would write it for oneself, with the loss inside so that it is compiled too."""

    def __init__(self, shape: ModelConfig, seq_len: int) -> None:
        super().__init__()
        # Made in `forward`, the tables would be fused into every layer, and computed again for each head and window.
        frequencies = shape.rope_theta ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        angles = torch.outer(torch.arange(seq_len), frequencies)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.embedding, self.norm = nn.Embedding(shape.vocab_size, shape.width), nn.RMSNorm(shape.width, shape.norm_eps)
        self.layers = nn.ModuleList(PlainLayer(shape) for _ in range(shape.layers))
        self.head = nn.Linear(shape.width, shape.vocab_size, bias=False)
        if shape.tied:
            self.head.weight = self.embedding.weight
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=shape.init_std)

    def forward(self, windows_BW: Tensor) -> Tensor:
        x = self.embedding(windows_BW[:, :-1])
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), windows_BW[:, 1:].flatten())


def plain(config: Config) -> tuple[nn.Module, Callable[[nn.Module, Tensor], Tensor]]:
    return Plain(config.model, config.seq_len), lambda model, windows_BW: model(windows_BW)


def peer(kind: str, plan: Plan, bf16: bool, compiled: bool) -> Timed:
    config, device = plan.config, plan.backend.device
    with device:
        model, loss_of = plain(config) if kind == "plain" else llama(config, kind)
    settings = config.optimizer
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr / 10, (settings.beta1, settings.beta2), fused=True)
    forward: nn.Module = torch.compile(model) if compiled else model  # type: ignore[assignment]
    corpus = load_corpus(config.data, plan.tokenizer, config.seq_len)
    batches = map(corpus.batches(config.seed, config.seq_len, config.batch_size), range(1, 10**9))
    rows = config.micro_batch_size or config.batch_size

    def step() -> None:
        windows_BW = torch.from_numpy(next(batches).windows_BW)
        windows_BW = (windows_BW.pin_memory() if device.type == "cuda" else windows_BW).to(device, non_blocking=True)
        for micro_BW in windows_BW.split(rows):
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = loss_of(forward, micro_BW) * (len(micro_BW) / len(windows_BW))
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return _timed(step, config, device)


def matmuls_alone(config: Config, device: torch.device, dtype: torch.dtype) -> Timed:
    """Times only the three matmuls of each linear: a bound that no trainer on this machine's BLAS can pass."""
    spec = model_spec(config.model)
    shapes = [w.shape for block in (*spec.layers, spec.head) for w in block.weights.values() if len(w.shape) == 2]
    widths = {width for shape in shapes for width in shape}
    passes = math.ceil(config.batch_size / (config.micro_batch_size or config.batch_size))
    rows = {width: torch.randn(config.tokens_per_step // passes, width, dtype=dtype, device=device) for width in widths}
    weights = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]

    def step() -> None:
        for weight in weights * passes:
            gradient, x = (rows[width] for width in weight.shape)
            _ = x @ weight.T, gradient @ weight, gradient.T @ x

    return _timed(step, config, device)


def _timed(step: Callable[[], None], config: Config, device: torch.device) -> Timed:
    def timed(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            step()
        torch.get_device_module(device).synchronize()
        return steps * config.tokens_per_step / (time.perf_counter() - began)

    return timed
