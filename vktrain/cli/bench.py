"""`vktrain bench`: measures training throughput."""

import itertools
import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vktrain.cli.launch import ERROR, VERDICT_CODES, JsonFlag, Outcome, Settings, launch, table
from vktrain.config.limits import require_size
from vktrain.config.parse import Count, parse_as
from vktrain.config.recipe import load_config
from vktrain.errors import VktrainError
from vktrain.record.verdict import worst

if TYPE_CHECKING:
    from vktrain.distributed.world import World

_SWEPT = ("backend", "precision", "engine")

log = logging.getLogger(__name__)


def bench(
    settings: Settings = None,
    ranks: Annotated[str | None, typer.Option(metavar="N,...", help="Launch each of these numbers of ranks.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds.")] = 5,
    steps_per_round: Annotated[int, typer.Option(min=1, help="Training steps in a round.")] = 4,
    peak_tflops: Annotated[float | None, typer.Option(min=1e-6, help="One chip's peak, for MFU.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Write a trace of each row into out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure tokens per second in real training steps. backend, precision and engine may be lists: a,b."""

    def command(world: "World") -> Outcome:
        from vktrain.bench.speed import Method, measure_speed
        from vktrain.record.directory import RunDirectory

        with world.propagate_errors():
            variants, counts = _variants(settings or [], alone=world.size == 1), _rank_counts(ranks, world.size)
            if world.size > 1 and (len(variants) > 1 or ranks):
                raise VktrainError("under torchrun, bench measures one row. Leave torchrun out, and give --ranks.")
            config, *_ = [load_config(variant) for variant in variants]
            out = config.out or (str(RunDirectory.new_path()) if profile and world.is_main_process else None)
        out = world.gather(out)[0]
        if len(variants) == 1 and counts == [world.size]:
            traces = Path(out).expanduser() if profile else None
            method = Method(rounds, steps_per_round, peak_tflops and peak_tflops * 1e12, traces)
            return _outcome([vars(measure_speed(config, world, method))], {})
        shared = [f"--rounds={rounds}", f"--steps-per-round={steps_per_round}"]
        shared += [f"--peak-tflops={peak_tflops}"] * bool(peak_tflops) + ["--profile"] * profile
        results = {
            _name(variant, count): _run_in_subprocess(count, [*shared, *variant, *[f"out={out}"] * profile])
            for variant, count in itertools.product(variants, counts)
        }
        failed = {name: result["error"] for name, result in results.items() if "rows" not in result}
        rows = [row for result in results.values() for row in result.get("rows", [])]
        if peak_tflops and len({(row["backend"], row["precision"]) for row in rows}) > 1:
            log.warning("every row's MFU takes --peak-tflops as its peak, though their backends or precisions differ.")
        return _outcome(rows, failed)

    launch(command, as_json)


def _variants(arguments: list[str], alone: bool) -> list[list[str]]:
    """The arguments of each row. With no backend named, there is one for each usable backend that is no emulation."""
    from vktrain.backend.discovery import installed_backends

    def choices(argument: str) -> list[str]:
        key, _, values = argument.partition("=")
        return [f"{key}={value}" for value in values.strip("[]").split(",")] if key in _SWEPT else [argument]

    variants = [list(variant) for variant in itertools.product(*map(choices, arguments))]
    if not alone or load_config(variants[0]).backend != "auto":
        return variants
    usable = [found.name for found in installed_backends() if found.backend and found.backend.priority is not None]
    return [[*variant, f"backend={name}"] for name in usable for variant in variants] or variants


def _rank_counts(ranks: str | None, launched: int) -> list[int]:
    counts = [parse_as(Count, count, "--ranks") for count in ranks.split(",")] if ranks else [launched]
    if ranks:
        require_size("--ranks", max(counts), "local_ranks")
    return counts


def _name(variant: list[str], count: int) -> str:
    swept = {key: argument for argument in variant if (key := argument.partition("=")[0]) in _SWEPT}
    return " ".join([*swept.values(), *[f"on {count} ranks"] * (count > 1)])


def _run_in_subprocess(ranks: int, arguments: list[str]) -> dict[str, Any]:
    """Measures one row in a launch of its own, since a backend's tuning and the peak memory are per process."""
    import torch

    # torchrun would leave each rank one thread, and the rows would compare different shares of the machine.
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks))} if ranks > 1 else {}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *torchrun * (ranks > 1), "-m", "vktrain", "bench", "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=threads | dict(os.environ))
    try:
        return json.JSONDecoder().raw_decode(done.stdout)[0]
    except ValueError:
        return {"error": f"its process ended with code {done.returncode}. {done.stderr.strip()[-300:]}"}


def _outcome(rows: list[dict[str, Any]], failed: dict[str, str]) -> Outcome:
    cells = [_cells(row) for row in rows]
    lines = [table([list(cells[0]), *(list(row.values()) for row in cells)])] if cells else []
    for row in rows:
        name = f"{row['backend']}, {row['precision']}, {row['engine']} x {row['world_size']}"
        total = sum(row["step_s"].values())
        lines.append(f"{name}: " + ", ".join(f"{phase} {s / total:.0%}" for phase, s in row["step_s"].items()))
        lines += [f"  attention: {row['attention']}"] * bool(row["attention"])
        lines += [f"  {_peak(row)}"] if row["mfu"] else []
        lines += [f"  {row['verdict'].upper()}: {row['reason']}"] * (row["verdict"] != "pass")
        lines += [f"  trace: {row['trace']}"] * bool(row["trace"])
    error = "\n".join(f"{name}: {message}" for name, message in failed.items())
    verdict = worst(["pass", *(row["verdict"] for row in rows)])
    code = ERROR if failed and verdict != "fail" else VERDICT_CODES[verdict]
    return Outcome({"rows": rows, "failed": failed}, "\n".join(lines), code, error or None)


def _peak(row: dict[str, Any]) -> str:
    kind = row["peak_precision"]
    sentence = f"MFU is against the {kind or 'given'} peak of {row['peak_flops'] / 1e12:,.4g} TFLOP/s"
    return sentence + (f", not against that of {row['precision']}" if kind not in (None, row["precision"]) else "")


def _cells(row: dict[str, Any]) -> dict[str, str]:
    return {
        "backend": row["backend"],
        "precision": row["precision"],
        "engine": row["engine"],
        "ranks": str(row["world_size"]),
        "shadow": row["verdict"],
        "tokens/s": f"{row['tokens_per_s']:,.0f}",
        "slowest to fastest": f"{row['tokens_per_s_min']:,.0f} to {row['tokens_per_s_max']:,.0f}",
        "MFU": f"{row['mfu']:.1%}" if row["mfu"] else "-",
        "as torchtitan counts": f"{row['mfu_torchtitan']:.1%}" if row["mfu"] else "-",
        "of matmul rate": f"{row['matmul_share']:.0%}",
        "peak memory": f"{row['peak_memory_bytes'] / 2**30:.2f} GiB" if row["peak_memory_bytes"] else "-",
        "compiling": f"{row['compile_s']:.1f} s" if row["compiled"] else "eager",
    }
