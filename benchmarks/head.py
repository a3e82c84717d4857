"""Counts the FLOPs and the memory of training with a large vocabulary. Nothing is timed.

    python benchmarks/head.py [step] [gpu] [key=value ...]

step  One step's passes on the CPU, as torch's profiler saw them, and then the shadow's verdict on the same trainer.
      The exit code is 1 unless it passes, with FLOPs within 2% of the model's.
gpu   The head of each large recipe at its real size, with the ops of `cuda`, eager, on tensors that hold no data.

Each has a second row, in which the head is not told its gradient beforehand.
"""

import itertools
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.meter import Meter
from vktrain.backend.head import expected_gradient
from vktrain.bench.speed import Bench
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.model.families import model_spec
from vktrain_cuda import CudaOps

SHAPE = ["backend=cpu", "model=46m", "model.vocab_size=49152", "data.tokenizer=bytes", "seq_len=256", "batch_size=4"]
MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
MOST_FLOPS = 1.02
TOLD = {True: "expected", False: "not expected"}


def report_step(extra: list[str]) -> bool:
    bench = Bench(load_config([*SHAPE, *extra]), World())
    config, engine = bench.plan.config, bench.components.engine
    needed = model_spec(config.model).flops_per_token(config.seq_len) * config.tokens_per_step
    print(f"{config.precision}, {'compiled' if config.compile else 'eager'}\n")
    print("| The head's gradient | Matmul FLOPs, over the model's | Peak of the passes, MiB |\n|---|---|---|")
    ratios = {}
    for is_told, name in TOLD.items():
        untold = mock.patch("vktrain.engine.base.expected_gradient", nullcontext)
        batches = bench.components.loader.step(1).micro_batches
        engine.model.zero_grad()
        with nullcontext() if is_told else untold, torch.profiler.profile(with_flops=True, profile_memory=True) as seen:
            engine.accumulate(batches)
        assert seen.profiler and seen.profiler.kineto_results
        events = sorted(seen.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        ratios[is_told] = sum(event.flops() for event in events if event.name() in MATMULS) / needed
        peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        print(f"| {name} | {ratios[is_told]:.3f} | {peak >> 20:,} |")
    shadow = bench.check()
    print(f"\nThe shadow: {shadow.verdict}. {shadow.reason}")
    return shadow.verdict == "pass" and ratios[True] <= MOST_FLOPS


def report_gpu(extra: list[str]) -> bool:
    print("| Head | Tokens | Its gradient | Chunks | Matmuls | Peak, GiB |\n|---|---|---|---|---|---|")
    for recipe in ("llama_1b", "qwen3_8b"):
        config, ops = load_config([recipe, *extra]), CudaOps()
        tokens, model = (config.micro_batch_size or config.batch_size) * config.seq_len, config.model
        for is_told, name in TOLD.items():
            with torch.device("meta"), Meter(counts_meta=True) as meter:
                x, weight = (
                    torch.empty(rows, model.width, dtype=torch.bfloat16, requires_grad=True)
                    for rows in (tokens, model.vocab_size)
                )
                upstream = torch.empty(tokens)
                with expected_gradient(upstream if is_told else None):
                    ops.linear_logprobs(x, weight, torch.empty(tokens, dtype=torch.long)).backward(upstream)
            matmuls = sum(meter.flops.values()) / (2 * tokens * weight.numel())
            chunks = -(-tokens // (ops.logits_per_chunk // model.vocab_size))
            peak = meter.peak["device"] / 2**30
            print(f"| `{recipe}` | {tokens:,} | {name} | {chunks} | {matmuls:.2f} | {peak:.2f} |")
    return True


if __name__ == "__main__":
    parts = {"step": report_step, "gpu": report_gpu}
    settings = [word for word in sys.argv[1:] if word not in parts]
    results = [parts[part](settings) for part in [word for word in sys.argv[1:] if word in parts] or list(parts)]
    sys.exit(0 if all(results) else 1)
