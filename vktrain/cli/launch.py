"""What all commands share: joining the ranks, where output goes, and how a failure ends."""

import atexit
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TextIO

import typer

from vktrain.errors import SharedError, describe, trace_if_asked
from vktrain.record.files import to_json
from vktrain.record.schema import Summary

if TYPE_CHECKING:
    from vktrain.distributed.world import World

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


def launch(command: Callable[["World"], Outcome], as_json: bool) -> NoReturn:
    """Runs `command` on every rank. One rank prints the result, and all exit with its code."""
    world, in_sync, stdout = None, False, sys.stdout

    def abort(message: str | None) -> None:
        if message:
            _show(_failure(message), as_json, stdout)
        os._exit(ERROR)

    def on_all_ranks() -> Outcome:
        nonlocal world, in_sync
        from vktrain.distributed.world import World

        world = replace(World.join(), abort=abort)
        try:
            with logging_to_terminal(world.is_main_process):
                outcome = command(world)
        except SharedError as error:
            outcome = _failure(_explain(error))
        in_sync = True
        return outcome

    die_with_torchrun()
    # Whatever a library or plugin prints must not mix with the result.
    with redirect_stdout(sys.stderr):
        # The other ranks know nothing of an error that gets this far. torchrun ends them when this one exits.
        outcome = _attempt(on_all_ranks, lambda error: world.first_failure(error) if world else describe(error))
    if world is None or not in_sync or world.is_main_process:
        _show(outcome, as_json, stdout)
    if world and in_sync:
        # The result stands, even if a rank dies now.
        with suppress(RuntimeError):
            world.leave()
    if world and world.size > 1:
        _exit_without_teardown(outcome.code)
    raise typer.Exit(outcome.code)


def launch_alone(command: Callable[[], Outcome], as_json: bool) -> NoReturn:
    """Runs a command that needs no ranks, and so no torch. Under torchrun, only the first rank does."""
    if not is_first_rank():
        raise typer.Exit
    with redirect_stdout(sys.stderr), logging_to_terminal(is_main_process=True):
        outcome = _attempt(command)
    _show(outcome, as_json, sys.stdout)
    raise typer.Exit(outcome.code)


def is_first_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


def exit_code(summary: Summary) -> int:
    """A run's exit code. A finding outranks an error, and both outrank a signal, which gives 128 plus its number."""
    if summary.shadow.verdict != "fail":
        if summary.error:
            return ERROR
        if summary.signal and summary.status != "finished":
            return 128 + signal.Signals[summary.signal]
    return VERDICT_CODES[summary.shadow.verdict]


def _attempt(command: Callable[[], Outcome], word: Callable[[Exception], str] = describe) -> Outcome:
    try:
        return command()
    except KeyboardInterrupt:
        return _failure("interrupted.", INTERRUPTED)
    except Exception as error:
        return _failure(_explain(error, word))


def die_with_torchrun() -> None:
    """Ends this rank when torchrun dies. In a session of its own it would outlive a kill -9, and keep `out` locked."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(ERROR)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def _exit_without_teardown(code: int) -> NoReturn:
    """Exits without the interpreter's teardown, during which a collective's threads can abort a finished run."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _explain(error: Exception, word: Callable[[Exception], str] = describe) -> str:
    trace_if_asked(error)
    return word(error)


def _failure(message: str, code: int = ERROR) -> Outcome:
    return Outcome({"error": message}, "", code, message)


def _show(outcome: Outcome, as_json: bool, stdout: TextIO) -> None:
    if text := to_json(outcome.data, indent=1) if as_json else outcome.text:
        print(text, file=stdout, flush=True)
    if outcome.error:
        print("error: " + outcome.error.replace("\n", "\n       "), file=sys.stderr, flush=True)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress line redirects it to keep itself at the bottom.
        print(("warning: " if record.levelno == logging.WARNING else "") + record.getMessage(), file=sys.stderr)


@contextmanager
def logging_to_terminal(is_main_process: bool) -> Iterator[None]:
    logger = logging.getLogger("vktrain")
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_TerminalHandler()], False
    logger.setLevel(logging.INFO if is_main_process else logging.WARNING)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
