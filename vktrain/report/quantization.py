"""The part of a run's page on what an 8-bit format costs."""

import itertools

from vktrain.record.schema import ProductCost, Summary
from vktrain.report.formatting import percent
from vktrain.report.page import Cell, Cells, Collapsible, Item, Table, Text

TITLE = "What the format costs"
_HEADER = ["Error of y", "of dx", "of dW", "Saturated", "Vanished"]


def cost_blocks(summary: Summary | None) -> list[Item]:
    if summary is None or (found := summary.quantization) is None:
        return []
    how = "emulated, with no 8-bit kernel" if found.emulated else f"computed by {found.kernel}"
    blocks: list[Item] = [
        Text(f"The layers' linears are in {summary.precision}, {how}. All else is in {found.base_precision}.")
    ]
    if not found.products:
        return blocks
    layers = itertools.groupby(found.products, lambda cost: cost.layer)
    linears = itertools.groupby(found.products, lambda cost: f"{cost.layer}.{cost.weight}")
    return [
        *blocks,
        Text(
            f"At step {found.step:,}, against the product of the unquantized operands. A layer shows the worst of its "
            "linears. This has no say in the verdict.",
            "aside",
        ),
        Table(["Layer", *_HEADER], [_row(name, list(costs)) for name, costs in layers]),
        Collapsible("Each linear", [Table(["Linear", *_HEADER], [_row(name, list(costs)) for name, costs in linears])]),
    ]


def _row(name: str, costs: list[ProductCost]) -> Cells:
    errors = [max((c.error for c in costs if c.product == product), default=0) for product in ("out", "dx", "dweight")]
    saturated = max(((share, operand) for cost in costs for operand, share in cost.saturated.items()), default=(0, ""))
    vanished = max(((share, operand) for cost in costs for operand, share in cost.vanished.items()), default=(0, ""))
    shares = (Cell(percent(share), detail=f"of {operand}" * bool(share)) for share, operand in (saturated, vanished))
    return [name, *map(percent, errors), *shares]
