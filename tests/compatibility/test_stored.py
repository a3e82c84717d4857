"""What each release wrote, opened by this one. write_stored.py says what the archives hold."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.compare.folders import command
from tests.harness import column, vktrain
from vktrain.record.checkpoint import open_checkpoint
from vktrain.record.checksums import arrays_sha256, write_checksums

ARCHIVES = sorted((Path(__file__).parent / "stored").glob("*.zip"))
CHECKPOINT = "healthy/checkpoints/step-00000001/checkpoint.json"
CAPSULE = "faulty/capsules/1-layers.0.rms_norm"


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda archive: archive.stem)
def unpacked(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def in_each_archive(names_in):
    """Parametrizes a test's `name` by what each archive holds."""
    pairs = [(archive, name) for archive in ARCHIVES for name in names_in(zipfile.Path(archive))]
    ids = [f"{archive.stem}-{name}" for archive, name in pairs]
    return pytest.mark.parametrize(("unpacked", "name"), pairs, indirect=["unpacked"], ids=ids)


def variants(root):
    return json.loads((root / "losses.json").read_text()) if (root / "losses.json").exists() else {}


def capsules(root):
    return [name.removesuffix("/capsule.json") for name in root.root.namelist() if name.endswith("/capsule.json")]


def stored(name):
    return json.loads(Path(name).read_text())


def run(line):
    """`train NAME` is the command that began that run. Any engine can resume it."""
    words = line.split()
    if words[0] == "train":
        words = ["train", *stored("arguments.json")[words[1]].split(), "engine=ddp"]
    return command(*words)


def dotted(section):
    inner = (f"{key}.{name}" for key, value in section.items() if isinstance(value, dict) for name in value)
    return {*section, *inner}


def records():
    """The format of the healthy run, and the keys that a release of that format knows."""
    record = stored("healthy/run.json")
    return record["format"], [dotted(each) for each in (record, record["config"], stored("healthy/summary.json"))]


@pytest.mark.slow
def test_a_run_resumes_as_its_release_would_have_gone_on():
    format_then, keys_then = records()
    code, summary = run("train healthy")
    format_now, keys_now = records()
    assert keys_now == keys_then or format_now > format_then
    assert (code, summary["status"], summary["shadow"]["verdict"]) == (0, "finished", "pass")
    assert summary["shadow"]["coverage"]["op"]["first_step"] == 1
    resumed, uninterrupted = Path("healthy"), Path("bundle/reference")
    assert column(resumed, "batch_hash") == column(uninterrupted, "batch_hash")
    for name in ("loss", "twin_loss"):
        assert column(resumed, name) == pytest.approx(column(uninterrupted, "loss"), abs=1e-3)
    assert summary["eval_loss"] == pytest.approx(stored("bundle/reference/summary.json")["eval_loss"], abs=1e-3)


def test_a_sharded_run_opens_whole():
    """Its checkpoint holds the weights that one process had after the same step."""
    summary, folder = stored("sharded/summary.json"), "checkpoints/step-00000001"
    assert (summary["engine"], summary["world_size"], summary["status"]) == ("fsdp", 2, "interrupted")
    sharded, whole = (open_checkpoint(Path(name, folder)) for name in ("sharded", "healthy"))
    assert arrays_sha256(sharded.tensors("model")) == summary["weights_sha256"]
    for part in ("model", "optimizer"):
        assert set(sharded.tensors(part)) == set(whole.tensors(part))
        for name, expected in whole.tensors(part).items():
            np.testing.assert_allclose(sharded.tensors(part)[name], expected, rtol=1e-3, atol=1e-7, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 1])
