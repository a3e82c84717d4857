"""What all commands share: joining the ranks, where output goes, and how a failure ends."""

import atexit
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from vktrain.errors import SharedError, describe
from vktrain.record.files import to_json

if TYPE_CHECKING:
    from vktrain.engine.world import World

Settings = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [KEY=VALUE]...", show_default=False)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]

ERROR, INTERRUPTED = 2, 130
VERDICT_CODES = {"pass": 0, "unchecked": 0, "fail": 1, "inconclusive": 3}


@dataclass(frozen=True)
class Outcome:
    """A command's result, for scripts and for people."""

    data: Any
    text: str
    code: int = 0
    error: str | None = None


_INTERRUPTION = Outcome({"error": "interrupted."}, "", INTERRUPTED, "interrupted.")


def launch(command: Callable[["World"], Outcome], as_json: bool) -> NoReturn:
    """Runs `command` on every rank. One rank prints the result, and all exit with its code."""
    in_step = False
    try:
        # Whatever a library or plugin prints must not mix with the result.
        with redirect_stdout(sys.stderr):
            from vktrain.engine.world import World

            world = World.join()
            _log_to_terminal(world.leads)
            try:
                outcome = command(world)
            except SharedError as error:
                outcome = _failure(error)
        in_step = True
    except KeyboardInterrupt:
        outcome = _INTERRUPTION
    except Exception as error:
        # The other ranks know nothing of this. torchrun ends them when this one exits.
        outcome = _failure(error, f"rank {os.environ['RANK']}: " if "RANK" in os.environ else "")
    if not in_step or world.leads:
        _show(outcome, as_json)
    if in_step:
        world.leave()
        if world.size > 1:
            _exit_without_teardown(outcome.code)
    raise typer.Exit(outcome.code)


def launch_alone(command: Callable[[], Outcome], as_json: bool) -> NoReturn:
    """Runs a command that needs no ranks, and so no torch. Under torchrun, the first rank prints."""
    try:
        outcome = command()
    except KeyboardInterrupt:
        outcome = _INTERRUPTION
    except Exception as error:
        outcome = _failure(error)
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0":
        _show(outcome, as_json)
    raise typer.Exit(outcome.code)


def _exit_without_teardown(code: int) -> NoReturn:
    """A collective's threads can outlive it, and abort a finished run if the interpreter is torn down under them."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _failure(error: Exception, place: str = "") -> Outcome:
    if os.environ.get("VKTRAIN_TRACEBACK"):
        traceback.print_exception(error)
    message = place + describe(error)
    return Outcome({"error": message}, "", ERROR, message)


def _show(outcome: Outcome, as_json: bool) -> None:
    if text := to_json(outcome.data, indent=1) if as_json else outcome.text:
        print(text, flush=True)
    if outcome.error:
        print("error: " + outcome.error.replace("\n", "\n       "), file=sys.stderr, flush=True)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress line redirects it to keep itself at the bottom.
        print(("warning: " if record.levelno == logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def _log_to_terminal(leads: bool) -> None:
    logger = logging.getLogger("vktrain")
    logger.handlers, logger.propagate = [_Terminal()], False
    logger.setLevel(logging.INFO if leads else logging.WARNING)
