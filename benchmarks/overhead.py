"""Measures what `shadow=step` costs on a CPU, in time and in memory.

    python benchmarks/overhead.py [quickstart] [spots] [memory] [key=value ...]

quickstart  1,000 steps with the shadow and without, side by side on one thread each, so that a change in the machine's
            load hits both. The clock runs from the launch of each process to its end.
spots       Invariants and one spot check, beside a step of one micro-batch of the 46M recipe, which has eight.
memory      The process's peak, where a naive replay would grow with the sequence, the batch or the vocabulary.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.engine.clock import Clock
from vktrain.record.schema import Depths
from vktrain.train.trainer import train_run

GROWTHS = {
    "4,096 tokens a sequence": "seq_len=4096 batch_size=1",
    "800 sequences a step under fsdp": "engine=fsdp batch_size=800 micro_batch_size=8",
    "a vocabulary of 151,936": "model.vocab_size=151936",
}


@dataclass(frozen=True)
class Measured:
    summary: dict[str, Any]
    seconds: float
    peak_bytes: int


def measure(settings: list[str], **env: str) -> Measured:
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        command = [sys.executable, "-m", "vktrain", "train", "backend=cpu", *settings, f"out={out}", "--json"]
        with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdout
            summary = json.load(run.stdout)
            usage = os.wait4(run.pid, 0)[2]
    if summary["error"]:
        sys.exit(summary["error"])
    return Measured(summary, time.perf_counter() - began, usage.ru_maxrss * 1024)


def side_by_side(settings: list[str]) -> list[Measured]:
    with ThreadPoolExecutor(2) as pool:
        return list(
            pool.map(lambda mode: measure([*settings, mode], OMP_NUM_THREADS="1"), ("shadow=off", "shadow=step"))
        )


def report_quickstart(extra: list[str]) -> None:
    measure(["steps=1000", *extra, "stop_at=1"])  # fills the caches of tokens and compiled code
    off, on = side_by_side(["steps=1000", *extra])
    shadow = on.summary["shadow"]
    print(f"shadow=off {off.seconds:.1f} s, shadow=step {on.seconds:.1f} s: {on.seconds / off.seconds - 1:.1%} longer")
    print(
        f"By the run's own clock: {shadow['overhead']:.1%}. Verdict: {shadow['verdict']}. {Depths(**shadow['depths'])}."
    )
    print("Same weights:", off.summary["weights_sha256"] == on.summary["weights_sha256"])


def report_spots(extra: list[str]) -> None:
    """The opening replays, and then a spot check of each of the 14 blocks."""
    clocks: list[Clock] = []

    def kept_clock(*arguments: Any) -> Clock:
        clocks.append(Clock(*arguments))
        return clocks[0]

    with tempfile.TemporaryDirectory() as out, mock.patch("vktrain.train.build.Clock", kept_clock):
        text = ["data=stdlib", "data.eval_windows=1", "batch_size=32"]
        config = load_config(["vkore_46m", "backend=cpu", "shadow=step", *text, "stop_at=18", *extra, f"out={out}"])
        depths = train_run(config, World()).shadow.depths
    assert depths
    seconds = clocks[0].seconds
    step, invariants = (seconds[activity] / depths.steps for activity in ("training", "invariants"))
    spot = seconds["spot"] / depths.spot_checks
    print(f"{config.batch_size} x {config.seq_len} tokens a step. {depths}.")
    print(f"A step {step:.2f} s, invariants {invariants:.3f} s, a spot check {spot:.3f} s", end=": ")
    print(f"{(invariants + spot) / step:.1%} more")


def report_memory(extra: list[str]) -> None:
    print("| Run | Peak without the shadow, MiB | With it | Verdict |\n|---|---|---|---|")
    for name, settings in GROWTHS.items():
        off, on = side_by_side([*settings.split(), "steps=3", "data.eval_windows=2", *extra])
        print(f"| {name} | {off.peak_bytes >> 20:,} | {on.peak_bytes >> 20:,} | {on.summary['shadow']['verdict']} |")


if __name__ == "__main__":
    # `spots` comes last: it trains in this process, and a child's peak memory starts at its parent's.
    parts = {"quickstart": report_quickstart, "memory": report_memory, "spots": report_spots}
    for part in [name for name in parts if name in sys.argv[1:]] or list(parts):
        parts[part]([word for word in sys.argv[1:] if word not in parts])
