"""Ways to run vktrain in tests: in this process, as a command, and under torchrun."""

import argparse
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.forking import run_forked
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.train.trainer import train_run

ROOT = Path(__file__).parents[1]
PLUGINS = Path(__file__).parent / "plugins"
TEXT = Path(argparse.__file__)
LLAMA_OPS = ("embedding", "linear", "rms_norm", "swiglu", "rope", "attention", "token_logprobs", "linear_logprobs")
SMALL = [
    *["model.layers=2", "model.width=64", "model.ffn=128", "seq_len=32", "batch_size=8", "steps=6"],
    *["backend=cpu", "precision=fp32", "data.eval_windows=10", f"data.train={TEXT}"],
]


def train(out, *settings):
    return train_run(load_config([*SMALL, f"out={out}", *map(str, settings)]), World())


def python(*arguments, ranks=1, timeout=400, **options):
    """Runs a new interpreter. Several ranks of a test's own program are forked, unless they need other options."""
    command, launcher = list(map(str, arguments)), []
    if ranks > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        if options.keys() <= {"cwd"} and command[:2] != ["-m", "vktrain"] and _is_in_a_test():
            shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
            each = [shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks)]
            return run_forked(command, each, options.get("cwd", Path.cwd()), timeout)
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    return subprocess.run(
        [sys.executable, *launcher, *command], capture_output=True, text=True, timeout=timeout, **options
    )


def vktrain(*arguments, **options):
    """Runs the command. With no option but `cwd`, that is in a fork."""
    if options.keys() <= {"cwd"} and _is_in_a_test():
        command = ["-m", "vktrain", *map(str, arguments)]
        return run_forked(command, [dict(os.environ)], options.get("cwd", Path.cwd()), timeout=400)
    return python("-m", "vktrain", *arguments, **options)


def _is_in_a_test():
    """The benchmarks, which share this module, get new interpreters."""
    return "PYTEST_CURRENT_TEST" in os.environ


def launch(out, *settings, **options):
    """Trains in other processes, and returns summary.json."""
    done = vktrain("train", *SMALL, f"out={out}", *settings, **options)
    assert (out / "summary.json").exists(), done.stderr
    return json.loads((out / "summary.json").read_text())


def launch_in_turn(folder, runs, ranks, **options):
    """Trains each (name, settings) into `folder / name` in one launch. A name that comes again resumes its run."""
    arguments = [[*SMALL, f"out={folder / name}", *settings] for name, settings in runs]
    done = python(ROOT / "tests/on_ranks.py", json.dumps(arguments), ranks=ranks, **options)
    assert done.returncode == 0, done.stderr
    return {name: json.loads((folder / name / "summary.json").read_text()) for name, _ in runs}


def launch_each(folder, cases, ranks, **options):
    """Trains each case into `folder / name` in one launch, and returns their summaries by name."""
    return launch_in_turn(folder, cases.items(), ranks, **options)


def rows(out, log="metrics.jsonl"):
    return [json.loads(line) for line in (out / log).read_text().splitlines()]


def column(out, name):
    return [row[name] for row in rows(out)]


def flip_a_bit(path, at=-10):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
