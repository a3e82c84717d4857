"""Runs Python programs in forks of a server that has imported torch. Imports are most of a small run's time."""

import atexit
import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp", "matplotlib.figure", "scipy.stats"]
)


def run_forked(command, environments, cwd, timeout):
    """`subprocess.run` of one process for each environment. As with torchrun, one that fails ends all, with 1."""
    with tempfile.TemporaryDirectory() as folder:
        logs, deadline = [Path(folder, name) for name in ("stdout", "stderr")], time.monotonic() + timeout
        running = [
            _SERVER.Process(target=_run, args=(command, env, str(cwd), _default_path(), logs)) for env in environments
        ]
        code = 0
        try:
            for process in running:
                process.start()
            while running and not code:
                ended = wait([process.sentinel for process in running], deadline - time.monotonic())
                if not ended:
                    raise subprocess.TimeoutExpired(command, timeout)
                for process in [process for process in running if process.sentinel in ended]:
                    process.join()
                    running.remove(process)
                    code = code or process.exitcode
        finally:
            for process in running:
                process.kill()
        code = int(bool(code)) if len(environments) > 1 else code
        return subprocess.CompletedProcess(command, code, *(log.read_text() for log in logs))


@functools.cache
def _default_path():
    """The `sys.path` of a new interpreter, without what pytest and the tests have added to this one's."""
    command = [sys.executable, "-I", "-c", "import sys; print(*sys.path, sep='\\n')"]
    return subprocess.check_output(command, text=True).splitlines()


def _run(command, env, cwd, path, logs):
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    first = cwd if command[0] == "-m" else str(Path(command[0]).parent)
    sys.path[:] = [first, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *path]
    _average_over_gloo()
    multiprocessing.set_start_method(None, force=True)
    sys.argv = command[command[0] == "-m" :]
    try:
        (runpy.run_module if command[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def _average_over_gloo():
    """Mends the average of torch 2.7's gloo, so that the tests reach what FSDP does there with NCCL and HCCL."""
    if hasattr(FSDPModule, "set_force_sum_reduction_for_comms"):
        return
    reduce_scatter = dist.reduce_scatter_tensor

    def averaging(output, input, op=dist.ReduceOp.SUM, group=None, **options):
        work = reduce_scatter(output, input, group=group, **options)
        if op == dist.ReduceOp.AVG:
            output /= dist.get_world_size(group)
        return work

    dist.reduce_scatter_tensor = averaging
