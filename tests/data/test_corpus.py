import subprocess
import sys

import numpy as np
import pytest

from tests.harness import TEXT, flip_a_bit
from vktrain.config import DataConfig
from vktrain.data import shards, sources
from vktrain.data.corpus import load_corpus
from vktrain.data.prepare import prepare
from vktrain.data.shards import open_shard, write_shard
from vktrain.data.tokenizer import ByteTokenizer
from vktrain.errors import VktrainError

STORIES = [f"Story {n}: 옛날에 {'very ' * (n % 7)}long ago.\n\n  故事 {n} ends." for n in range(400)]


def load(tmp_path, train, held=None, seq_len=16):
    config = DataConfig((str(train),), (str(held),) if held else (), eval_windows=10**6, cache=str(tmp_path / "cache"))
    return load_corpus(config, ByteTokenizer(), seq_len)


def documents(tokens):
    return [part.decode(errors="ignore") for part in bytes(np.asarray(tokens, np.uint8)).split(b"\xff")[:-1]]


def write(path, texts, encoding="utf-8", newline="\n"):
    path.write_text("\n<|endoftext|>\n".join(texts) + "\n", encoding, newline=newline)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_tokens_are_the_texts_bytes_however_it_was_saved(tmp_path, encoding, newline):
    corpus = load(tmp_path, write(tmp_path / "A.TXT", STORIES, encoding, newline), TEXT)
    assert documents(corpus.train.tokens) == STORIES


def test_a_long_document_is_streamed_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_PIECE_CHARS", 50)
    book = "\n\n".join(STORIES)
    assert documents(load(tmp_path, write(tmp_path / "a.txt", ["\n \n" + book + "\n\n"]), TEXT).train.tokens) == [book]


def test_whole_documents_are_held_out_with_all_their_copies(tmp_path):
    corpus = load(tmp_path, write(tmp_path / "a.txt", STORIES * 2), seq_len=1)
    trained, held = documents(corpus.train.tokens), documents([*corpus.eval_windows_NW[:, 0], 0xFF])
    assert len(held) > 20
    assert sorted(trained + held * 2) == sorted(STORIES * 2)
    assert not set(trained) & set(held)


def test_one_long_document_gives_up_its_end(tmp_path):
    corpus = load(tmp_path, TEXT, seq_len=1)
    parts = [bytes(part.astype(np.uint8)) for part in (corpus.train.tokens, corpus.eval_windows_NW[:, 0])]
    assert b"".join(parts) == TEXT.read_bytes().strip()
    assert len(parts[0]) > 3 * len(parts[1]) > 0


def test_the_standard_library_is_split_by_file():
    corpus = load_corpus(DataConfig(), ByteTokenizer(), 128)
    trained = set(documents(corpus.train.tokens))
    files = {path.read_text("utf-8").lstrip("\n").rstrip() for path in sources.stdlib_files()}
    assert len(trained) > 300
    assert trained < files
    assert corpus.eval_windows_NW.shape == (256, 129)


def test_every_story_of_a_real_corpus_is_a_document(tmp_path, corpora):
    corpus = load(tmp_path, corpora / "tinystories_a.txt", corpora / "tinystories_val.txt")
    assert len(corpus.train.ends) == 2316


def test_folders_and_globs_read_their_files_in_order(tmp_path):
    (tmp_path / "texts/deep").mkdir(parents=True)
    for name in ("b.txt", "a.txt", "deep/c.txt", ".hidden"):
        write(tmp_path / "texts" / name, [f"this is the text of {name}"])
    for source in ("texts", "texts/**/*.txt"):
        found = documents(load(tmp_path, tmp_path / source, TEXT).train.tokens)
        assert [text.split()[-1] for text in found] == ["a.txt", "b.txt", "deep/c.txt"]


