"""What the engines hold and send, counted in one launch of four ranks."""

import json

import pytest
import torch
from typer.testing import CliRunner

from tests.harness import ROOT, SMALL, python
from vktrain.cli import app

pytestmark = pytest.mark.slow

RANKS, PASSES = 4, 4
LEAN = "fsdp engine.keep_gathered=false engine.reduce_once=false"
# Its activations leave no room for a layer's weights.
RECOMPUTED = f"{LEAN} activation_checkpointing=true"
# Enough layers for the buffers of one to be small. Two passes, since zero1 has whole gradients until the last.
DEEP = [*SMALL, "model.layers=24", "seq_len=8", "batch_size=8", "micro_batch_size=1"]
HELD = ["ddp", "accelerate", "zero1", "zero2", "zero3", RECOMPUTED]
BF16 = [*SMALL, "precision=bf16", "model.tied=false", f"batch_size={RANKS * PASSES}", "micro_batch_size=1"]
HYBRID = f"{LEAN} engine.shard_ranks=2"
STEPPED = ["ddp", "fsdp", LEAN, RECOMPUTED, HYBRID, "zero1"]
# The elements of that model: two layers' matrices, the embedding or the head, and five norms.
LAYERS, TABLE, VECTORS = 2 * 64 * (128 + 64 + 3 * 128), 256 * 64, 5 * 64


def settings(common, engine):
    return [*common, *f"engine={engine}".split()]


@pytest.fixture(scope="module")
def launch():
    cases = [{engine: settings(common, engine) for engine in of} for common, of in ((DEEP, HELD), (BF16, STEPPED))]
    done = python("-m", "tests.engine.one_step", json.dumps(cases), ranks=RANKS, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def sent(launch, engine, kind, ranks=range(RANKS)):
    collectives = launch[1][engine]["collectives"]
    return sum(each["sent_bytes"] for each in collectives if (each["kind"], each["ranks"]) == (kind, list(ranks)))


@pytest.mark.parametrize("engine", HELD)
def test_the_estimate_of_an_engines_state_is_what_a_rank_holds(launch, engine):
    done = CliRunner().invoke(app, ["train", *settings(DEEP, engine), "--dry-run", f"--ranks={RANKS}", "--json"])
    memory = json.loads(done.stdout)["memory_per_rank_bytes"]
    assert memory.pop("total") == sum(memory.values())
    assert memory["weights"] + memory["gradients"] + memory["optimizer"] == pytest.approx(launch[0][engine], rel=0.05)


@pytest.mark.parametrize(
    ("engine", "layer_gathers", "passes"),
    [("fsdp", 1, 1), (LEAN, 1 + PASSES, PASSES), (RECOMPUTED, 2 * PASSES, PASSES)],
)
def test_fsdp_gathers_matrices_in_16_bits_and_reduces_in_32(launch, engine, layer_gathers, passes):
    gathered = layer_gathers * 2 * LAYERS + (2 + 4) * TABLE + 4 * VECTORS
    reduced = passes * 4 * (LAYERS + 2 * TABLE) + 4 * VECTORS
    assert sent(launch, engine, "gather") == gathered * 3 / 4
    # The loss is summed too.
    assert sent(launch, engine, "reduce") == (reduced + 2 * 4) * 3 / 4


def test_hybrid_shards_cross_to_their_copies_once_a_step(launch):
    half_of_a_shard = 4 * (LAYERS + 2 * TABLE) / 2 / 2
    assert sent(launch, HYBRID, "gather", [0, 2]) == sent(launch, HYBRID, "reduce", [0, 2]) == half_of_a_shard
    assert sent(launch, HYBRID, "gather") == 4 * VECTORS * 3 / 4


@pytest.mark.parametrize("engine", STEPPED[1:])
def test_the_gradient_after_an_update_is_ddps(launch, engine):
    got, right = (torch.tensor(launch[1][each]["gradient"]) for each in (engine, "ddp"))
    # A master that differs in its last bit may round to another BF16 value.
    assert (got - right).norm() < 2**-9 * right.norm()


def test_fsdp_gathers_the_next_layer_before_this_one_runs(launch):
    # The vectors, the embedding, and two layers.
    assert launch[1][LEAN]["begun"]["first layer"][0] == 4


def test_zero1_reduces_while_the_last_backward_pass_is_still_running(launch):
    *earlier, last = launch[1]["zero1"]["begun"]["embedding's gradient"]
    assert earlier == [0] * (PASSES - 1)
    assert last > 0
