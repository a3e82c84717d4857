"""The judge in a capsule's script. vktrain never runs this module: it copies `main` there, with all that it uses.

So what is imported here may need only torch and safetensors. The script has neither contract.yaml nor the model specs,
and `load_contract` and `model_spec` below take their places, with what the capsule has stored of them.
"""

import argparse
import functools
import json
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from safetensors import safe_open

from vktrain.backend import Accumulator, NumberFormat, OpFormats, Ops
from vktrain.backend.base import fp32_matmuls
from vktrain.backend.formats import DTYPES
from vktrain.config.schema import ModelConfig
from vktrain.errors import VktrainError
from vktrain.model.spec import ComputeContext
from vktrain.numerics.call import HOST, Call, Function, Results, Tensors, lay_out, replay
from vktrain.numerics.call_site import CallSite, ReplayResult, block_outputs, replay_trusted, replaying
from vktrain.numerics.capsule import TENSORS, TorchSite, sampled_slices
from vktrain.numerics.contract import Contract, Limits
from vktrain.numerics.metrics import aligned, measure
from vktrain.numerics.short_sums import settled
from vktrain.record.files import file_sha256, json_sha256, to_json
from vktrain.record.schema import Observation, Verdict
from vktrain.shadow.external.capsules import run_in_torch
from vktrain.shadow.external.comparable import comparable, in_lowest_precision
from vktrain.verify.candidate import Candidate, under_test
from vktrain.verify.replay import judge_call, rerun_candidate, same_bits

CAPSULE = Path(__file__).resolve().parent
EXIT_CODES = {"pass": 0, "fail": 1, "error": 2, "inconclusive": 3}

#: The plain PyTorch kernels, which a block or a composite op is made of.
default_ops = Ops()


@dataclass(frozen=True)
class Judged:
    """The verdict on a function: pass, fail or inconclusive."""

    verdict: Verdict
    messages: list[str]
    #: Whether the results are exactly those in the capsule. None if either has none.
    same_bits: bool | None
    observations: list[Observation]


def judge(function: Callable[..., Any] | None, device: str | torch.device = "cpu") -> Judged:
    """Judges `function`, which takes what `candidate` takes, on `device`. With None, it judges the recorded results."""
    # A device that is not there must not pass for a kernel that raises.
    device = torch.zeros(1, device=device).device
    manifest, recorded = _manifest(), _results("observed")
    if function is None and not recorded.outputs:
        raise VktrainError("this capsule holds no results, since the call raised or is one of several.")
    call = Call(_group("input"), tuple(manifest["differentiable"]), output_gradients=_group("output_gradient"))
    rerun = _judge_torch if "module" in manifest["subject"] else _judge_ops
    got, observations, errors = rerun(function, replace(call, **vars(recorded)), device)
    return Judged(*judge_call(observations, load_contract(), errors), same_bits(got, recorded), observations)


