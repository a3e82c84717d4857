"""The real client, against a server on loopback that answers as the hub does."""

import gzip
import hashlib
import io
import json
import os
import pickle
import re
import shutil
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import pyarrow as pa
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from pyarrow import parquet

from tests.compare.folders import command
from tests.harness import TEXT, launch, train
from vktrain.config.schema import DataConfig
from vktrain.data.prepare import prepare
from vktrain.data.shards import open_shard
from vktrain.data.sources import find_files
from vktrain.data.tokenizer import ByteTokenizer, load_tokenizer
from vktrain.errors import VktrainError
from vktrain.io import hub, snapshots

OLD, NEW = "c0ffee" + "0" * 34, "decaf" + "1" * 35
FILES = {
    "README.md": b"About.",
    "tokenizer.json": ByteTokenizer().to_json().encode(),
    "tokenizer_config.json": b"{}",
    **{f"sample/{name}.jsonl": json.dumps({"text": name}).encode() for name in ("000_1", "000_0", "013_0")},
    **{f"text/{part}.txt": TEXT.read_bytes()[8000 * part :][:8000] for part in range(3)},
}
SAMPLE, TRAIN = "hf://datasets/owner/name/sample", "data.train=hf://datasets/owner/name/text"


def tree(files):
    folders = sorted({str(folder) for name in files for folder in Path(name).parents} - {"."})
    return [{"type": "directory", "path": name, "oid": OLD} for name in folders] + [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_POST(self):
        self.asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.do_GET()

    def do_HEAD(self):
        server, path, status, headers = self.server, unquote(urlsplit(self.path).path), 200, {}
        server.requests.append((self.command, path))
        commit = next((commit for commit in server.commits if commit in path), server.head)
        files = server.commits[commit]
        if server.is_limited:
            status, body = 429, b"{}"
        elif "/owner/name/" not in path + "/":
            status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        elif path.endswith("/revision/gone"):
            status, body, headers = 404, b"{}", {"X-Error-Code": "RevisionNotFound"}
        elif "/resolve/" in path and (name := path.split(f"{commit}/")[1]) not in files:
            status, body, headers = 404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        elif "/resolve/" in path and name in server.failing:
            status, body = 400, b"{}"
        elif "/resolve/" in path:
            body = files[name]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            if found := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(found[1]) : int(found[2]) + 1]
        elif "/paths-info/" in path:
            body = json.dumps([entry for entry in tree(files) if entry["path"] in self.asked["paths"]])
        elif "/tree/" in path:
            folder = re.escape(f"{path}/".split(f"{commit}/")[1])
            below = folder + (".+" if "recursive=true" in self.path.lower() else "[^/]+")
            body = json.dumps([entry for entry in tree(files) if re.fullmatch(below, entry["path"])])
        else:
            body = json.dumps({"id": "owner/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        body = body if isinstance(body, bytes) else body.encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Hub)
        self.cache, self.url = cache, f"http://127.0.0.1:{self.server_port}"
        self.commits, self.head = {OLD: dict(FILES)}, OLD
        self.dataset = cache / "datasets--owner--name"

    def next_command(self, state="online"):
        """Forgets what a new process would not know, and puts the hub in this state."""
        snapshots._listings.clear()
        self.failing = set()
        self.requests, self.is_limited, constants.HF_HUB_OFFLINE = [], state == "limited", state == "offline"
        # Clients before 1.0 are offline if they were when their session began.
        getattr(_http, "reset_sessions", lambda: None)()

    def move_branch(self, files):
        self.commits[NEW], self.head = self.commits[OLD] | files, NEW

    def fill_as_the_first_release(self, patterns, kind="dataset"):
        """That called the client, of which older versions keep no list of files."""
        huggingface_hub.snapshot_download("owner/name", repo_type=kind, allow_patterns=patterns)
        if hasattr(huggingface_hub, "_tree_cache"):
            shutil.rmtree(self.cache / f"{kind}s--owner--name/trees")
            huggingface_hub._tree_cache._IN_MEMORY_TREE_CACHE.clear()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Server(tmp_path / "hf/hub") as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(server.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # Clients before 1.0 keep a copy.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(snapshots, "_listings", {})
        # The client waits between its tries.
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None}))
        server.next_command()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def names(source=SAMPLE):
    return [file.stem for file in find_files("data.train", [source])]


