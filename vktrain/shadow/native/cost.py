"""What the opening replays cost a rank with an accelerator, by arithmetic. benchmarks/scale.py checks the counts."""

import math
from dataclasses import dataclass

import torch

from vktrain.config.schema import Config
from vktrain.data.layout import BatchLayout
from vktrain.model.families import model_spec
from vktrain.model.memory import (
    format_error_bytes,
    muon_dtype,
    muon_flops,
    muon_matrices,
    optimizer_state_bytes,
    recorded_bytes,
)
from vktrain.numerics.call import elements_at_once
from vktrain.numerics.contract import load_contract
from vktrain.numerics.reference_step import is_small, paged_bytes, rows_per_chunk
from vktrain.shadow.native.rounds import first_to_record, kinds_first, least_spot_tokens, recording_room

_FP32 = 4
_PIECE = elements_at_once(torch.device("meta"))
# How often unfused code reads or writes each FP32 element: of a result that is measured, and of attention's scores.
_PASSES_TO_MEASURE, _PASSES_OVER_SCORES = 60, 50
_COPIES_TO_ITERATE = 14


@dataclass(frozen=True)
class ReplayCost:
    """A replay of every op and block and of the wiring, and the second look at them after an update."""

    #: The steps over which they are spread, so that each one's recording fits.
    steps: int
    #: On the device: the most that one step records, and what replaying a block needs besides.
    recorded_bytes: int
    working_bytes: int
    #: The device's matmuls: the reference's and the control's in FP32, and the eager rerun's in the run's precision.
    reference_flops: float
    rerun_flops: float
    #: What the device's elementwise kernels read and write.
    elementwise_bytes: float
    #: The elements whose sum and update the host computes again, and all that is copied to it.
    sampled_elements: int
    downloaded_bytes: int


