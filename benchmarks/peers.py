"""Tokens per second and peak memory of vktrain beside the same model in transformers and in plain compiled PyTorch.

    python benchmarks/peers.py [--rounds N] [RECIPE] [key=value ...]

Every contender trains the same shape on the same batches with the same threads, clipping and fused AdamW.
Each has its own process, so that none inherits another's allocator settings. They take turns, so that a
change in the machine's load hits all alike, and a ratio is the median over rounds. On a CPU each peer runs a
second time, "tuned", with vktrain's allocator settings.
"""

import argparse
import json
import statistics
import subprocess
import sys

import torch

from contenders import Timed, matmuls_alone, peer
from vktrain.backend import Backend
from vktrain.backend.formats import DTYPES
from vktrain.bench.speed import Bench
from vktrain.cli.launch import table
from vktrain.config.recipe import load_config
from vktrain.config.schema import Config
from vktrain.distributed.world import World
from vktrain.train.build import Plan, make_plan
from vktrain_cpu.allocator import tune_allocator

SHAPE = ["model=46m", "seq_len=256", "batch_size=8"]
BOUND = "matmuls alone"
WARM_UP_ROUNDS = 2


def serve(contender: str, config: Config, steps: int) -> None:
    """Times one round for each line on standard input."""
    plan = make_plan(config)
    backend, on_gpu = plan.backend, plan.backend.name == "cuda"
    backend.device = torch.device("cuda" if on_gpu else "cpu")
    timed = None if contender == "vktrain" else other(contender, plan)
    for _ in sys.stdin:
        if timed is None:
            bench = Bench(config, World())
            timed, backend = bench.time, bench.plan.backend
        if on_gpu:
            # The contenders share one GPU, so each gives its activations' memory back, and takes it again untimed.
            timed(1)
        rate, memory = timed(steps), backend.memory()
        if on_gpu:
            torch.cuda.empty_cache()
        print(json.dumps([rate, memory.peak_bytes if memory else 0]), flush=True)


def other(contender: str, plan: Plan) -> Timed:
    backend = plan.backend
    if backend.name == "cpu" and ("tuned" in contender or contender == BOUND):
        tune_allocator()
    if contender == BOUND:
        return matmuls_alone(plan.config, backend.device, DTYPES[backend.precisions()[0]])
    return peer(contender.split()[0], plan, "bf16" in contender, "compiled" in contender)


def one_round(name: str, worker: "subprocess.Popen[str]") -> tuple[float, int]:
    """Tokens per second, and the peak memory so far."""
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or sys.exit(f"{name} ended with code {worker.wait()}"))


def peers_on(backend: Backend, has_experts: bool) -> list[str]:
    # Without instructions for it, a BF16 step of a peer takes minutes. On a GPU nobody trains in FP32.
    precisions = ["bf16"] * (backend.precisions()[0] == "bf16") + ["fp32"] * (backend.name == "cpu")
    peers = [f"transformers {precision} {mode}" for precision in precisions for mode in ("eager", "compiled")]
    # transformers computes its experts by a grouped matmul, or in a loop.
    in_a_loop = [f"transformers-loop {precision} eager" for precision in precisions]
    peers += in_a_loop if has_experts else [f"plain {precisions[0]} compiled"]
    return peers + [f"{name} tuned" for name in peers if backend.name == "cpu"]


def report(rates: dict[str, list[float]], peaks: dict[str, int]) -> None:
    rows = [
        (name, f"{statistics.median(r):,.0f}", f"{min(r):,.0f} to {max(r):,.0f}", f"{peaks[name] / 2**30:.2f} GiB")
        for name, r in rates.items()
    ]
    print(table([("contender", "tokens/s", "slowest to fastest", "peak memory"), *rows]))
    for kind in ("transformers", "plain"):
        for tuned in (False, True):
            family = [name for name in rates if name.startswith(kind) and ("tuned" in name) == tuned]
            best = max(family, key=lambda name: statistics.median(rates[name]), default=None)
            for name in [name for name in ("vktrain", BOUND) if name in rates] if best else []:
                ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[str(best)], strict=True)]
                print(f"{name} / {best}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    if least := min((name for name in peaks if name.startswith("transformers")), key=peaks.__getitem__, default=None):
        print(f"peak memory, vktrain / {least}: {peaks['vktrain'] / peaks[least]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", help=f"with no recipe, added to {' '.join(SHAPE)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=2, help="steps in a round")
    parser.add_argument("--without", action="append", default=[], help="leave out the peers with this in their name")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    names_recipe = args.settings and "=" not in args.settings[0]
    config = load_config(args.settings if names_recipe else [*SHAPE, *args.settings])
    if config.recomputed_layers or config.engine.name != "ddp":
        parser.error("the peers neither recompute nor shard, so their memory could not be compared")
    if args.serve:
        serve(args.serve, config, args.steps)
        return

    plan = make_plan(config)
    backend = plan.backend
    has_experts = bool(config.model.experts)
    every = [*peers_on(backend, has_experts), *[BOUND] * (not has_experts)]
    others = [name for name in every if not any(word in name for word in args.without)]
    workers = {}
    for name in ("vktrain", *others):
        command = [sys.executable, __file__, *sys.argv[1:], "--serve", name]
        workers[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    rates: dict[str, list[float]] = {name: [] for name in workers}
    peaks: dict[str, int] = {}
    for number in range(-WARM_UP_ROUNDS, args.rounds):
        for name, worker in workers.items():
            rate, peaks[name] = one_round(name, worker)
            rates[name] += [rate] * (number >= 0)
    for worker in workers.values():
        worker.communicate()
    backend.start(0, deterministic=False)
    print(f"{backend.provenance()['chip']}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"vktrain: {plan.precision}, {'eager' if plan.eager_because else 'compiled'}")
    report(rates, peaks)


if __name__ == "__main__":
    main()
