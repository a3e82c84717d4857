"""With the real libraries. W&B is offline, and its own log file is read back."""

import json
import logging
import math
import struct
import sys
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness import column, python, rows, train
from vktrain.errors import VktrainError
from vktrain.record.checkpoint import checkpoint_path
from vktrain.train import trackers

BOTH = ["track.wandb=tests", "track.tensorboard=true"]
_BLOCK, _FILE_HEADER, _CHUNK_HEADER = 32768, 7, 7


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        for name in ("WANDB_RUN_ID", "WANDB_NAME"):
            patch.delenv(name, raising=False)
        yield
        if sys.modules.get("wandb"):
            sys.modules["wandb"].teardown()


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Stopped at step 4, taken back to the checkpoint of step 2, and finished with other checks."""
    out, settings = tmp_path_factory.mktemp("run"), ["shadow=twin", "checkpoint.every=2", *BOTH]
    train(out, *settings, "shadow.every=4", "stop_at=4")
    checkpoint_path(out / "checkpoints", 4).rename(tmp_path_factory.mktemp("lost") / "step")
    return out, train(out, *settings, "shadow.every=6")


@pytest.fixture
def warnings(caplog, monkeypatch):
    logger = logging.getLogger("vktrain")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def board(out):
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def wandb_records(path):
    """A .wandb file is a LevelDB log: chunks that never cross a block, of which types 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), _FILE_HEADER, b""
    while at + _CHUNK_HEADER <= len(content):
        if (left := _BLOCK - at % _BLOCK) < _CHUNK_HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        record += content[at + _CHUNK_HEADER : at + _CHUNK_HEADER + length]
        at += _CHUNK_HEADER + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def highest(out, step, op, direction):
    lines = [row for row in rows(out, "shadow.jsonl") if (row["step"], row["check"], row["op"]) == (step, "op", op)]
    return max(seen["score"] for row in lines for seen in row["tensors"].values() if seen["direction"] == direction)


@pytest.mark.slow
def test_tensorboard_shows_each_step_once_as_the_run_directory_has_it(resumed):
    out, summary = resumed
    scalars = board(out)
    for name in ("loss", "twin_loss", "grad_norm", "lr", "tokens_per_s"):
        assert [step for step, _ in scalars[name]] == [1, 2, 3, 4, 5, 6]
        assert [value for _, value in scalars[name]] == pytest.approx(column(out, name), rel=1e-6)
    assert scalars["eval_loss"] == [(6, pytest.approx(summary.eval_loss))]
    # Steps 2 and 4 are the second looks of the two launches.
    expected = {step: pytest.approx(highest(out, step, "attention", "backward")) for step in (1, 3, 6)}
    assert {step: dict(scalars["shadow_score/op.attention.backward"])[step] for step in expected} == expected
    assert scalars["shadow/over_limit"] == [(1, 0), (2, 0), (3, 0), (4, 0), (6, 0)]


def test_wandb_continues_one_run_and_loses_no_step_that_is_trained_again(resumed):
    out, summary = resumed
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    first, second = (list(wandb_records(path)) for path in files)
    runs = [record.run for record in first + second if record.HasField("run")]
    assert len({(run.run_id, run.project) for run in runs}) == 1
    assert runs[0].project == "tests"
    assert any((record.metric.glob_name, record.metric.step_metric) == ("*", "step") for record in second)
    before, after = ([values(r.history.item) for r in records if r.HasField("history")] for records in (first, second))
    assert [row["step"] for row in before if "loss" in row] == [1, 2, 3, 4]
    for name in ("step", "loss", "twin_loss", "tokens_per_s"):
        assert [row[name] for row in after if "loss" in row] == column(out, name)[2:]
    assert after[3]["shadow_score/op.linear.forward"] == highest(out, 6, "linear", "forward")
    assert after[-1]["eval_loss"] == summary.eval_loss
    verdicts = [values(record.summary.update).get("verdict") for record in second]
    assert list(filter(None, verdicts)) == ["pending", "pass"]


def test_a_fault_shows_at_its_step(tmp_path):
    train(tmp_path, "track.tensorboard=true", "steps=1", "shadow=step", "fault=attention_dq_zero")
    scalars = {name: points[0][1] for name, points in board(tmp_path).items()}
    assert scalars["shadow_slope/op.attention.backward"] == -1
    assert scalars["shadow_score/op.attention.forward"] < 1 < scalars["shadow/highest_score"] < math.inf


@pytest.mark.parametrize("moment", ["__init__", "write", "close"])
def test_a_tracker_that_fails_costs_one_warning_and_spares_the_other(tmp_path, monkeypatch, warnings, moment):
    def fail(*arguments):
        raise ConnectionError("the line is down")

    methods = dict.fromkeys(("__init__", "write", "close"), lambda *arguments: None) | {moment: fail}
    monkeypatch.setitem(trackers._TRACKERS, "wandb", type("Broken", (), methods))
    assert train(tmp_path, *BOTH, "steps=2").status == "finished"
    (warning,) = warnings()
    assert "wandb" in warning
    assert "the line is down" in warning
    assert len(board(tmp_path)["loss"]) == 2


def test_a_tracker_that_hangs_holds_up_no_step(tmp_path, monkeypatch, warnings):
    released = threading.Event()
    monkeypatch.setattr(trackers.TensorBoardTracker, "write", lambda *arguments: released.wait())
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT_SECONDS", 0)
    try:
        assert train(tmp_path, "track.tensorboard=true").status == "finished"
    finally:
        released.set()
    assert "did not finish" in warnings()[0]


def test_tensorboard_that_cannot_write_its_folder_is_only_a_warning(tmp_path, warnings):
    train(tmp_path, "stop_at=1")
    (tmp_path / "tensorboard").write_text("in the way")
    assert train(tmp_path, "track.tensorboard=true").status == "finished"
    assert "tensorboard did not start" in warnings()[0]


@pytest.mark.parametrize("setting", BOTH)
def test_a_tracker_that_is_not_installed_is_refused_before_anything_is_written(tmp_path, monkeypatch, setting):
    name = setting.removeprefix("track.").partition("=")[0]
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(VktrainError, match=rf"pip install 'vktrain\[{name}\]'"):
        train(tmp_path / "run", setting)
    assert not (tmp_path / "run").exists()


def test_neither_library_is_imported_unless_it_is_asked_for():
    code = """
import sys
from vktrain.config.schema import Config
from vktrain.train.trackers import require_trackers
from vktrain.train.trackers import tracking
require_trackers(Config().track)
with tracking(Config(), None, 0) as sink:
    sink({"step": 1, "loss": 1.0})
print({"wandb", "tensorboard"} & set(sys.modules))
"""
    assert python("-c", code).stdout == "set()\n"


def test_an_id_from_the_environment_names_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    first, second, first_again = (trackers._run_id(tmp_path / run / "run-id") for run in "aba")
    assert first == first_again == "mine" != second
