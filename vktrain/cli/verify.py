"""`vktrain verify` and `replay`"""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vktrain.cli.launch import VERDICT_CODES, JsonFlag, Outcome, Settings, launch, table
from vktrain.cli.summary import labelled
from vktrain.config.parse import parse_as
from vktrain.config.recipe import key_values, load_config
from vktrain.config.schema import Config
from vktrain.errors import counted, listing
from vktrain.record.conformance import FORMAT, JUDGMENTS, Conformance, Row, Tally
from vktrain.record.files import plain

if TYPE_CHECKING:
    from vktrain.distributed.world import World


class Requirement(str, Enum):
    invariance = "invariance"


def verify(
    settings: Settings = None,
    require: Annotated[Requirement | None, typer.Option(help="Also fail if an invariance row is not bitwise.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate the peak memory, and check nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a backend's ops and the whole model, before any training."""
    arguments = settings or []

    def command(world: "World") -> Outcome:
        from vktrain.verify.verification import verify_backend

        with world.propagate_errors():
            config = load_config(arguments)
            if dry_run:
                return _plan(config, world)
        if not any(argument.lstrip("+").startswith("out=") for argument in arguments):
            # A recipe's own folder is its training run's.
            config = replace(config, out=None)
        result = verify_backend(config, world, require is not None)
        return Outcome({"format": FORMAT} | plain(result), describe_result(result), VERDICT_CODES[result.verdict])

    launch(command, as_json)


def _plan(config: Config, world: "World") -> Outcome:
    from vktrain.verify.planning import estimate_peaks, plan_dry_run, real_shape

    plan = plan_dry_run(config, world.size)
    shape = real_shape(plan, world.size, config.model.mask_documents)
    peaks = estimate_peaks(plan, shape)
    lines = [
        ("model", f"{plan.parameters:,} parameters, on {plan.backend.name} in {plan.config.precision}"),
        ("shape", f"{shape}, the recipe's micro-batch on {counted(world.size, 'rank')}"),
        ("device", f"{peaks.device_bytes / 1e9:.1f} GB at the peak, by estimate"),
        ("host", f"{peaks.host_bytes / 1e9:.1f} GB at the peak, by estimate"),
    ]
    return Outcome(
        {"config": plain(plan.config), "parameters": plan.parameters, "shape": plain(shape)} | plain(peaks),
        labelled(lines),
    )


def describe_result(result: Conformance) -> str:
    parts = [_matrix(result.rows)]
    if result.aggregates:
        header = ("decoding", "tokens", "max_abs_dlogp", "approx_kl0", "clipfrac0", "RL-Kernel's limits")
        cells = [
            (
                a.cell,
                str(a.tokens),
                *map(_number, (a.max_abs_dlogp, a.approx_kl0, a.clipfrac0)),
                _fixed(a.within_fixed_limits),
            )
            for a in result.aggregates
        ]
        parts.append(table([header, *cells]))
    if result.swaps:
        swaps = [(s.op, s.replaced, s.status, _number(s.accuracy.score if s.accuracy else None)) for s in result.swaps]
        parts.append(table([("trusted", "in place of", "whole model", "score"), *swaps]))
    weights = result.weights
    pins = "".join(
        f", {name} {pin}" for name, pin in (("revision", weights.revision), ("sha256", weights.sha256)) if pin
    )
    fault = f", with the injected fault {result.fault}" if result.fault else ""
    lines = [
        ("verdict", f"{result.verdict.upper()}: {result.reason}"),
        ("shapes", result.describe_shapes()),
        *(("rows", f"{kind}: {tally}") for kind, tally in result.tallies.items() if tally.counts),
        ("backend", f"{result.backend} in {result.precision}{fault}"),
        ("on", ", ".join(f"{key} {result.provenance[key]}" for key in ("chip", "torch") if key in result.provenance)),
        ("weights", weights.source + pins),
        ("contract", result.contract_sha256),
        *(("note", note) for note in result.notes),
    ]
    first_capsules = {(row.op, row.displaced): row.capsule for row in reversed(result.rows) if row.capsule}
    for capsule in reversed(first_capsules.values()):
        lines.append(("replay", shlex.join(["vktrain", "replay", str(Path(result.out, capsule))])))
    lines.append(("written", f"{result.out}: verify.json has every row, and report.html shows them"))
    return "\n\n".join([*parts, labelled(lines)])


def _matrix(rows: Sequence[Row]) -> str:
    """A line for each op, which counts its cells. Those that fail or were not judged are named below."""
    lines = [("op", *(judgment.replace("_", " ") for judgment in JUDGMENTS), "RL-Kernel's limits", "implementation")]
    named = []
    for kernel, group in groupby(rows, key=lambda row: row.kernel):
        own = list(group)
        by_judgment = {judgment: [row for row in own if row.judgment == judgment] for judgment in JUDGMENTS}
        within = {row.accuracy.within_fixed_limit for row in own if row.accuracy} - {None}
        names = dict.fromkeys(name for row in own for name in row.implementation.split(", "))
        limits = _fixed(all(within)) if within else "-"
        lines.append((kernel, *(_count(Tally(judged)) for judged in by_judgment.values()), limits, ", ".join(names)))
        for judgment, judged in by_judgment.items():
            if failed := [row.cell for row in judged if row.outcome == "fail"]:
                named.append(f"FAIL  {kernel}, {judgment.replace('_', ' ')}: {', '.join(failed)}")
    for outcome, detail in dict.fromkeys((row.outcome, row.detail) for row in rows if row.status == "n/a"):
        alike = [row for row in rows if (row.outcome, row.detail) == (outcome, detail)]
        kernels, cells = dict.fromkeys(row.kernel for row in alike), dict.fromkeys(row.cell for row in alike)
        where = f"{counted(len(alike), 'row')} of {listing([*kernels])}, in {listing([*cells], 3)}"
        named.append(f"{outcome:4}  {where}: {detail}")
    return "\n\n".join(filter(None, (table(lines), "\n".join(named))))


def _count(tally: Tally) -> str:
    words = {"pass": tally.fraction, "n/a": "n/a", "fail": f"FAIL: {tally.fraction}"}
    return words.get(tally.worst, f"{tally.worst}: {tally.fraction}")


def _fixed(within: bool) -> str:
    return "within" if within else "beyond"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def replay(
    capsule: Annotated[Path, typer.Argument(metavar="CAPSULE", show_default=False)],
    settings: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)] = None,
    synthetic: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a capsule with random inputs, and replay that.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a failed call again. Keys: backend, fault, compile, exact."""
    launch(lambda world: _replay(capsule, settings or [], synthetic), as_json)


def _replay(capsule: Path, settings: list[str], synthetic: Path | None) -> Outcome:
    from vktrain.verify.replay import ReplayConfig, replay_capsule

    result = replay_capsule(capsule, parse_as(ReplayConfig, key_values(settings)), synthetic)
    origin, (first, *rest) = result.origin, result.messages
    lines = [("verdict", f"{result.verdict.upper()}: {first}"), *(("", message) for message in rest)]
    where = f"on {result.backend}, by {result.implementation}"
    where += f", with the injected fault {result.fault}" if result.fault else ""
    if synthetic:
        outcome = "still fails" if result.verdict == "fail" else "does not fail: the fault needs the real values"
        lines += [("replayed", f"{where}. With random inputs the call {outcome}."), ("written", str(synthetic))]
    else:
        likeness = {True: ", with the same results as recorded", False: ", with other results than recorded", None: ""}
        lines += [
            ("replayed", where + likeness[result.same_bits]),
            ("recorded", f"on {origin.backend}, step {origin.step}, rank {origin.rank}: {origin.message}"),
        ]
    return Outcome(result, labelled([*lines, ("note", result.notice)]), VERDICT_CODES[result.verdict])
