"""The progress line: live on a terminal, and a plain line now and then in a log."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

_SECONDS_BETWEEN_LOG_LINES = 10


@contextmanager
def progress(steps: int, visible: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that shows a row of metrics."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True, markup=False, highlight=False)
    live = Live(console=console, transient=True, auto_refresh=False)
    recent: deque[float] = deque(maxlen=50)
    shown_at = -float("inf")

    def show(row: dict[str, Any]) -> None:
        nonlocal shown_at
        now = time.monotonic()
        recent.append(now)
        if now - shown_at < (0.2 if console.is_terminal else _SECONDS_BETWEEN_LOG_LINES) and row["step"] != steps:
            return
        shown_at = now
        line = f"step {row['step']}/{steps}  loss {row['loss']:.4f}"
        line += f"  twin {row['twin_loss']:.4f}" if "twin_loss" in row else ""
        line += f"  grad norm {row['grad_norm']:.3g}  lr {row['lr']:.2e}  {row['tokens_per_s']:,.0f} tokens/s"
        if len(recent) > 1:
            left = (steps - row["step"]) * (now - recent[0]) / (len(recent) - 1)
            line += f"  {timedelta(seconds=round(left))} left"
        if console.is_terminal:
            live.update(Text(line), refresh=True)
        else:
            print(line, file=sys.stderr, flush=True)

    if visible and console.is_terminal:
        live.start()
    try:
        yield show
    finally:
        live.stop()
