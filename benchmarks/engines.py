"""Measures the engines at sizes that CI cannot afford.

    python benchmarks/engines.py [bytes [CHECKOUT] | sharded | memory | ranks [key=value ...] | exact]

bytes: what a rank sends in one step of `fsdp`, with each memory plan, and with another checkout of vktrain.
sharded: the shadow's verdict on each plan, precision and optimizer under `fsdp`, healthy and with faults in the engine.
memory: the tensors that a rank holds between the backward pass and the update, when weights, gradients and both
moments all exist, counted from the process's own objects.
ranks: a real launch of 32 ranks with the shadow, healthy and with a fault on one rank.
exact: what `exact=true` costs.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from vktrain.cli.launch import table

ROOT = Path(__file__).resolve().parents[1]
MEMORY_RUN = ["model=46m", "seq_len=16", "batch_size=4", "steps=1", "data.eval_windows=4", "precision=bf16"]
MANY_RANKS, FAULTY_RANK = 32, 21
MANY_RANKS_RUN = ["model.layers=2", "seq_len=64", "batch_size=64", "steps=10", "precision=bf16", "shadow=step"]
ROUNDS = 7
SHARDED_RANKS = 4
# qwen3_8b in 4 passes a step, with 1/64 of its width and of a pass's tokens, and a quarter of its layers. The
# vocabulary keeps its share of the weights, and a layer's weights their ratio to its activations.
BYTES_RUN = (
    "model=qwen3_8b model.layers=9 model.width=64 model.ffn=192 model.heads=4 model.kv_heads=1 model.head_size=16 "
    "model.vocab_size=592 seq_len=64 batch_size=32 micro_batch_size=2 steps=2 data.eval_windows=4 precision=bf16 "
    "compile=false engine=fsdp backend=cpu"
)
SHARDED_RUN = (
    "model.layers=3 model.width=64 model.ffn=128 model.tied=false model.qk_norm=true seq_len=32 batch_size=15 "
    "micro_batch_size=1 steps=4 eval.every=2 data.eval_windows=8 precision=bf16 engine=fsdp shadow=step"
)
LEAN = "engine.keep_gathered=false engine.reduce_once=false"
PLANS = ["", "engine.reduce_once=false", "engine.keep_gathered=false", LEAN]
PLANS += [f"{LEAN} {keys}" for keys in ("activation_checkpointing=true", "engine.shard_ranks=2")]
VARIANTS = [
    *(f"precision={precision}" for precision in ("fp32", "fp16", "fp8", "int8 engine.keep_gathered=false")),
    "backend=emulated",
    "model.tied=true engine.shard_ranks=2 optimizer=muon",
    "compile=true activation_checkpointing=2 engine.keep_gathered=false",
    *(f"engine=zero{stage}" for stage in (1, 2, 3)),
]
ENGINE_FAULTS = "bf16_reduce unsynced_accumulation bf16_masters small_tensor_reduce divided_twice stale_gradients"


def torchrun(ranks: int, *arguments: str, **env: str) -> str:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    done = subprocess.run([*launcher, *arguments], capture_output=True, text=True, env=os.environ | env)
    return sys.exit(done.stderr) if done.returncode and not done.stdout else done.stdout


def train(ranks: int, out: Path, *settings: str) -> dict[str, Any]:
    return json.loads(torchrun(ranks, "-m", "vktrain", "train", "backend=cpu", *settings, f"out={out}", "--json"))


def held_by_a_rank(settings: list[str]) -> None:
    from tests.support.memory import tensor_bytes
    from vktrain.config.recipe import load_config
    from vktrain.distributed.world import World
    from vktrain.train.build import build_components, make_plan

    world = World.join()
    plan = make_plan(load_config(settings))
    components = build_components(plan, world)
    components.engine.accumulate(components.loader.step(1).micro_batches)
    most = max(world.gather(tensor_bytes()))
    if world.is_main_process:
        print(json.dumps([most, plan.parameters]), flush=True)
    world.leave()


def report_memory() -> None:
    rows = []
    for engine in ("ddp", "zero1", "zero2", "zero3", "fsdp"):
        cells = []
        for ranks in (2, 4, 8):
            settings = ["backend=cpu", *MEMORY_RUN, f"engine={engine}"]
            held, parameters = json.loads(torchrun(ranks, __file__, "--rank", *settings).splitlines()[-1])
            cells.append(f"{held / 2**20:.0f} MiB ({held / (16 * parameters):.3f})")
        rows.append((engine, *cells))
    print(f"In brackets: the share of 16 bytes for each of the {parameters:,} parameters.")
    print(table([("engine", "2 ranks", "4 ranks", "8 ranks"), *rows]))


def report_bytes() -> None:
    cases = [(Path(other).resolve(), "") for other in sys.argv[2:]] + [(ROOT, plan) for plan in PLANS]
    rows, totals = [], []
    for checkout, plan in cases:
        with tempfile.TemporaryDirectory() as scratch:
            # These folders are installed under other names.
            for folder in ("conf", "recipes"):
                Path(scratch, f"vktrain_{folder}").symlink_to(checkout / folder)
            out = Path(scratch, "run")
            command = [str(ROOT / "benchmarks/traffic.py"), "train", *f"{BYTES_RUN} {plan}".split(), f"out={out}"]
            path = os.pathsep.join(map(str, (checkout, checkout / "backends", scratch)))
            source, gathered, reduced = json.loads(torchrun(SHARDED_RANKS, *command, PYTHONPATH=path).splitlines()[0])
        assert Path(source).is_relative_to(checkout), source
        totals.append(gathered + reduced)
        name = (plan or "no key") if checkout == ROOT else str(checkout)
        rows.append((name, f"{gathered:,.0f}", f"{reduced:,.0f}", f"{totals[-1] / totals[0]:.1%}"))
    print(table([("bytes a rank sends", "gathers", "reductions", "of the first row"), *rows]))


def report_sharded() -> None:
    faults = [f"fault={name} {plan}" for name in ENGINE_FAULTS.split() for plan in ("", "engine.shard_ranks=2")]
    cases = [*PLANS, *VARIANTS, *faults]
    with tempfile.TemporaryDirectory() as scratch:
        outs = [Path(scratch, str(index)) for index in range(len(cases))]
        runs = [f"backend=cpu {SHARDED_RUN} {case} out={out}".split() for case, out in zip(cases, outs, strict=True)]
        torchrun(SHARDED_RANKS, str(ROOT / "tests/on_ranks.py"), json.dumps(runs))
        rows = []
        for case, out in zip(cases, outs, strict=True):
            summary = json.loads((out / "summary.json").read_text())
            first = [f"{each['check']}, step {each['step']}" for each in summary["shadow"]["findings"][:1]]
            rows.append((case or "no key", summary["shadow"]["verdict"], "".join(first), summary["weights_sha256"][:8]))
    print(table([("keys", "verdict", "first finding", "weights"), *rows]))


def report_ranks() -> None:
    def batch_hashes(out: Path) -> list[str]:
        return [json.loads(line)["batch_hash"] for line in (out / "metrics.jsonl").read_text().splitlines()]

    with tempfile.TemporaryDirectory() as scratch:
        one, many, faulty = (Path(scratch, name) for name in ("one", "many", "faulty"))
        alone, began = train(1, one, *MANY_RANKS_RUN), time.perf_counter()
        healthy = train(MANY_RANKS, many, *MANY_RANKS_RUN, *sys.argv[2:])
        print(f"{healthy['world_size']} ranks, {healthy['engine']}: {time.perf_counter() - began:.0f} s")
        print(f"  {healthy['shadow']['verdict']}: {healthy['shadow']['reason']}")
        print(f"  the batches of one rank: {batch_hashes(many) == batch_hashes(one)}")
        print(f"  last loss {healthy['loss']:.5f}, and {alone['loss']:.5f} on one rank")
        fault = f"fault=backward_shrink:rank={FAULTY_RANK}"
        shadow = train(MANY_RANKS, faulty, *MANY_RANKS_RUN, *sys.argv[2:], fault)["shadow"]
        print(f"{fault}: {shadow['verdict']}")
        for finding in shadow["findings"]:
            print(f"  {finding['check']}, rank {finding['rank']}: {finding['message']}")


def report_exact() -> None:
    from vktrain.bench.speed import Bench
    from vktrain.config.recipe import load_config
    from vktrain.distributed.world import World

    for name, shape in {"quickstart": [], "46m": ["model=46m", "seq_len=256", "batch_size=4"]}.items():
        settings = ["backend=cpu", "compile=false", *shape]
        plain, exact = (Bench(load_config([*settings, f"exact={flag}"]), World()) for flag in (False, True))
        ratios = [plain.time(1) / exact.time(1) for _ in range(ROUNDS)]
        print(f"{name}: {statistics.median(ratios):.1f} times as long ({min(ratios):.1f} to {max(ratios):.1f})")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        held_by_a_rank(sys.argv[2:])
        os._exit(0)
    parts = {"bytes": report_bytes, "sharded": report_sharded, "memory": report_memory}
    parts |= {"ranks": report_ranks, "exact": report_exact}
    for part in sys.argv[1:2] or list(parts):
        parts[part]()
