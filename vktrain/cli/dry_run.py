"""`vktrain train --dry-run`"""

from dataclasses import replace
from pathlib import Path

import yaml

from vktrain.backend import Backend
from vktrain.backend.discovery import backend_of_chip
from vktrain.cli.launch import Outcome
from vktrain.cli.summary import labelled
from vktrain.config.schema import Config, ModelConfig
from vktrain.data.size_estimate import expected_epochs
from vktrain.errors import VktrainError, counted, in_bytes
from vktrain.io.hub import is_hub_name
from vktrain.model.families import model_spec
from vktrain.model.memory import estimate_memory
from vktrain.record.directory import RunDirectory
from vktrain.record.files import plain
from vktrain.train.build import Plan
from vktrain.train.estimate import RunEstimate, estimate_run
from vktrain.train.memory_plan import Devices, describe_memory_plan, layout_of, plan_memory
from vktrain.train.resume import plan_run

_CHIPS_PER_NODE = 8


def dry_run_outcome(config: Config, ranks: int, chip: str | None) -> Outcome:
    """The plan for `ranks` devices: those of this machine, or `chip`s."""
    absent = backend_of_chip(chip) if chip is not None else None
    if absent and config.backend not in ("auto", absent.name):
        raise VktrainError(f"--chip {chip} belongs to backend={absent.name}, not to backend={config.backend}.")
    plan, notes = _plan_offline(config, absent)
    asked, layout, logits_per_chunk = plan.config_on(ranks), layout_of(plan.config, ranks), plan.ops().logits_per_chunk
    devices = Devices(ranks, absent.chip.memory_bytes if absent else None, min(ranks, _CHIPS_PER_NODE))
    config = plan_memory(asked, devices, logits_per_chunk) if absent else asked
    memory = estimate_memory(config, ranks, layout.rows, layout.passes, logits_per_chunk)
    estimate = estimate_run(asked, devices, logits_per_chunk, absent.chip if absent else None)
    tokens = plan.own_steps * config.tokens_per_step
    epochs = expected_epochs(config.data, None if notes else plan.tokenizer, tokens)
    active = model_spec(config.model).active_parameter_count
    used = f", of which a token uses {active:,}" * (active < plan.parameters)
    data = {
        "config": plain(config),
        "parameters": plan.parameters,
        "active_parameters": active,
        "tokens": tokens,
        "epochs": epochs,
        "ranks": ranks,
        "memory_per_rank_bytes": plain(memory),
        "eager_because": plan.eager_because,
        "notes": notes,
        "chip": chip and chip.lower(),
        "fits": estimate.memory_by_shadow_mode[config.shadow.mode].fits,
        **plain(estimate),
    }
    parts = ", ".join(f"{name} {in_bytes(size)}" for name, size in vars(memory).items() if name != "total")
    setup = f"{config.engine.name} on {counted(ranks, 'rank')}, {config.precision}, {layout.rows} x {config.seq_len:,}"
    after = " after the parent's" if plan.own_steps < config.steps else ""
    lines = [
        ("model", f"{plan.parameters:,} parameters{used}; a checkpoint takes {in_bytes(estimate.checkpoint_bytes)}"),
        ("layers", f"eager, because {plan.eager_because}" if plan.eager_because else "compiled"),
        ("tokens", f"{tokens:,}, in {plan.own_steps:,} steps of {config.tokens_per_step:,}{after}"),
        ("epochs", epochs),
        ("memory", f"about {in_bytes(memory.total)} per rank ({setup} tokens a pass)"),
        ("", parts),
    ]
    if absent:
        lines.append(("plan", describe_memory_plan(config, ranks)))
        lines += _on_chip(plan, estimate, f"one {data['chip']}'s {in_bytes(absent.chip.memory_bytes)}")
    else:
        lines += [
            ("", "The libraries and the shadow come on top, and a launch fits what is still `auto` to its memory."),
            ("", "--chip plans for an accelerator, with the shadow."),
        ]
    lines += [("note", note) for note in notes]
    return Outcome(data, f"{yaml.safe_dump(data['config'], sort_keys=False, allow_unicode=True)}\n{labelled(lines)}")


def _on_chip(plan: Plan, estimate: RunEstimate, room: str) -> list[tuple[str, str]]:
    config, seconds, modes = plan.config, estimate.seconds, estimate.memory_by_shadow_mode
    assert seconds
    sizes = [
        f"shadow={mode}: {in_bytes(need.device_bytes)} on the device and {in_bytes(need.host_bytes)} on the host, "
        f"which {'fits' if need.fits else 'does not fit'}"
        for mode, need in modes.items()
    ]
    fits = f"yes, in {room}" if modes[config.shadow.mode].fits else f"NO, not in {room}. {estimate.advice}"
    steps = counted(estimate.replay.steps, "step")
    return [
        *(("" if index else "per rank", size) for index, size in enumerate(sizes)),
        ("fits", fits),
        ("time", f"about {_duration(seconds.step)} a step, and {_duration(seconds.step * plan.own_steps)} in all"),
        ("", f"shadow=step: the opening replays add {_duration(seconds.opening_replays)}"),
        ("", f"everything is covered after {steps}, or {_duration(seconds.until_covered)}"),
        ("", f"shadow=twin: {_duration(seconds.twin_step)} more a step"),
        ("", "These are estimates from assumed rates. None was measured on this chip."),
    ]


def _plan_offline(config: Config, backend: Backend | None) -> tuple[Plan, list[str]]:
    """A tokenizer on the hub is fetched only if the plan depends on it."""
    resumes = config.out and RunDirectory(Path(config.out).expanduser()).has_run()
    needed = (
        resumes
        or config.branch_from
        or config.model.mask_documents
        or config.model.vocab_size == ModelConfig.vocab_size
    )
    if needed or not is_hub_name(config.data.tokenizer):
        return plan_run(config, backend), []
    plan = plan_run(replace(config, data=replace(config.data, tokenizer="none")), backend)
    note = f"The tokenizer {config.data.tokenizer} was not fetched, nor checked against model.vocab_size."
    return replace(plan, config=replace(plan.config, data=config.data)), [note]


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 3 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"
