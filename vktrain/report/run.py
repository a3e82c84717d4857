"""The page of one run."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vktrain.errors import counted
from vktrain.record.jsonl import Curves, Series, read_curves
from vktrain.record.run import RunOverview, read_overview
from vktrain.record.schema import Coverage, Finding, ShadowSummary, Start
from vktrain.report import blocks as shared
from vktrain.report import charts, experts, layers, quantization
from vktrain.report.formatting import loss, natural_order, number, percent, sentence, signed
from vktrain.report.page import Badge, Cell, Cells, Charts, Collapsible, Item, Page, Stat, Stats, Table, Text, asides

_DESCRIPTIONS = {
    "op": "each op, forward and backward",
    "block": "each block as it really ran",
    "reduce": "the sum over ranks",
    "step": "the wiring, from the tokens to each gradient",
    "update": "the optimizer's step",
    "replicas": "the weights across ranks",
    "invariants": "identities that every gradient meets",
    "evaluation": "the evaluation loss",
}
_OF_A_LOOP = _DESCRIPTIONS | {
    "op": "each module without children, forward and backward",
    "block": "each module with children",
    "step": "the whole model, its loss, and the gradient's way to the optimizer",
}
_MAX_NAMES = 12


def run_page(folder: Path) -> Page:
    run = read_overview(folder)
    curves, shadow = read_curves(folder, null_is_missing=run.outline.external), run.shadow
    return Page(
        kind="report of the loop" if run.outline.external else "report of the run",
        subject=folder.resolve().name,
        verdict=Badge(shadow.verdict),
        reason=_reason(shadow),
        remarks=_remarks(run, shadow, curves),
        headline=_headline(run, curves),
        sections={
            "Checks": check_blocks(shadow, run.outline.external) + asides(map(sentence, shadow.notes)),
            "Findings": finding_blocks(shadow.findings),
            "Curves": _curves(curves, shadow, run.summary.diverged_at if run.summary else None),
            "Paired differences": _paired(run, shadow),
            layers.TITLE: layers.error_blocks({folder: None}),
            quantization.TITLE: quantization.cost_blocks(run.summary),
            experts.TITLE: experts.load_blocks(run.summary, curves),
            "Provenance": _provenance(run, shadow),
            "Speed": _speed(run, curves),
        },
    )


def _reason(shadow: ShadowSummary) -> str:
    if shadow.verdict == "unchecked":
        return "The shadow was off, and a falling loss proves nothing. Add shadow=step to check the hardware."
    if shadow.findings:
        cause = shadow.findings[0]
        return f"Step {cause.step:,}, rank {cause.rank}: {cause.message}"
    return sentence(shadow.reason)


def _remarks(run: RunOverview, shadow: ShadowSummary, curves: Curves) -> list[Item]:
    """Remarks on whatever limits what the verdict means."""
    summary, remarks = run.summary, list(map(sentence, run.edits))
    if summary is None and not run.edits:
        remarks.append(f"The run has no summary: it was killed, or is still running, after step {curves.last_step:,}.")
    elif summary and summary.status != "finished":
        ended = "failed" if summary.status == "failed" else "was interrupted"
        # The folder may have moved since, and its old place is nobody's business.
        error = (summary.error or "").replace(f" {summary.out}/", " ")
        by = f" by {summary.signal}" if summary.signal and summary.status == "interrupted" else ""
        remarks.append(f"The run {ended}{by} after {counted(summary.steps, 'step')}. {error and sentence(error)}")
    if unwatched := run.outline.steps_before_shadow:
        remarks.append(f"This run had no shadow before step {unwatched + 1:,}, so it has checked none of those steps.")
    if run.outline.config.get("exact") and shadow.verdict != "unchecked":
        remarks.append("With exact=true, the backend's usual kernels did not run, and so were not checked.")
    if len(chips := dict.fromkeys(map(_chip, run.outline.starts))) > 1:
        remarks.append(f"The run was trained on {', then on '.join(chips)}.")
    if fault := run.outline.fault:
        remarks.append(f"The fault {fault} was injected on purpose.")
    for emulated in dict.fromkeys(start.provenance.get("emulates") for start in run.outline.starts):
        remarks += [f"The hardware is emulated: {emulated}."] if emulated else []
    blocks: list[Item] = [Text(remark) for remark in remarks]
    if shadow.findings and (command := shared.replay_command(shadow.findings[0].capsule)):
        blocks += [Text("To reproduce it, in the run's folder:", "aside"), Text(command, "command")]
    return blocks


def _chip(start: Start) -> str:
    """The backend and chip of a launch, or an external loop's device."""
    backend = start.provenance.get("backend", start.provenance.get("device", "")).rsplit(" (", 1)[0]
    return backend + (f" ({start.provenance['chip']})" if start.provenance.get("chip") else "")