def record(out):
    return json.loads((out / "run.json").read_text())


away = pytest.mark.parametrize("state", ["offline", "limited"])


@away
def test_only_the_named_files_are_downloaded_and_they_serve_without_the_hub(server, tmp_path, state):
    prepare = ["data", "prepare", f"{SAMPLE}/000_*.jsonl", "data.tokenizer=owner/name", "--out", tmp_path / "out"]
    found = command(*prepare)
    assert found[1]["sha256"] == hashlib.sha256(b"000_0\xff000_1\xff").hexdigest()
    fetched = {Path(path).name for _, path in server.requests if "/resolve/" in path}
    assert fetched == {"000_0.jsonl", "000_1.jsonl", "tokenizer.json", "tokenizer_config.json"}
    server.next_command(state)
    assert command(*prepare) == found
    with pytest.raises(VktrainError, match=f"lacks 1 of the 3 files .* {OLD}: sample/013_0.jsonl"):
        names()
    server.next_command()
    assert names(f"hf://datasets/owner/name@{OLD}/sample") == ["000_0", "000_1", "013_0"]


@pytest.mark.parametrize(("state", "cause"), [("offline", "HF_HUB_OFFLINE"), ("limited", "rate limit")])
def test_cached_files_with_no_list_are_not_taken_for_the_whole(server, state, cause):
    server.fill_as_the_first_release(["sample/000_*"])
    server.fill_as_the_first_release(["tokenizer.json"], "model")
    server.next_command(state)
    for load in (names, lambda: load_tokenizer("owner/name")):
        with pytest.raises(VktrainError, match=f"(?s){cause}.*no list that says whether they are all.*{OLD}"):
            load()


def test_what_hf_download_has_fetched_serves_offline(server):
    huggingface_hub.snapshot_download("owner/name", repo_type="dataset", allow_patterns="sample/000_*")
    server.next_command("offline")
    assert names(f"{SAMPLE}/000_*") == ["000_0", "000_1"]
    with pytest.raises(VktrainError, match="lacks 1 of the 3 files"):
        names()


@away
@pytest.mark.parametrize(
    "spoil", [Path.unlink, lambda file: file.resolve().unlink(), lambda file: os.truncate(file, 3)]
)
def test_a_lost_file_is_named_and_is_fetched_again_when_the_hub_is_back(server, state, spoil):
    file = find_files("data.train", [SAMPLE])[1]
    spoil(file)
    server.next_command(state)
    with pytest.raises(VktrainError, match=r"lacks 1 of the 3 files .*: sample/000_1\.jsonl"):
        names()
    server.next_command()
    assert find_files("data.train", [SAMPLE])[1].read_bytes() == FILES["sample/000_1.jsonl"]


def test_a_tokenizer_is_not_read_without_the_file_that_names_its_end_token(server):
    (hub.local_files("owner/name", ["tokenizer*"]) / "tokenizer_config.json").unlink()
    server.next_command("offline")
    with pytest.raises(VktrainError, match=r"lacks 1 of the 2 files .*tokenizer_config\.json"):
        load_tokenizer("owner/name")


@pytest.mark.parametrize(
    "content",
    [
        *["", "[]", "[" * 100_000, '{"commit": "..", "files": {}}'],
        *(json.dumps({"commit": OLD, "files": files}) for files in ({"../a": 1}, {"a": float("inf")})),
    ],
    ids=["empty", "list", "deep", "commit", "file", "size"],
)
def test_a_damaged_list_is_no_list(server, content):
    whole = names()
    for path in (server.dataset / "vktrain").iterdir():
        path.write_text(content)
    server.next_command("offline")
    with pytest.raises(VktrainError, match="no list"):
        names()
    server.next_command()
    assert names() == whole


