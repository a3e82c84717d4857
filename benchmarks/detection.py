"""Does the shadow catch each fault, how soon, and does it leave healthy runs alone?

    python benchmarks/detection.py [faults] [late] [once] [healthy] [chips] [pearson] [--out DIR] [key=value ...]

Each part prints Markdown, and the exit code is 1 if one misses its target. The only shadow key is `shadow=step`.
All parts take about half an hour on two cores, and runs that are already in --out are not trained again. The contract's
limits were set with `--first-seed 100`, so any other seeds make an independent count.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.harness import PLUGINS, ROOT, python, rows
from tests.support.faults import PLUGIN_TRUTH, TRUTH, in_bf16
from vktrain.config.recipe import load_config
from vktrain.data.corpus import load_corpus
from vktrain.faults.injection import FAULTS
from vktrain.train.build import make_plan

MOST_STEPS, MOST_MEDIAN_DELAY, MOST_DELAY, PEARSON = 3, 10, 100, 0.99
LAYERS = 4
#: The faults of a dense model in 16 or 32 bits under AdamW. The others have benchmarks of their own.
GENERAL = [name for name, fault in FAULTS.items() if not {"recipe", "experts", "muon"} & set(fault.needs)]
GRADIENTS = {
    "embedding.weight": 1,
    "linear.x": 4 * LAYERS + 1,
    "linear.weight": 4 * LAYERS + 1,
    "rope.x": 2 * LAYERS,
    **dict.fromkeys(["attention.q", "attention.k", "attention.v", "swiglu.up", "swiglu.gate"], LAYERS),
    **dict.fromkeys(["rms_norm.weight", "rms_norm.x"], 2 * LAYERS),
}
#: An error in one of these leaves every identity intact.
BEYOND_INVARIANTS = ("swiglu.gate", "rms_norm.x")
SMALL = "model.layers=2 model.width=64 model.ffn=192 seq_len=64 batch_size=4"
#: Each size's settings, its steps, and how many runs it has.
SIZES = {
    "small": (SMALL, 600, 30),
    "long": (f"{SMALL} model.qk_norm=true model.tied=false model.mask_documents=true seq_len=512 batch_size=1", 300, 7),
    "quickstart": ("", 250, 3),
    "wide": ("model.layers=2 model.width=512 model.heads=8 model.ffn=1024 seq_len=64 batch_size=4", 100, 3),
}


@dataclass(frozen=True)
class Case:
    name: str
    settings: str
    ranks: int = 1
    #: The first step with the fault, and the finding that should lead.
    start: int = 1
    truth: str = ""


@dataclass(frozen=True)
class Result:
    case: Case
    out: Path

    @property
    def shadow(self) -> dict[str, Any]:
        return json.loads((self.out / "summary.json").read_text())["shadow"]

    @property
    def cause(self) -> dict[str, Any]:
        return next(iter(self.shadow["findings"]), {})

    @property
    def found(self) -> str:
        return " ".join(filter(None, map(self.cause.get, ("check", "op", "direction")))) or "none"

    @property
    def delay(self) -> float:
        """The steps from the fault's first to the first finding."""
        return min((found["step"] for found in self.shadow["findings"]), default=float("inf")) - self.case.start


def fault_cases(seed: int) -> Iterator[Case]:
    """A run of the quickstart for each fault, cut short once it has had time to be found."""
    for name in GENERAL:
        ranks = 2 if "ranks" in FAULTS[name].needs else 1
        yield Case(name, f"seed={seed} fault={name} stop_at={MOST_STEPS} precision=bf16", ranks, truth=TRUTH[name])
    for name, (needs, start, truth) in PLUGIN_TRUTH.items():
        start = start or first_boundary(seed, needs)
        settings = f"seed={seed} precision=bf16 backend={name} {needs} stop_at={start + MOST_STEPS - 1}"
        yield Case(name, settings, 2 if name == "bucket_race" else 1, start, truth)


def first_boundary(seed: int, settings: str) -> int:
    """The first step in which a sequence has tokens of two documents."""
    plan = make_plan(load_config([f"seed={seed}", *settings.split()]))
    config = plan.config
    batch = load_corpus(config.data, plan.tokenizer, config.seq_len).batches(seed, config.seq_len, config.batch_size)
    return next(n for n in itertools.count(1) if (batch(n).windows_BW[:, :-2] == config.model.end_of_document).any())


def report_faults(results: list[Result]) -> bool:
    print("| Fault | From step | Found at step | First finding | Placed rightly |\n|---|---|---|---|---|")
    placed = [result.found.startswith(result.case.truth) for result in results]
    for result, is_right in zip(results, placed, strict=True):
        case = result.case
        print(f"| `{case.name}` | {case.start} | {case.start + result.delay} | {result.found} | {is_right} |")
    caught = sum(result.delay < MOST_STEPS for result in results)
    print(f"\nOf {len(results)}, {caught} were caught within {MOST_STEPS} steps, and {sum(placed)} placed rightly.")
    return caught == sum(placed) == len(results)


