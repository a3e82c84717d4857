"""Scores a stored model on evaluation windows, on one backend and any number of ranks.

`vktrain eval` also checks a run's recorded losses against the new ones.
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from vktrain.backend import Backend
from vktrain.backend.discovery import choose_precision, load_backend
from vktrain.backend.formats import DTYPES
from vktrain.backend.provenance import provenance
from vktrain.config.schema import Precision
from vktrain.data.corpus import load_corpus, load_eval_windows
from vktrain.data.layout import BatchLayout
from vktrain.distributed.world import World
from vktrain.engine.evaluate import window_losses
from vktrain.errors import SharedError, VktrainError
from vktrain.inference.load import StoredModel, load_model
from vktrain.inference.scoring_config import ScoringConfig
from vktrain.model.decoder import Decoder
from vktrain.model.spec import ComputeContext
from vktrain.record.checksums import windows_sha256
from vktrain.record.directory import WINDOWS, RunDirectory, is_run, runs_in
from vktrain.record.reference import Reference
from vktrain.record.run import Run, Score, describe_device, is_rounded, read_run
from vktrain.record.schema import Audit

log = logging.getLogger(__name__)

# A Hugging Face model names only its longest context, which may be far more than is needed to measure a loss.
_PRETRAINED_SEQ_LEN = 256
_TOKENS_PER_PASS = 2048


@dataclass(frozen=True)
class Windows:
    ids_NW: np.ndarray
    audit: Audit | None


def choose_windows(model: StoredModel, config: ScoringConfig) -> Windows:
    """The evaluation windows: those of the text in `config`, or else those that the run stored."""
    if config.has_text:
        return _from_text(model, config)
    assert model.run, "callers ask for data.eval before they open a model that has no windows"
    record = model.run.read_run()
    try:
        ids_NW = model.run.read_eval_windows()
        if windows_sha256(ids_NW) != record.hashes.eval_windows:
            raise VktrainError(f"{WINDOWS} does not hold the windows that run.json names.")
    except VktrainError as error:
        raise VktrainError(f"in {model.run.path}, {error}\nGet an unchanged copy, or add data.eval=.") from None
    return Windows(ids_NW, record.audit)


def _from_text(model: StoredModel, config: ScoringConfig) -> Windows:
    seq_len = config.seq_len or (model.seq_len if model.run else min(model.seq_len, _PRETRAINED_SEQ_LEN))
    if not model.run and seq_len > model.seq_len:
        raise VktrainError(f"seq_len={seq_len} is beyond the model's longest context, {model.seq_len:,}.")
    if not (model.run and config.data.train):
        ids_NW, audit = load_eval_windows(config.data, model.tokenizer, seq_len)
        if not config.data.eval:
            log.warning("these windows are from data.train, so the model may have seen them. Add data.eval=.")
        return Windows(ids_NW, audit if config.data.eval else None)
    # A run knows what it trained on, so an audit against any other text is worth nothing.
    record, data = model.run.read_run(), config.data
    if data.train == record.config.data.train and data.max_tokens in ((), ("auto",)):
        data = replace(data, max_tokens=record.config.data.max_tokens)
    corpus = load_corpus(data, model.tokenizer, seq_len)
    if corpus.train_sha256 == record.hashes.train_tokens:
        return Windows(corpus.eval_windows_NW, corpus.audit)
    log.warning("data.train does not give the tokens that %s trained on, so its audit does not count.", model.run.path)
    return Windows(corpus.eval_windows_NW, None)


@dataclass(frozen=True)
class Scorer:
    backend: Backend
    precision: Precision
    world: World
    #: Windows in a forward pass. None fills it to a fixed number of tokens.
    micro_batch_size: int | None = None
    exact: bool = False

    def __post_init__(self) -> None:
        choose_precision(self.backend, self.precision)
        self.backend.start(self.world.local_rank, self.exact or self.backend.deterministic_by_default)

    @staticmethod
    def from_config(config: ScoringConfig, default_backend: str, world: World) -> "Scorer":
        """A scorer in FP32, unless `config` says otherwise."""
        precision: Precision = "fp32" if config.precision == "auto" else config.precision
        return Scorer(load_backend(config.backend or default_backend), precision, world, config.micro_batch_size)

    def score(self, model: StoredModel, windows: Windows) -> Score:
        """Scores `model` on `windows`. Every rank must call this, and each holds the whole model."""
        backend, ids_NW, seq_len = self.backend, windows.ids_NW, windows.ids_NW.shape[1] - 1
        with self.world.propagate_errors():
            if not 0 <= ids_NW.min() <= ids_NW.max() < model.config.vocab_size:
                raise VktrainError(f"the windows hold token ids outside the model's {model.config.vocab_size:,}.")
            ops = backend.invariant_ops() if self.exact else backend.ops()
            decoder = Decoder(
                ComputeContext(ops, model.config, DTYPES[self.precision]), seq_len, model.weights, backend.device
            )
        sha256 = windows_sha256(ids_NW)
        ranks = self.world.gather([sha256, self.precision, self.micro_batch_size])
        with self.world.propagate_errors():
            if ranks[self.world.rank] != ranks[0]:
                raise VktrainError("the windows or the precision are not the same as on rank 0.")
        with backend.full_precision():
            rows = self.micro_batch_size or max(1, _TOKENS_PER_PASS // seq_len)
            losses = window_losses(decoder, ids_NW, rows, backend.device, self.world)
        facts = provenance(backend)
        device, rounded = describe_device(facts, self.precision), is_rounded(facts, self.precision)
        return Score(np.array(losses), sha256, model.step, windows.audit, device, rounded)


@dataclass(frozen=True)
class EvalResult:
    model: str
    #: The step of the checkpoint, for a run.
    step: int | None
    loss: float
    se: float | None
    #: None if the tokenizer is not known.
    bits_per_byte: float | None
    windows: int
    seq_len: int
    windows_sha256: str
    audit: Audit | None
    device: str
    #: These two are None unless a run recorded losses for the same weights and windows.
    recorded_loss: float | None
    reproduced: bool | None
    #: What was changed in a run's folder after it ended.
    edits: tuple[str, ...]
    losses: tuple[float, ...]


def evaluate_model(name: str, config: ScoringConfig, world: World) -> EvalResult:
    with world.propagate_errors():
        run = _read_if_run(name, config)
        scorer = _scorer_for_run(run, config, world) if run else Scorer.from_config(config, "auto", world)
        model = load_model(name, config.data.tokenizer)
        windows = choose_windows(model, config)
    score = scorer.score(model, windows)
    if not math.isfinite(score.loss):
        raise SharedError(f"the loss of {name} is NaN or infinite on {score.device}.")
    targets_NT, count = windows.ids_NW[:, 1:], len(score.losses_N)
    text_bytes = model.tokenizer.count_bytes(targets_NT)
    recorded = run.recorded if run else None
    if recorded and (recorded.windows_sha256, recorded.step) != (score.windows_sha256, score.step):
        recorded = None
    return EvalResult(
        model=name,
        step=model.step,
        loss=score.loss,
        se=float(score.losses_N.std(ddof=1)) / math.sqrt(count) if count > 1 else None,
        bits_per_byte=score.loss * targets_NT.size / math.log(2) / text_bytes if text_bytes else None,
        windows=count,
        seq_len=targets_NT.shape[1],
        windows_sha256=score.windows_sha256,
        audit=score.audit,
        device=score.device,
        recorded_loss=recorded.loss if recorded else None,
        reproduced=score.reproduces(recorded) if recorded else None,
        edits=run.status.edits if run else (),
        losses=tuple(score.losses_N.tolist()),
    )


def _read_if_run(name: str, config: ScoringConfig) -> Run | None:
    path = Reference.parse(name).path
    if is_run(path):
        if RunDirectory(path).is_external_loop():
            raise VktrainError(f"{name} is the folder of a vktrain.Shadow, and holds no weights. Name the saved model.")
        return read_run(path, name)
    if not (path / "config.json").exists() and (inside := runs_in(path) or runs_in(path / "candidate")):
        raise VktrainError(f"{name} holds runs, and is none itself. Name one, such as {inside[0]}.")
    if not config.has_text:
        raise VktrainError(
            f"{name} is not a run, and so has no evaluation windows.\n"
            "For a Hugging Face model, add data.eval=, the text to score it on."
        )
    return None


def _scorer_for_run(run: Run, config: ScoringConfig, world: World) -> Scorer:
    """A scorer with the run's own settings, as far as this machine and `config` allow, and without its fault."""
    trained = run.record.config
    try:
        backend = load_backend(config.backend or trained.backend)
    except VktrainError:
        if config.backend:
            raise
        backend = load_backend("auto")
        log.info("the run's backend, %s, is not usable here, so %s scores it", trained.backend, backend.name)
    precision = config.precision
    if precision == "auto":
        precision = trained.float_precision if trained.float_precision in backend.precisions() else "fp32"
    rows = BatchLayout.of(trained.batch_size, trained.micro_batch_size, run.record.starts[-1].world_size).rows
    return Scorer(backend, precision, world, config.micro_batch_size or rows, trained.exact)
