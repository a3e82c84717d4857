"""Op bisection for a model that fails: is it one kernel, several, or none?"""

from vktrain.record.conformance import Swap
from vktrain.verify.accuracy import AccuracyRow
from vktrain.verify.candidate import Candidate, KernelError, implementation
from vktrain.verify.model import BlockRunner, Expected, ModelSetup

ALL, COMPILER = "all", "compiler"


def try_swaps(setup: ModelSetup, candidate: Candidate) -> tuple[Swap, ...]:
    """The whole model with each op trusted in turn, and with all. They walk down the blocks together."""
    ops = candidate.spec.op_names
    trusted = {op: [op] for op in ops} | {ALL: ops}
    if candidate.compiled:
        trusted[COMPILER] = []
    batch = setup.batch(candidate, 0)
    expected = Expected(setup, candidate, batch)
    rows = {swap: AccuracyRow() for swap in trusted}
    runners: dict[str, BlockRunner] = {}
    for block in reversed(candidate.blocks):
        expected.advance(block)
        for swap, row in rows.items():
            if row.error:
                continue
            try:
                if swap not in runners:
                    runners[swap] = BlockRunner(candidate.trusting(*trusted[swap]), setup.weights, batch)
                    row.enter(*expected.score_logprobs(runners[swap].logprobs_BT))
                runner = runners[swap]
                for scored in expected.score_gradients(runner.parameter_gradients(block, runner.backward(block).call)):
                    row.enter(*scored)
            except KernelError as error:
                row.error = str(error)
    replaced = {
        op: ", ".join(sorted({implementation(candidate.ops_in(b), op) for b in candidate.blocks})) for op in ops
    }
    return tuple(
        Swap(swap, replaced.get(swap, candidate.implementation), row.outcome()[0], row.accuracy)
        for swap, row in rows.items()
    )


def diagnosis(swaps: tuple[Swap, ...], failed_ops: set[str], precision: str) -> str:
    status = {swap.op: swap.status for swap in swaps}
    single = [swap for swap in swaps if swap.op not in (ALL, COMPILER)]
    fixes = [swap for swap in single if swap.status == "pass"]
    # Where the model only just fails, chance can fix it too. The head is made of other ops, so it comes last.
    fixes.sort(key=lambda swap: swap.op not in failed_ops)
    if status.get(COMPILER) == "pass":
        return "The same kernels pass when they run eagerly: look at the compiler."
    if len(fixes) == len(single):
        return "The whole model passes after any swap, so its failure comes and goes, or needs other inputs."
    if fixes:
        return (
            f"The whole model passes with the trusted {fixes[0].op} in place of {fixes[0].replaced}: "
            f"it is this kernel, not {precision.upper()} itself."
        )
    if status[ALL] == "pass":
        return (
            "The whole model passes with all ops trusted, but with no single swap: "
            f"it is several kernels, not {precision.upper()} itself."
        )
    if status[ALL] == "fail":
        return "The whole model fails even with all ops trusted. Look at casts, residual sums and RoPE tables."
    return f"Even with all ops trusted the whole model cannot be judged: that is {precision.upper()} itself."
