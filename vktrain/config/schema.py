"""Every setting of a run, with its type and default."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast, get_args

from vktrain.config.limits import require_size, require_sizes
from vktrain.config.parse import Bounds, Count, NonNegative, Positive, Share, Whole
from vktrain.errors import VktrainError
from vktrain.io.credentials import hide_credentials, require_distinct

Precision = Literal["bf16", "fp16", "fp32"]
#: The recipes, in which the layers' linears are quantized to 8 bits.
RecipeName = Literal["fp8", "fp8_rowwise", "mxfp8", "int8"]
Beta = Annotated[float, Bounds(0, 1 - 1e-9, "a number from 0 to below 1")]
Stretch = Annotated[float, Bounds(1, 1e9, "a number from 1 to 1e9")]
RopeConstant = Annotated[float, Bounds(1e-9, 1e9, "a number from 1e-9 to 1e9")]

#: The keys of `ModelConfig` that each kind of RoPE scaling reads.
ROPE_SCALINGS = {
    "linear": ("rope_factor",),
    "llama3": ("rope_factor", "rope_original_length", "rope_low_freq_factor", "rope_high_freq_factor"),
    "yarn": (
        "rope_factor",
        "rope_original_length",
        "rope_beta_fast",
        "rope_beta_slow",
        "rope_truncate",
        "rope_attention_factor",
    ),
}


@dataclass(frozen=True)
class ModelConfig:
    layers: Count = 4
    width: Count = 128
    heads: Count = 4
    kv_heads: Count = 2
    head_size: Count | None = None
    ffn: Count = 384
    vocab_size: Count = 256
    qk_norm: bool = False
    tied: bool = True
    rope_theta: Positive = 10_000.0
    norm_eps: Positive = 1e-5
    init_std: Positive = 0.02
    init: str | None = None
    init_revision: str | None = None
    init_sha256: str | None = None
    mask_documents: bool = False
    end_of_document: Whole | None = None
    qkv_bias: bool = False
    #: How many keys a query sees, its own included.
    sliding_window: Count | None = None
    full_attention_layers: tuple[Whole, ...] = ()
    rope_scaling: Literal["linear", "llama3", "yarn"] | None = None
    rope_factor: Stretch | None = None
    rope_original_length: Count | None = None
    rope_low_freq_factor: RopeConstant = 1.0
    rope_high_freq_factor: RopeConstant = 4.0
    rope_beta_fast: RopeConstant = 32.0
    rope_beta_slow: RopeConstant = 1.0
    rope_truncate: bool = True
    rope_attention_factor: RopeConstant | None = None
    experts: Whole = 0
    experts_per_token: Count = 2
    expert_ffn: Count | None = None
    dense_layers: tuple[Whole, ...] = ()
    normalize_gates: bool = True
    balancing_weight: NonNegative = 0.001

    def __post_init__(self) -> None:
        require_sizes(self, "model.")
        if self.heads % self.kv_heads:
            raise VktrainError(f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads}).")
        if self.head_size is None and self.width % self.heads:
            raise VktrainError(
                f"model.width ({self.width}) is no multiple of model.heads ({self.heads}). Set model.head_size."
            )
        if self.head_dim % 2:
            raise VktrainError(f"RoPE needs an even model.head_size, not {self.head_dim}.")
        if self.qkv_bias and self.qk_norm:
            raise VktrainError("no model family has both model.qkv_bias (Qwen2) and model.qk_norm (Qwen3).")
        if self.full_attention_layers and not self.sliding_window:
            raise VktrainError("model.full_attention_layers are exceptions to model.sliding_window, which is not set.")
        if max(self.full_attention_layers, default=0) >= self.layers:
            raise VktrainError(f"model.full_attention_layers must be from 0 to {self.layers - 1}, the last layer.")
        self._require_rope_scaling()
        self._require_experts()

    def _require_experts(self) -> None:
        if not self.experts:
            if self.expert_ffn or self.dense_layers or self.experts_per_token != ModelConfig.experts_per_token:
                raise VktrainError("model.experts_per_token, expert_ffn and dense_layers need model.experts.")
            return
        if self.experts_per_token > self.experts:
            raise VktrainError(
                f"model.experts_per_token ({self.experts_per_token}) exceeds model.experts ({self.experts})."
            )
        if max(self.dense_layers, default=0) >= self.layers or len(set(self.dense_layers)) == self.layers:
            raise VktrainError(f"model.dense_layers must be some, and not all, of the layers 0 to {self.layers - 1}.")
        if self.qkv_bias or self.full_attention_layers:
            raise VktrainError("Qwen3-MoE has neither model.qkv_bias nor model.full_attention_layers.")
        # It is the only family with experts, and always has these norms.
        object.__setattr__(self, "qk_norm", True)

    @property
    def expert_width(self) -> int:
        """By default, a token's experts are together as wide as a dense layer."""
        return self.expert_ffn or max(1, self.ffn // self.experts_per_token)

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window, if it has one."""
        full = set(self.full_attention_layers)
        return [None if layer in full else self.sliding_window for layer in range(self.layers)]

    def _require_rope_scaling(self) -> None:
        kind, own = self.rope_scaling, ROPE_SCALINGS.get(self.rope_scaling or "", ())
        for key in dict.fromkeys(key for keys in ROPE_SCALINGS.values() for key in keys):
            if key not in own and getattr(self, key) != getattr(ModelConfig, key):
                raise VktrainError(f"model.{key} does nothing with model.rope_scaling={kind or 'null'}.")
            if key in own and getattr(self, key) is None and key != "rope_attention_factor":
                raise VktrainError(f"model.rope_scaling={kind} needs model.{key}.")
        if self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise VktrainError("model.rope_high_freq_factor must be above model.rope_low_freq_factor.")
        if self.rope_beta_fast < self.rope_beta_slow:
            raise VktrainError("model.rope_beta_fast must be at least model.rope_beta_slow.")
        if kind == "yarn" and self.rope_theta <= 1:
            raise VktrainError("model.rope_scaling=yarn needs a model.rope_theta above 1.")


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = ()
    eval: tuple[str, ...] = ()
    weights: tuple[Positive, ...] = ()
    tokenizer: str = "auto"
    text_field: str | None = None
    on_bad: Literal["error", "skip"] = "error"
    eval_windows: Count = 256
    cache: str | None = None
    max_tokens: tuple[Literal["auto", "all"] | Count, ...] = ()
    workers: Count | None = None

    def __post_init__(self) -> None:
        require_sizes(self, "data.")
        for limit in self.max_tokens:
            require_size("data.max_tokens", limit if isinstance(limit, int) else 0)
        for name in ("train", "eval"):
            object.__setattr__(self, name, tuple(map(hide_credentials, getattr(self, name))))
        require_distinct([*self.train, *self.eval])


@dataclass(frozen=True)
class OptimizerConfig:
    lr: Positive = 1e-3
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    clip: Positive | None = 1.0
    warmup_steps: Whole | None = None
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    decay_steps: Whole | None = None
    final_lr_share: Share = 0.1
    name: Literal["adamw", "muon"] = "adamw"
    momentum: Beta = 0.95
    muon_lr_factor: Positive = 20.0

    def __post_init__(self) -> None:
        for key in ("momentum", "muon_lr_factor"):
            if self.name != "muon" and getattr(self, key) != getattr(OptimizerConfig, key):
                raise VktrainError(f"optimizer.{key} is Muon's, and AdamW would ignore it. Add optimizer=muon.")


@dataclass(frozen=True)
class EngineConfig:
    name: Literal["ddp", "fsdp", "zero1", "zero2", "zero3", "accelerate"] = "ddp"
    keep_gathered: Literal["auto"] | bool = "auto"
    reduce_once: Literal["auto"] | bool = "auto"
    shard_ranks: Literal["auto"] | Count = "auto"

    def __post_init__(self) -> None:
        for key in ("keep_gathered", "reduce_once", "shard_ranks"):
            if self.name != "fsdp" and getattr(self, key) != "auto":
                raise VktrainError(f"engine.{key} is FSDP's, and {self.name} would ignore it. Add engine=fsdp.")

    def shard_size(self, ranks: int) -> int:
        """How many of a launch's ranks share one copy of the weights."""
        if self.shard_ranks != "auto" and ranks % self.shard_ranks:
            raise VktrainError(f"engine.shard_ranks ({self.shard_ranks}) must divide the number of ranks ({ranks}).")
        return ranks if self.shard_ranks == "auto" else self.shard_ranks

    @property
    def shards_weights(self) -> bool:
        """Whether no device is meant to hold the whole model."""
        return self.name in ("fsdp", "zero3")


@dataclass(frozen=True)
class ShadowConfig:
    mode: Literal["off", "step", "twin"] = "off"
    every: Count | None = None
    budget: Annotated[float, Bounds(1e-6, 1, "a share above 0, such as 0.05")] = 0.05
    device: str = "auto"
    paged: Literal["auto"] | bool = "auto"
    twin_steps: Count | None = None
    on_fail: Literal["warn", "stop"] = "warn"


@dataclass(frozen=True)
class CheckpointConfig:
    every: Count = 1000
    keep: Count = 2
    keep_every: Count | None = None


@dataclass(frozen=True)
class EvalConfig:
    every: Count | None = 1000


@dataclass(frozen=True)
class TrackConfig:
    #: The W&B project.
    wandb: str | None = None
    tensorboard: bool = False


@dataclass(frozen=True)
class Config:
    """docs/configuration.md describes each key."""

    out: str | None = None
    branch_from: str | None = None
    seed: Whole = 0
    steps: Count = 300
    stop_at: Count | None = None
    seq_len: Count = 128
    batch_size: Count = 16
    micro_batch_size: Count | None = None
    backend: str = "auto"
    precision: Literal["auto"] | Precision | RecipeName = "auto"
    base_precision: Literal["auto"] | Precision = "auto"
    compile: Literal["auto"] | bool = "auto"
    deterministic: Literal["auto"] | bool = "auto"
    exact: bool = False
    activation_checkpointing: Literal["auto"] | bool | Whole = "auto"
    timeout: Positive = 1800.0
    fault: str | None = None
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    engine: EngineConfig = EngineConfig()
    shadow: ShadowConfig = ShadowConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    track: TrackConfig = TrackConfig()

    def __post_init__(self) -> None:
        require_sizes(self)
        for section in ("optimizer", "engine", "shadow", "checkpoint", "eval"):
            require_sizes(getattr(self, section), f"{section}.")
        require_size("batch_size x seq_len", self.tokens_per_step, "tokens_per_step")
        if (self.optimizer.decay_steps or 0) > self.steps:
            raise VktrainError(f"optimizer.decay_steps ({self.optimizer.decay_steps}) exceeds steps ({self.steps}).")

    @property
    def recipe(self) -> RecipeName | None:
        """The recipe of the layers' linears, if they are quantized."""
        return cast(RecipeName, self.precision) if self.precision in get_args(RecipeName) else None

    @property
    def float_precision(self) -> Precision:
        """The precision of all that is not quantized, once `auto` is resolved."""
        return cast(Precision, self.base_precision if self.recipe else self.precision)

    @property
    def recomputed_layers(self) -> int:
        """How many layers, from the first on, run again in the backward pass. None do until `auto` is resolved."""
        asked = self.activation_checkpointing
        return 0 if asked == "auto" else self.model.layers if asked is True else min(asked, self.model.layers)

    @property
    def last_step(self) -> int:
        return min(self.stop_at or self.steps, self.steps)

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len


def flatten(config: Any, prefix: str = "", separator: str = ".") -> dict[str, Any]:
    """The values of a config, or of nested dicts, by their joined keys."""
    flat: dict[str, Any] = {}
    for name, value in (config if isinstance(config, dict) else vars(config)).items():
        is_section = isinstance(value, dict) or dataclasses.is_dataclass(value)
        flat |= flatten(value, prefix + name + separator, separator) if is_section else {prefix + name: value}
    return flat
