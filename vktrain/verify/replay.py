"""Runs a capsule's call again on any backend, and judges it as the shadow would."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from vktrain.backend import Backend, Ops
from vktrain.backend.discovery import load_backend
from vktrain.backend.provenance import provenance
from vktrain.errors import VktrainError, describe
from vktrain.faults.injection import Injection
from vktrain.numerics.call import Call, Function, Results, Tensors
from vktrain.numerics.call_site import CallSite, ReplayResult
from vktrain.numerics.capsule import Capsule, Origin, TorchReplayResult, load_capsule, save_capsule, synthetic_call
from vktrain.numerics.contract import Contract, load_contract
from vktrain.numerics.messages import failure
from vktrain.record.schema import Observation, Verdict
from vktrain.record.verdict import decide
from vktrain.shadow.external.capsules import module_call, run_in_torch
from vktrain.shadow.external.isolation import isolated
from vktrain.shadow.external.module_check import ModuleCheck
from vktrain.shadow.external.module_replay import ModuleReplay
from vktrain.shadow.external.replay_modes import ReplayBounds
from vktrain.verify.candidate import Candidate, KernelError, implementation
from vktrain.verify.invariance import Invariance
from vktrain.verify.layouts import CELLS
from vktrain.verify.matrix import DIRECTIONS
from vktrain.verify.ops import run_op


@dataclass(frozen=True)
class ReplayConfig:
    """The settings of a replay, by default the run's. Naming a backend also leaves out the run's injected fault."""

    backend: str | None = None
    fault: str | None = None
    compile: Literal["auto"] | bool = "auto"
    exact: Literal["auto"] | bool = "auto"


@dataclass(frozen=True)
class Replayed:
    """The result of `vktrain replay`."""

    verdict: Verdict
    messages: tuple[str, ...]
    backend: str
    fault: str | None
    #: The class whose code ran.
    implementation: str
    #: Whether this replay gave exactly the results in the capsule. None if either has none for these inputs.
    same_bits: bool | None
    origin: Origin
    notice: str
    observations: tuple[Observation, ...]
    contract_sha256: str
    synthetic: str | None = None


def replay_capsule(path: Path, config: ReplayConfig, synthetic: Path | None = None) -> Replayed:
    """Replays a capsule. With `synthetic`, it replays random inputs of the same shapes, and saves that call there."""
    capsule, contract = load_capsule(path), load_contract()
    if synthetic and synthetic.exists() and (synthetic.is_file() or any(synthetic.iterdir())):
        raise VktrainError(f"{synthetic} exists. Name a new folder for the synthetic capsule.")
    fault = config.fault or (None if config.backend else capsule.origin.fault)
    exact, cell = capsule.origin.exact if config.exact == "auto" else config.exact, capsule.origin.cell
    backend = _start(config.backend, capsule.origin, exact)
    if isinstance(capsule.replayed, TorchReplayResult):
        if config.fault or config.compile is True or config.exact is True:
            raise VktrainError("this capsule is of a call to torch itself, for which backend is the only key.")
        rerun = _rerun_in_torch(capsule.replayed, backend, bool(synthetic))
    else:
        rerun = _rerun_on_ops(
            capsule.replayed, backend, replace(config, fault=fault, exact=exact), cell, bool(synthetic)
        )
    verdict, messages = judge_call(rerun.observations, contract, rerun.errors)
    recorded, got = capsule.replayed.call.results(), rerun.replayed.call.results()
    if synthetic:
        origin = Origin(0, 0, " ".join(messages), backend.name, fault, provenance(backend), True, exact, cell)
        capsule = Capsule(origin, rerun.replayed)
        save_capsule(synthetic.resolve(), capsule)
    return Replayed(
        verdict=verdict,
        messages=tuple(messages),
        backend=backend.name,
        fault=fault,
        implementation=rerun.implementation,
        same_bits=None if synthetic else same_bits(got, recorded),
        origin=capsule.origin,
        notice=capsule.notice,
        observations=tuple(rerun.observations),
        contract_sha256=contract.sha256,
        synthetic=str(synthetic) if synthetic else None,
    )


@dataclass(frozen=True)
class _Rerun:
    """The call with the results that it has given now."""

    replayed: ReplayResult | TorchReplayResult
    observations: list[Observation]
    errors: list[str]
    implementation: str


def _rerun_on_ops(
    stored: ReplayResult, backend: Backend, config: ReplayConfig, cell: str | None, is_synthetic: bool
) -> _Rerun:
    site = stored.site if config.compile == "auto" else replace(stored.site, compiled=config.compile)
    if site.precision not in backend.precisions():
        raise VktrainError(f"this call was in {site.precision}, which backend={backend.name} does not have.")
    if site.compiled and (missing := backend.why_no_compiler()):
        raise VktrainError(f"this call was compiled, but {missing}. Add compile=false to replay it eagerly.")
    call = synthetic_call(site, stored.call) if is_synthetic else stored.call
    ops = backend.invariant_ops() if config.exact else backend.ops()
    inject = Injection(config.fault).make_faulty if config.fault else None
    candidate = Candidate(backend, ops, site.model, site.precision, inject, site.compiled)
    name = implementation(_ops(candidate, site), site.op) if site.op else candidate.implementation
    for block in candidate.blocks.values() if site.op and site.compiled else ():
        own = copy.copy(block.ctx.ops)
        vars(own)[str(site.op)] = backend.compile(getattr(own, str(site.op)))
        block.ctx = replace(block.ctx, ops=own)
    return _Rerun(*rerun_candidate(candidate, site, call, cell), name)


def rerun_candidate(
    candidate: Candidate, site: CallSite, call: Call, cell: str | None
) -> tuple[ReplayResult, list[Observation], list[str]]:
    """The call with the candidate's results, their errors, and the failures that have no figures."""
    raised = []
    try:
        got = run_op(candidate, site, call) if site.op else candidate.run(_block(candidate, site), call)
    except KernelError as error:
        got, raised = Results({}, {}), [f"{site.op or site.where} raised: {error}"]
    again = candidate.replay_trusted(site, replace(call, **vars(got)))
    differences = _not_invariant(candidate, site, call, cell) if cell else []
    return again, again.observations(), differences + raised


