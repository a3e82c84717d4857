"""The command line. A command parses, calls and prints, and imports torch only once it runs."""

import typer

from vktrain.cli import backends, bench, compare, data, replay, train

app = typer.Typer(
    help="Pretrain language models on any accelerator, and see whether it computes the step correctly.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train.train, compare.compare, replay.replay, bench.bench, backends.backends):
    app.command()(command)
app.add_typer(data.app, name="data")


def main() -> None:
    app(prog_name="vktrain")
