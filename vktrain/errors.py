"""Failures that the user can act on, which are printed without a traceback, and phrases for messages."""

import difflib
import os
import traceback
from collections.abc import Iterable, Sequence


class VktrainError(Exception):
    """Says what happened, where, and what to do next."""


class SharedError(VktrainError):
    """Every rank raises this at the same point, so one of them reports it."""


class TransientError(VktrainError):
    """The network or a process has failed, and not the input. The work so far is kept for the next try."""


def describe(error: BaseException) -> str:
    """Any exception as a message for the user."""
    if isinstance(error, VktrainError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {error}"


def trace_if_asked(error: BaseException) -> None:
    """Prints where an error was raised, if `VKTRAIN_TRACEBACK` is set."""
    if os.environ.get("VKTRAIN_TRACEBACK"):
        traceback.print_exception(error)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else all of them."""
    names = sorted(known)
    close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names)}."


def in_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
