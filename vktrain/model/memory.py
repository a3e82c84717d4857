"""An estimate of the memory that a training step needs on each rank's device, by arithmetic alone.

It counts the default ops, eager or compiled. Fused kernels may keep less, and the shadow is not counted.
"""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from vktrain.backend import Ops
from vktrain.backend.quantization import MX_BLOCK
from vktrain.config.schema import Config
from vktrain.model.families import model_spec
from vktrain.model.spec import BlockSpec, ModelSpec

_FP32 = 4
_GATHERING = ("zero3", "fsdp")
# Enough for 8 billion parameters, and a fifth of an H100.
_MOST_QUANTIZED_BYTES = 16 << 30
MUON_ITERATIONS = 5
# A rank orthogonalizes this many elements at a time, or one matrix that has more.
_MUON_BATCH = 1 << 26


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one rank."""

    weights: int
    gradients: int
    optimizer: int
    #: What the forward pass keeps for the backward pass, with the 16-bit copies of weights.
    activations: int
    #: What comes and goes within a step: gathered blocks, gradients on their way, the backward pass's own tensors.
    buffers: int
    total: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", sum(vars(self).values()))


def estimate_memory(
    config: Config, ranks: int, rows: int, passes: int, logits_per_chunk: int = Ops.logits_per_chunk
) -> MemoryEstimate:
    """The memory for `passes` micro-batches of `rows` sequences on each rank. `config.precision` must be resolved."""
    model, engine, tokens = config.model, config.engine.name, rows * config.seq_len
    spec, size = model_spec(model), _itemsize(config)
    whole = _FP32 * spec.parameter_count
    share = -(-whole // ranks)
    state = optimizer_state_bytes(config)
    state_share = -(-state // ranks)
    shard = -(-whole // config.engine.shard_size(ranks))
    is_summed_whole = config.engine.reduce_once is True and passes > 1
    weights, gradients, optimizer = {
        "ddp": (whole, whole, state),
        "accelerate": (whole, whole, state),
        # These shard a second copy of the masters along with the state.
        "zero1": (whole, whole, share + state_share),
        "zero2": (whole, share, share + state_share),
        "zero3": (share, share, state_share),
        "fsdp": (shard, whole if is_summed_whole else shard, state_share),
    }[engine]

    # Sharded weights are gathered for the backward pass. Otherwise a layer keeps its 16-bit copies.
    cast = 0 if size == _FP32 else size
    copies = 0 if engine in _GATHERING else cast
    layers = [tokens * _saved_bytes(config, layer) + copies * layer.size for layer in spec.layers]
    logits = tokens * model.vocab_size
    in_chunks = logits > logits_per_chunk and not config.exact
    logit = _FP32 if config.exact else size
    head = tokens * spec.saved_bytes(spec.head, size) + (0 if in_chunks else logit * logits) + cast * spec.head.size
    recomputed = config.recomputed_layers
    kept = sum(_activation_bytes(config, rows)) + copies * sum(layer.size for layer in spec.layers[recomputed:])

    # A chunk's logits, their gradient, and as much again for what is upcast; and the weight's gradient.
    through_head = 3 * size * logits_per_chunk + _FP32 * spec.head.size if in_chunks else 2 * logit * logits
    # Going back through a layer takes about half of what the layer keeps, besides computing that again, for which a
    # later layer that was kept has made room.
    backward = max(through_head, max(layers) // 2 + (max(layers) if recomputed == len(layers) else 0))
    # The update takes the place of the activations.
    backward = max(backward, _muon_bytes(config, ranks) - kept - head)
    in_transit = _in_transit(config, spec, ranks, passes) + quantized_weight_bytes(config, ranks)
    return MemoryEstimate(weights, gradients, optimizer, kept + head, backward + in_transit)


def layers_kept_between_passes(config: Config, rows: int) -> int:
    """How many of the first layers FSDP leaves gathered from one backward pass to the next forward pass.

    Their weights take the place of the activations that the backward pass has freed, so the estimate stays as it is.
    """
    spec, size, saved = model_spec(config.model), _itemsize(config), _activation_bytes(config, rows)

    def raises_peak(count: int) -> bool:
        gathered = [size * layer.size * (index < count) for index, layer in enumerate(spec.layers)]
        return max(accumulate(weights - freed for weights, freed in zip(gathered[::-1], saved[::-1], strict=True))) > 0

    return bisect_left(range(1, len(saved) + 1), True, key=raises_peak)


def quantized_weight_bytes(config: Config, ranks: int) -> int:
    """What a rank keeps of the quantized weights during a step: each matrix whole, for both of its products.

    It is 0 if they are quantized at each use, which gives the same bits: where there is only one use, or where a
    sharded model is too large.
    """
    passes = math.ceil(config.batch_size / ranks / (config.micro_batch_size or config.batch_size))
    if not config.recipe or (passes == 1 and not config.recomputed_layers):
        return 0
    elements = sum(
        math.prod(layer.weights[key].shape) for layer in model_spec(config.model).layers for key in layer.linears
    )
    size = 2 * (elements + (_FP32 * elements // MX_BLOCK if config.recipe == "mxfp8" else 0))
    return 0 if config.engine.shards_weights and size > _MOST_QUANTIZED_BYTES else size


def optimizer_state_bytes(config: Config) -> int:
    """The optimizer's state on all ranks together: AdamW's two moments, or for a matrix of Muon's its one."""
    in_matrices = sum(count * math.prod(shape) for shape, count in muon_matrices(config).items())
    return _FP32 * (2 * model_spec(config.model).parameter_count - in_matrices)