def late_cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    names = [name for name in GENERAL if FAULTS[name].ops]
    for trial, name in itertools.product(range(3), names):
        start, layer = rng.randint(3, 40), "" if FAULTS[name].within == "head" else f":layer={rng.randrange(LAYERS)}"
        settings = f"seed={seed + trial} fault={name}{layer}:step={start} shadow.on_fail=stop"
        yield Case(f"{name}-{trial}", f"{settings} precision={('bf16', 'fp32', 'bf16')[trial]}", 1, start, TRUTH[name])


def report_late(results: list[Result]) -> bool:
    print("| Fault | Delays, in steps |\n|---|---|")
    for name, own in _grouped(results).items():
        print(f"| `{name}` | {', '.join(str(result.delay) for result in own)} |")
    delays = [result.delay for result in results]
    placed = sum(result.found.startswith(result.case.truth) for result in results)
    print(f"\nMedian {statistics.median(delays)}, longest {max(delays)}. {placed} of {len(results)} placed rightly.")
    return statistics.median(delays) <= MOST_MEDIAN_DELAY and max(delays) <= MOST_DELAY


def once_cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for (gradient, calls), error in itertools.product(GRADIENTS.items(), ("element", "zeros", "garbage")):
        start, precision = rng.randint(4, 9), rng.choice(["bf16", "bf16", "fp32"])
        strike = f"struck:gradient={gradient}:error={error}:step={start}:call={rng.randint(1, calls)}"
        settings = f"seed={seed} backend={strike} precision={precision} stop_at={start + 2}"
        yield Case(f"{gradient}-{error}", settings, start=start)


def report_once(results: list[Result]) -> bool:
    print("| Gradient | Found, with its step |\n|---|---|")
    found = {name: [result.delay == 0 for result in own] for name, own in _grouped(results).items()}
    for name, hits in found.items():
        print(f"| `{name}` | {sum(hits)} of {len(hits)} |")
    return all(all(hits) for name, hits in found.items() if name not in BEYOND_INVARIANTS)


