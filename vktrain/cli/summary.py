"""The closing summary: the verdict and what it rests on, and speed apart from that."""

import math
import shlex
import shutil
import statistics
import sys
import textwrap
from pathlib import Path

from vktrain.errors import counted, listing
from vktrain.record.schema import Coverage, ShadowSummary, Summary
from vktrain.report.blocks import pearson_text

_INDENT = 10
_MOST_MODULES = 6


def closing_summary(summary: Summary, is_external: bool = False) -> str:
    """`is_external`: of a script, whose loss has no known unit, and whose modules may be thousands."""
    shadow = summary.shadow
    lines = [("run", f"{summary.status} after {counted(summary.steps, 'step')}, in {summary.out}")]
    if summary.signal and summary.status == "interrupted":
        advice = f". To resume, run the same command with out={shlex.quote(summary.out)}" * (not is_external)
        lines.append(("", f"by {summary.signal}{advice}"))
    if summary.fault:
        lines.append(("", f"with the injected fault {summary.fault}"))
    if summary.skipped_steps:
        lines.append(("", f"{summary.skipped_steps:,} of them applied no update, because the FP16 gradient overflowed"))
    if summary.loss is not None:
        unseen = "" if summary.eval_loss is None else f", {summary.eval_loss:.4f} on the evaluation windows"
        lines.append(
            ("loss", f"{summary.loss:.4f} at step {summary.steps:,}{unseen}" + " (nats per token)" * (not is_external))
        )
    lines += [("", f"{loss:.4f} on those of {source}") for source, loss in summary.eval_loss_by_source.items()]
    lines += _verdict(shadow, Path(summary.out))
    if shadow.depths and shadow.verdict != "pass":
        lines.append(("watched", f"{shadow.depths}."))
    most = _MOST_MODULES if is_external else sys.maxsize
    lines += [("checked" if i == 0 else "", _coverage(*item, most)) for i, item in enumerate(shadow.coverage.items())]
    lines += _twin(shadow) + _quantization(summary)
    lines += [("note", note) for note in shadow.notes]
    if summary.tokens_per_s:
        layers = "compiled" if summary.compiled else "eager"
        setup = f"{summary.backend} x {summary.world_size}, {summary.precision}, {layers}"
        who = "the shadow and its twin" if shadow.twin else "the shadow"
        watching = f"; {who} took {shadow.overhead:.1%} of the time, not counted here" if shadow.checks else ""
        lines.append(("speed", f"{summary.tokens_per_s:,.0f} tokens/s ({setup}){watching}"))
    if summary.counters:
        lines.append(("backend", ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in summary.counters.items())))
    return labelled(lines)


def labelled(lines: list[tuple[str, str]]) -> str:
    """Two columns. Logs and commands are never wrapped, so that they can be searched and copied."""
    width = shutil.get_terminal_size((120, 24)).columns
    return "\n".join(
        textwrap.fill(
            text,
            width if sys.stdout.isatty() and "vktrain " not in text else sys.maxsize,
            initial_indent=label.ljust(_INDENT),
            subsequent_indent=" " * _INDENT,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, text in lines
    )


def _verdict(shadow: ShadowSummary, out: Path) -> list[tuple[str, str]]:
    if shadow.verdict == "unchecked":
        return [("verdict", "unchecked: a falling loss proves nothing. Add shadow=step to check the hardware.")]
    if not shadow.findings:
        return [("verdict", f"{shadow.verdict.upper()}: {shadow.reason}.")]
    cause, *rest = shadow.findings
    lines = [("verdict", f"FAIL  step {cause.step}, rank {cause.rank}: {cause.message}")]
    if cause.capsule:
        lines.append(("", f"Reproduce: vktrain replay {shlex.quote(str(out / cause.capsule))}"))
    return lines + [
        ("" if i else "also", f"{f.check}, step {f.step}, rank {f.rank}: {f.message}") for i, f in enumerate(rest)
    ]


def _coverage(check: str, coverage: Coverage, most: int) -> str:
    if not coverage.rounds:
        return f"{check}: not run"
    steps = f"{coverage.rounds} steps from {coverage.first_step} to {coverage.last_step}"
    missed = f"all but {listing(coverage.unchecked, most)}" if coverage.unchecked else "everything"
    return f"{check}: {missed}, in full at {steps if coverage.rounds > 1 else f'step {coverage.first_step}'}"


def _twin(shadow: ShadowSummary) -> list[tuple[str, str]]:
    twin = shadow.twin
    if twin is None:
        return []
    # A record stores NaN as None.
    mean, largest = (math.nan if gap is None else gap for gap in (twin.mean_gap, twin.max_gap))
    pearson, gaps = pearson_text(shadow.pearson), f"mean gap {mean:.2g}, largest {largest:.2g}"
    lines = [("twin", f"{counted(twin.steps, 'step')} in FP32: Pearson r {pearson}, {gaps}")]
    if twin.routing_differs is not None:
        lines.append(("", f"it picked another expert than the run did {twin.routing_differs:.2%} of the time"))
    if twin.difference is not None:
        error = "" if twin.se is None else f" (paired standard error {twin.se:.2g})"
        gap = f"{twin.difference:+.2g}{error} on {twin.windows} windows"
        lines.append(("", f"evaluation loss minus the twin's, at its last step: {gap}"))
    return [*lines, ("", "The twin shows what the errors add up to. It has no say in the verdict.")]


def _quantization(summary: Summary) -> list[tuple[str, str]]:
    if (found := summary.quantization) is None:
        return []
    how = "EMULATED, with no 8-bit kernel" if found.emulated else f"by {found.kernel}"
    lines = [("format", f"the layers' linears in {summary.precision}, {how}; all else in {found.base_precision}")]
    if found.products:
        worst = max(found.products, key=lambda cost: cost.error)
        median = statistics.median(cost.error for cost in found.products)
        vanished = max(share for cost in found.products for share in cost.vanished.values())
        errors = f"{median:.1%} off, and at most {worst.error:.1%} ({worst.product} of {worst.layer}.{worst.weight})"
        lines.append(
            ("", f"at step {found.step:,}, a product is typically {errors}; up to {vanished:.1%} of values vanish")
        )
        lines.append(("", "That is what the format costs. It has no say in the verdict."))
    return lines
