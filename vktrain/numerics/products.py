"""The live products of quantized linears, as calls to judge and as errors to add to the replay of their block."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vktrain.backend import Ops
from vktrain.backend.formats import DTYPE_NAMES
from vktrain.backend.quantization import Recipe
from vktrain.model.quantized import Operand, Product
from vktrain.numerics.call import Call, Function, Tensors
from vktrain.numerics.call_site import CallSite, short_sum
from vktrain.numerics.contract import load_contract
from vktrain.numerics.messages import stale_weight
from vktrain.numerics.ops import Formats
from vktrain.numerics.quantization import by_recipe, dequantized, error_names, scales_of
from vktrain.record.schema import Observation

ALL_ROWS = slice(None)


class ProductRecorder:
    """Records the products of one block in one pass of `shape` (sequences, tokens), or only those of some `rows`.

    `receive` is given each call of the two ops while its tensors are alive, and must copy what it keeps. Of the error
    in a weight's gradient, what `keep_gradient` returns is kept.
    """

    def __init__(
        self,
        block: CallSite,
        shape: tuple[int, ...],
        device: torch.device,
        receive: Callable[[CallSite, Call], None] | None = None,
        rows: slice = ALL_ROWS,
        keep_gradient: Callable[[str, Tensor], Tensor] | None = lambda key, error: error,
        error_of: Callable[[Product], Tensor] = lambda product: product.error,
    ) -> None:
        #: The errors of each token's results, under the names that they have as inputs of the block's call.
        self.errors: Tensors = {}
        self.gradient_errors: Tensors = {}
        #: The largest error that the format made in a whole product, as the RMS of its columns' relative errors.
        self.format_error = torch.zeros(())
        self._block, self._shape, self._device, self._rows = block, shape, device, rows
        self._receive, self._keep_gradient, self._error_of = receive, keep_gradient, error_of
        self._seen: list[tuple[str, str]] = []

    def __call__(self, product: Product) -> None:
        # Activation checkpointing repeats the forward products.
        if (product.weight, product.name) in self._seen:
            return
        self._seen.append((product.weight, product.name))
        rows = ALL_ROWS if product.name == "dweight" else self._rows
        if product.name != "dweight":
            error = self._error_of(product) if rows == ALL_ROWS else product.error_in(rows)
            name = error_names(product.weight)[product.name == "dx"]
            self.errors[name] = error.unflatten(0, self._shape).to(self._device)
        elif self._keep_gradient:
            self.gradient_errors[product.weight] = self._keep_gradient(product.weight, self._error_of(product)).to(
                self._device
            )
        if self._receive and self._rows == ALL_ROWS:
            error_N, size_N = (t.norm(dim=0, dtype=torch.float32) for t in (product.error, product.result_MN))
            relative_N = (error_N / size_N).nan_to_num(0).clamp(max=1)
            self.format_error = torch.maximum(self.format_error, relative_N.square().mean().sqrt())
        if self._receive:
            for site, call in op_calls(self._block, product, len(self._seen), rows):
                self._receive(site, call)

    def completed(self, call: Call) -> Call:
        """The block's call with the errors among its inputs, and without them in its weights' gradients."""
        taken_out = {
            key: g - self.gradient_errors[key].to(g) for key, g in call.gradients.items() if key in self.gradient_errors
        }
        return replace(call, inputs=call.inputs | self.errors, gradients=call.gradients | taken_out)


def rightful_error(product: Product, recipe: Recipe, formats: Formats) -> Tensor:
    """The error that the product has if both kernels are right. A replay that judges no product may add only this."""
    contract, sides = load_contract(), []
    for operand in (product.a, product.b):
        numbers = recipe.gradient_numbers if operand.name == "dy" else recipe.numbers
        given = {"out": operand.values_MK.float(), "scales": operand.scales}
        right = by_recipe(operand.source_MK, numbers, recipe.scaling, given, contract.near_tie)
        sides.append(dequantized(right["out"], right["scales"]))
    (a_MK, b_NK), got_MN = sides, product.result_MN
    right_MN, terms = a_MK @ b_NK.T, a_MK.shape[1]
    as_long, error = short_sum(formats("scaled_matmul", product.a.values_MK.dtype), terms)
    if error:
        # A short accumulator's error is rightful too, as far as each element's terms explain it.
        shrink, peak = (as_long - terms) * contract.shrink_per_term, contract.short_sum_peak * error
        share = torch.finfo(got_MN.dtype).eps + shrink + peak
        most_MN = (a_MK.square() @ b_NK.square().T).sqrt_().add_(right_MN.abs()).mul_(share)
        right_MN += (got_MN - right_MN).clamp_(-most_MN, most_MN)
    return product.error_of(right_MN)


def op_calls(block: CallSite, product: Product, number: int, rows: slice = ALL_ROWS) -> Iterator[tuple[CallSite, Call]]:
    """The calls that made these rows of the block's product `number`."""
    site = replace(block, weight=product.weight, product=product.name, compiled=product.is_compiled)
    for index, (operand, part) in enumerate(((product.a, rows), (product.b, ALL_ROWS)), 2 * number - 1):
        constants: dict[str, int | float | str] = {"numbers": operand.numbers, "scaling": operand.scaling}
        yield replace(site, op="quantize", call=index, constants=constants, operand=operand.name), _call(operand, part)
    a, b = product.a, product.b
    inputs = {"a": a.values_MK[rows], "a_scales": scales_of(a.scales, rows), "b": b.values_MK, "b_scales": b.scales}
    site = replace(site, op="scaled_matmul", call=number, constants={"dtype": DTYPE_NAMES[a.source_MK.dtype]})
    yield site, Call(inputs, (), {"out": product.result_MN[rows]})


def naming_staleness(wrong: list[Observation], site: CallSite, call: Call, ops: Ops) -> list[Observation]:
    """A wrong call's observations. They say so if its values are not what the kernel makes of that weight now."""
    if site.operand == "weight" and is_stale(call, site.function(ops)):
        return [replace(seen, says=stale_weight(seen, site.compiled)) for seen in wrong]
    return wrong


def is_stale(call: Call, quantize: Function) -> bool:
    """Whether a kernel that repeats its bits now makes other values of the call's input than the call holds."""
    first, second = (quantize(call.inputs)["out"].float() for _ in range(2))
    return torch.equal(first, second) and not torch.equal(first, call.outputs["out"].float())


def _call(operand: Operand, rows: slice) -> Call:
    # One scale for all rows can be judged only beside them all.
    rows = ALL_ROWS if operand.scaling == "tensor" else rows
    outputs = {"out": operand.values_MK[rows], "scales": scales_of(operand.scales, rows)}
    return Call({"x": operand.source_MK[rows]}, (), outputs)
