"""The builder: from a config to a plan, from a plan to what trains, and then to the observers of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from vktrain.backend import Backend, Ops
from vktrain.backend.discovery import choose_precision, load_backend
from vktrain.backend.formats import DTYPES
from vktrain.backend.provenance import provenance
from vktrain.backend.quantization import RECIPES
from vktrain.config.schema import Config, ModelConfig, Precision
from vktrain.data.corpus import Corpus, choose_tokenizer, load_corpus
from vktrain.data.limits import with_token_limits
from vktrain.data.sampler import Batch, Sampler
from vktrain.data.tokenizer import Tokenizer, load_tokenizer
from vktrain.distributed.world import World
from vktrain.engine.base import Engine, EngineArgs
from vktrain.engine.clock import Clock
from vktrain.engine.factory import make_engine, require_engine
from vktrain.engine.observer import Observer
from vktrain.errors import VktrainError
from vktrain.faults.injection import Injection
from vktrain.io.snapshots import Pins
from vktrain.model.decoder import Block, Decoder, token_inputs
from vktrain.model.families import model_spec
from vktrain.model.lazy_weights import LazyWeights
from vktrain.model.spec import ComputeContext
from vktrain.model.weights import blank_weights, initial_weights, settled_model, shaped_model
from vktrain.numerics.contract import load_contract
from vktrain.optim.lr_schedule import learning_rate
from vktrain.record.schema import DataOrder, RunRecord
from vktrain.shadow.native.context import ShadowContext, shadow_device
from vktrain.shadow.native.observer import ShadowObserver
from vktrain.shadow.native.twin import Twin
from vktrain.train.branch import BranchPoint, Inheritance
from vktrain.train.data_loader import DataLoader, require_room_for_batches
from vktrain.train.estimate import require_room
from vktrain.train.init_files import InitFiles
from vktrain.train.initialize import initialize
from vktrain.train.memory_plan import Devices, layout_of, plan_memory, with_earlier_sums
from vktrain.train.observers.checkpoint import Checkpointer, Checkpoints, LiveTensors
from vktrain.train.observers.evaluation import Evaluator, Validator
from vktrain.train.observers.experts import ExpertLoadMeter
from vktrain.train.observers.metrics import MetricsReader
from vktrain.train.observers.quantization import QuantizationMeter
from vktrain.train.observers.records import RecordGuard
from vktrain.train.observers.signals import SignalHandler
from vktrain.train.observers.watchdog import Watchdog


@dataclass(frozen=True)
class Plan:
    """A config with `auto` resolved, and what resolving it has loaded. It holds no weights.

    The keys of the memory plan depend on the devices, and stay `auto` until `build_components`.
    """

    config: Config
    backend: Backend
    #: Why the layers run eagerly; None if they are compiled.
    eager_because: str | None
    tokenizer: Tokenizer
    #: FP32 on the host. Each lookup makes a new tensor.
    initial_weights: LazyWeights
    hub: Pins = field(default_factory=Pins)
    init_files: InitFiles | None = None
    #: The record of the run that this launch continues, and the newest step that it has a checkpoint of, or 0.
    stored: RunRecord | None = None
    stored_step: int = 0
    #: What a branch starts from, until it has a checkpoint of its own.
    origin: BranchPoint | None = None

    @property
    def is_fresh(self) -> bool:
        """Whether training starts from the initial weights, and not from a checkpoint."""
        return not (self.stored_step or self.origin)

    @property
    def own_steps(self) -> int:
        """The run's steps, without those that a branch has from its parent."""
        if self.origin:
            return self.config.steps - self.origin.checkpoint.step
        return self.config.steps - (self.stored.inherited_steps if self.stored else 0)

    def config_on(self, ranks: int) -> Config:
        """The config for so many ranks, with the order of sums of the run that it continues."""
        return with_earlier_sums(self.config, ranks, self.stored or (self.origin.record if self.origin else None))

    def ops(self) -> Ops:
        return self.backend.invariant_ops() if self.config.exact else self.backend.ops()

    @property
    def precision(self) -> Precision:
        """That of all that is not quantized."""
        return self.config.float_precision

    def attention_kernel(self) -> str | None:
        """The kernel of training's attention, if the backend names one. The backend must have been started."""
        config, model, device = self.config, self.config.model, self.backend.device
        if config.exact or type(self.backend).attention_kernel is Backend.attention_kernel:
            return None
        q_BHTD, k_BKTD = (
            torch.zeros(1, heads, config.seq_len, model.head_dim, dtype=DTYPES[self.precision], device=device)
            for heads in (model.heads, model.kv_heads)
        )
        ids_BT = torch.zeros(1, config.seq_len, dtype=torch.long, device=device)
        return self.backend.attention_kernel(q_BHTD, k_BKTD, token_inputs(model, ids_BT).get("segments"))

    def provenance(self) -> dict[str, str]:
        kernel = self.attention_kernel()
        return provenance(self.backend) | ({"attention": kernel} if kernel else {})

    def describe_recipe(self) -> str:
        """A sentence on what computes the quantized products."""
        kernel = self.backend.quantized_kernel(self.config.precision)
        how = f"by {kernel}" if kernel else "EMULATED: the same arithmetic, but slower and with no 8-bit kernel"
        return f"The layers' linears are in {self.config.precision}, {how}. All else is in {self.precision}."

    @property
    def parameters(self) -> int:
        return model_spec(self.config.model).parameter_count


