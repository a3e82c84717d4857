"""`vktrain data prepare` and `vktrain data audit`"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vktrain.cli.launch import JsonFlag, Outcome, launch_alone
from vktrain.errors import VktrainError

if TYPE_CHECKING:
    import numpy as np

app = typer.Typer(help="Turn text into token shards, and find leaks.", no_args_is_help=True, rich_markup_mode=None)


@dataclass(frozen=True)
class Audit:
    seen_fraction: float
    seen_windows: int
    windows: int
    window_tokens: int
    covered_fraction: float


@app.command()
def prepare(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or a shard to replace.")],
    as_json: JsonFlag = False,
) -> None:
    """Turn text files, folders and globs into a token shard."""
    launch_alone(lambda: _prepare(sources, out), as_json)


@app.command()
def audit(
    train: Annotated[str, typer.Argument(metavar="TRAIN", show_default=False)],
    held: Annotated[str, typer.Argument(metavar="EVAL", show_default=False)],
    as_json: JsonFlag = False,
) -> None:
    """Show how much of EVAL is in TRAIN. Each is a file, a folder, a glob or a shard."""
    launch_alone(lambda: _audit(train, held), as_json)


def _prepare(sources: list[str], out: Path) -> Outcome:
    from vktrain.cli.summary import labelled
    from vktrain.data.prepare import prepare
    from vktrain.data.tokenizer import ByteTokenizer

    result = prepare(sources, out.expanduser(), ByteTokenizer())
    documents = f"{result.documents:,} document{'s' * (result.documents != 1)}"
    lines = [("prepared", f"{documents}, {result.tokens:,} tokens, in {result.out}"), ("sha256", result.sha256)]
    return Outcome(result, labelled(lines))


def _audit(train: str, held: str) -> Outcome:
    import numpy as np

    from vktrain.cli.summary import labelled
    from vktrain.data.audit import GRAM_BYTES, PASSAGE_BYTES, find_overlap, tile

    pieces, tokens = _read("TRAIN", train), np.concatenate(list(_read("EVAL", held)))
    if len(tokens) < 2 * GRAM_BYTES:
        raise VktrainError(
            f"EVAL ({held}) has {len(tokens)} tokens, too few to tell a copy from a stock phrase.\n"
            f"Give at least {2 * GRAM_BYTES}."
        )
    width = min(PASSAGE_BYTES, len(tokens))
    overlap = find_overlap(pieces, tokens, tile(len(tokens), width), width)
    seen, windows = int(overlap.seen_N.sum()), len(overlap.seen_N)
    result = Audit(seen / windows, seen, windows, width, float(overlap.covered_N.mean()))
    lines = [
        ("seen", f"{result.seen_fraction:.2%} of {held} is in {train}"),
        ("windows", f"{seen:,} of {windows:,}, of {width} tokens each, are at least half covered by shared text"),
        ("covered", f"{result.covered_fraction:.2%} of the tokens lie in a shared run of {GRAM_BYTES} bytes or more"),
    ]
    return Outcome(result, labelled(lines))


def _read(name: str, source: str) -> Iterator["np.ndarray"]:
    from vktrain.data.inputs import open_inputs, read_tokens
    from vktrain.data.sources import find_files
    from vktrain.data.tokenizer import ByteTokenizer

    tokenizer = ByteTokenizer()
    pieces = (piece for piece, _ in read_tokens(open_inputs(find_files(name, [source]), tokenizer), tokenizer))
    # Nothing is found in an empty text, and that must not read as a clean result.
    if (first := next(pieces, None)) is None:
        raise VktrainError(f"{name} ({source}) is empty.")
    return chain([first], pieces)