def test_a_sharded_run_resumes_on_its_ranks_or_on_one_process(ranks):
    if ranks == 1:
        assert run("train sharded")[0] == 0
    else:
        done = vktrain("train", *stored("arguments.json")["sharded"].split(), ranks=ranks)
        assert done.returncode == 0, done.stderr
    summary, starts = stored("sharded/summary.json"), stored("sharded/run.json")["starts"]
    launches = [(start["after_step"], start["world_size"], start["engine"]) for start in starts]
    assert launches == [(0, 2, "fsdp"), (1, ranks, "fsdp" if ranks == 2 else "ddp")]
    assert (summary["status"], summary["shadow"]["verdict"]) == ("finished", "pass")
    # What the stored checks covered counts only on the same ranks.
    assert summary["shadow"]["coverage"]["op"]["first_step"] == (1 if ranks == 2 else 2)
    resumed, uninterrupted = Path("sharded"), Path("bundle/reference")
    assert column(resumed, "batch_hash") == column(uninterrupted, "batch_hash")
    assert column(resumed, "loss") == pytest.approx(column(uninterrupted, "loss"), abs=1e-3)
    assert summary["eval_loss"] == pytest.approx(stored("bundle/reference/summary.json")["eval_loss"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lost", [[], ["alarms.json", "summary.json", "checksums.json"]])
def test_a_run_on_a_shard_resumes_with_its_finding(lost):
    before = stored("faulty/summary.json")["shadow"]["findings"][0]
    for name in lost:
        Path("faulty", name).unlink()
    code, summary = run("train faulty")
    after = summary["shadow"]["findings"][0]
    assert (code, summary["steps"], after["step"], after["op"]) == (1, 3, 1, before["op"])


@pytest.mark.slow
@in_each_archive(variants)
def test_each_kind_of_run_gives_its_page_and_goes_on_as_it_would_have(name):
    before = stored(f"{name}/summary.json")["shadow"]["verdict"]
    assert run(f"report {name}")[0] == 0
    _, summary = run(f"train {name}")
    assert (summary["status"], summary["shadow"]["verdict"]) == ("finished", before)
    assert column(Path(name), "loss") == pytest.approx(stored("losses.json")[name], abs=2e-3)
    assert not stored(f"{name}/run.json")["edited"]


@pytest.mark.parametrize("folder", ["healthy", "sharded", "bundle/reference"])
def test_weights_give_the_loss_that_was_recorded(folder):
    code, result = run(f"eval {folder}")
    assert (code, result["edits"]) == (0, [])
    assert result["losses"] == pytest.approx(stored(f"{folder}/eval.json")["losses"], abs=1e-4)


def test_a_shard_holds_the_tokens_of_its_text():
    _, again = run("data prepare text.txt data.tokenizer=shard/tokenizer.json --out again")
    assert again["sha256"] == stored("shard/shard.json")["files"]["tokens.bin"]
    assert run("data audit shard text.txt")[1]["seen_fraction"] == 1


@in_each_archive(capsules)
def test_a_capsule_fails_as_recorded_and_passes_on_a_healthy_backend(name):
    assert run(f"replay {name}")[1]["verdict"] == "fail"
    assert run(f"replay {name} backend=cpu")[1]["verdict"] == "pass"


def test_a_bundle_gives_the_comparison_that_was_published():
    published, (_, result) = stored("bundle/comparison.json"), run("compare bundle/candidate bundle/reference")
    assert (result["verdict"], result["checks"]["rerunnable"]["status"]) == (published["verdict"], "pass")
    assert result["paired"]["difference"] == pytest.approx(published["paired"]["difference"])


@pytest.mark.parametrize("folder", ["faulty", "sharded", "own-loop", "bundle", "verify"])
def test_each_folder_gives_its_page(folder):
    assert run(f"report {folder}") == (0, {"path": f"{folder}/report.html"})


READERS = [
    ("healthy/run.json", "train healthy"),
    ("healthy/summary.json", "train healthy"),
    ("healthy/run.json", "export healthy exported"),
    (CHECKPOINT, "train healthy"),
    (CHECKPOINT, "generate healthy The"),
    ("healthy/eval.json", "eval healthy"),
    ("healthy/checksums.json", "eval healthy"),
    ("faulty/alarms.json", "report faulty"),
    ("faulty/alarms.json", "train faulty"),
    ("shard/shard.json", "train faulty"),
    (f"{CAPSULE}/capsule.json", f"replay {CAPSULE}"),
    ("own-loop/run.json", "report own-loop"),
    ("bundle/checksums.json", "compare bundle/candidate bundle/reference"),
    ("bundle/comparison.json", "report bundle"),
    ("verify/verify.json", "report verify"),
    ("continued/init.json", "export continued exported"),
]
in_the_newest_archive = pytest.mark.parametrize("unpacked", ARCHIVES[-1:], indirect=True, ids=["newest"])


@pytest.mark.slow
@in_the_newest_archive
@pytest.mark.parametrize(("name", "line"), READERS)
def test_a_newer_format_is_refused_and_nothing_changes(name, line):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}

    content = stored(name)
    assert content["format"] >= 1
    Path(name).write_text(json.dumps(content | {"format": 99}))
    if name == "continued/init.json":
        # An export looks for edits first, and a newer release would have written its own checksum.
        write_checksums(Path("continued"))
    before = files()
    code, result = run(line)
    assert code == 2
    assert f"{name} has format 99" in result["error"]
    assert "Upgrade vktrain" in result["error"]
    assert files() == before


@in_the_newest_archive
def test_every_kind_of_record_is_tried_with_a_newer_format():
    not_ours = {"arguments.json", "losses.json", "tokenizer.json", "tokenizer_config.json"}
    not_ours |= {path.name for path in Path("parent").iterdir()}
    assert {path.name for path in Path().rglob("*.json")} - not_ours == {Path(name).name for name, _ in READERS}
