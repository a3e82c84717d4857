"""Does a mixture of experts train the same on any engine, and does the shadow judge it rightly?

    python benchmarks/experts.py [engines] [faults] [late] [healthy] [--out DIR] [key=value ...]

engines: three ranks under each engine against one process, in FP32.
faults: each fault of a mixture, and each of an op that the experts call, from step 1.
late: the faults of a mixture from a random step.
healthy: runs in BF16 that must pass.

Each part prints Markdown, and the exit code is 1 if one misses its target. Runs that are already in --out are not
trained again.
"""

import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from detection import MOST_STEPS, SMALL, Case, Result, main, report_faults, report_healthy, report_late
from tests.harness import column
from tests.support.faults import TRUTH
from vktrain.faults.injection import FAULTS

MIXTURE = f"{SMALL} model.experts=8 precision=bf16"
OWN_FAULTS = [name for name, fault in FAULTS.items() if "experts" in fault.needs]
MOST_GAP = 1e-4


def engine_cases(seed: int) -> Iterator[Case]:
    """A rank's pass has 16 picks for 16 experts, so some get no token."""
    common = f"{SMALL} model.experts=16 seq_len=8 batch_size=7 steps=10 precision=fp32 optimizer.clip=0.5 seed={seed}"
    for optimizer, engines in (("adamw", ("ddp", "fsdp", "zero1", "zero2", "zero3")), ("muon", ("fsdp", "zero2"))):
        yield Case(f"{optimizer} alone", f"{common} optimizer={optimizer}")
        for engine in engines:
            yield Case(f"{optimizer} {engine}", f"{common} optimizer={optimizer} engine={engine} micro_batch_size=1", 3)


def report_engines(results: list[Result]) -> bool:
    print("| Run on 3 ranks | Largest gap in loss | In the gradient's norm | Verdict |\n|---|---|---|---|")
    good = True
    for result in (result for result in results if result.case.ranks > 1):
        runs = result.out, result.out.with_name(f"{result.case.name.split()[0]} alone")
        gaps = [
            max(abs(one - other) for one, other in zip(*(column(run, name) for run in runs), strict=True))
            for name in ("loss", "grad_norm")
        ]
        print(f"| {result.case.name} | {gaps[0]:.1e} | {gaps[1]:.1e} | {result.shadow['verdict']} |")
        good &= max(gaps) < MOST_GAP and result.shadow["verdict"] == "pass"
    return good


def fault_cases(seed: int) -> Iterator[Case]:
    for name in OWN_FAULTS:
        yield Case(name, f"fault={name} precision=bf16 stop_at={MOST_STEPS} seed={seed}", truth=TRUTH[name])
    for name in (name for name, truth in TRUTH.items() if truth.startswith("op linear")):
        settings = f"model.experts=8 model.expert_ffn=200 precision=bf16 backend=in_experts:fault={name}"
        yield Case(f"{name} in experts", f"{settings} stop_at={MOST_STEPS} seed={seed}", truth="op linear")


def late_cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for trial, name in itertools.product(range(2), (name for name in OWN_FAULTS if not FAULTS[name].everywhere)):
        start = rng.randint(3, 20)
        settings = f"{MIXTURE} steps=150 fault={name}:layer={trial}:step={start} shadow.on_fail=stop seed={seed}"
        yield Case(f"{name}-{trial}", settings, start=start, truth=TRUTH[name])


def healthy_cases(first_seed: int) -> Iterator[Case]:
    kinds = [
        "optimizer.lr=1e-3",
        "optimizer.lr=1e-2 model.balancing_weight=0",
        "optimizer.lr=3e-3 model.experts=64 model.experts_per_token=8 backend=honest_unfused",
        "optimizer.lr=3e-3 model.experts_per_token=1 model.normalize_gates=false backend=honest_reordered",
        "optimizer=muon model.dense_layers=[0] model.mask_documents=true activation_checkpointing=true",
        "optimizer.lr=3e-3 model.experts=32 micro_batch_size=1 model.balancing_weight=0.01 backend=honest_flash",
    ]
    for seed, settings in enumerate(kinds, first_seed):
        yield Case(str(seed), f"{MIXTURE} steps=330 shadow.every=50 {settings} seed={seed}")
    yield Case("compiled", f"{MIXTURE} steps=50 shadow.every=25 compile=true seed={first_seed + len(kinds)}")


PARTS = {
    "engines": (engine_cases, report_engines),
    "faults": (fault_cases, report_faults),
    "late": (late_cases, report_late),
    "healthy": (healthy_cases, report_healthy),
}

if __name__ == "__main__":
    main(PARTS, __doc__, Path("runs/experts"))