def main(candidate: Callable[..., Any]) -> int:
    parser = argparse.ArgumentParser(description="Judges `candidate` on this capsule's inputs.")
    parser.add_argument("--device", default="cpu", help="where it runs, such as cuda:0 (default: cpu)")
    parser.add_argument("--recorded", action="store_true", help="judge the results that the capsule holds instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    try:
        judged = judge(None if options.recorded else candidate, options.device)
    except Exception as error:
        print(f"error: {error}" if isinstance(error, VktrainError) else traceback.format_exc(), file=sys.stderr)
        return EXIT_CODES["error"]
    print(to_json(judged) if options.json else _report(judged, options.recorded))
    return EXIT_CODES[judged.verdict]


def _report(judged: Judged, is_recorded: bool) -> str:
    contract = load_contract()
    lines = [f"{'tensor':24}{'error':>10}{'rounding':>10}{'score':>10}  (above 1 fails)"]
    for seen in judged.observations:
        error = f"{seen.figures.error:.2e}" if seen.figures.standing == "measured" else seen.figures.standing
        lines.append(f"{seen.tensor:24}{error:>10}{contract.control_error(seen):10.2e}{contract.score(seen):10.3g}")
    if judged.same_bits is not None and not is_recorded:
        lines.append(f"The results {'are the same as' if judged.same_bits else 'differ from'} those recorded.")
    return "\n".join([*lines, *(f"{judged.verdict.upper()}: {message}" for message in judged.messages)])


def _judge_ops(
    function: Callable[..., Any] | None, call: Call, device: torch.device
) -> tuple[Results, list[Observation], list[str]]:
    subject = _manifest()["subject"]
    site = CallSite(**subject | {"model": ModelConfig(**subject["model"])})
    kernel = _Kernel(site, function, device)
    if function is None:
        return call.results(), kernel.replay_trusted(site, call).observations(), []
    again, observations, errors = rerun_candidate(cast("Candidate", kernel), site, call, _manifest()["origin"]["cell"])
    return again.call.results(), observations, errors


def _judge_torch(
    function: Callable[..., Any] | None, call: Call, device: torch.device
) -> tuple[Results, list[Observation], list[str]]:
    site, contract = TorchSite(**_manifest()["subject"]), load_contract()
    call = replace(call, sampled=sampled_slices(site))
    got = run_in_torch(site, call, device, list(call.outputs), function) if function else call.results()
    low_dtype, observations = _manifest()["judge"]["low_dtype"], []
    for direction, name, tensors in aligned(*comparable(got, _results("expected"), _results("control"))):
        figures = in_lowest_precision(measure(*tensors), low_dtype and getattr(torch, low_dtype), contract)
        observations.append(Observation("op", site.module, direction, site.where, name, figures))
    return got, observations, []


class _Kernel:
    """A function in the place of a backend's op, or of a block."""

    def __init__(self, site: CallSite, function: Any, device: torch.device) -> None:
        self._site, self._function = site, function
        self.spec, self.backend = model_spec(site.model), SimpleNamespace(device=device)

    def ops_for(self, op: str) -> Ops:
        def method(ops: Ops, *arguments: Any) -> torch.Tensor:
            default_ops.logits_per_chunk = ops.logits_per_chunk
            return self._function(*arguments)

        return type("Substituted", (Ops,), {op: method})()

    def function(self, where: str) -> Function:
        site = self._site
        ctx = ComputeContext(default_ops, site.model, DTYPES[site.precision])

        def run(inputs: Tensors) -> Tensors:
            weights, arguments = {key: inputs[key] for key in site.block.weights}, site.positional(inputs)
            own = replaying(ctx, site.block, inputs)
            return block_outputs(site.block, self._function(own, weights, *arguments), arguments, own)

        return run

    def run(self, function: Function, call: Call, results_on: torch.device = HOST) -> Results:
        with under_test():
            return replay(function, call, self.backend.device, results_on=results_on)

    def replay_trusted(self, site: CallSite, call: Call) -> ReplayResult:
        def formats(op: str, dtype: torch.dtype) -> OpFormats | None:
            declared = _manifest()["judge"]["formats"].get(f"{op} {dtype}")
            if not declared:
                return None
            accumulator = declared["accumulator"] and Accumulator(**declared["accumulator"])
            return OpFormats(NumberFormat(**declared["operands"]), NumberFormat(**declared["result"]), accumulator)

        with fp32_matmuls():
            return settled(replay_trusted(site, call, formats))


@functools.cache
def load_contract() -> Contract:
    stored = _manifest()["judge"]["contract"]
    values: Any = {key: SimpleNamespace(**value) if isinstance(value, dict) else value for key, value in stored.items()}
    limits = {name: Limits(**entry) for name, entry in stored["limits"].items()}
    return Contract(**values | {"floors": stored["floors"], "limits": limits})


def model_spec(model: ModelConfig) -> Any:
    blocks = {}
    if block := _manifest()["judge"]["block"]:
        names = {key: tuple(block[key]) for key in ("weights", "arguments", "tables")}
        blocks[block["name"]] = SimpleNamespace(function=globals()[block["function"]], **names)
    return SimpleNamespace(
        blocks=blocks,
        tables=lambda length: _group("table"),
        reference_tables=lambda length: _group("reference_table"),
    )


@functools.cache
def _manifest() -> dict[str, Any]:
    try:
        manifest = json.loads((CAPSULE / "capsule.json").read_bytes())
        is_whole = manifest.pop("format") and manifest.pop("checksum") == json_sha256(manifest)
        if is_whole and manifest["files"][TENSORS] == file_sha256(CAPSULE / TENSORS):
            return manifest
        problem = "a checksum does not match"
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        problem = f"{type(error).__name__}: {error}"
    raise VktrainError(f"the capsule in {CAPSULE} is damaged ({problem}). Copy the whole folder again.")


def _group(group: str) -> Tensors:
    """The tensors under this prefix, with their strides. The rest of the file may be gigabytes, and is not loaded."""
    layouts = {name: at for name, at in _manifest()["tensors"].items() if name.startswith(f"{group}/")}
    with safe_open(CAPSULE / TENSORS, "pt") as file:
        return {
            name.removeprefix(f"{group}/"): lay_out(file.get_tensor(name), at["strides"], at["offset"])
            for name, at in layouts.items()
        }


def _results(side: str) -> Results:
    return Results(_group(f"{side}/output"), _group(f"{side}/gradient"))