@dataclass(frozen=True)
class Components:
    """What trains: for a run, and for a benchmark of one."""

    plan: Plan
    world: World
    corpus: Corpus
    order: DataOrder
    loader: DataLoader
    engine: Engine
    injection: Injection | None
    clock: Clock
    #: Made this early because it is large, and a launch that fails to make it must change no record.
    twin: Twin | None = None

    @property
    def shadow_context(self) -> ShadowContext:
        plan, layout, windows_NW = self.plan, self.loader.layout, self.corpus.eval_windows_NW
        return ShadowContext(
            plan.config, plan.precision, plan.backend, self.engine, self.world, layout, self.clock, windows_NW
        )

    def warm_up(self, step: int = 1) -> None:
        """Runs one backward pass that is thrown away.

        It compiles the layers outside any step's time. It also lets DDP settle its buckets, without which the
        first step after a resume would sum in another order than in an uninterrupted run.
        """
        if self.plan.config.compile or self.world.size > 1:
            try:
                self.engine.accumulate(self.loader.step(step).micro_batches[:1])
            except torch._dynamo.exc.TorchDynamoException as error:
                raise VktrainError(
                    f"the layers do not compile: {error}\nSet compile=false to train without."
                ) from error


def make_plan(config: Config, stored: Config | None = None, backend: Backend | None = None) -> Plan:
    """Resolves `auto`, which keeps the choices of `stored`, the config of a run that is being resumed."""
    config = with_token_limits(replace(config, model=shaped_model(config.model)))
    tokenizer = _tokenizer(config)
    config = replace(config, model=settled_model(config.model, tokenizer.vocab_size, tokenizer.end_of_document))
    if config.fault:
        config = Injection(config.fault).adapt(config)
    if config.exact:
        config = _exact_config(config)
    backend = backend or load_backend(config.backend)
    config = _with_precision(config, backend, stored)
    eager_because = _eager_because(config, backend, stored)
    deterministic = backend.deterministic_by_default if config.deterministic == "auto" else config.deterministic
    resolved = replace(config, backend=backend.name, compile=not eager_because, deterministic=deterministic)
    return Plan(resolved, backend, eager_because, tokenizer, initial_weights(config.model, config.seed))


