"""Runs every check of `vktrain verify`, and writes the result with its verdict and notes."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vktrain.backend.provenance import declared_formats, provenance
from vktrain.backend.quantization import numbers_of
from vktrain.config.parse import parse_as
from vktrain.config.schema import Config
from vktrain.distributed.world import World
from vktrain.errors import VktrainError, counted, describe, listing
from vktrain.faults.injection import Injection
from vktrain.model.pretrained import open_pretrained
from vktrain.numerics.call_site import direct_ops
from vktrain.numerics.capsule import Origin
from vktrain.numerics.contract import load_contract
from vktrain.numerics.judge import idle_cores
from vktrain.numerics.ops import OPS, is_composite
from vktrain.record.conformance import (
    FORMAT,
    Aggregates,
    Conformance,
    ParameterGradient,
    Row,
    Shape,
    Swap,
    Trial,
    WeightSource,
)
from vktrain.record.directory import RunDirectory
from vktrain.record.files import is_occupied, plain, write_json
from vktrain.record.verdict import Decision, decide, worst
from vktrain.report import write_verify_report
from vktrain.shadow.native.context import shadow_device
from vktrain.train.build import Plan
from vktrain.verify.bisection import diagnosis, try_swaps
from vktrain.verify.candidate import Candidate, implementation
from vktrain.verify.cost import Machine, real_size_cost, small_cells_cost
from vktrain.verify.decoding import check_decoding
from vktrain.verify.experts import check_expert_ops
from vktrain.verify.layouts import CELLS
from vktrain.verify.matrix import EDGE_CASES, MODEL, REAL_SIZE, TRAINING, Matrix, RowKey
from vktrain.verify.model import BLOCKS, COMPILED, ModelSetup, check_model_accuracy, check_model_invariance
from vktrain.verify.ops import check_op_accuracy, check_op_invariance
from vktrain.verify.planning import plan_verification, real_shape, whole_model_shape
from vktrain.verify.quantized import check_quantized_ops
from vktrain.verify.real_size import RealSizeCheck

log = logging.getLogger(__name__)
_WHOLE = "the small cells and the whole model"
# Five minutes by default. A chip needs seconds for a block, so only a machine that could never train the recipe waits.
_BLOCK_SHARE_OF_TIMEOUT = 1 / 6


def verify_backend(config: Config, world: World, require_invariance: bool = False) -> Conformance:
    """Verifies each rank's device, and returns the worst rank's result."""
    with world.propagate_errors():
        if require_invariance and config.recipe:
            raise VktrainError(f"invariance cannot hold, because precision={config.recipe} shares scales among tokens.")
        plan = plan_verification(config, world.size)
        plan.backend.start(world.local_rank, bool(plan.config.deterministic))
        plan.attention_kernel()
        machine, small = Machine(plan), whole_model_shape(plan.config)
        with idle_cores(plan.backend):
            whole = Trial(_WHOLE, small, machine.why_not(small_cells_cost(plan, small), share_of_timeout=1))
        plan, weights = (plan, WeightSource("not read", None, None)) if whole.why_not else _with_weights(plan)
        out = str(_new_folder(config.out)) if world.is_main_process else None
    out = world.gather(out)[0]
    with world.propagate_errors(), idle_cores(plan.backend):
        verification = Verification(plan, world, Path(out), require_invariance or config.exact)
        verification.try_small_cells(whole)
        trials = verification.try_real_size(real_shape(plan, world.size, config.model.mask_documents), machine)
        result = verification.result((whole, *trials), weights)
    if world.size > 1:
        result = _worst_rank([parse_as(Conformance, of_rank) for of_rank in world.gather(plain(result))])
    with world.propagate_errors():
        if world.is_main_process:
            _write(result)
    return result


class Verification:
    """One rank's checks, and what they have found."""

    def __init__(self, plan: Plan, world: World, out: Path, invariance_required: bool) -> None:
        config, backend = plan.config, plan.backend
        inject = partial(Injection(config.fault).into_block, world=world) if config.fault else None
        on = partial(Candidate, backend, model=config.model, precision=plan.precision, inject=inject)
        self._plan, self._out, self._device = plan, out, shadow_device(config.shadow.device, backend)
        self._candidate = on(plan.ops(), compiled=bool(config.compile), recipe=config.recipe)
        # Portable ops would pass whatever the backend's own kernels do.
        self._displaced = on(backend.ops()) if config.exact else None
        origin = Origin(0, world.rank, "", backend.name, config.fault, provenance(backend), exact=config.exact)
        self._matrix = Matrix(out, origin, invariance_required, world.size)
        self._parameters: tuple[ParameterGradient, ...] = ()
        self._aggregates: tuple[Aggregates, ...] = ()
        self._swaps: tuple[Swap, ...] = ()

    def try_small_cells(self, whole: Trial) -> None:
        matrix, candidate, displaced, seed = self._matrix, self._candidate, self._displaced, self._plan.config.seed
        if whole.why_not:
            names = {op: implementation(candidate.ops_for(op), op) for op in candidate.op_names}
            names[MODEL] = candidate.implementation
            for op, cell in _required(candidate):
                if cell != REAL_SIZE:
                    matrix.enter_gap(RowKey(op, cell), names[op], whole.not_tried())
            for op, cell in itertools.product([*_laid_out(candidate), MODEL], CELLS):
                matrix.enter_invariance_gap(RowKey(op, cell), names[op], whole.not_tried())
            return
        setup = ModelSetup(self._plan.initial_weights, self._device, whole.shape.sequences, whole.shape.seq_len, seed)
        log.info("checking each op")
        for op in _laid_out(candidate):
            check_op_accuracy(matrix, candidate, op, seed, displaced=False)
            check_op_invariance(matrix, candidate, op, seed)
            if displaced:
                check_op_accuracy(matrix, displaced, op, seed, displaced=True)
        if candidate.recipe:
            check_quantized_ops(matrix, candidate, seed)
        if candidate.model.experts:
            check_expert_ops(matrix, candidate, seed)
        log.info("checking the model's accuracy")
        self._parameters = check_model_accuracy(matrix, setup, candidate, displaced)
        log.info("checking the model's invariance")
        check_model_invariance(matrix, setup, candidate)
        log.info("checking decoding")
        self._aggregates = check_decoding(matrix, setup, candidate)
        # A swap would change later roundings to 8 bits or the routing, and so need a reference of its own.
        can_swap = not (candidate.recipe or candidate.model.experts)
        if can_swap and any((r.op, r.cell, r.status) == (MODEL, TRAINING, "fail") for r in matrix.rows()):
            log.info("swapping each op for its trusted version")
            self._swaps = try_swaps(setup, candidate)

    def try_real_size(self, shape: Shape, machine: Machine) -> list[Trial]:
        check = RealSizeCheck(
            self._matrix, self._candidate, self._displaced, shape, self._device, self._plan.config.seed
        )
        trials = []
        for block in self._candidate.spec.kinds.values():
            why_not = machine.why_not(real_size_cost(self._plan, block, shape), _BLOCK_SHARE_OF_TIMEOUT)
            log.info("%s the %s on %s", "not trying" if why_not else "checking", block.kind, shape)
            trials.append(check.check(block, why_not))
        check.finish()
        return trials

    def result(self, trials: tuple[Trial, ...], weights: WeightSource) -> Conformance:
        config, backend, precision, rows = (
            self._plan.config,
            self._plan.backend,
            self._plan.precision,
            self._matrix.rows(),
        )
        failed_ops = {row.op for row in rows if row.status == "fail" and row.accuracy and not row.displaced}
        remarks = [diagnosis(self._swaps, failed_ops, precision)] if self._swaps else []
        remarks += notes(rows, self._parameters)
        if config.recipe:
            remarks.append(f"{self._plan.describe_recipe()} Decoding and the invariance rows are unquantized.")
        used = (precision, *numbers_of(config.recipe))
        if declared := [f"{op}: {text}" for op, text in declared_formats(backend).items() if op.endswith(used)]:
            remarks.append(f"The control rounds as the backend declares. {'; '.join(declared)}.")
        counters = backend.counters()
        if counters:
            remarks.append(f"The backend counted: {', '.join(f'{name} {n:,}' for name, n in counters.items())}.")
        whole, *blocks = trials
        tried = [group[0].shape for group in (blocks, [whole]) if not any(trial.why_not for trial in group)]
        return Conformance(
            *verdict(rows, self._candidate, config.fault, blocks[0].shape),
            backend=backend.name,
            precision=config.precision,
            exact=config.exact,
            fault=config.fault,
            invariance_required=self._matrix.invariance_required,
            rows=rows,
            parameter_gradients=self._parameters,
            aggregates=self._aggregates,
            swaps=self._swaps,
            notes=tuple(remarks),
            weights=weights,
            contract_sha256=load_contract().sha256,
            provenance=self._plan.provenance() | {f"counters.{name}": str(count) for name, count in counters.items()},
            config=config,
            out=str(self._out),
            trials=trials,
            largest_shape=max(tried, key=lambda shape: shape.tokens, default=None),
        )