def replay_cost(config: Config, layout: BatchLayout, logits_per_chunk: int, spare_bytes: int | None) -> ReplayCost:
    """`spare_bytes` is the device's memory that training leaves free. `config.precision` must be resolved."""
    spec, tokens, sampling = model_spec(config.model), layout.rows * config.seq_len, load_contract().sampling
    size, sides = (_FP32, 1) if config.float_precision == "fp32" else (2, 2)
    queue, recordings = kinds_first(spec), []
    while queue:
        taken = first_to_record(config, queue, layout.rows, recording_room(spec, spare_bytes))
        recordings.append(sum(recorded_bytes(config, spec.blocks[name], layout.rows) for name in taken))
        queue = queue[len(taken) :]

    layers, head = (6.0 * tokens * sum(b.multiplied_size for b in blocks) for blocks in (spec.layers, [spec.head]))
    attention = tokens * spec.flops_per_token(config.seq_len) - layers - head
    scores = tokens * (spec.reference_elements(config.seq_len)[1] - spec.reference_elements(0)[1])
    logits, pieces = tokens * config.model.vocab_size, math.ceil(scores / _PIECE)
    # The reference computes masked scores too, and computes again in the backward pass whatever it cuts into pieces.
    forward = (layers + attention * (1 + 1 / pieces) + head) / 3
    others = attention * (1 + 1 / pieces) * (4 / 3 if pieces > 1 else 1) + head * (4 / 3 if logits > 2 * _PIECE else 1)
    is_chunked, rows = logits > logits_per_chunk, rows_per_chunk(config.seq_len, layout.rows)
    linears = layers + head * (min(1, sampling.alike_calls * logits_per_chunk / logits) if is_chunked else 1)
    is_paged = config.engine.shards_weights or not is_small(spec, rows, config.seq_len)
    # The second look has the whole wiring, and of the ops and blocks only the start of one sequence.
    looks = 1 + least_spot_tokens(spec, spec.blocks, config.seq_len) / tokens
    # A linear's control needs no matmul of its own.
    calls, wiring = linears + sides * (layers + 2 * others), sides * (layers + others + forward * is_paged)

    # Quantized linears: their errors are computed, the rerun takes them in FP32, and the wiring's are kept to its end.
    errors = sum(format_error_bytes(config, layer, layout.rows) for layer in spec.layers)
    errors_on_host = errors if spare_bytes is not None and errors > spare_bytes / 2 else 0
    calls, wiring = calls + 2 * layers * bool(errors), wiring + 2 * layers * bool(errors)

    # A sliding window that hides keys gets a probe, which is one more call of attention.
    probed = sum(0 < (layer.window or 0) < config.seq_len for layer in spec.layers) / len(spec.layers)
    calls += sides * probed * attention * (1 + 1 / pieces) * (4 / 3 if pieces > 1 else 1)

    # The experts' matmuls get a probe too, and both looks measure every expert's gradient in both calls.
    stacks = [weight for weight in spec.parameters.values() if weight.active_rows]
    calls += 6.0 * tokens * sum(weight.active_size for weight in stacks)
    # A compiled layer's balancing gradient takes one more run, and a replay that goes back as far as the router.
    routed = (config.compile is True) * sum(layer.is_routed for layer in spec.layers) / len(spec.layers)
    calls += sides * routed * (layers + attention) / 2

    saved = [tokens * spec.saved_bytes(block, size) for block in spec.blocks.values()]
    measured = looks * (sum(saved) + logits) + 5 * spec.parameter_count + 4 * sum(math.prod(w.shape) for w in stacks)
    softmaxes = len(spec.layers) * scores + logits
    elementwise = _PASSES_TO_MEASURE * measured + _PASSES_OVER_SCORES * (2 * looks + 2) * sides * softmaxes
    limits = (sampling.replay_elements, sampling.spot_elements)
    sampled = sum(min(math.prod(shape), most) for shape in spec.parameter_shapes.values() for most in limits)
    own = sampled // (layout.ranks if config.engine.name not in ("ddp", "accelerate") else 1)
    matrices = [w.shape for block in spec.layers for w in block.weights.values() if len(w.shape) == 2]
    tiles = size * sampling.host_slice * 2 * sum(tokens + sum(shape) for shape in matrices)
    rerun = max(
        4 * kept + 6 * _FP32 * block.size + 3 * _FP32 * min(logits, 3 * logits_per_chunk) * (block is spec.head)
        for kept, block in zip(saved, spec.blocks.values(), strict=True)
    )
    piece = min(_PIECE, max(scores, logits))
    # Both looks replay Muon's iteration: a rank keeps its share of the gradients, and has one matrix whole at a time.
    iterations = 2 * (_FP32 // muon_dtype(config).itemsize) * muon_flops(config, layout.ranks)
    iterated = [_FP32 * math.prod(shape) for shape in muon_matrices(config)]
    gradients = sum(math.prod(shape) * count for shape, count in muon_matrices(config).items()) * _FP32 // layout.ranks
    of_update = gradients + _COPIES_TO_ITERATE * max(iterated, default=0)
    return ReplayCost(
        steps=len(recordings) + 1,
        recorded_bytes=max(recordings) + errors - errors_on_host,
        working_bytes=max(
            rerun + 8 * _FP32 * piece, of_update, paged_bytes(spec, layout.rows, rows, config.seq_len, piece)
        ),
        reference_flops=looks * calls + 2 * wiring + iterations,
        rerun_flops=looks * (layers + attention + head) + routed * (layers + attention),
        elementwise_bytes=_FP32 * elementwise,
        sampled_elements=sampled,
        # The sum and what it lost; the consumed gradient, twice; and the weight and two moments, before and after.
        downloaded_bytes=_FP32 * (2 * sampled + 8 * own) + tiles + errors_on_host,
    )


def twin_bytes(config: Config) -> int:
    """The twin's weights, two copies of its gradient, and its optimizer's state. No engine shards them."""
    return 3 * _FP32 * model_spec(config.model).parameter_count + optimizer_state_bytes(config)
