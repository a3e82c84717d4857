"""`branch_from`: what a new run takes over from another's checkpoint, what it may change, and what it must announce."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vktrain.config.parse import parse_as
from vktrain.config.schema import Config, flatten
from vktrain.data.corpus import Corpus
from vktrain.data.sampler import continued_order, mixture, position_after, taken_at
from vktrain.engine.observer import Observer
from vktrain.errors import VktrainError
from vktrain.record.checkpoint import Checkpoint, peek_checkpoint
from vktrain.record.directory import RunDirectory, is_run
from vktrain.record.files import NewerFormatError
from vktrain.record.reference import Reference
from vktrain.record.run import devices_of, finding_of, read_overview
from vktrain.record.schema import Alarm, Audit, DataOrder, Parent, RunRecord, SourceOrder, Summary
from vktrain.record.verdict import amend
from vktrain.train.observers.checkpoint import load_tensors
from vktrain.train.observers.records import edits_since_last_launch

# The stored weights and optimizer state mean nothing without these.
_FIXED = ("model.", "optimizer.name")
# A longer context is trained with other position tables.
_FREE = ("model.init", "model.rope", "model.mask_documents", "model.end_of_document")


@dataclass(frozen=True)
class BranchPoint:
    """The run and checkpoint that a branch starts from, while it has no checkpoint of its own."""

    directory: RunDirectory
    record: RunRecord
    checkpoint: Checkpoint

    def parent(self) -> Parent:
        """What the branch records of it. Only a fault that may lie in the steps taken over is inherited."""
        folder, step, earlier = self.directory.path, self.checkpoint.step, self.record.parent
        overview = read_overview(folder)
        # The checkpoint has its own copy of the alarms, which outlives the loss of the other records.
        alarms = parse_as(dict[str, Alarm], self.checkpoint.parts.get("shadow", {}).get("alarms", {}))
        found = overview.shadow.findings or tuple(map(finding_of, alarms.values()))
        findings = tuple(replace(finding, capsule=None) for finding in found if finding.step <= step)
        caveats = list(earlier.caveats if earlier else ())
        # A summary has the cause first. Of mere alarms, any may be the cause.
        causes = found[:1] if overview.summary else found
        if not findings and any(
            max(cause.last_right_step or 0, earlier.step if earlier else 0) < step for cause in causes
        ):
            caveats.append(f"the parent has a fault that may have begun by step {step}, where this run took over")
        if overview.edits or edits_since_last_launch(self.directory, self.record, self.checkpoint):
            caveats.append("the parent's records were edited or damaged")
        verdict = "fail" if found else overview.shadow.verdict if overview.summary else "unchecked"
        return Parent(
            run=str(folder),
            step=step,
            checkpoint_sha256=self.checkpoint.sha256,
            devices=devices_of(self.record, step),
            verdict=verdict,
            tokens=overview.outline.tokens_until(step) or 0,
            is_checked=verdict in ("pass", "fail") and not overview.outline.steps_before_shadow,
            fault=overview.outline.fault,
            findings=findings or (earlier.findings if earlier else ()),
            caveats=tuple(caveats),
        )

    def order(self, fresh: DataOrder) -> DataOrder:
        return continued_order(fresh, self._own_order(fresh), self.checkpoint.step)

    def load(self, observers: Sequence[Observer], precision: str) -> None:
        """Restores the weights, the optimizer and the count of steps. A twin starts as a copy of them."""
        checkpoint, parts = self.checkpoint, {observer.state_key: observer for observer in observers}
        weights, state = parts["model"].state().tensors, parts["optimizer"].state().tensors
        if precision != self.record.config.float_precision:
            # The loss scale belongs to the precision, and all other state to a parameter.
            state = {name: held for name, held in state.items() if "/" in name}
        load_tensors(checkpoint, "model", weights)
        load_tensors(checkpoint, "optimizer", state)
        parts["metrics"].restore(checkpoint.parts["metrics"] | {"tokens": 0, "seconds": 0.0, "skipped": 0})
        if twin := parts.get("twin"):
            tensors = twin.state().tensors
            load_tensors(checkpoint, "model", {name: held for name, held in tensors.items() if name in weights})
            load_tensors(checkpoint, "optimizer", {name: held for name, held in tensors.items() if name not in weights})

    def audit(self, corpus: Corpus) -> Audit | None:
        """The audit of the evaluation windows, if they were also looked for in all that the parent trained on."""
        if corpus.eval_sha256 == self.record.hashes.eval_windows:
            return corpus.audit if self.record.audit else None
        own = corpus.order(0, 1, 1)
        is_searched = {source.sha256 for source in self._own_order(own).sources} <= {s.sha256 for s in own.sources}
        return corpus.audit if is_searched else None

    def announcements(self, order: DataOrder, corpus: Corpus) -> Iterator[str]:
        """A sentence for each change by which the branch may train on text that its parent has seen."""
        before = self._own_order(order)
        for key in ("seed", "seq_len"):
            if getattr(order, key) != getattr(before, key):
                yield f"{key} is not the parent's, so the data is shuffled anew, and text that it has seen will recur."
        known = {source.sha256 for source in before.sources}
        for label, source in zip(corpus.labels, order.sources, strict=False):
            if source.sha256 not in known:
                yield f"{label} is new to this branch, and read from its start: any of the parent's text will recur."

    def _own_order(self, fresh: DataOrder) -> DataOrder:
        """The parent's order. Format 1 has none, but a hash that tells whether `fresh` has the same sources."""
        if self.record.order:
            return self.record.order
        config, sha256 = self.record.config, self.record.hashes.train_tokens
        weights, hashes = mixture(config.data)[1], [source.sha256 for source in fresh.sources]
        if Corpus.mixture_sha256(hashes[: len(weights)], weights) != sha256:
            hashes, weights = [sha256], [1]
        sources = (SourceOrder(hashes[index], weight, index) for index, weight in enumerate(weights))
        return DataOrder(config.seed, config.seq_len, config.batch_size, tuple(sources))