def test_the_cache_goes_by_content_and_mends_itself(tmp_path):
    first = load(tmp_path, write(tmp_path / "a.txt", STORIES))
    (tokens,) = tmp_path.glob("cache/*/train/tokens.bin")
    made = tokens.stat().st_mtime_ns
    load(tmp_path, write(tmp_path / "copy.txt", STORIES))
    assert [path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/train/tokens.bin")] == [made]
    flip_a_bit(tokens)
    assert load(tmp_path, tmp_path / "a.txt").train.sha256 == first.train.sha256
    assert load(tmp_path, write(tmp_path / "a.txt", [s.upper() for s in STORIES])).train.sha256 != first.train.sha256


def test_of_processes_that_start_together_one_prepares(tmp_path):
    code = f"""
import logging
from vktrain.data.corpus import DataConfig, load_corpus
from vktrain.data.tokenizer import ByteTokenizer
logging.basicConfig(level=logging.INFO)
print(load_corpus(DataConfig(cache={str(tmp_path)!r}), ByteTokenizer(), 8).train.sha256)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    outputs = [p.communicate() for p in [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(4)]]
    assert len({out for out, _ in outputs}) == 1
    assert sum("preparing" in err for _, err in outputs) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.txt", None, "no file or folder .*gone.txt"),
        ("empty.txt", b"", r"empty.txt\) is empty"),
        ("blank.txt", b"\n \n<|endoftext|>\n", "is empty"),
        ("short.txt", b"Hello.", "7 tokens, shorter than one window"),
        ("brief.txt", b"x" * 30, "held out for evaluation has 7 tokens"),
        ("latin.txt", b"fine\ncaf\xe9\n", "latin.txt, line 2: this is not UTF-8"),
        ("wide.txt", "no mark".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("rows.JSONL", b'{"text": "a"}', "only plain text"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(VktrainError, match=message):
        load(tmp_path, tmp_path / name)


def test_the_training_text_is_refused_for_evaluation(tmp_path):
    with pytest.raises(VktrainError, match=r"also in data\.train"):
        load(tmp_path, write(tmp_path / "a.txt", STORIES), write(tmp_path / "b.txt", STORIES, "utf-16"))


def prepared(text):
    prepare([str(text)], text.with_suffix(""), ByteTokenizer())
    return text.with_suffix("")


@pytest.mark.parametrize("with_eval", [False, True])
def test_prepared_shards_give_the_corpus_of_their_text(tmp_path, monkeypatch, with_eval):
    monkeypatch.setattr(shards, "_PIECE_TOKENS", 20)
    texts = [write(tmp_path / "a.txt", STORIES[:300]), write(tmp_path / "b.txt", STORIES[300:])][: 1 + with_eval]
    expected, found = load(tmp_path, *texts), load(tmp_path, *map(prepared, texts))
    assert (found.train.sha256, found.eval_sha256) == (expected.train.sha256, expected.eval_sha256)
    assert found.train.ends.tolist() == expected.train.ends.tolist()


def test_shards_and_text_are_joined_in_order(tmp_path):
    texts = [write(tmp_path / f"part{n}.txt", STORIES[100 * n : 100 * n + 100]) for n in range(3)]
    for text in texts[::2]:
        prepared(text)
        text.unlink()
    assert documents(load(tmp_path, tmp_path / "part*", TEXT).train.tokens) == STORIES[:300]


def test_a_shard_is_refused_for_evaluation_beside_its_text(tmp_path):
    text = write(tmp_path / "a.txt", STORIES)
    with pytest.raises(VktrainError, match=r"also in data\.train"):
        load(tmp_path, text, prepared(text))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: flip_a_bit(folder / "tokens.bin"), r"tokens.bin is damaged.*\n.*data prepare"),
        (lambda folder: flip_a_bit(folder / "ends.bin"), "ends.bin is damaged"),
        (lambda folder: (folder / "tokens.bin").unlink(), "tokens.bin is missing"),
        (lambda folder: (folder / "shard.json").unlink(), "has no shard.json"),
        (lambda folder: (folder / "shard.json").write_text("{"), "shard.json is damaged"),
        (lambda folder: (folder / "shard.json").write_text('{"format": 2}'), r"format 2.*Upgrade vktrain\.$"),
        (lambda folder: (folder / "more.txt").write_text("More."), "other things, such as more.txt"),
    ],
)
def test_a_bad_shard_is_named_even_when_the_cache_knows_it(tmp_path, harm, message):
    folder = prepared(write(tmp_path / "a.txt", STORIES))
    load(tmp_path, folder)
    harm(folder)
    with pytest.raises(VktrainError, match=message):
        load(tmp_path, folder)


def test_a_shard_of_another_tokenizer_is_refused(tmp_path):
    write_shard(tmp_path / "shard", [(np.arange(200), True)], 256, "another")
    with pytest.raises(VktrainError, match="not prepared with this tokenizer"):
        load(tmp_path, tmp_path / "shard")


def test_a_vocabulary_of_120_000_round_trips(tmp_path):
    ids = [0, 255, 256, 65_535, 65_536, 119_999]
    write_shard(tmp_path / "shard", [(np.array(ids), True)], 120_000)
    assert open_shard(tmp_path / "shard").windows([0], 5).tolist() == [ids]