def build_components(plan: Plan, world: World) -> Components:
    """Starts the backend, loads the corpus, and makes the model and its engine. A collective."""
    config, backend = plan.config, plan.backend
    layout = layout_of(config, world.size)
    injection = Injection(config.fault) if config.fault else None
    with world.propagate_errors(), plan.hub.applied():
        require_engine(config)
        shadow_device(config.shadow.device, backend)
        if config.shadow.mode != "off":
            load_contract()
        if injection:
            injection.require_effect(config, layout)
        backend.spares_memory = bool(config.recomputed_layers) or config.engine.name not in ("ddp", "accelerate")
        backend.start(world.local_rank, bool(config.deterministic))
        # Preparing the corpus may take hours.
        plan.attention_kernel()
        require_room_for_batches(config, layout)
        memory = backend.memory()
    plan = _with_memory_plan(plan, world, memory.free_bytes if memory else None)
    config = plan.config
    with world.propagate_errors(), plan.hub.applied():
        corpus = load_corpus(config.data, plan.tokenizer, config.seq_len)
        # A checkpoint that cannot be opened must fail here, where all ranks hear of it.
        if plan.is_fresh and config.model.init:
            plan.initial_weights.elements(next(iter(plan.initial_weights)), 0, 1)
    ranks = world.gather([corpus.train_sha256, corpus.eval_sha256, config.precision, plan.precision])
    with world.propagate_errors():
        if ranks[world.rank] != ranks[0]:
            raise VktrainError("the data or the precision is not the same as on rank 0. Name both explicitly.")
    world.start_collectives(backend.process_group)
    engine = make_engine(EngineArgs(config, backend, world, partial(_decoder, plan, injection, world)))
    if plan.is_fresh:
        initialize(engine, plan.initial_weights, world)
    order = _order(plan, corpus)
    batches: Callable[[int], Batch] = Sampler(corpus.shards, order).batch
    if injection:
        engine, batches = injection.into_engine(engine, world), injection.into_batches(batches)
    schedule = partial(learning_rate, config.optimizer, steps=config.steps)
    loader = DataLoader(batches, schedule, layout, world.rank, backend)
    components = Components(plan, world, corpus, order, loader, engine, injection, Clock(backend.synchronize))
    with world.propagate_errors():
        if config.shadow.mode == "twin":
            weights = plan.initial_weights if plan.is_fresh else blank_weights(config.model, torch.device("cpu"))
            components = replace(components, twin=Twin(components.shadow_context, weights))
    return components


def build_observers(
    components: Components,
    checkpoints: Checkpoints,
    start: int,
    record: RunRecord,
    metrics: MetricsReader,
    watchdog: Watchdog,
    signals: SignalHandler,
) -> list[Observer]:
    """All observers of a run, in the order in which they are called."""
    plan, engine, directory = components.plan, components.engine, checkpoints.directory
    config, context = plan.config, components.shadow_context
    observers: list[Observer] = []
    evaluator = Evaluator(context, components.corpus.eval_sources, directory, observers, watchdog, signals)
    signals.has_failed = lambda: checkpoints.failed
    # The watchdog's time covers all that follows.
    observers += [watchdog, LiveTensors("model", engine.masters), LiveTensors("optimizer", engine.optimizer.state)]
    # A late fault starts before the shadow records.
    if components.injection:
        observers.append(components.injection)
    if config.shadow.mode != "off":
        observers.append(ShadowObserver(context, directory, checkpoints.committed))
    if config.recipe:
        observers.append(QuantizationMeter(context))
    if config.model.experts:
        observers.append(load := ExpertLoadMeter(context))
        metrics.sinks.insert(0, load.annotate)
    if twin := components.twin:
        twin.evaluate_candidate = evaluator.window_losses
        observers.append(twin)
        metrics.sinks.insert(0, twin.annotate)
    if config.eval.every:
        observers.append(validator := Validator(config.eval.every, evaluator, twin))
        metrics.sinks.insert(0, validator.annotate)
    # Reading the metrics raises at a NaN, so the shadow has judged that step, and no checkpoint holds it.
    checkpointer = Checkpointer(checkpoints, config.checkpoint.every, start, engine, metrics, observers)
    observers += [metrics, signals, checkpointer, evaluator, RecordGuard(directory, record, components.world)]
    if record.parent:
        observers.append(Inheritance(record.parent))
    return observers


