"""Three real ranks under torchrun. benchmarks/survival.py is the long version."""

import json
import os
from pathlib import Path

import pytest

from tests.harness import column, python, train
from tests.support.launch import TINY_RUN, Launch, finish, result, starts
from vktrain.record.checkpoint import open_checkpoint
from vktrain.record.checksums import arrays_sha256

pytestmark = pytest.mark.slow

SETTINGS = [*TINY_RUN, "model.layers=1", "backend=cpu", "steps=45", "shadow.every=45"]


@pytest.fixture(scope="module")
def mishaps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mishaps")
    # With an environment, it gets the real torchrun, whose grace for the other ranks is part of the test.
    done = python(Path(__file__).with_name("mishaps.py"), folder, *SETTINGS, ranks=3, env=os.environ)
    assert len(list(folder.glob("rank-*.json"))) == 3, done.stderr
    return folder, done, [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]


def test_a_signal_to_one_rank_stops_all_after_the_same_step(mishaps):
    folder, _, ranks = mishaps
    assert [seen["signalled"] for seen in ranks] == [["interrupted", "SIGTERM", 4]] * 3
    assert [start["after_step"] for start in starts(folder / "signalled")] == [0, 4]
    assert result(folder / "signalled") == result(folder / "whole")


def test_an_out_that_the_ranks_do_not_share_is_refused_at_the_start(mishaps):
    folder, _, ranks = mishaps
    assert all("is not the same folder on rank 2 as on rank 0" in seen["unshared"] for seen in ranks)
    assert not list(folder.glob("node-*/unshared/[!.]*"))


def test_ranks_that_drift_apart_between_checks_do_not_pass(mishaps):
    folder, _, ranks = mishaps
    stored = arrays_sha256(open_checkpoint(folder / "drifted/checkpoints/step-00000005").tensors("model"))
    assert [seen["drifted"] for seen in ranks] == [[[["replicas", 1]], stored]] * 3
    # The finding is on the disk before the checkpoint is, so no resume can erase it.
    assert (folder / "drifted/alarms.json").exists()


def test_a_hung_rank_is_named_with_its_step(mishaps):
    folder, done, _ = mishaps
    message = "timeout: step 4 did not end within 8 seconds, and the other ranks are waiting for rank 1."
    assert json.loads(done.stdout)["error"].startswith(message)
    assert (done.returncode, done.stderr.count("error: timeout")) == (1, 1)
    summary = json.loads((folder / "hung/summary.json").read_text())
    assert (summary["status"], summary["error"][: len(message)]) == ("failed", message)
    train(folder / "hung", *SETTINGS, "shadow=off", "stop_at=5")
    assert [start["after_step"] for start in starts(folder / "hung")] == [0, 3]
    assert column(folder / "hung", "step") == [1, 2, 3, 4, 5]


def test_a_rank_killed_in_a_save_is_restarted_and_ranks_die_with_torchrun(mishaps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # out=null leaves the choice of a folder to the run.
    with Launch(Path("null"), SETTINGS, 3, RESTARTS="1") as launch:
        launch.reach(lambda: list(tmp_path.glob("runs/*/checkpoints/step-*")))
        (launch.out,) = tmp_path.glob("runs/*")
        launch.reach_a_save()
        launch.ranks()[1].kill()
        launch.reach_new_steps(1)
        launch.kill("torchrun")
        errors = [line for line in launch.wait().splitlines() if line.startswith("error: ")]
    assert errors and all("rank 1 died" in line and "gloo" not in line for line in errors)
    assert list(tmp_path.glob("runs/*")) == [launch.out]
    assert not (launch.out / "summary.json").exists()
    finish(launch.out, SETTINGS, 3)
    assert [start["after_step"] > 0 for start in starts(launch.out)] == [False, True, True]
    assert result(launch.out) == result(mishaps[0] / "whole")
