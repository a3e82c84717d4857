"""Which settings a resume may change. A run stays the run that these settings would have made from the start."""

from typing import Any

from vktrain.config.schema import Config, flatten
from vktrain.errors import VktrainError
from vktrain.optim.lr_schedule import learning_rate, warmup_steps

#: These may move. The hash of the initial weights stands for them.
INIT_SOURCE = ("model.init", "model.init_revision", "model.init_sha256")
# A run with other values for these would be another run.
_FIXED = (
    "seed",
    "steps",
    "seq_len",
    "batch_size",
    "precision",
    "base_precision",
    "exact",
    "fault",
    "model.",
    "optimizer.",
    "data.max_tokens",
)
# A run that is extended may change these, as long as the steps so far keep their learning rates.
_SCHEDULE = ("steps", "optimizer.warmup_steps", "optimizer.decay", "optimizer.decay_steps", "optimizer.final_lr_share")


def changes(config: Config, stored: Config) -> dict[str, Any]:
    """The keys that differ, with their new values."""
    before = flatten(stored)
    return {key: value for key, value in flatten(config).items() if value != before[key]}


def require_same_run(config: Config, stored: Config, trained: range) -> None:
    """Refuses settings that cannot continue a run which has `trained` these steps."""
    before, now, is_extended = flatten(stored), changes(config, stored), config.steps > stored.steps
    free = (*INIT_SOURCE, *(_SCHEDULE if is_extended else ()))
    refused = [key for key in now if key.startswith(_FIXED) and key not in free]
    # A shadow can be turned on later, but not off, which would lose its verdict. A twin cannot catch up.
    if "shadow.mode" in now and (stored.shadow.mode, config.shadow.mode) != ("off", "step"):
        refused.append("shadow.mode")
    if "shadow.twin_steps" in now and config.shadow.mode == "twin":
        refused.append("shadow.twin_steps")
    if refused:
        listing = ", ".join(f"{key}={before[key]} (not {now[key]})" for key in refused)
        raise VktrainError(
            f"{config.out} holds a run with {listing}.\nResume with those settings, or name another out."
        )
    if is_extended:
        _require_same_rates(config, stored, trained)


def _require_same_rates(config: Config, stored: Config, trained: range) -> None:
    for step in trained:
        was, now = (learning_rate(each.optimizer, step, each.steps) for each in (stored, config))
        if was != now:
            warmup = warmup_steps(stored.optimizer, stored.steps)
            if warmup != warmup_steps(config.optimizer, config.steps):
                advice = f"Its warm-up was a share of its steps, so add optimizer.warmup_steps={warmup}."
            else:
                advice = (
                    f"Only a run that has not begun to decay can be extended, as one with optimizer.decay_steps. "
                    f"Start a new one from a checkpoint with branch_from={config.out}@STEP."
                )
            raise VktrainError(
                f"{config.out} holds a run with steps={stored.steps} (not {config.steps}), and cannot be extended: "
                f"step {step} was trained at a learning rate of {was:.6g}, and would have had {now:.6g}.\n{advice}"
            )