def test_one_command_sees_one_commit_and_the_next_sees_the_branch_move(server):
    assert names(f"{SAMPLE}/000_*") == ["000_0", "000_1"]
    server.move_branch({"sample/014_0.jsonl": b"{}"})
    assert names(f"{SAMPLE}/01*") == ["013_0"]
    server.next_command()
    assert names(f"{SAMPLE}/01*") == ["013_0", "014_0"]


def test_a_revision_may_be_quoted_as_in_the_hubs_own_paths(server):
    names("hf://datasets/owner/name@refs%2Fconvert%2Fparquet/sample")
    assert ("GET", "/api/datasets/owner/name/revision/refs/convert/parquet") in server.requests


@pytest.mark.slow
def test_a_resume_reads_the_commit_that_the_run_began_with(server, tmp_path):
    train(tmp_path / "base", "steps=1")
    command("export", tmp_path / "base", tmp_path / "model")
    server.commits[OLD] |= {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    out, settings = tmp_path / "run", [TRAIN, "model.init=owner/name", "steps=3"]
    train(out, *settings, "stop_at=1")
    model, data = first = record(out)["hub"]
    assert (data["name"], data["revision"], data["commit"], model["commit"]) == ("owner/name", "main", OLD, OLD)
    assert data["files"] == {f"text/{part}.txt": 8000 for part in range(3)}
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(model["files"])

    server.move_branch({"text/3.txt": b"More.", "config.json": b"{}", "tokenizer.json": b"{}"})
    server.next_command()
    assert train(out, *settings, "stop_at=2").steps == 2
    assert server.requests == []

    shutil.rmtree(server.cache)
    server.next_command("offline")
    with pytest.raises(VktrainError, match=f"the cache lacks .* at commit {OLD}"):
        train(out, *settings)
    server.next_command()
    # The recorded files are not all that a wider pattern means.
    with pytest.raises(VktrainError, match="other train tokens"):
        train(out, *settings, "data.train=hf://datasets/owner/name/*/*.[jt]*")
    assert train(out, *settings).steps == 3
    assert record(out)["hub"] == first


@pytest.mark.parametrize(("state", "cached"), [("offline", "[01]"), ("limited", "*"), ("online", "*")])
def test_a_run_of_the_first_release_resumes_on_the_files_that_it_had(server, tmp_path, state, cached):
    server.fill_as_the_first_release([f"text/{cached}.txt"])
    folder, out = server.dataset / "snapshots" / OLD / "text", tmp_path / "run"
    train(out, f"data.train={folder}", "steps=2", "stop_at=1")
    (out / "run.json").write_text(json.dumps({key: value for key, value in record(out).items() if key != "hub"}))
    (out / "checksums.json").unlink()
    (out / "summary.json").unlink()
    had = sorted(f"text/{path.name}" for path in folder.iterdir())
    server.move_branch({"text/0.txt": b"Another text."})
    server.next_command(state)
    if state != "online":
        (folder / "0.txt").rename(folder.parent / "aside")
        with pytest.raises(VktrainError, match="other train tokens"):
            train(out, TRAIN, "steps=2")
        (folder.parent / "aside").rename(folder / "0.txt")
    assert train(out, TRAIN, "steps=2").steps == 2
    assert [(one["commit"], list(one["files"])) for one in record(out)["hub"]] == [(OLD, had)]


@pytest.mark.slow
def test_two_ranks_make_each_request_once(server, tmp_path):
    kept = {name: value for name, value in os.environ.items() if not name.upper().startswith("HF_")}
    own = {"HF_ENDPOINT": server.url, "HF_HOME": str(server.cache.parent), "HF_HUB_DISABLE_TELEMETRY": "1"}
    summary = launch(tmp_path / "run", TRAIN, "data.tokenizer=owner/name", "steps=1", ranks=2, env=kept | own)
    assert (summary["status"], summary["world_size"]) == ("finished", 2)
    # For each repository its commit and its list, and for each of the five files a HEAD and a GET.
    assert list(Counter(server.requests).values()) == [1] * 14


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/other/a.txt", "nor a dataset on the Hugging Face hub"),
        ("owner/name@gone/sample", "no revision gone"),
        ("owner/name/*.csv", r"no file that matches \*\.csv"),
    ],
)
def test_what_the_hub_lacks_is_named(server, source, message):
    with pytest.raises(VktrainError, match=message):
        names(f"hf://datasets/{source}")


