import hashlib
import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.harness import flip_a_bit, python
from vktrain.cli import app
from vktrain.data.prepare import prepare
from vktrain.data.shards import open_shard
from vktrain.data.tokenizer import ByteTokenizer

STORIES = ["옛날 " + "".join(random.Random(n).choices(string.ascii_letters, k=300 + n)) for n in range(200)]
TRAINED = STORIES[:100]
SHA256 = hashlib.sha256(b"".join(story.encode() + b"\xff" for story in TRAINED)).hexdigest()


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, stories in {
        "train": TRAINED,
        "apart": STORIES[100:],
        "shuffled": random.Random(0).sample(TRAINED, 40),
        "mixed": STORIES[80:140],
        "excerpt": [TRAINED[3][50:200]],
        "short": ["Hello."],
        "empty": [],
    }.items():
        Path(name).write_text("\n<|endoftext|>\n".join(stories), "utf-8")
    text = Path("train").read_text("utf-8")
    Path("copy").write_text(text, "utf-16", newline="\r\n")
    Path("tail").write_text(text[-5001:], "utf-8")
    Path("latin").write_bytes(text.encode() + b"caf\xe9")


def data(arguments):
    return CliRunner().invoke(app, ["data", *arguments.split()])


def result(arguments):
    done = data(f"{arguments} --json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


MIXED = len("".join(STORIES[80:100])) / len("".join(STORIES[80:140]))


@pytest.mark.parametrize(
    ("name", "share"), [("apart", 0), ("copy", 1), ("tail", 1), ("shuffled", 1), ("excerpt", 1), ("mixed", MIXED)]
)
def test_the_audit_gives_the_share_that_was_copied_for_text_and_for_shards(name, share):
    found = result(f"audit train {name}")
    assert found["seen_fraction"] == pytest.approx(share, abs=0.01)
    assert found["seen_fraction"] == found["seen_windows"] / found["windows"]
    result("prepare train --out a")
    result(f"prepare {name} --out b")
    assert result("audit a b") == result(f"audit a {name}") == found


def test_people_get_the_answer_first():
    assert data("audit train copy").stdout.startswith("seen      100.00% of copy is in train\n")
    assert data("prepare train --out a").stdout.startswith("prepared  100 documents, ")


def test_prepare_counts_and_hashes_the_tokens():
    size = sum(len(story.encode()) + 1 for story in TRAINED)
    assert result("prepare copy --out new/a") == {"out": "new/a", "documents": 100, "tokens": size, "sha256": SHA256}
    assert sorted(path.name for path in Path("new/a").iterdir()) == ["ends.bin", "shard.json", "tokens.bin"]
    assert result("prepare new/a apart --out b")["sha256"] == result("prepare train apart --out c")["sha256"]


def test_prepare_fills_an_empty_folder_and_replaces_a_shard_even_a_damaged_one():
    Path("a").mkdir()
    result("prepare apart --out a")
    flip_a_bit(Path("a/tokens.bin"))
    assert "tokens.bin is damaged" in data("audit a apart").stderr
    result("prepare train --out a")
    assert open_shard(Path("a")).sha256 == SHA256


@pytest.mark.parametrize(
    ("is_shard", "name", "content", "message"),
    [
        (False, "notes.txt", "mine", "holds other things"),
        (False, ".hidden", "mine", "holds other things"),
        (False, "tokens.bin", "mine", "holds other things"),
        (False, "shard.json", '{"format": 1}', "holds other things"),
        (True, "notes.txt", "mine", "holds other things"),
        (True, "shard.json", '{"format": 2}', "Upgrade vktrain"),
    ],
)
def test_prepare_leaves_a_folder_with_other_things_as_it_is(is_shard, name, content, message):
    Path("a").mkdir()
    if is_shard:
        result("prepare apart --out a")
    Path("a", name).write_text(content)
    before, done = contents("."), data("prepare train --out a")
    assert (done.exit_code, contents(".")) == (2, before)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("audit gone apart", "TRAIN: there is no file or folder gone"),
        ("audit empty apart", "TRAIN (empty) is empty"),
        ("audit train empty", "EVAL (empty) is empty"),
        ("audit train short", "EVAL (short) has 7 tokens"),
        ("audit latin apart", "latin, line 199"),
        ("audit a/tokens.bin apart", "Name its folder, a,"),
        ("prepare gone --out new", "no file or folder gone"),
        ("prepare empty --out new", "is empty"),
        ("prepare latin --out a", "latin, line 199"),
        ("prepare train --out apart", "is a file"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(arguments, message):
    result("prepare apart --out a")
    before, done = contents("."), data(f"{arguments} --json")
    assert (done.exit_code, contents(".")) == (2, before)
    assert message in json.loads(done.stdout)["error"]


def test_writers_that_start_together_take_turns():
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: prepare(["train"], Path("a"), ByteTokenizer()).sha256, range(4)))
    assert {*made, open_shard(Path("a")).sha256} == {SHA256}


@pytest.mark.parametrize("arguments", ["prepare train --out a", "audit train apart"])
def test_they_run_without_importing_torch(arguments):
    done = python("-X", "importtime", "-m", "vktrain", "data", *arguments.split())
    assert (done.returncode, "torch" in done.stderr) == (0, False)
