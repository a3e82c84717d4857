"""Does the shadow judge the 8-bit recipes rightly?

    python benchmarks/low_precision.py [healthy] [faults] [late] [beside] [--out DIR] [key=value ...]

healthy: runs that must pass, with a quantizer that multiplies by its scale's reciprocal and one that divides.
faults: each fault of a quantized linear in each recipe that it applies to, from step 1.
late: the same from a random step, in every layer or in one.
beside: the faults of the other ops, of blocks and of the step, with quantized linears around them.

Each part prints Markdown, and the exit code is 1 if one misses its target. Runs that are already in --out are not
trained again.
"""

import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from detection import MOST_STEPS, SMALL, Case, main, report_faults, report_healthy
from tests.support.faults import TRUTH
from vktrain.backend.quantization import RECIPES
from vktrain.faults.injection import FAULTS

BASES = ("bf16", "fp32", "fp16")
ENGINES = ("fsdp", "zero1", "zero2", "zero3", "accelerate", "ddp")
NARROW = "model.width=64 model.ffn=192 seq_len=64 batch_size=4"


def healthy_cases(first_seed: int) -> Iterator[Case]:
    kinds = [
        (f"{SMALL} steps=250 backend={backend} precision={recipe} optimizer.lr={rate}", 1)
        for recipe in RECIPES
        for backend, rate in (("cpu", 1e-2), ("honest_dividing", 3e-3))
    ]
    for number, (engine, recipe) in enumerate(zip(ENGINES, itertools.cycle(RECIPES))):
        passes = f"micro_batch_size=1 activation_checkpointing={number % 2 == 0}"
        kinds.append((f"{SMALL} steps=30 precision={recipe} engine={engine} {passes}", 2))
    kinds += [(f"{SMALL} steps=30 precision={recipe} compile=true", 1) for recipe in ("fp8", "mxfp8", "int8")]
    kinds += [
        (f"{SMALL} steps=30 precision={recipe} backend=emulated:chip=h100", 1) for recipe in ("fp8", "fp8_rowwise")
    ]
    for seed, ((settings, ranks), base) in enumerate(zip(kinds, itertools.cycle(BASES)), first_seed):
        yield Case(str(seed), f"{settings} base_precision={base} shadow.every=50 eval.every=20 seed={seed}", ranks)


def quantized_faults() -> Iterator[tuple[str, str]]:
    for (name, fault), recipe in itertools.product(FAULTS.items(), RECIPES):
        if "recipe" in fault.needs and ("scale axis" if recipe == "fp8" else "e5m2") not in fault.needs:
            yield name, recipe


def fault_cases(seed: int) -> Iterator[Case]:
    for name, recipe in quantized_faults():
        settings = f"{NARROW} precision={recipe} base_precision=bf16 fault={name} stop_at={MOST_STEPS} seed={seed}"
        yield Case(f"{name} {recipe}", settings, start=1 + ("evaluation" in FAULTS[name].needs), truth=TRUTH[name])


def late_cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for number, (name, recipe) in enumerate(quantized_faults()):
        start, layer = rng.randint(4, 12), f":layer={rng.randrange(4)}" * (number % 2)
        settings = f"{NARROW} precision={recipe} base_precision=bf16 fault={name}{layer}:step={start} seed={seed}"
        first, op = start + ("evaluation" in FAULTS[name].needs), TRUTH[name].rpartition(" ")[0]
        yield Case(f"{name}{layer} {recipe}", f"{settings} shadow.on_fail=stop", start=first, truth=op)


def beside_cases(seed: int) -> Iterator[Case]:
    """A fault in `linear` is left out, since only the head calls that."""
    others = [name for name, fault in FAULTS.items() if not {"recipe", "muon", "experts"} & set(fault.needs)]
    for name, recipe in zip((name for name in others if "linear" not in TRUTH[name]), itertools.cycle(RECIPES)):
        settings = f"{SMALL} precision={recipe} base_precision=bf16 fault={name} stop_at={MOST_STEPS} seed={seed}"
        yield Case(f"{name} {recipe}", settings, 2 if "ranks" in FAULTS[name].needs else 1, truth=TRUTH[name])


PARTS = {
    "healthy": (healthy_cases, report_healthy),
    "faults": (fault_cases, report_faults),
    "late": (late_cases, report_faults),
    "beside": (beside_cases, report_faults),
}

if __name__ == "__main__":
    main(PARTS, __doc__, Path("runs/low-precision"))
