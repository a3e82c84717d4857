"""`vktrain train`"""

from typing import TYPE_CHECKING, Annotated

import typer

from vktrain.cli.launch import ERROR, VERDICT_CODES, JsonFlag, Outcome, Settings, launch

if TYPE_CHECKING:
    from vktrain.config import Config
    from vktrain.engine.world import World


def train(
    settings: Settings = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and train nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a recipe. The same command with the same out= resumes."""

    def command(world: "World") -> Outcome:
        from vktrain.config import load_config

        with world.together():
            config = load_config(settings or [])
            if dry_run:
                return _plan(config)
        return _train(config, world)

    launch(command, as_json)


def _train(config: "Config", world: "World") -> Outcome:
    from vktrain.cli.progress import progress
    from vktrain.cli.summary import closing_summary
    from vktrain.record.directory import FORMAT
    from vktrain.record.files import plain
    from vktrain.run import train_run

    with progress(config.steps, world.leads) as show:
        summary = train_run(config, world, show)
    verdict = summary.shadow.verdict
    code = ERROR if summary.error and verdict != "fail" else VERDICT_CODES[verdict]
    return Outcome({"format": FORMAT} | plain(summary), closing_summary(summary), code, summary.error)


def _plan(config: "Config") -> Outcome:
    import yaml

    from vktrain.record.files import plain
    from vktrain.run import plan_run

    plan, _ = plan_run(config)
    data = {
        "config": plain(plan.config),
        "parameters": plan.parameters,
        "tokens": config.steps * config.tokens_per_step,
        "eager_because": plan.eager_because,
    }
    return Outcome(data, yaml.safe_dump(data, sort_keys=False, allow_unicode=True).rstrip())