def _rerun_in_torch(stored: TorchReplayResult, backend: Backend, is_synthetic: bool) -> _Rerun:
    """Makes the call with torch's own kernels for the backend's device."""
    call = synthetic_call(stored.site, stored.call) if is_synthetic else stored.call
    site = module_call(stored.site, backend.device)
    try:
        call = replace(call, **vars(run_in_torch(stored.site, call, backend.device, list(stored.call.outputs))))
        with isolated():
            judgment = ModuleCheck(load_contract(), ReplayBounds(set())).on_host(ModuleReplay(site, call))
    except Exception as error:
        raise VktrainError(
            f"the call to {site.op} cannot be made on backend={backend.name}: {describe(error)}"
        ) from error
    assert judgment.reference
    assert judgment.control
    sides, mode = (judgment.reference.results, judgment.control.results), judgment.control.mode
    again = TorchReplayResult(stored.site, call, *sides, mode.low_dtype, mode.has_non_smooth_ops)
    return _Rerun(again, judgment.observations, [], f"torch {torch.__version__}")


def _start(name: str | None, origin: Origin, exact: bool) -> Backend:
    try:
        backend = load_backend(name or origin.backend)
    except VktrainError as error:
        hint = "" if name else "\nThe capsule was recorded there. Add backend=NAME to replay it on another."
        raise VktrainError(f"{error}{hint}") from None
    backend.start(0, exact or backend.deterministic_by_default)
    return backend


def _ops(candidate: Candidate, site: CallSite) -> Ops:
    return candidate.ops_for(site.op) if site.op else candidate.ops_in(site.where)


def _block(candidate: Candidate, site: CallSite) -> Function:
    def function(inputs: Tensors) -> Tensors:
        # The tables are this installation's work, like the rest of the block.
        for name in site.tables:
            inputs = inputs | {name: candidate.spec.tables(len(inputs[name]))[name].to(candidate.backend.device)}
        return dict(candidate.function(site.where)(inputs))

    return function


def _not_invariant(candidate: Candidate, site: CallSite, call: Call, cell: str) -> list[str]:
    if cell not in CELLS:
        raise VktrainError(f"the capsule names the cell {cell}, which this vktrain does not know. Upgrade vktrain.")
    invariance = Invariance(site, call, _ops(candidate, site), candidate.run)
    return [found.message for found in invariance.differences(cell, list(DIRECTIONS)).values() if found.message]


def judge_call(observations: list[Observation], contract: Contract, errors: list[str]) -> tuple[Verdict, list[str]]:
    """The verdict and its messages. A replay has one call and no history, so a limit that is exceeded decides."""
    failures = errors + [
        failure(seen, max(scores, key=scores.__getitem__), contract.control_error(seen))
        for seen in observations
        if contract.exceeded_by(seen) and (scores := contract.scores(seen))
    ]
    no_control = "the control is NaN or infinite on these inputs, so there is nothing to compare with"
    verdict, reason = decide(
        failures=failures,
        gaps=[no_control for seen in observations if seen.figures.standing == "unjudged"],
        checked={seen.tensor: contract.can_detect(seen.figures) for seen in observations},
        passed="no error stands out from rounding",
    )
    return verdict, failures or [f"{reason}."]


def same_bits(first: Results, second: Results) -> bool | None:
    """Whether the results are equal, or None if either has none."""
    if not (first.outputs and second.outputs):
        return None
    pairs = [
        (a[name], b[name])
        for a, b in ((first.outputs, second.outputs), (first.gradients, second.gradients))
        for name in a
    ]
    return all(a.shape == b.shape and torch.allclose(a.to(b.dtype), b, 0, 0, equal_nan=True) for a, b in pairs)