def _with_weights(plan: Plan) -> tuple[Plan, WeightSource]:
    """The plan with its real weights, opened and held to their pins before anything is checked or written."""
    model = plan.config.model
    if not model.init:
        return plan, WeightSource(f"seed {plan.config.seed}", None, None)
    real = open_pretrained(model.init, model.init_revision, model.init_sha256)
    return replace(plan, initial_weights=real.weights), WeightSource(model.init, real.revision, real.sha256)


def _new_folder(out: str | None) -> Path:
    if out is None:
        return RunDirectory.new_path()
    path = Path(out).expanduser()
    if is_occupied(path):
        raise VktrainError(f"out={out} exists, and verify overwrites nothing. Name a new or empty folder.")
    path.mkdir(parents=True, exist_ok=True)
    return path


def _worst_rank(results: list[Conformance]) -> Conformance:
    verdicts = [result.verdict for result in results]
    rank = verdicts.index(worst(verdicts))
    every = ", ".join(f"{number}: {word}" for number, word in enumerate(verdicts))
    note = f"Each rank verified its own device ({every}). The rows are those of rank {rank}."
    return replace(results[rank], reason=f"rank {rank}: {results[rank].reason}", notes=(*results[rank].notes, note))


def _write(result: Conformance) -> None:
    write_json(Path(result.out, "verify.json"), FORMAT, result)
    try:
        write_verify_report(result, Path(result.out, "report.html"))
    except Exception as error:
        log.warning("report.html was not written: %s", describe(error))


