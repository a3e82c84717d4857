"""The part of a run's page on the load of its experts."""

from vktrain.record.jsonl import Curves
from vktrain.record.schema import Summary
from vktrain.report.blocks import curve_charts
from vktrain.report.formatting import natural_order
from vktrain.report.page import Cells, Charts, Collapsible, Item, Table, Text

TITLE = "Load of the experts"
_EXPERTS_IN_A_ROW = 16


def load_blocks(summary: Summary | None, curves: Curves) -> list[Item]:
    lines = {"run": curves.columns.get("expert_load_max")}
    drawn = curve_charts("Highest load", lines, "An expert's picks over the mean of its layer's. 1 is even.")
    blocks: list[Item] = [Charts(drawn)] if drawn else []
    if summary is None or not summary.expert_load:
        return blocks
    layers = {name: summary.expert_load[name] for name in sorted(summary.expert_load, key=natural_order)}
    extremes: list[Cells] = [
        [name, f"{max(loads):.2f} (expert {loads.index(max(loads))})", f"{min(loads):.2f}", str(loads.count(0))]
        for name, loads in layers.items()
    ]
    width = min(_EXPERTS_IN_A_ROW, *map(len, layers.values()))
    each: list[Cells] = [
        [name, str(first), *([f"{load:.2f}" for load in loads[first:]] + [""] * width)[:width]]
        for name, loads in layers.items()
        for first in range(0, len(loads), width)
    ]
    return [
        *blocks,
        Text(f"At step {summary.steps:,}:", "aside"),
        Table(["Layer", "Highest", "Lowest", "Idle experts"], extremes),
        Collapsible("Each expert", [Table(["Layer", "From expert", *(f"+{n}" for n in range(width))], each)]),
    ]