def healthy_cases(first_seed: int) -> Iterator[Case]:
    backends = ("cpu", "honest_unfused", "honest_fused", "honest_reordered", "honest_flash")
    engines = ("ddp", "fsdp", "zero1", "zero2", "zero3", "accelerate")
    sizes = [(size, settings, steps) for size, (settings, steps, runs) in SIZES.items() for _ in range(runs)]
    for i, (size, settings, steps) in enumerate(sizes):
        backend = "cpu" if size == "long" and i % 2 else "honest_flash" if size == "long" else backends[i % 5]
        engine = engines[i // 4 % 6] if i % 4 == 1 else None
        choices = {
            "backend": backend,
            "precision": ("bf16", "fp16", "fp32")[i % 3],
            "optimizer.lr": (1e-3, 3e-3, 3e-4, 1e-2)[(i + i // 4) % 4],
            "engine": engine or "ddp",
            "activation_checkpointing": i % 7 == 3,
            "compile": i in (10, 15),
            "micro_batch_size": 1 if i % 8 == 2 else "null",
            "seed": first_seed + i,
            "steps": steps,
        }
        settings += " batch_size=2" * (engine is not None and size == "long")
        yield Case(f"{size}-{i}", " ".join([settings, *(f"{k}={v}" for k, v in choices.items())]), 2 if engine else 1)


def report_healthy(results: list[Result]) -> bool:
    highest: dict[str, float] = defaultdict(float)
    for row in (row for result in results for row in rows(result.out, "shadow.jsonl") if "check" in row):
        key = "spot checks" if row.get("spot") else f"op.{row['op']}" if row["check"] == "op" else row["check"]
        highest[key] = max(highest[key], *(tensor["score"] or 0 for tensor in row["tensors"].values()))
    depths = [result.shadow["depths"] for result in results]
    highest["invariants"] = max(depth["highest_invariant_score"] for depth in depths)
    counts = [f"{sum(d[key] for d in depths):,} {key}" for key in ("steps", "spot_checks", "replays", "called_replays")]
    alarms = [result for result in results if result.shadow["verdict"] != "pass"]
    print(f"{len(results)} runs, of which {len(alarms)} did not pass: {', '.join(counts)}.")
    print("Highest scores:", ", ".join(f"{key} {score:.2f}" for key, score in sorted(highest.items())))
    for result in alarms:
        print(f"{result.case}: {result.shadow['verdict']}: {result.shadow['reason']}")
    return not alarms


def chip_cases(seed: int) -> Iterator[Case]:
    """Bytes are the first ids of the vocabulary, which is the worst case: a long sum follows its largest term."""
    narrow = f"model.layers=1 model.width=16 model.heads=2 model.ffn=32 seq_len=16 batch_size=1 stop_at=2 seed={seed}"
    for chip, precision, size in itertools.product(("a100", "h100", "b200"), ("bf16", "fp16"), (151_936, 262_144)):
        # A B200's model is an H100's.
        if chip != "b200" or size == 262_144:
            settings = f"{narrow} backend=emulated:chip={chip} precision={precision} model.vocab_size={size}"
            # The loss scale starts too high for so few tokens.
            settings += " stop_at=5" * (precision == "fp16")
            yield Case(f"{chip} {precision} {size:,}", settings)
    for precision in ("bf16", "fp16"):
        largest = f"{narrow} precision={precision} model.vocab_size=262144 stop_at=1"
        yield Case(f"shrink {precision}", f"{largest} backend=shrunk_head:chip=a100", truth="op linear backward")
        truncating = f"{largest} backend=emulated:chip=a100 fault=truncating_matmul"
        yield Case(f"truncating_matmul {precision}", truncating, truth="op linear")
        flash = f"model.layers=1 seq_len=4096 batch_size=1 steps=30 shadow.every=15 seed={seed} backend=honest_flash"
        yield Case(f"flash {precision} 4,096 tokens", f"{flash} precision={precision}")


def report_chips(results: list[Result]) -> bool:
    print("| Run | Verdict | First finding | Highest score | Lowest slope of a linear |\n|---|---|---|---|---|")
    for result in results:
        checks = [row for row in rows(result.out, "shadow.jsonl") if "check" in row]
        score = max(tensor["score"] or 0 for row in checks for tensor in row["tensors"].values())
        slope = min(tensor["slope"] for row in checks if row["op"] == "linear" for tensor in row["tensors"].values())
        print(f"| {result.case.name} | {result.shadow['verdict']} | {result.found} | {score:.2f} | {slope:.1e} |")
    return all(r.found.startswith(r.case.truth) if r.case.truth else r.shadow["verdict"] == "pass" for r in results)


def pearson_cases(seed: int) -> Iterator[Case]:
    for name in GENERAL:
        settings = f"model.layers=2 batch_size=8 steps=100 shadow=twin seed={seed} {' '.join(in_bf16(name))}"
        yield Case(name, settings, 2 if "ranks" in FAULTS[name].needs or name == "bit_flip" else 1)


def report_pearson(results: list[Result]) -> bool:
    caught = [result.case.name for result in results if result.shadow["pearson"] < PEARSON]
    print(f"A correlation under {PEARSON} with the twin's loss catches {len(caught)} of {len(results)}: {caught}")
    return True


def _grouped(results: list[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.case.name.partition("-")[0]].append(result)
    return groups


def train_all(cases: list[Case], folder: Path, extra: list[str], jobs: int) -> list[Result]:
    """Trains the cases, several to a launch, since starting one costs more than a short run."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(PLUGINS)}

    def launch(group: list[Case]) -> None:
        common = ["backend=cpu", "data.eval_windows=8", "shadow=step"]
        runs = [[*common, *case.settings.split(), *extra, f"out={folder / case.name}"] for case in group]
        done = python(ROOT / "tests/on_ranks.py", json.dumps(runs), ranks=group[0].ranks, env=env, timeout=None)
        if done.returncode:
            sys.exit(done.stderr)

    for ranks in sorted({case.ranks for case in cases}):
        due = [case for case in cases if case.ranks == ranks and not (folder / case.name / "summary.json").exists()]
        launches = min(len(due), max(1, jobs // ranks))
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(launch, (due[first::launches] for first in range(launches))))
    return [Result(case, folder / case.name) for case in cases]


PARTS: dict[str, tuple[Callable[[int], Iterator[Case]], Callable[[list[Result]], bool]]] = {
    "faults": (fault_cases, report_faults),
    "late": (late_cases, report_late),
    "once": (once_cases, report_once),
    "healthy": (healthy_cases, report_healthy),
    "chips": (chip_cases, report_chips),
    "pearson": (pearson_cases, report_pearson),
}


def main(parts: dict[str, Any], description: str | None, out: Path) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="the parts, and settings for every run")
    parser.add_argument("--out", type=Path, default=out)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_intermixed_args()
    extra, good = [word for word in args.words if word not in parts], True
    for part in [word for word in args.words if word in parts] or list(parts):
        cases, report = parts[part]
        folder = args.out.resolve() / f"{part}-{args.first_seed}"
        good &= report(train_all(list(cases(args.first_seed)), folder, extra, args.jobs))
        print(flush=True)
    sys.exit(0 if good else 1)


if __name__ == "__main__":
    main(PARTS, __doc__, Path("runs/detection"))
