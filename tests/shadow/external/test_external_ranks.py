"""`vktrain.Shadow` on three real ranks, under DDP, FSDP2 and reductions by hand. One launch runs every case."""

import json

import pytest

from tests.harness import ROOT, python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = python("-m", "tests.shadow.external.on_ranks", folder, ranks=3, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def said(folder):
    first, *others = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(3))
    assert others == [first, first]
    return first


@pytest.mark.parametrize(
    "case",
    [
        *["healthy", "always in sync", "trainer"],
        *["sharded titan", "sharded llama", "sharded always in sync", "sharded hybrid", "sharded summing"],
        "sharded float8",
        *["by hand mean", "by hand in hooks", "by hand after adding", "by hand under no_sync", "by hand sum"],
    ],
)
def test_healthy_ranks_pass(said, case):
    assert said[case]["verdict"] == "pass", said[case]["reason"]


def test_watching_changes_no_bit(said):
    assert said["same bits"]
    assert said["sharded same bits"]


@pytest.mark.parametrize(("run", "more"), [("run", []), ("titan", ["block"]), ("llama", ["block"])])
def test_every_check_covers_every_part_on_every_rank(folder, run, more):
    coverage = json.loads((folder / run / "summary.json").read_text())["shadow"]["coverage"]
    assert {check: (seen["ranks"], seen["unchecked"]) for check, seen in coverage.items()} == {
        check: ([0, 1, 2], []) for check in ("op", "step", "reduce", "update", "replicas", *more)
    }


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("undivided", {"check": "reduce"}),
        ("drifting", {"check": "replicas", "where": "2", "rank": 1}),
        ("faulty", {"check": "op", "where": "1", "direction": "backward", "rank": 1}),
        ("sharded stale scale", {"step": 2, "op": "quantize", "direction": "forward"}),
        ("sharded kernel", {"check": "op", "op": "Linear", "where": "layers.0.mix", "direction": "backward"}),
    ],
)
def test_a_fault_is_found_and_placed(said, case, expected):
    assert expected.items() <= said[case]["findings"][0].items()


def test_only_a_sum_by_hand_has_its_factor_listed(said):
    assert "by 3 beside the mean" in said["by hand sum"]["reason"]
    assert "factor" not in said["by hand mean"]["reason"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("by hand left out", "2.bias was not summed"),
        ("by hand not waited for", "does not wait"),
        ("by hand clipped first", "before the reduction"),
        ("by hand rank lost", "the sum over ranks"),
        ("by hand ddp bypassed", "bypassed"),
        ("by hand ddp never in sync", "no_sync"),
        ("sharded untied", "tied in the reference"),
    ],
)
def test_a_mistake_of_the_loop_fails_with_its_cause(said, case, words):
    assert words in said[case]["findings"][0]["message"]


def test_a_wrong_divisor_is_measured(said):
    (finding,) = said["sharded divisor"]["findings"]
    assert finding["check"] == "reduce"
    assert "25% too small" in finding["message"]


@pytest.mark.parametrize(
    ("case", "check", "words"),
    [
        ("kernel", "op", "3% too small"),
        ("narrow sum", "reduce", "is off by"),
        ("gather", "replicas", "the gathered weights"),
        ("update", "update", "5% too large"),
        ("other rate", "update", "settings"),
        ("no step", "update", "took no step"),
        ("drifted copy", "replicas", "the weights of 2"),
    ],
)
def test_a_fault_in_one_shard_is_placed_on_its_rank_alone(said, case, check, words):
    findings = said[f"sharded {case}"]["findings"]
    assert findings[0]["check"] == check
    assert words in findings[0]["message"]
    assert all(finding["rank"] == 1 and "on rank" not in finding["message"] for finding in findings)


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("compressed", "fp16_compress_hook"),
        ("no ddp", "no DistributedDataParallel"),
        ("sharded never in sync", "unreduced"),
        ("sharded root left out", "FSDP2 does not manage it"),
        ("sharded fsdp1", "FSDP1"),
        ("by hand check broken on one rank", "no room"),
        ("by hand clamped", "the change to the gradient of 0.weight"),
    ],
)
def test_what_cannot_be_checked_is_named_and_prevents_a_pass(said, case, why):
    assert said[case]["verdict"] == "inconclusive"
    assert why in said[case]["reason"]