def _headline(run: RunOverview, curves: Curves) -> Stats:
    summary, config = run.summary, run.outline.config
    provenance = run.outline.starts[-1].provenance if run.outline.starts else {}
    chip = provenance.get("chip") or provenance.get("device", "")
    planned = f" of {config['steps']:,}" if isinstance(config.get("steps"), int) else ""
    if summary is None:
        return Stats([Stat("Device", chip), Stat("Steps", f"{curves.last_step:,}{planned}", "not concluded")])
    model = run.outline.external and config.get("model")
    return Stats(
        [
            Stat("Device", chip or summary.backend, f"{summary.backend}, {counted(summary.world_size, 'rank')}"),
            *([Stat("Model", str(model), f"trained by {config.get('optimizer')}")] if model else []),
            Stat("Precision", summary.precision, f"{summary.engine}, {'compiled' if summary.compiled else 'eager'}"),
            Stat("Parameters", f"{summary.parameters:,}"),
            Stat("Steps", f"{summary.steps:,}{planned}", "" if run.outline.external else summary.status),
            Stat("Loss", loss(summary.loss), f"at step {summary.steps:,}"),
            Stat("Evaluation loss", loss(summary.eval_loss), "nats per token"),
        ]
    )


def _curves(curves: Curves, shadow: ShadowSummary, diverged_at: int | None) -> list[Item]:
    columns = curves.columns
    loss_curve = columns.get("loss")
    caption = ""
    # The step that ended the run has no row.
    if loss_curve and diverged_at and diverged_at > curves.last_step:
        loss_curve = Series(np.append(loss_curve.steps, diverged_at), np.append(loss_curve.values, np.nan))
        caption = "The cross is the step whose loss or gradient ended the run."
    drawn = shared.curve_charts("Loss", {"run": loss_curve, "FP32 twin": columns.get("twin_loss")}, caption)
    for name in (name for name in columns if name.partition("/")[0] == "eval_loss"):
        title = "Validation loss" + name.removeprefix("eval_loss").replace("/", " on ", 1)
        drawn += shared.curve_charts(title, {"run": columns[name], "FP32 twin": columns.get(f"twin_{name}")})
    drawn += shared.curve_charts("Gradient norm", {"run": columns.get("grad_norm")}, "Before clipping.")
    blocks: list[Item] = [Charts(drawn) if drawn else Text("No loss was recorded.")]
    if twin := shadow.twin:
        # A record stores NaN as None.
        gaps = [
            Stat(label, number(math.nan if gap is None else gap), f"over the twin's {counted(twin.steps, 'step')}")
            for label, gap in (("Mean gap", twin.mean_gap), ("Largest gap", twin.max_gap))
        ]
        blocks[:0] = [
            Text("The FP32 twin shows what the errors add up to. It has no say in the verdict.", "aside"),
            Stats([*gaps, shared.correlation(shadow.pearson)]),
        ]
    return blocks


def _paired(run: RunOverview, shadow: ShadowSummary) -> list[Item]:
    scored, twin = run.evaluation and run.evaluation.twin, shadow.twin
    if not scored or not twin or len(scored.losses) != len(scored.twin_losses):
        return []
    stats = [
        Stat("Windows", f"{twin.windows:,}", f"scored at step {scored.step:,}"),
        Stat("Twin's evaluation loss", loss(twin.eval_loss)),
        Stat("Run minus twin", signed(twin.difference), shared.standard_errors(twin.difference, twin.se)),
        Stat("Standard error", number(twin.se, ".2g"), "paired"),
    ]
    return [
        Text("Honest twins often differ by more than two standard errors, which leave out run-to-run noise.", "aside"),
        Stats(stats),
        *shared.paired_blocks(np.array(scored.losses, float), np.array(scored.twin_losses, float), ("run", "twin")),
    ]


