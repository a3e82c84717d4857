"""`vktrain bench`"""

import json
import subprocess
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vktrain.cli.launch import ERROR, JsonFlag, Outcome, Settings, launch, table

if TYPE_CHECKING:
    from vktrain.engine.world import World

Row = dict[str, Any]


def bench(
    settings: Settings = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds.")] = 5,
    steps_per_round: Annotated[int, typer.Option(min=1, help="Training steps in a round.")] = 4,
    as_json: JsonFlag = False,
) -> None:
    """Measure tokens per second on each available backend, in real training steps."""
    arguments = settings or []

    def command(world: "World") -> Outcome:
        from vktrain.backend.discovery import installed_backends
        from vktrain.bench import measure_speed
        from vktrain.config import load_config

        with world.together():
            config = load_config(arguments)
        usable = [found.name for found in installed_backends() if found.backend] if config.backend == "auto" else []
        if len(usable) < 2 or world.size > 1:
            return _outcome([vars(measure_speed(config, world, rounds, steps_per_round))], {})
        options = [f"--rounds={rounds}", f"--steps-per-round={steps_per_round}"]
        results = {name: _in_own_process([*options, "--", *arguments, f"backend={name}"]) for name in usable}
        failed = {name: result["error"] for name, result in results.items() if "rows" not in result}
        return _outcome([row for result in results.values() for row in result.get("rows", [])], failed)

    launch(command, as_json)


def _in_own_process(arguments: list[str]) -> Row:
    """A backend tunes its whole process, and the peak memory is the process's."""
    done = subprocess.run(
        [sys.executable, "-m", "vktrain", "bench", "--json", *arguments], capture_output=True, text=True
    )
    try:
        return json.loads(done.stdout)
    except ValueError:
        return {"error": f"its process ended with code {done.returncode}. {done.stderr.strip()[-300:]}"}


def _outcome(rows: list[Row], failed: dict[str, str]) -> Outcome:
    header = (
        "backend",
        "ranks",
        "precision",
        "layers",
        "tokens/s",
        "slowest to fastest",
        "MFU",
        "peak memory",
        "warm-up",
    )
    cells = [
        (
            row["backend"],
            str(row["world_size"]),
            row["precision"],
            "compiled" if row["compiled"] else "eager",
            f"{row['tokens_per_s']:,.0f}",
            f"{row['tokens_per_s_min']:,.0f} to {row['tokens_per_s_max']:,.0f}",
            f"{row['mfu']:.1%}" if row["mfu"] else "-",
            f"{row['peak_memory_bytes'] / 2**30:.2f} GiB" if row["peak_memory_bytes"] else "-",
            f"{row['warm_up_s']:.1f} s",
        )
        for row in rows
    ]
    error = "\n".join(f"backend={name}: {message}" for name, message in failed.items())
    return Outcome({"rows": rows, "failed": failed}, table([header, *cells]), ERROR if failed else 0, error or None)
