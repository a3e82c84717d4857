"""`vktrain.Shadow` on two real ranks. One launch runs every case."""

import json

import pytest

from tests.harness import ROOT, python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = python("-m", "tests.shadow.foreign.on_ranks", folder, ranks=2, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def said(folder):
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    return first


def test_healthy_ranks_pass_and_train_to_the_same_bits(said, folder):
    for case in ("healthy", "always in sync", "trainer"):
        assert said[case]["verdict"] == "pass", said[case]["reason"]
    assert said["same bits"]
    coverage = json.loads((folder / "run/summary.json").read_text())["shadow"]["coverage"]
    assert {check: seen["ranks"] for check, seen in coverage.items()} == {
        check: [0, 1] for check in ("op", "step", "reduce", "update", "replicas")
    }


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("undivided", {"check": "reduce"}),
        ("drifting", {"check": "replicas", "where": "2", "rank": 1}),
        ("faulty", {"check": "op", "where": "1", "direction": "backward", "rank": 1}),
    ],
)
def test_a_fault_is_found_and_placed(said, case, expected):
    assert expected.items() <= said[case]["findings"][0].items()


@pytest.mark.parametrize(
    ("case", "why"),
    [("compressed", "fp16_compress_hook"), ("no ddp", "no DistributedDataParallel"), ("sharded", "sharded")],
)
def test_what_cannot_be_checked_is_named_and_prevents_a_pass(said, case, why):
    assert said[case]["verdict"] == "inconclusive"
    assert why in said[case]["reason"]
