"""Small parts of a recorded op call, each of which is a complete call in its own right.

A slice holds only the results that depend on nothing outside it, so its cost does not grow with the call.
"""

import bisect
import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from vktrain.numerics.call import Call
from vktrain.numerics.ops import OPS, OpSpec
from vktrain.numerics.quantization import scales_of


@dataclass(frozen=True)
class Picker:
    """Picks ranges of up to `size` indices: at random, or around the place where a result is most wrong."""

    size: int
    rng: random.Random
    #: By the name of a result ("out", or the input that a gradient belongs to), its worst element.
    worst: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def __call__(
        self, results: Collection[str], axis: int, length: int, size: int | None = None, per: int = 1
    ) -> slice:
        size = min(size or self.size, length)
        known = [self.worst[name][axis] // per for name in results if name in self.worst]
        # Kernels go wrong at the edges of their tiles, so a third of the ranges end at the last index.
        middle = known[0] if known else self.rng.randrange(length + length // 2)
        start = max(0, min(middle - size // 2, length - size))
        return slice(start, start + size)


def slices(op: str, call: Call, pick: Picker) -> list[Call]:
    spec = OPS[op]
    cuts = {"tokens": _by_tokens, "matmul": _of_matmul, "columns": _by_columns, "groups": _of_a_group}
    return (cuts | {"quantized rows": _quantized_rows, "quantized tile": _quantized_tile})[spec.slicing](
        spec, call, pick
    )


def _by_tokens(spec: OpSpec, call: Call, pick: Picker) -> list[Call]:
    """Some tokens of one sequence. With a KV cache's arguments: of one key head, and with all keys up to them."""
    first, results = call.inputs[spec.per_token[0]], {"out", *spec.per_token} - set(spec.cached)
    axis = min(spec.time_axis, first.ndim - first.is_floating_point() - 1)
    index = [slice(None)] * (axis + 1)
    index[0] = pick(results, 0, len(first), 1)
    index[axis] = time = pick(results, axis, first.shape[axis])
    inputs = {name: tensor[time] if name in spec.tables else tensor for name, tensor in call.inputs.items()}
    gradients = {}
    if spec.cached:
        group = first.shape[1] // call.inputs[spec.cached[0]].shape[1]
        head = pick(results, 1, first.shape[1] // group, 1, per=group)
        index[1] = slice(head.start * group, head.stop * group)
        inputs |= {name: call.inputs[name][index[0], head, : time.stop] for name in spec.cached}
        inputs |= {name: call.inputs[name][index[0], : time.stop] for name in {"segments"} & set(inputs)}
        # No other query sees the last keys.
        if time.stop == first.shape[axis]:
            gradients = {name: g[index[0], head, time] for name, g in call.gradients.items() if name in spec.cached}
    at = tuple(index)
    inputs |= {name: call.inputs[name][at] for name in results & set(inputs)}
    gradients |= {name: g[at] for name, g in call.gradients.items() if name in results}
    outputs, upstream = ({name: t[at] for name, t in group.items()} for group in (call.outputs, call.output_gradients))
    return [Call(inputs, tuple(gradients), outputs, upstream, gradients)]


def _of_matmul(spec: OpSpec, call: Call, pick: Picker) -> list[Call]:
    """A tile of each of a linear's three products, with the whole of the sum behind it."""
    x, weight = call.inputs["x"], call.inputs["weight"]
    every = slice(None)

    def tokens(result: str) -> tuple[slice, ...]:
        return tuple(
            pick([result], axis, x.shape[axis], 1 if axis < x.ndim - 2 else None) for axis in range(x.ndim - 1)
        )

    def tile(name: str, at: tuple[slice, ...], rows: slice, columns: slice, result: Tensor) -> Call:
        inputs = {"x": x[(*at, columns)], "weight": weight[rows, columns]}
        if name == "out":
            return Call(inputs, (), {"out": result[(*at, rows)]})
        upstream = {"out": call.output_gradients["out"][(*at, rows)]}
        return Call(inputs, (name,), {}, upstream, {name: result[(*at, columns) if name == "x" else (rows, columns)]})

    tiles = [tile("out", tokens("out"), pick(["out"], -1, len(weight)), every, call.outputs["out"])]
    if "x" in call.gradients:
        tiles.append(tile("x", tokens("x"), every, pick(["x"], -1, x.shape[-1]), call.gradients["x"]))
    if "weight" in call.gradients:
        rows, columns = (pick(["weight"], axis, weight.shape[axis]) for axis in (0, 1))
        tiles.append(tile("weight", (every,) * (x.ndim - 1), rows, columns, call.gradients["weight"]))
    return tiles


def _of_a_group(spec: OpSpec, call: Call, pick: Picker) -> list[Call]:
    """The tiles of one expert's linear: that of a random row, or where a result is most wrong."""
    ends = call.inputs["ends"].tolist()
    row = pick(["out", "x"], 0, ends[-1], 1).start
    expert = pick.worst["weight"][0] if "weight" in pick.worst else bisect.bisect_right(ends, row)
    rows = slice([0, *ends][expert], ends[expert])
    if rows.start == rows.stop:
        return []
    inputs, outputs, upstream, gradients = (
        {name: t[expert] if name == "weight" else t[rows] for name, t in group.items() if name != "ends"}
        for group in (call.inputs, call.outputs, call.output_gradients, call.gradients)
    )
    # The places of the worst elements, as indices of that linear's tensors.
    worst = {
        name: at[1:] if name == "weight" else (max(0, at[0] - rows.start), at[1]) for name, at in pick.worst.items()
    }
    tiles = _of_matmul(
        spec, Call(inputs, call.differentiable, outputs, upstream, gradients), replace(pick, worst=worst)
    )
    for tile in tiles:
        tile.inputs["ends"] = torch.tensor([len(tile.inputs["x"])], dtype=torch.int32)
        for group in (tile.inputs, tile.gradients):
            group |= {name: t[None] for name, t in group.items() if name == "weight"}
    return tiles


def _by_columns(spec: OpSpec, call: Call, pick: Picker) -> list[Call]:
    columns = pick(["out", *call.differentiable], -1, call.outputs["out"].shape[-1])
    inputs, outputs, upstream, gradients = (
        {name: t[..., columns] if t.is_floating_point() else t for name, t in group.items()}
        for group in (call.inputs, call.outputs, call.output_gradients, call.gradients)
    )
    return [Call(inputs, call.differentiable, outputs, upstream, gradients)]


def _quantized_rows(spec: OpSpec, call: Call, pick: Picker) -> list[Call]:
    """Some rows. Where they share one scale with all others, also the row that has set it."""
    x, values, scales = call.inputs["x"], call.outputs["out"], call.outputs["scales"]
    rows = pick(["out", "scales"], 0, len(x))
    if len(scales) == len(x):
        return [Call({"x": x[rows]}, (), {"out": values[rows], "scales": scales[rows]})]
    top = torch.maximum(x.amax(1), -x.amin(1)).argmax(0, keepdim=True)
    # Few kernels take FP8.
    raw = values.view(torch.uint8) if values.itemsize == 1 else values
    x, raw = (torch.cat((t[rows], t.index_select(0, top))) for t in (x, raw))
    return [Call({"x": x}, (), {"out": raw.view(values.dtype), "scales": scales})]


def _quantized_tile(spec: OpSpec, call: Call, pick: Picker) -> list[Call]:
    out, inputs = call.outputs["out"], dict[str, Tensor]()
    ranges = pick(["out"], 0, out.shape[0]), pick(["out"], 1, out.shape[1])
    for name, rows in zip("ab", ranges, strict=True):
        inputs |= {name: call.inputs[name][rows], f"{name}_scales": scales_of(call.inputs[f"{name}_scales"], rows)}
    return [Call(inputs, (), {"out": out[ranges]})]
