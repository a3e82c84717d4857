import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness import SMALL, TEXT, column, flip_a_bit, rows, train
from vktrain.bench.speed import Bench
from vktrain.config.recipe import load_config
from vktrain.config.schema import OptimizerConfig
from vktrain.distributed.world import World
from vktrain.errors import VktrainError
from vktrain.optim.lr_schedule import learning_rate
from vktrain.record.directory import RunDirectory


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_repeats_and_the_shadow_changes_no_bit(tmp_path, precision):
    variants = [[], [], ["shadow=twin"], ["shadow=step", "shadow.every=1"], ["seed=1"]]
    hashes = [train(tmp_path / str(i), f"precision={precision}", *v).weights_sha256 for i, v in enumerate(variants)]
    assert len(set(hashes[:4])) == 1
    assert hashes[4] != hashes[0]


@pytest.mark.slow
def test_compiled_layers_compile_once_and_the_shadow_changes_no_bit(tmp_path):
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    settings = ["compile=true", "precision=bf16", "batch_size=7", "micro_batch_size=4", "model.qk_norm=true"]
    watched = train(tmp_path / "watched", *settings, "shadow=step", "shadow.every=1")
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
    assert (watched.compiled, watched.shadow.verdict) == (True, "pass")
    assert watched.weights_sha256 == train(tmp_path / "plain", *settings).weights_sha256


@pytest.mark.slow
def test_it_learns_more_than_a_bigram_table_knows(tmp_path, corpora):
    text = corpora / "tinystories_a.txt"
    summary = train(
        tmp_path, f"data.train={text}", "steps=400", "batch_size=16", "optimizer.lr=3e-3", "data.eval_windows=256"
    )
    assert column(tmp_path, "loss")[0] == pytest.approx(math.log(256), abs=0.3)
    assert summary.eval_loss < 2.2


@pytest.mark.slow
@pytest.mark.parametrize("settings", [["precision=fp16", "micro_batch_size=3"], ["backend=unfused"]])
def test_resume_matches_an_uninterrupted_run(tmp_path, settings):
    settings = [*settings, "shadow=twin", "shadow.every=2"]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    expected = train(whole, *settings)
    assert train(parts, *settings, "stop_at=3").status == "interrupted"
    with (parts / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "loss": 9}\n{"step": 5, "lo')
    for _ in range(2):
        resumed = train(parts, *settings)
        assert (resumed.status, resumed.weights_sha256) == ("finished", expected.weights_sha256)
        assert (resumed.loss, resumed.shadow.pearson) == (expected.loss, expected.shadow.pearson)
        assert resumed.shadow.twin.difference == expected.shadow.twin.difference
    for name in ("step", "loss", "twin_loss", "lr", "batch_hash"):
        assert column(parts, name) == column(whole, name)


def test_a_damaged_checkpoint_is_kept_and_passed_over(tmp_path, caplog):
    expected = train(tmp_path, "checkpoint.every=2")
    assert [path.name for path in sorted(tmp_path.glob("checkpoints/*"))] == ["step-00000004", "step-00000006"]
    flip_a_bit(tmp_path / "checkpoints/step-00000006/model.safetensors")
    assert train(tmp_path, "checkpoint.every=2").weights_sha256 == expected.weights_sha256
    assert "step-00000006/model.safetensors is damaged" in caplog.text
    assert "the results of step 6 will be replaced" in caplog.text
    assert len(list(tmp_path.glob("checkpoints/damaged-*"))) == 1
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("optimizer.lr=0.5", r"optimizer.lr=0.001 \(not 0.5\)"),
        ("steps=9", "steps=6"),
        ("shadow=off", "shadow.mode=step"),
        (f"data.train={TEXT.with_name('ast.py')}", "other train tokens"),
    ],
)
def test_another_run_cannot_continue_in_the_directory(tmp_path, change, message):
    train(tmp_path, "shadow=step", "stop_at=2")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    with pytest.raises(VktrainError, match=message):
        train(tmp_path, "shadow=step", change)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json*")} == before


def test_a_folder_that_is_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(VktrainError, match="holds files, but no run"):
        train(tmp_path)
    other = RunDirectory(tmp_path / "busy")
    other.acquire()
    with pytest.raises(VktrainError, match="another run is writing"):
        train(other.path)


def test_a_nan_leaves_the_last_good_checkpoint(tmp_path):
    summary = train(tmp_path, "backend=nan", "steps=30", "checkpoint.every=1")
    checkpoint = tmp_path / f"checkpoints/step-{summary.steps:08d}"
    assert summary.error == f"step {summary.steps + 1}: the loss is NaN. The last good checkpoint is {checkpoint}."
    assert all(weight.isfinite().all() for weight in load_file(checkpoint / "model.safetensors").values())


def test_the_run_directory_has_what_scripts_read(tmp_path):
    train(tmp_path, "shadow=twin")
    run, summary, evaluation = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("run", "summary", "eval")
    )
    assert (run["format"], run["config"]["model"]["width"], run["config"]["compile"]) == (2, 64, False)
    assert run["starts"][0]["provenance"]["torch"] == torch.__version__
    assert set(rows(tmp_path)[0]) == {"step", "loss", "grad_norm", "lr", "batch_hash", "tokens_per_s", "twin_loss"}
    assert {"status", "steps", "world_size", "engine", "backend", "parameters", "loss", "tokens_per_s"} < set(summary)
    assert {"verdict", "checks", "overhead", "pearson", "findings"} < set(summary["shadow"])
    assert summary["eval_loss"] == pytest.approx(sum(evaluation["losses"]) / 10)
    assert load_file(tmp_path / "eval_windows.safetensors")["windows"].shape == (10, 33)


def test_with_no_compiler_auto_stays_eager_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    caplog.set_level("INFO")
    assert not train(tmp_path / "a", "steps=1e9", "stop_at=1").compiled
    assert "eager, because the C++ compiler no-such-compiler is not installed" in caplog.text
    with pytest.raises(VktrainError, match="compile=true, but"):
        train(tmp_path / "b", "compile=true")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_waits_for_the_device(precision):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    seen = set()
    components = Bench(load_config([*SMALL, f"precision={precision}", "micro_batch_size=4"]), World()).components
    step = components.loader.step(3)
    with Reads():
        components.engine.update(components.engine.accumulate(step.micro_batches), step.lr)
    assert "_fused_adamw_" in seen
    assert not seen & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}


@pytest.mark.parametrize("decay", ["cosine", "linear", "constant"])
def test_the_schedule_matches_transformers(decay):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    oracle = transformers.get_scheduler(decay.replace("constant", "constant_with_warmup"), optimizer, 10, 50)
    for step in range(1, 51):
        optimizer.step()
        oracle.step()
        ours = learning_rate(OptimizerConfig(warmup_steps=10, decay=decay, final_lr_share=0), step, 50)
        assert ours == pytest.approx(oracle.get_last_lr()[0])
