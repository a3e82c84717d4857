"""Checks the cuda backend on one GPU, with no network. `make gpu-check` calls it.

    python benchmarks/gpu_check.py [PART ...] [--out DIR] [--rehearse] [key=value ...]

shadow     llama_1b under the shadow: its verdict, its overhead, and MFU
faults     every injected fault, and `verify` on small models
peers      llama_1b beside transformers
fp8        llama_1b in FP8 beside BF16, with the shadow's verdict
quantized  the tests of the 8-bit kernels
verify     `verify` at the sizes of llama_1b, and again with document masks and the vocabulary of qwen3_8b
training   healthy runs of each engine and option, determinism, host syncs, and other people's loops

With no part named, all run, in this order. A part is stopped after --minutes. Each of its jobs leaves a result and a
log in --out as it ends, and summary.md has the figures of all that is there. The settings go to llama_1b. The exit
code is 1 if a job failed or did not end. A missed target of speed is only reported.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
import traceback
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pytest
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from contenders import peer
from tests.backend.standins import cuda_on_cpu
from tests.harness import ROOT, TEXT
from vktrain.backend.discovery import load_backend
from vktrain.backend.provenance import provenance
from vktrain.bench.speed import Bench, utilization
from vktrain.config.recipe import load_config
from vktrain.config.schema import Config
from vktrain.distributed.world import World
from vktrain.errors import VktrainError
from vktrain.train.build import make_plan
from vktrain.verify.verification import verify_backend

# The recipe's model, vocabulary and context, on local text. The batch is one rank's share of eight.
LLAMA = (
    "llama_1b backend=cuda engine=ddp precision=bf16 compile=true batch_size=64 micro_batch_size=8 "
    "data.train=[] data.tokenizer=bytes data.eval_windows=8"
)
TINY = [
    *["model.layers=1", "model.width=32", "model.heads=2", "model.kv_heads=1", "model.ffn=32", "model.vocab_size=259"],
    *["seq_len=32", "batch_size=4", "micro_batch_size=2", f"data.train={TEXT}"],
]
QWEN3_HEAD = "model.vocab_size=151936 model.mask_documents=true"
# Each opens a context of its own on the GPU.
MOST_WORKERS = 12

Result = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """What the jobs of one launch share."""

    settings: list[str]
    out: Path
    is_rehearsal: bool

    def llama(self, *more: str) -> Config:
        return load_config([*LLAMA.split(), *TINY * self.is_rehearsal, *self.settings, *more])

    def rate(self, timed: Callable[[int], float]) -> float:
        """The median tokens per second of some rounds."""
        return timed(1) if self.is_rehearsal else statistics.median(timed(2) for _ in range(3))


def machine(setup: Setup) -> Result:
    backend = load_backend(setup.llama().backend)
    backend.start(0, deterministic=False)
    if missing := backend.why_no_compiler():
        raise VktrainError(f"the checks compile, but {missing}.")
    return {"ok": True, **provenance(backend)}


def speed_of(setup: Setup, bench: Bench) -> Result:
    rate, plan = setup.rate(bench.time), bench.plan
    memory = plan.backend.memory()
    return {
        "tokens_per_s": rate,
        **utilization(plan, rate),
        "attention": plan.attention_kernel(),
        "peak_memory_bytes": memory and memory.peak_bytes,
        "compile_s": bench.compile_s,
    }


def watched(setup: Setup) -> Result:
    """The rate without the shadow, and with it over two spot checks of every block, after the opening replays."""
    bench = Bench(setup.llama(), World())
    result, config = speed_of(setup, bench), bench.plan.config
    steps, step_s = 2 * len(bench.components.engine.model.blocks), config.tokens_per_step / result["tokens_per_s"]
    with bench.shadow() as shadow:
        began, opening = time.perf_counter(), bench.until_verdict(shadow)
        opening_s = time.perf_counter() - began - opening * step_s
        overhead = result["tokens_per_s"] / bench.time(steps, [shadow]) - 1
        summary = shadow.summary()
    return result | {
        "ok": summary.verdict == "pass",
        "verdict": summary.verdict,
        "reason": summary.reason,
        "steps": opening + steps,
        "opening_s": opening_s,
        "overhead": overhead,
    }


def baseline(setup: Setup) -> Result:
    """The rate in BF16. Each part that needs it measures it, since parts may run on different machines."""
    return {"ok": True, **speed_of(setup, Bench(setup.llama(), World()))}


def in_fp8(setup: Setup) -> Result:
    bench = Bench(setup.llama("precision=fp8"), World())
    result, shadow = speed_of(setup, bench), bench.check()
    return result | {"ok": shadow.verdict == "pass", "verdict": shadow.verdict, "reason": shadow.reason}


def transformers(setup: Setup, compiled: bool) -> Result:
    """Its rate at our micro-batch, or at the largest half of that which fits."""
    rows = setup.llama().micro_batch_size or setup.llama().batch_size
    while True:
        plan = make_plan(setup.llama(f"micro_batch_size={rows}"))
        plan.backend.start(0, deterministic=False)
        # Its users leave this on, and it may be faster.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
        try:
            timed = peer("transformers", plan, bf16=True, compiled=compiled)
            timed(2)
            return {"ok": True, "tokens_per_s": setup.rate(timed), "micro_batch_size": rows}
        except torch.OutOfMemoryError:
            if rows == 1:
                raise
        rows, timed = rows // 2, lambda steps: 0.0
        torch.compiler.reset()
        gc.collect()


def verified(setup: Setup, name: str, settings: list[str]) -> Result:
    """Two layers stand for all, since `verify` takes one block of each kind at its real size."""
    sizes = TINY if setup.is_rehearsal else ["model.layers=2"]
    with tempfile.TemporaryDirectory() as scratch:
        result = verify_backend(setup.llama(*settings, *sizes, f"out={scratch}/verify"), World())
        # A capsule of a real head takes gigabytes.
        shutil.copy(Path(scratch, "verify", "verify.json"), setup.out / f"{name}-matrix.json")
    return {"ok": result.verdict == "pass", "verdict": result.verdict, "reason": result.reason}


def tested(setup: Setup, name: str, files: list[str]) -> Result:
    report, workers = setup.out / f"{name}.xml", min(os.cpu_count() or 1, MOST_WORKERS)
    how = ["--rehearse", "--dist=no"] if setup.is_rehearsal else [f"-n={workers}", "--dist=worksteal"]
    paths = [str(ROOT / "tests/gpu" / file) for file in files]
    code = pytest.main(["-v", "--gpu", "--tb=short", "--show-capture=no", f"--junit-xml={report}", *how, *paths])
    outcomes: dict[str, list[str]] = {"passed": [], "skipped": [], "failed": []}
    for case in ET.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        outcomes[outcome].append(str(case.get("name")))
    counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items())
    return {"ok": code == 0, "reason": " ".join([counts, *outcomes["failed"]]), **outcomes}


PARTS: dict[str, dict[str, Callable[[Setup], Result]]] = {
    "shadow": {"shadow": watched},
    "faults": {"faults": partial(tested, name="faults", files=["test_detection.py"])},
    "peers": {
        "ours": baseline,
        "transformers-compiled": partial(transformers, compiled=True),
        "transformers-eager": partial(transformers, compiled=False),
    },
    "fp8": {"bf16": baseline, "fp8": in_fp8},
    "quantized": {"quantized": partial(tested, name="quantized", files=["test_quantized.py"])},
    "verify": {
        "verify": partial(verified, name="verify", settings=[]),
        "verify-qwen3": partial(verified, name="verify-qwen3", settings=QWEN3_HEAD.split()),
    },
    "training": {"training": partial(tested, name="training", files=["test_training.py", "test_own_loop.py"])},
}


def run_job(name: str, job: Callable[[Setup], Result], setup: Setup, deadline: float) -> Result:
    """Runs a job in a fork, so that a crash, a hang or a full GPU ends only that job. This process never opens CUDA."""
    path, log, began = setup.out / f"{name}.json", setup.out / f"{name}.log", time.monotonic()

    def save(result: Result) -> Result:
        result |= {"seconds": round(time.monotonic() - began), "rehearsal": setup.is_rehearsal}
        (aside := path.with_suffix(".partial")).write_text(json.dumps(result, indent=1))
        aside.replace(path)
        return result

    def work() -> None:
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        try:
            save(job(setup))
        except Exception as error:
            traceback.print_exc()
            save({"ok": False, "reason": str(error).strip().partition("\n")[0]})

    if began >= deadline:
        return save({"ok": False, "reason": "The part had no time left for it."})
    path.unlink(missing_ok=True)
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    try:
        process.join(deadline - began)
    finally:
        if is_late := process.is_alive():
            for member in (*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.join()
    if path.exists():
        return json.loads(path.read_text())
    why = "The part's time ran out" if is_late else f"Its process ended with code {process.exitcode}"
    return save({"ok": False, "reason": f"{why}. {log.name} shows how far it came."})


def figures(results: dict[str, Result]) -> Iterator[tuple[str, str, str]]:
    """The name, value and target of each figure that these results give."""
    rates = {name: result["tokens_per_s"] for name, result in results.items() if "tokens_per_s" in result}
    if "shadow" in rates:
        own = results["shadow"]
        yield "The shadow's verdict", f"{own['verdict']} in {own['steps']} steps", "pass"
        yield "The shadow's overhead", f"{own['overhead']:.1%}, after {own['opening_s']:.0f} s to open", "2% or less"
    if "passed" in (own := results.get("faults", {})):
        caught, missed = (sum(name.startswith("test_a_fault") for name in own[key]) for key in ("passed", "failed"))
        yield "Faults caught and placed", f"{caught} of the {caught + missed} that ran", "all"
    for name in ("shadow", "ours", "fp8"):
        if (own := results.get(name, {})).get("mfu"):
            value = f"{own['mfu']:.1%}, or {own['mfu_torchtitan']:.1%} by torchtitan's formula"
            yield f"MFU in job {name}, of the {own['peak_precision']} peak", value, "45%" * (name != "fp8")
    peers = [name for name in rates if name.startswith("transformers")]
    if "ours" in rates and peers:
        best = max(peers, key=rates.__getitem__)
        yield f"Ours over {best}, the best of {len(peers)} that ran", f"{rates['ours'] / rates[best]:.2f}", "1.3"
    if {"bf16", "fp8"} <= rates.keys():
        yield "FP8 over BF16", f"{rates['fp8'] / rates['bf16']:.2f}", "above 1"


def outcome(name: str, result: Result) -> str:
    return f"{'ok' if result['ok'] else 'FAILED'}: {name} ({result['seconds']} s). {result.get('reason', '')}".strip()


def summary(out: Path) -> str:
    """The figures of every job that has a result in `out`, in Markdown."""
    paths = {name: out / f"{name}.json" for name in ("machine", *(name for jobs in PARTS.values() for name in jobs))}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    facts, is_mock = results["machine"], any(result["rehearsal"] for result in results.values())
    lines = [f"{facts['chip']}, torch {facts['torch']}." + " A REHEARSAL: its figures mean nothing." * is_mock, ""]
    lines += [f"- {outcome(name, results[name]) if name in results else f'not run: {name}'}" for name in paths]
    lines += ["", "| Figure | Value | Target |", "|---|---|---|"]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in figures(results))]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="the parts, and settings for llama_1b")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--minutes", type=float, default=9, help="the most that a part may take")
    parser.add_argument("--rehearse", action="store_true", help="use a tiny model on a mock of a GPU, and few tests")
    args = parser.parse_intermixed_args()
    parts = [word for word in args.words if "=" not in word] or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}.")
    setup, good = Setup([word for word in args.words if "=" in word], args.out.resolve(), args.rehearse), True
    setup.out.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with cuda_on_cpu.installed() if setup.is_rehearsal else nullcontext():
        # Each fork would spend seconds on these. On a GPU, importing transformers might open CUDA.
        for module in ("torch._dynamo", *["transformers.models.llama.modeling_llama"] * setup.is_rehearsal):
            importlib.import_module(module)
        deadline = time.monotonic() + 60 * args.minutes
        if not (found := run_job("machine", machine, setup, deadline))["ok"]:
            sys.exit(f"error: {found['reason']}")
        for part in parts:
            for name in PARTS[part]:
                (setup.out / f"{name}.json").unlink(missing_ok=True)
            for name, job in PARTS[part].items():
                result = run_job(name, job, setup, deadline)
                good &= result["ok"]
                print(outcome(name, result))
                (setup.out / "summary.md").write_text(summary(setup.out))
            deadline = time.monotonic() + 60 * args.minutes
    print(f"\n{summary(setup.out)}", end="")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
