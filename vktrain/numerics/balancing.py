"""The balancing gradient of a compiled layer, by itself.

In the router's whole gradient it is a percent or so, which rounding explains. An eager layer shows it in the call of
`router_softmax`. A compiled one has no such call, so it runs once more, with no gradient coming in.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from vktrain.numerics.call import Call
from vktrain.numerics.call_site import CallSite
from vktrain.numerics.contract import load_contract
from vktrain.numerics.messages import failure
from vktrain.numerics.routing import ROUTING
from vktrain.record.schema import Observation


def hides_balancing(site: CallSite) -> bool:
    """Whether the block is compiled, and has a balancing gradient."""
    model = site.model
    may_be_uneven = model.experts_per_token < model.experts
    return site.compiled and site.block.is_routed and model.balancing_weight > 0 and may_be_uneven


def balancing_call(call: Call) -> Call:
    """The layer's call with no gradient coming in, and with the routing left to it."""
    inputs = {name: tensor for name, tensor in call.inputs.items() if name != ROUTING}
    return Call(inputs, call.differentiable, output_gradients={"out": torch.zeros_like(call.output_gradients["out"])})


def of_router(site: CallSite, ran: Call) -> tuple[CallSite, Call]:
    """That call once it has run, as the layer's second, with the router's gradient alone."""
    gradients = {name: gradient for name, gradient in ran.gradients.items() if name == "router"}
    return replace(site, call=2), replace(ran, differentiable=("router",), gradients=gradients)


def balancing_observations(observations: Iterable[Observation]) -> list[Observation]:
    """That of the router's gradient, unless an even load or underflow has left only noise of it."""
    contract, found = load_contract(), []
    for seen in observations:
        is_measurable = seen.figures.norm and contract.can_detect(seen.figures)
        if seen.direction == "backward" and is_measurable:
            scores = contract.scores(seen)
            says = failure(seen, max(scores, key=scores.__getitem__), contract.control_error(seen))
            found.append(
                replace(seen, says=f"for the balancing loss alone, {says}") if contract.exceeded_by(seen) else seen
            )
    return found
