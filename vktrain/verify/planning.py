"""What a config means to `verify`, what it refuses, and the memory that it needs. Nothing here allocates."""

import logging
from dataclasses import replace

from vktrain.config.schema import Config, ModelConfig
from vktrain.data.layout import BatchLayout
from vktrain.errors import VktrainError
from vktrain.faults.injection import FAULTS, Injection
from vktrain.model.families import model_spec
from vktrain.model.pretrained import pretrained_config
from vktrain.numerics.contract import load_contract
from vktrain.record.conformance import PeakMemory, Shape
from vktrain.shadow.native.context import shadow_device
from vktrain.train.build import Plan, make_plan
from vktrain.train.memory_plan import layout_of
from vktrain.verify.cost import PROCESS_BYTES, real_size_cost, small_cells_cost

log = logging.getLogger(__name__)


def plan_verification(config: Config, ranks: int) -> Plan:
    if config.model.init or config.model.vocab_size != ModelConfig.vocab_size:
        # The tokens are made up, and the checkpoint or the recipe states the vocabulary.
        config = replace(config, data=replace(config.data, tokenizer="none"))
    # Documents are made up too, so no token needs to end one.
    plan = make_plan(replace(config, model=replace(config.model, mask_documents=False)))
    shadow_device(config.shadow.device, plan.backend)
    if config.fault:
        _require_exercise(plan.config, ranks)
    return plan


def plan_dry_run(config: Config, ranks: int) -> Plan:
    """The plan for `--dry-run`. A recipe that states a shape needs no access to its checkpoint's config.json."""
    model = config.model
    if model.init and model_spec(model).parameter_count != model_spec(ModelConfig()).parameter_count:
        try:
            pretrained_config(model.init, model.init_revision)
        except VktrainError as error:
            log.warning("%s\nThe estimate is for the shape that the recipe states.", error)
            config = replace(config, model=replace(model, init=None, init_revision=None, init_sha256=None))
            return replace(plan := plan_verification(config, ranks), config=replace(plan.config, model=model))
    return plan_verification(config, ranks)


def real_shape(plan: Plan, ranks: int, documents: bool) -> Shape:
    """The micro-batch that each of `ranks` would train on."""
    config = plan.config
    return Shape(layout_of(config, ranks).rows, config.seq_len, config.model.vocab_size, documents)


def whole_model_shape(config: Config) -> Shape:
    """The batch of the whole-model check: a micro-batch, cut down. Some kernels are wrong only from two rows on."""
    tokens = load_contract().sampling.verify_tokens
    length = min(config.seq_len, tokens // 2)
    rows = max(2, min(config.micro_batch_size or config.batch_size, tokens // length))
    return Shape(rows, length, config.model.vocab_size)


def _require_exercise(config: Config, ranks: int) -> None:
    injection, rows = Injection(str(config.fault)), whole_model_shape(config).sequences * ranks
    fault = FAULTS[injection.name]
    if fault.engine or {"tied", "evaluation"} & set(fault.needs):
        raise VktrainError(
            f"fault={injection.name} shows only in training, and verify trains nothing.\n"
            f"To see it caught: vktrain train shadow=step fault={config.fault}"
        )
    injection.require_effect(replace(config, steps=1, batch_size=rows), BatchLayout.of(rows, None, ranks))


def estimate_peaks(plan: Plan, real: Shape) -> PeakMemory:
    """The memory that `verify` needs to try everything."""
    costs = [small_cells_cost(plan, whole_model_shape(plan.config))]
    costs += [real_size_cost(plan, block, real) for block in model_spec(plan.config.model).kinds.values()]
    return PeakMemory(max(cost.device_bytes for cost in costs), max(cost.host_bytes for cost in costs) + PROCESS_BYTES)