def _laid_out(candidate: Candidate) -> list[str]:
    """The ops that are sampled in the cells of layouts."""
    return [op for op in candidate.op_names if OPS[op].sample]


def _required(candidate: Candidate) -> list[tuple[str, str]]:
    """The ops and cells that a `pass` needs: each op in every cell, and the model with its blocks and ops."""
    trained = {op for block in candidate.spec.kinds.values() for op in direct_ops(block, bool(candidate.recipe))}
    places = [
        (op, cell)
        for op in candidate.op_names
        for cell in (*(CELLS if OPS[op].sample else [EDGE_CASES]), *[TRAINING, REAL_SIZE] * (op in trained))
    ]
    return places + [(MODEL, cell) for cell in (TRAINING, BLOCKS, *[COMPILED] * candidate.compiled, REAL_SIZE)]


def verdict(rows: Sequence[Row], candidate: Candidate, fault: str | None, real: Shape) -> Decision:
    """The verdict of the gating rows."""
    gating, places = [row for row in rows if row.gates], _required(candidate)
    accurate = sum(row.status == "pass" and "accuracy" in row.judgment for row in rows)
    invariant = " Every invariance row is bitwise." if any("invariance" in row.judgment for row in gating) else ""
    return decide(
        failures=[_failure(row) for row in sorted(gating, key=_cause_first) if row.status == "fail"],
        gaps=[row.detail for row in gating if row.status == "n/a"],
        checked={f"{row.judgment} of {row.op} in {row.cell}": True for row in gating if not row.displaced},
        required=(
            f"{way}_accuracy of {op} in {cell}"
            for op, cell in places
            for way in ("forward", *["gradient"] * (op == MODEL or OPS[op].has_backward))
        ),
        caveats=[f"fault={fault} changed nothing that stands out from rounding in this model."] if fault else [],
        passed=f"no error stood out from rounding in {accurate} accuracy rows, which include the recipe's micro-batch: "
        f"{real}.{invariant}",
    )


def notes(rows: Sequence[Row], parameters: Sequence[ParameterGradient]) -> list[str]:
    found = []
    if own := sorted({row.implementation for row in rows if row.displaced}):
        found.append(
            f"exact=true trains without the backend's own kernels ({', '.join(own)}). Their ops are judged too, in "
            "rows of their own, and for accuracy only."
        )
    if varying := [row for row in rows if row.outcome == "varies"]:
        # A kernel that raised has an infinite difference, and one that gave NaN has that.
        broken = sum(not math.isfinite(row.difference or 0) for row in varying)
        why = f"In {broken} a kernel raised or gave no finite value." if broken else "That is usual for fast kernels."
        found.append(
            f"Bits differ in {counted(len(varying), 'invariance row')}. {why} Those rows count in the verdict only "
            "with exact=true or --require invariance."
        )
    passing = [row.accuracy for row in rows if row.status == "pass" and row.accuracy]
    if beyond := [accuracy for accuracy in passing if accuracy.within_fixed_limit is False]:
        shared = sum(not accuracy.control_within_fixed_limit for accuracy in beyond)
        found.append(
            f"RL-Kernel's fixed limits are exceeded in {counted(len(beyond), 'passing row')}."
            + (f" In {shared} of them the control exceeds them too, so rounding alone can do that." if shared else "")
        )
    if blind := [parameter.name for parameter in parameters if parameter.status == "n/a"]:
        found.append(f"The whole-model check could not decide the gradients of {listing(blind)}.")
    return found


def _failure(row: Row) -> str:
    own = " That is the backend's own kernel, which exact=true replaces." if row.displaced else ""
    return f"{row.detail} Implementation: {row.implementation}.{own}"


def _cause_first(row: Row) -> tuple[bool, ...]:
    """A sort key. The model is made of ops, and a wrong forward pass makes its backward wrong too."""
    is_whole = row.op == MODEL and row.cell not in (BLOCKS, COMPILED, REAL_SIZE)
    symptoms = ("invariance" in row.judgment, row.op == MODEL, is_whole, is_composite(row.op))
    return (*symptoms, row.judgment.startswith("gradient"), row.displaced)