@pytest.mark.parametrize(
    "name",
    ["mine/typo", "mien/model", "runs/a", "./gone/model", "/gone/model", "gone/tokenizer.json", "gone", "a/b/c", ""],
)
def test_a_mistyped_path_never_becomes_a_request(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(hub, "fetch")
    Path("mine/model").mkdir(parents=True)
    for load in (load_tokenizer, lambda name: hub.local_files(name, ["*"]), lambda name: find_files("data", [name])):
        with pytest.raises(VktrainError, match="there is no file or folder"):
            load(name)


@pytest.mark.parametrize(
    "source", ["owner/name", "owner/name:en", "hf://owner/name/a.txt", "hf://datasets/owner/name/"]
)
def test_a_data_set_needs_its_full_form(monkeypatch, source):
    monkeypatch.delattr(hub, "fetch")
    with pytest.raises(VktrainError, match="hf://datasets/OWNER/NAME/PATTERN"):
        find_files("data.train", [source])


def fetched(server):
    return {path.split(f"{OLD}/")[1] for verb, path in server.requests if verb == "GET" and "/resolve/" in path}


def prepared(tmp_path, source, **settings):
    prepare(DataConfig((source,), **settings), tmp_path / "out", ByteTokenizer())
    return open_shard(tmp_path / "out").tokens[:].tobytes()


def test_a_limit_downloads_only_the_files_that_it_reaches(server, tmp_path):
    source = "hf://datasets/owner/name/text"
    start = prepared(tmp_path, source, max_tokens=(9000,), workers=8)
    assert fetched(server) == {"text/0.txt", "text/1.txt"}
    assert start == prepared(tmp_path, source)[:9000]


CARD = b"""---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: validation, path: en/valid-*}
- config_name: ko
  data_files: ko/*
---
"""
ROWS = {part: [hashlib.shake_128(b"%d/%d" % (part, row)).hexdigest(200) for row in range(100)] for part in range(5)}
SPLIT = "hf://datasets/owner/name"


def as_parquet(texts):
    parquet.write_table(pa.table({"id": range(len(texts)), "text": texts}), file := io.BytesIO(), row_group_size=30)
    return file.getvalue()


def as_tokens(*parts):
    return b"".join(text.encode() + b"\xff" for part in parts for text in ROWS[part])


@pytest.fixture
def splits(server, tmp_path, monkeypatch):
    """The server, with a data set of two configs, and `datasets` turned to it."""
    from datasets import config

    names = ["en/train-0", "en/train-1", "en/train-2", "en/valid-0", "ko/all"]
    server.commits[OLD] = {"README.md": CARD} | {f"{name}.parquet": as_parquet(ROWS[n]) for n, name in enumerate(names)}
    settings = {
        "HF_ENDPOINT": server.url,
        "HF_DATASETS_CACHE": tmp_path / "hf/datasets",
        "DOWNLOADED_DATASETS_PATH": tmp_path / "hf/downloads",
        "HF_HUB_OFFLINE": False,
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "STREAMING_READ_MAX_RETRIES": 1,
        "STREAMING_READ_RETRY_INTERVAL": 0,
        "STREAMING_OPEN_RETRY_INTERVAL": 0,
    }
    for name, value in settings.items():
        monkeypatch.setattr(config, name, value, raising="_OPEN_" not in name)
    huggingface_hub.HfFileSystem.clear_instance_cache()
    return server


@pytest.mark.slow
class TestStreaming:
    @pytest.mark.parametrize(("end", "parts"), [("", [0, 1, 2]), ("::validation", [3]), (f"@{OLD}:ko:train", [4])])
    def test_a_split_gives_its_rows_in_order(self, splits, tmp_path, end, parts):
        assert prepared(tmp_path, SPLIT + end) == as_tokens(*parts)

    def test_a_limit_leaves_the_later_files_alone(self, splits, tmp_path):
        assert prepared(tmp_path, f"{SPLIT}:en", max_tokens=(50_000,), workers=8) == as_tokens(0, 1)[:50_000]
        assert {name for name in fetched(splits) if "/" in name} == {"en/train-0.parquet", "en/train-1.parquet"}

    def test_a_stream_that_breaks_gives_no_shard_and_goes_on_at_that_file(self, splits, tmp_path):
        lines = {n: "\n".join(json.dumps({"body": text}) for text in ROWS[n]) for n in range(4)}
        splits.commits[OLD] = {f"train-{n}.jsonl.gz": gzip.compress(text.encode()) for n, text in lines.items()}
        splits.failing = {"train-3.jsonl.gz"}
        with pytest.raises(VktrainError, match="file 4 of 4 could not be streamed"):
            prepared(tmp_path, SPLIT)
        assert not (tmp_path / "out/shard.json").exists()
        splits.next_command()
        assert prepared(tmp_path, SPLIT) == as_tokens(0, 1, 2, 3)
        assert "train-1.jsonl.gz" not in fetched(splits)

    def test_a_run_keeps_its_commit_and_resumes_without_the_hub(self, splits, tmp_path, monkeypatch):
        out, cache = tmp_path / "run", tmp_path / "cache"
        mixture = [f"data.train=[{SPLIT}:en,{SPLIT}:ko]", "data.weights=[3,1]", f"data.eval={SPLIT}:en:validation"]
        settings = [*mixture, "data.max_tokens=auto", "steps=3", f"data.cache={cache}"]
        train(out, *settings, "stop_at=1")
        assert [(one["name"], one["commit"]) for one in record(out)["hub"]] == [("owner/name", OLD)]
        splits.move_branch({"en/train-0.parquet": as_parquet(ROWS[2])})
        splits.next_command()
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "datasets", None)
            assert train(out, *settings, "stop_at=2").steps == 2
        assert splits.requests == []
        shutil.rmtree(cache)
        assert train(out, *settings).steps == 3

    @pytest.mark.parametrize(
        ("end", "files", "message"),
        [
            (":de", {}, r"(?s)'de' not found.*'en', 'ko'.*NAME:CONFIG:SPLIT"),
            (":en:valid", {}, "no split valid. Choose from: train, validation"),
            ("", {"name.py": b"raise SystemExit"}, "no code from the hub is run"),
            ("", {"README.md": CARD.replace(b"en/valid-*", f"{SPLIT}@{NEW}/ko/*".encode())}, "no file of its"),
            (":ko", {"ko/all.parquet": as_parquet(ROWS[0])[:-9]}, "could not be streamed"),
        ],
    )
    def test_what_cannot_be_streamed_is_named(self, splits, tmp_path, end, files, message):
        splits.commits[NEW] = splits.commits[OLD] = splits.commits[OLD] | files
        with pytest.raises(VktrainError, match=message):
            prepared(tmp_path, SPLIT + end)

    def test_a_card_cannot_have_a_damaged_file_passed_over(self, splits, tmp_path):
        splits.commits[OLD]["README.md"] = CARD.replace(b"  default: true", b"  default: true\n  on_bad_files: skip")
        splits.commits[OLD]["en/train-1.parquet"] = b"PAR1 and no more"
        with pytest.raises(VktrainError, match="file 2 of 3 could not be streamed"):
            prepared(tmp_path, SPLIT)

    @pytest.mark.parametrize(
        ("name", "message"), [("train.pkl", "No .supported. data files"), ("train.xml", "xml loader")]
    )
    def test_only_loaders_of_text_are_run(self, splits, tmp_path, name, message):
        splits.commits[OLD] = {name: pickle.dumps(ROWS[0])}
        with pytest.raises(VktrainError, match=message):
            prepared(tmp_path, SPLIT)