def _with_memory_plan(plan: Plan, world: World, free_bytes: int | None) -> Plan:
    """The plan with the same choices on all ranks. Refuses a run that cannot fit. A collective."""
    free, node = world.gather(free_bytes), world.ranks_per_node()
    with world.propagate_errors():
        devices, logits = Devices(world.size, None if None in free else min(free), node), plan.ops().logits_per_chunk
        config = plan_memory(plan.config_on(world.size), devices, logits)
        if free_bytes is not None:
            require_room(config, world.size, logits, free_bytes)
    return replace(plan, config=config)


def _order(plan: Plan, corpus: Corpus) -> DataOrder:
    if plan.stored and plan.stored.order:
        return plan.stored.order
    fresh = corpus.order(plan.config.seed, plan.config.seq_len, plan.config.batch_size)
    return plan.origin.order(fresh) if plan.origin else fresh


def _decoder(plan: Plan, injection: Injection | None, world: World, shard: Callable[[Block], None]) -> Decoder:
    config, backend = plan.config, plan.backend
    # One compiled function serves every layer of a kind.
    compile_once = cache(backend.compile)
    recomputed = {layer.name for layer in model_spec(config.model).layers[: config.recomputed_layers]}

    def prepare(block: Block) -> None:
        is_layer = block.spec.role == "layer"
        block.activation_checkpointing = block.spec.name in recomputed
        if config.compile:
            block.training_function = model_spec(config.model).compiled(block.spec, compile_once)
        if config.recipe:
            block.quantize(RECIPES[config.recipe], compile_once if config.compile else None)
        if injection:
            injection.into_block(block, world)
        if is_layer:
            shard(block)

    ctx = ComputeContext(plan.ops(), config.model, DTYPES[plan.precision])
    return Decoder(ctx, config.seq_len, blank_weights(config.model, backend.device), backend.device, prepare)


def _with_precision(config: Config, backend: Backend, stored: Config | None) -> Config:
    if stored and config.precision == "auto":
        config = replace(config, precision=stored.precision)
    if not config.recipe:
        wanted = config.base_precision if config.precision == "auto" else config.precision
        return replace(config, precision=choose_precision(backend, wanted), base_precision="auto")
    spec = model_spec(config.model)
    if not all(layer.linears for layer in spec.layers):
        raise VktrainError(
            f"{spec.family} has no precision={config.recipe}: its layers declare no linears to quantize."
        )
    backend.quantized_kernel(config.recipe)
    base = stored.base_precision if stored and config.base_precision == "auto" else config.base_precision
    return replace(config, base_precision=choose_precision(backend, base))


def _exact_config(config: Config) -> Config:
    for conflicts, what in (
        (config.engine.name != "ddp", f"engine={config.engine.name} sums in an order that depends on the ranks"),
        (config.recipe, f"precision={config.recipe} shares scales among tokens"),
        (config.model.experts, "a mixture of experts has no batch-invariant kernels"),
        (config.compile is True, "compile=true sums in an order that depends on the threads"),
        (config.deterministic is False, "deterministic=false lets the bits change from run to run"),
    ):
        if conflicts:
            raise VktrainError(f"exact=true cannot hold, because {what}.")
    return replace(config, compile=False, deterministic=True)


def _tokenizer(config: Config) -> Tokenizer:
    model = config.model
    if model.init and config.data.tokenizer == "auto":
        return load_tokenizer(model.init, model.init_revision)
    is_stated = model.init or model.vocab_size != ModelConfig.vocab_size
    return choose_tokenizer(config.data, model.vocab_size if is_stated else None)


def _eager_because(config: Config, backend: Backend, stored: Config | None) -> str | None:
    if config.compile is False:
        return "exact=true" if config.exact else "compile=false"
    missing = backend.why_no_compiler()
    if missing and config.compile is True:
        raise VktrainError(f"compile=true, but {missing}.")
    if missing or config.compile is True:
        return missing
    if stored:
        return None if stored.compile else "the run began that way"
    flops = model_spec(config.model).flops_per_token(config.seq_len) * config.tokens_per_step * config.steps
    return None if flops >= backend.compile_pays_from_flops else "the run is too short to repay compiling"