def find_origin(name: str, recorded: Parent | None) -> BranchPoint:
    """Opens `branch_from`. `recorded` is what an earlier launch of the branch has found there."""
    reference = Reference.parse(name)
    directory = RunDirectory(reference.path)
    if not is_run(reference.path) or directory.is_external_loop():
        raise VktrainError(f"branch_from={name} is not a run of vktrain train. Write RUN or RUN@STEP.")
    if recorded and reference.step is None:
        reference = replace(reference, step=recorded.step)
    checkpoint = peek_checkpoint(reference.checkpoint())
    if "optimizer" not in checkpoint.parts:
        raise VktrainError(f"branch_from={name} is a bundle, with no optimizer state. Export it, and use model.init.")
    return BranchPoint(directory, directory.read_run(), checkpoint)


def require_same_parent(config: Config, stored: RunRecord) -> None:
    """Refuses a resume whose `branch_from` is not the run's own. A parent may have moved, or be gone."""
    name, parent = config.branch_from, stored.parent
    if not name:
        return
    if parent:
        try:
            if find_origin(name, parent).checkpoint.sha256 == parent.checkpoint_sha256:
                return
        except NewerFormatError:
            raise
        except VktrainError:
            if name == stored.config.branch_from:
                return
    what = f"a branch of {parent.run}@{parent.step}" if parent else "a run that is no branch"
    raise VktrainError(
        f"{config.out} holds {what}, not a branch of what branch_from={name} is now.\n"
        "Name another out, or leave branch_from out to resume it."
    )


def require_branchable(config: Config, origin: BranchPoint, tokenizer_sha256: str) -> None:
    before, now, step = flatten(origin.record.config), flatten(config), origin.checkpoint.step
    fixed = [key for key in now if key.startswith(_FIXED) and not key.startswith(_FREE) and now[key] != before[key]]
    differences = [f"{key}={before[key]} (not {now[key]})" for key in fixed]
    differences += ["another tokenizer"] * (tokenizer_sha256 != origin.record.hashes.tokenizer)
    if differences:
        raise VktrainError(
            f"branch_from={config.branch_from} has {', '.join(differences)}.\n"
            "Give the parent's recipe and keys, and then those that the branch changes."
        )
    for key in ("steps", "stop_at", "shadow.twin_steps"):
        if now[key] and now[key] <= step:
            raise VktrainError(f"{key}={now[key]} must be above {step}: a branch counts on from its parent's step.")


def repeats(config: Config, corpus: Corpus, order: DataOrder, origin: BranchPoint | None) -> Iterator[str]:
    """The warnings of a run that may train on text which its first weights have seen, as a branch or an export."""
    card = Path(config.model.init or "", "README.md").expanduser()
    if origin:
        yield from origin.announcements(order, corpus)
    if order.after_step:
        taken = taken_at(order, position_after(order, config.steps))
        for label, shard, source, count in zip(corpus.labels, corpus.shards, order.sources, taken, strict=False):
            if source.taken and (epochs := count / shard.window_count(order.seq_len)) > 1:
                yield f"with its parent's steps, this branch makes {epochs:.3g} epochs of {label}: text will recur."
    elif config.model.init and card.is_file() and corpus.train_sha256.encode() in card.read_bytes():
        yield (
            "model.init has trained on these same tokens, and this run reads them from the start: with the same seed, "
            "it repeats those batches. To go on where that run stopped, use branch_from=RUN@STEP."
        )


class Inheritance(Observer):
    """Adds to a branch's verdict what is known of the steps that it took over."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent

    def summarize(self, summary: Summary, caveats: Sequence[str]) -> Summary:
        parent, own = self._parent, summary.shadow
        shadow = amend(own, parent.findings, parent.caveats)
        if own.findings:
            shadow = replace(own, findings=(*own.findings, *parent.findings))
        is_later = parent.verdict == "fail" and not parent.findings
        note = (
            f"Steps 1 to {parent.step} are the parent's, and this run has checked none of them. "
            f"The parent's verdict was {parent.verdict}{', for a later step' * is_later}."
        )
        doubts = [f"{caveat.capitalize()}." for caveat in parent.caveats if caveat != shadow.reason]
        return replace(summary, shadow=replace(shadow, notes=(note, *doubts, *shadow.notes)))