def muon_matrices(config: Config) -> Counter[tuple[int, int]]:
    """How many matrices of each shape the optimizer orthogonalizes."""
    parameters = model_spec(config.model).layer_matrices.values() if config.optimizer.name == "muon" else ()
    return Counter(shape for shapes in parameters for shape in shapes)


def muon_dtype(config: Config) -> torch.dtype:
    """The dtype of Muon's iteration. FP16 has too little range for it, and a chip that trains in that may lack BF16."""
    return torch.float32 if config.float_precision in ("fp32", "fp16") else torch.bfloat16


def muon_flops(config: Config, ranks: int) -> float:
    """The matmul FLOPs of Muon's iterations in one step, on the rank that has the most."""
    shapes = ((*sorted(shape), count) for shape, count in muon_matrices(config).items())
    return MUON_ITERATIONS * sum(math.ceil(count / ranks) * (4.0 * m * m * n + 2 * m**3) for m, n, count in shapes)


def matrices_at_once(shape: tuple[int, int]) -> int:
    """How many matrices of this shape a rank orthogonalizes in one batch."""
    return max(1, _MUON_BATCH // math.prod(shape))


def recorded_bytes(config: Config, block: BlockSpec, rows: int) -> int:
    """What the shadow keeps of a block until it replays it: its input and result, their gradients, and its weights'."""
    gradients = block.size * (2 if config.recipe and block.linears else 1)
    activations = (4 if block.role == "layer" else 2) * rows * config.seq_len * config.model.width
    return _FP32 * (gradients + activations) + format_error_bytes(config, block, rows)


def format_error_bytes(config: Config, block: BlockSpec, rows: int) -> int:
    """What the shadow keeps of the errors of a block's quantized linears: one for each element of y and of dx."""
    widths = sum(sum(block.weights[key].shape) for key in block.linears) if config.recipe else 0
    return _itemsize(config) * rows * config.seq_len * widths


def _itemsize(config: Config) -> int:
    """The bytes of an element in the run's floating-point precision."""
    return _FP32 if config.float_precision == "fp32" else 2


def _activation_bytes(config: Config, rows: int) -> list[int]:
    """What each layer keeps of a micro-batch. One that is recomputed keeps only its input."""
    recomputed, tokens = config.recomputed_layers, rows * config.seq_len
    kept = [_saved_bytes(config, layer) for layer in model_spec(config.model).layers[recomputed:]]
    return [tokens * size for size in [_FP32 * config.model.width] * recomputed + kept]


def _saved_bytes(config: Config, layer: BlockSpec) -> int:
    """What a layer keeps of each token."""
    spec, size, is_compiled = model_spec(config.model), _itemsize(config), config.compile is True
    return spec.saved_bytes(layer, size) - is_compiled * spec.bytes_spared_by_compiling(layer, size)


def _muon_bytes(config: Config, ranks: int) -> int:
    """What Muon's update needs for its largest batch."""
    matrices = muon_matrices(config).items()
    sizes = (math.prod(shape) * min(matrices_at_once(shape), math.ceil(count / ranks)) for shape, count in matrices)
    # Two buffers of the exchange, the batch, two iterates and two squares. Under ZeRO-1 and -2, one rank may hold all
    # the matrices of a round.
    copies = 6 + (ranks if config.engine.name in ("zero1", "zero2") else 1)
    return copies * muon_dtype(config).itemsize * max(sizes, default=0)


def _in_transit(config: Config, spec: ModelSpec, ranks: int, passes: int) -> int:
    """The bytes of the engine's own copies of weights and gradients."""
    engine, whole, largest = config.engine.name, _FP32 * spec.parameter_count, _FP32 * spec.largest_block
    if config.exact:
        # One window's gradient, what the ranks send of theirs, and the terms of a compensated sum.
        return (2 if ranks > 1 else 1) * whole + 5 * whole // ranks
    if engine in _GATHERING:
        # A gathered block, the next one, its gradient, and the copy of that which is being reduced.
        kept = (
            _itemsize(config) * sum(layer.size for layer in spec.layers) if config.engine.keep_gathered is True else 0
        )
        return 4 * largest + kept
    if engine in ("zero1", "zero2"):
        # A bucket that is filling, one that is being reduced, and the flat copy that DeepSpeed's step makes of this
        # rank's gradients.
        return 2 * largest + whole // ranks
    if ranks > 1 and passes > 1:
        # Until the last pass, gradients add up beside DDP's buckets and not in them.
        return whole
    return largest
