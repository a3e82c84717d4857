"""The scripts in launch/. Slurm's programs are stand-ins; torchrun is real where a test says so."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.harness import ROOT, SMALL, TEXT, column, train
from tests.support.launch import starts, steps_logged, until

HERE = Path(__file__).parent
AWKWARD = ["my recipe.yaml", "data.train=[a b.txt, *]", "model.init=$(false) 'x'"]
ECHO = 'printf "%s\\0" "$@" >"$CLUSTER/arguments-${SLURM_NODEID:-0}"'


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Two nodes, and the launchers in a folder with a space in its name."""
    shutil.copytree(ROOT / "launch", tmp_path / "the launchers")
    (tmp_path / "bin").mkdir()
    for name in ("sbatch", "srun", "scontrol", "scancel"):
        (tmp_path / "bin" / name).symlink_to(HERE / "slurm_stand_in.sh")
    env = {"CLUSTER": tmp_path, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHON": tmp_path / "bin/python"}
    env |= {"SLURM_JOB_ID": 40, "SLURM_JOB_NODELIST": "n[0-1]", "SLURM_JOB_NUM_NODES": 2}
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    in_place_of_python(tmp_path, ECHO)
    return tmp_path


def in_place_of_python(cluster, script):
    (cluster / "bin/python").write_text(f"#!/usr/bin/env bash\n{script}\n")
    (cluster / "bin/python").chmod(0o755)


@contextmanager
def started(script, *arguments, **env):
    with subprocess.Popen(
        [f"the launchers/{script}", *arguments], env=os.environ | env, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def finished(script, *arguments, **env):
    with started(script, *arguments, **env) as job:
        printed = job.communicate(timeout=60)[1]
    return job.returncode, printed


def arguments_of(cluster, node=0):
    """torchrun's, and vktrain's."""
    given = (cluster / f"arguments-{node}").read_text().split("\0")[:-1]
    return given[: given.index("train")], given[given.index("train") + 1 :]


@pytest.mark.parametrize(
    ("preset", "ranks", "backend"),
    [("b200x8", 8, "cuda"), ("ascend910bx8", 8, "ascend"), ("rebellionsx32", 32, "rebellions")],
)
def test_a_preset_gives_ranks_and_backend_and_arguments_stay_whole(cluster, preset, ranks, backend):
    assert finished("node.sh", preset, *AWKWARD) == (0, "")
    torchruns, ours = arguments_of(cluster)
    assert f"--nproc-per-node={ranks}" in torchruns
    assert ours == [*AWKWARD, f"backend={backend}"]
    finished("node.sh", preset, "backend=mine")
    assert arguments_of(cluster)[1] == ["backend=mine"]


@pytest.mark.parametrize(
    ("given", "added"),
    [
        (["llama_1b", "shadow=step"], ["engine=ddp", "micro_batch_size=8"]),
        (["llama_1b", "+engine.name=zero1"], []),
        (["llama_1b", "seq_len=8192"], []),
        (["llama_1b", "shadow=twin"], []),
        (["quickstart"], []),
    ],
)
def test_a_gpu_preset_tunes_a_recipe_unless_its_sizes_are_changed(cluster, given, added):
    assert finished("node.sh", "h100x8", *given) == (0, "")
    assert arguments_of(cluster)[1] == [*given, *added, "backend=cuda"]


@pytest.mark.parametrize(
    ("command", "env", "message"),
    [
        (["node.sh"], {}, "launch/node.sh PRESET"),
        (["node.sh", "b300"], {}, "Choose from: ascend910bx8 b200x8 cpu h100x8 rebellionsx32"),
        (["node.sh", "cpu"], {"RANKS_PER_NODE": "0"}, "RANKS_PER_NODE must be"),
        (["nodes.sh", "cpu"], {"NODES": "2", "NODE_RANK": "2", "MASTER_ADDR": "localhost"}, "from 0 to 1"),
        (["nodes.sh", "cpu"], {"NODES": "2", "NODE_RANK": "1"}, "set MASTER_ADDR"),
        (["slurm.sh", "cpu"], {}, "out=DIR"),
        (["slurm.sh", "--array=0-2", "cpu", "out=a", "seed=1"], {}, "the index is the seed"),
    ],
)
def test_bad_use_is_refused_before_anything_starts(cluster, command, env, message):
    code, printed = finished(*command, **env)
    assert (code, message in printed) == (2, True)
    assert not [*cluster.glob("calls"), *cluster.glob("arguments-*")]


def test_an_array_task_is_a_seed_with_a_folder_of_its_own(cluster):
    task = {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "2"}
    assert finished("slurm.sh", "--array=0-2", "b200x8", *AWKWARD, "out=my runs", **task) == (0, "")
    assert (
        "--requeue --open-mode=append --signal=B:USR1@300 --gpus-per-node=8 --mem=0" in (cluster / "calls").read_text()
    )
    for node in (0, 1):
        torchruns, ours = arguments_of(cluster, node)
        assert {"--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1"} < set(torchruns)
        assert ours == [*AWKWARD, "out=my runs", "seed=2", "out=my runs/seed-2", "backend=cuda"]


@pytest.mark.parametrize(
    ("at_the_warning", "code", "requeued"),
    [
        ("mkdir -p a/checkpoints/step-00000007", 0, True),
        ("true", 2, False),
        ("""mkdir -p a/checkpoints/step-00000007; echo ' "status": "finished",' >a/summary.json""", 1, False),
    ],
)
def test_only_a_job_that_advanced_and_has_work_left_is_requeued(cluster, at_the_warning, code, requeued):
    in_place_of_python(
        cluster, f"stop() {{ {at_the_warning}; exit 1; }}; trap stop TERM; touch up; while sleep 0.02; do :; done"
    )
    with started("slurm.sh", "cpu", "out=a", SLURM_JOB_NUM_NODES="1") as job:
        until(lambda: (cluster / "up").exists() and (cluster / "tasks").exists(), pause=0.02)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == code
    assert ("scontrol requeue 40\n" in (cluster / "calls").read_text()) == requeued


@pytest.mark.parametrize(
    ("options", "env"),
    [
        (["--mem=100G"], {}),
        (["--mem-per-gpu=9G"], {}),
        ([], {"SBATCH_MEM_PER_CPU": "9G"}),
        ([], {"WHOLE_MEMORY": "false"}),
    ],
)
def test_a_job_asks_for_all_memory_only_if_the_user_has_not_chosen(cluster, options, env):
    assert finished("slurm.sh", *options, "cpu", "out=a", **env) == (0, "")
    assert "--mem=0" not in (cluster / "calls").read_text()


@pytest.mark.parametrize("folder", ["cann", "ascend-toolkit"])
def test_torchrun_gets_canns_environment_and_time_for_a_checkpoint(cluster, folder):
    (cluster / folder).mkdir()
    (cluster / folder / "set_env.sh").write_text(f"false\nexport ASCEND_HOME_PATH={folder}$UNSET\n")
    in_place_of_python(cluster, 'echo "$ASCEND_HOME_PATH $TORCH_ELASTIC_SHUTDOWN_TIMEOUT" >&2')
    assert finished("node.sh", "ascend910bx8", ASCEND_ROOT=str(cluster)) == (0, f"{folder} 600\n")


@pytest.mark.parametrize(
    ("preset", "env", "expected"),
    [
        ("ascend910bx8", {}, "2  600"),
        ("ascend910bx8", {"TASK_QUEUE_ENABLE": "1", "WARNING_SECONDS": "70"}, "1  70"),
        ("rebellionsx32", {}, " ON 300"),
    ],
)
def test_a_preset_gives_the_vendors_settings_unless_the_user_has_chosen(cluster, preset, env, expected):
    in_place_of_python(cluster, 'echo "$TASK_QUEUE_ENABLE $TORCH_RBLN_DEPLOY $TORCH_ELASTIC_SHUTDOWN_TIMEOUT" >seen')
    assert finished("slurm.sh", preset, "out=a", **env)[0] == 0
    assert (cluster / "seen").read_text() == f"{expected}\n"


@pytest.mark.parametrize(("own", "allocator"), [("", "expandable_segments:True"), ("mine", "mine")])
def test_an_array_task_on_gpus_has_its_own_wandb_run_and_the_allocators_setting(cluster, own, allocator):
    in_place_of_python(cluster, 'echo "$WANDB_RUN_ID $PYTORCH_CUDA_ALLOC_CONF" >seen')
    env = {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "2", "WANDB_RUN_ID": "a", "PYTORCH_ALLOC_CONF": own}
    assert finished("slurm.sh", "--array=0-2", "h100x8", "out=a", **env)[0] == 0
    assert (cluster / "seen").read_text() == f"a-seed-2 {allocator}\n"


def test_a_job_that_fails_is_not_requeued(cluster):
    in_place_of_python(cluster, "mkdir -p a/checkpoints/step-00000007; exit 5")
    assert finished("slurm.sh", "cpu", "out=a")[0] == 5
    assert "scontrol requeue" not in (cluster / "calls").read_text()


@pytest.mark.slow
def test_two_real_agents_with_their_own_caches_and_no_network_checkpoint_before_the_time_limit(cluster):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shutil.copy(TEXT, cluster / "my text.txt")
    settings, out = ["data.train=my text.txt", "steps=100000", "compile=false"], cluster / "my runs/seed-1"
    env = {"PYTHON": sys.executable, "RANKS_PER_NODE": "1", "RESTARTS": "0", "MASTER_PORT": str(port)}
    env |= {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "1", "PYTHONPATH": str(HERE), "ADDRESSES": "addresses"}
    with started("slurm.sh", "--array=0-1", "cpu", *SMALL, *settings, "out=my runs", **env) as job:
        until(lambda: steps_logged(out) >= 2 or job.poll() is not None, pause=0.05)
        job.send_signal(signal.SIGUSR1)
        printed = job.communicate(timeout=400)[1]
    assert job.returncode == 0, printed
    assert (cluster / "calls").read_text().endswith("scancel --signal=TERM 40_1\nscontrol requeue 40_1\n")
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["status"], summary["signal"], summary["world_size"]) == ("interrupted", "SIGTERM", 2)
    assert all(list(cluster.glob(f"cache-{node}/**/*.json")) for node in (0, 1))
    assert set((cluster / "addresses").read_text().splitlines()) == {"here", "rank 0", "rank 1"}

    settings += ["seed=1", f"stop_at={summary['steps'] + 2}"]
    train(out, *settings)
    train(cluster / "alone", *settings)
    assert (starts(out)[1]["after_step"], starts(out)[1]["changed"]["world_size"]) == (summary["steps"], 1)
    assert column(out, "batch_hash") == column(cluster / "alone", "batch_hash")
    assert column(out, "loss") == pytest.approx(column(cluster / "alone", "loss"), abs=1e-4)
