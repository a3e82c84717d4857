"""Where in a step's batch each round of checks looks, and how many blocks there is room to record."""

import itertools
import random
from collections.abc import Iterable, Sequence

import numpy as np

from vktrain.config.schema import Config
from vktrain.engine.observer import Step
from vktrain.model.families import model_spec
from vktrain.model.memory import recorded_bytes
from vktrain.model.spec import ModelSpec
from vktrain.numerics.contract import load_contract
from vktrain.shadow.native.check import Round
from vktrain.shadow.native.context import ShadowContext
from vktrain.shadow.schedule import Due, Schedule, ScheduleInputs


class RoundChooser:
    """Tells the schedule what is new in each batch, and finds the sequences for what is due."""

    def __init__(self, context: ShadowContext, schedule: Schedule) -> None:
        self._context, self._schedule, self._spec = context, schedule, context.engine.model.spec
        self._room = self._recording_room()
        self._seen_in_batches: set[str] = set()

    def round_at(self, step: Step) -> Round | None:
        config, schedule, unusual = self._context.config, self._schedule, self._unusual_sequences(step)
        new = [rows_B for name, rows_B in unusual.items() if rows_B.any() and name not in self._seen_in_batches]
        self._seen_in_batches |= {name for name, rows_B in unusual.items() if rows_B.any()}
        if new:
            schedule.request(schedule.blocks[: len(self._spec.kinds)], wiring=True)
        due = schedule.due_at(step.number, step.number == config.last_step, self._fitting)
        if due is None:
            return None
        if not due.is_thorough:
            return self._spot(due, step, np.logical_or.reduce(list(unusual.values())))
        if due.is_spot:
            return self._sweep(due, step)
        # Replays alternate between the ends of the step, since the last micro-batch is the one with padding.
        passes, visit = len(step.micro_batches), due.number % len(step.micro_batches)
        usual = passes - 1 - visit // 2 if visit % 2 else visit // 2
        micro_batch = self._place(new[0], 0)[0] if new and self._own(new[0]).size else usual
        return Round(**vars(due), step=step, micro_batch=micro_batch)

    def _sweep(self, due: Due, step: Step) -> Round:
        """The prefix that reaches beyond this rank's earliest document boundary, or else one of its last sequence."""
        length, boundaries_BT = self._context.config.seq_len, self._boundaries(step)
        rows_B, tokens = np.ones(len(boundaries_BT), bool), least_spot_tokens(self._spec, due.blocks, length)
        if (places := np.flatnonzero(self._share(boundaries_BT).any(0))).size:
            first = places[0]
            rows_B, tokens = boundaries_BT[:, first], min(length, max(tokens, 2 * int(first + 1)))
        micro_batch, sequence = self._place(rows_B, -1)
        return Round(**vars(due), step=step, micro_batch=micro_batch, sequence=sequence, tokens=tokens)

    def _spot(self, due: Due, step: Step, unusual_B: np.ndarray) -> Round:
        turn, position = divmod(due.number, len(self._schedule.blocks))
        # Every other turn goes to a sequence with a document boundary or with padding, if the batch has one.
        rows_B = unusual_B if turn % 2 and self._own(unusual_B).size else np.ones_like(unusual_B)
        micro_batch, sequence = self._place(rows_B, random.Random(due.number).randrange(len(rows_B)))
        length = self._context.config.seq_len
        tokens = max(least_spot_tokens(self._spec, due.blocks, length), length >> (turn + position) % 4)
        return Round(**vars(due), step=step, micro_batch=micro_batch, sequence=sequence, tokens=tokens)

    def _unusual_sequences(self, step: Step) -> dict[str, np.ndarray]:
        """Which of the whole batch's sequences take the kernels down paths that the others do not."""
        return {"padding": (step.batch.weights_BT == 0).any(1), "boundary": self._boundaries(step).any(1)}

    def _boundaries(self, step: Step) -> np.ndarray:
        """Where in the whole batch a masked document ends, with more of its sequence to come."""
        model, ids_BT = self._context.config.model, step.batch.windows_BW[:, :-2]
        return ids_BT == model.end_of_document if model.mask_documents else np.zeros((len(ids_BT), 0), bool)

    def _share(self, rows: np.ndarray) -> np.ndarray:
        """This rank's rows of the whole batch."""
        return rows[self._context.world.rank :: self._context.world.size]

    def _own(self, rows_B: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self._share(rows_B))

    def _place(self, rows_B: np.ndarray, choice: int) -> tuple[int, int]:
        """The micro-batch, and the sequence in it, of one of these rows that is this rank's."""
        own = self._own(rows_B)
        return divmod(int(own[choice % len(own)]) if own.size else 0, self._context.layout.rows)

    def _fitting(self, queue: Sequence[str]) -> tuple[str, ...]:
        return first_to_record(self._context.config, queue, self._context.layout.rows, self._room)

    def _recording_room(self) -> float:
        """The least of the ranks' room. A collective."""
        return min(self._context.world.gather(recording_room(self._spec, self._context.spare_bytes())))


def least_spot_tokens(spec: ModelSpec, blocks: Iterable[str], seq_len: int) -> int:
    """The shortest prefix that a spot check of these blocks takes. It reaches beyond a window that a sequence fills."""
    windows = [spec.blocks[name].window or 0 for name in blocks]
    beyond = max((window for window in windows if window < seq_len), default=0)
    return min(seq_len, beyond + load_contract().sampling.spot_tokens)


def recording_room(spec: ModelSpec, spare_bytes: int | None) -> float:
    """The bytes that one step may record, given those that training leaves free."""
    room = max(load_contract().schedule.least_recording_bytes, 8 * spec.parameter_count)
    return room if spare_bytes is None else min(room, spare_bytes / 2)


def first_to_record(config: Config, queue: Sequence[str], rows: int, room: float) -> tuple[str, ...]:
    """As many of the first blocks as fit in `room`, and at least one."""
    sizes = itertools.accumulate(recorded_bytes(config, model_spec(config.model).blocks[name], rows) for name in queue)
    return tuple(queue[: max(1, len(list(itertools.takewhile(lambda size: size <= room, sizes))))])


def kinds_first(spec: ModelSpec) -> list[str]:
    """The blocks' names, starting with the head and then one block of every other kind."""
    return list(dict.fromkeys([spec.head.name, *(block.name for block in spec.kinds.values()), *spec.blocks]))


def schedule_inputs(context: ShadowContext) -> ScheduleInputs:
    config, spec = context.config, context.engine.model.spec
    flops = spec.flops_per_token(config.seq_len) * config.tokens_per_step / context.world.size
    return ScheduleInputs(kinds_first(spec), flops, config.shadow.every, config.shadow.budget)