def _provenance(run: RunOverview, shadow: ShadowSummary) -> list[Item]:
    launches = {
        f"launch {number}, from step {start.after_step + 1:,}": {"ranks": start.world_size}
        | ({} if run.outline.external else {"engine": start.engine})
        | start.provenance
        for number, start in enumerate(run.outline.starts, 1)
    }
    changes = [
        f"Changed from step {start.after_step + 1:,} on: {key}, {shared.text_of(value)}."
        for start in run.outline.starts
        for key, value in start.changed.items()
    ]
    final = {"final_weights": run.summary and run.summary.weights_sha256, "contract": shadow.contract_sha256}
    hashes = {
        f"{name.replace('_', ' ')} SHA-256": value for name, value in (run.outline.hashes | final).items() if value
    }
    counters = run.summary.counters if run.summary else {}
    settings = {key: value for key, value in run.outline.config.items() if key != "out" and value not in (None, [])}
    return [
        *([Text(f"The run was launched {len(launches)} times.")] if len(launches) > 1 else []),
        *asides(changes),
        shared.side_by_side(launches),
        *([Collapsible("Hashes", [shared.value_table(hashes)])] if hashes else []),
        *([Collapsible("The backend's counters", [shared.value_table(counters)])] if counters else []),
        Collapsible("Settings", [shared.value_table(settings)]),
    ]


def _speed(run: RunOverview, curves: Curves) -> list[Item]:
    summary, stats = run.summary, []
    if summary and summary.tokens_per_s:
        stats.append(Stat("Tokens per second", f"{summary.tokens_per_s:,.0f}", "training alone"))
    if summary and summary.shadow.checks:
        who = "The shadow and its twin" if summary.shadow.twin else "The shadow"
        share = percent(summary.shadow.overhead)
        stats.append(Stat(f"{who} took", share, "of the last launch's time in training and checks"))
    blocks: list[Item] = [Stats(stats)] if stats else []
    if speeds := curves.columns.get("tokens_per_s"):
        blocks.append(Charts([charts.curves("Tokens per second", {"": speeds})]))
    return [Text("Speed has no say in the verdict.", "aside"), *blocks] if blocks else []


def finding_blocks(findings: Sequence[Finding]) -> list[Item]:
    if not findings:
        return []
    rows = [
        [
            Cell(f"{f.check} check", detail=f"step {f.step:,}, rank {f.rank}"),
            Cell(f.message, detail=shared.replay_command(f.capsule)),
        ]
        for f in findings
    ]
    return [
        Text("The cause comes first. A fault that one check finds often shows in the later ones too.", "aside"),
        Table([], rows, "prose"),
    ]


def check_blocks(shadow: ShadowSummary, is_external: bool = False) -> list[Item]:
    rows: list[Cells] = []
    descriptions = _OF_A_LOOP if is_external else _DESCRIPTIONS
    for check, coverage in shadow.coverage.items():
        if any(finding.check == check for finding in shadow.findings):
            status = "fail"
        elif not coverage.rounds:
            status = "not run"
        else:
            # The verdict weighs all checks together, so none passes by itself.
            status = "pass" if shadow.verdict == "pass" else "no finding"
        rows.append([Cell(check, detail=descriptions.get(check, "")), Badge(status), _covered(coverage)])
    # The invariants have no coverage of their own, and a killed run has none at all.
    for check in dict.fromkeys(finding.check for finding in shadow.findings if finding.check not in shadow.coverage):
        rows.append([Cell(check, detail=descriptions.get(check, "")), Badge("fail"), ""])
    depths: list[Item] = [Text(f"{shadow.depths}.")] if shadow.depths and shadow.verdict != "pass" else []
    if shadow.depths and shadow.depths.spot_checks:
        depths += asides(["The table leaves out the steps that had only a spot check."])
    return [Table([], rows, "prose"), *depths] if rows else []


def _covered(coverage: Coverage) -> Cell:
    if not coverage.rounds:
        return Cell("")
    when = f"{counted(coverage.rounds, 'step')} from {coverage.first_step:,} to {coverage.last_step:,}"
    when = when if coverage.rounds > 1 else f"Step {coverage.first_step:,}"
    missed = f"Not checked: {_listing(coverage.unchecked)}." if coverage.unchecked else ""
    checked = f"Checked: {_listing(coverage.checked)}."
    return Cell(f"{when}, on {counted(len(coverage.ranks), 'rank')}. {missed}".strip(), detail=checked)


def _listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(sorted(names, key=natural_order)[:_MAX_NAMES]) + more
