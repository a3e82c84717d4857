import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import flip_a_bit, train, vktrain
from vktrain.errors import VktrainError
from vktrain.verify.replay import ReplayConfig, replay_capsule


def capsule_of(out, *settings):
    summary = train(out, "shadow=step", "shadow.every=1", "steps=3", "precision=bf16", *settings)
    return out / summary.shadow.findings[0].capsule


@pytest.fixture(scope="module")
def strided(tmp_path_factory):
    return capsule_of(tmp_path_factory.mktemp("run"), "fault=attention_strided_grad")


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["fault=attention_strided_grad", "fault=logprob_first_weight", "fault=rope_bf16_angles", "backend=leaky"]
)
def test_a_copied_capsule_fails_where_it_was_made_and_passes_on_a_healthy_backend(tmp_path, setting):
    capsule = shutil.move(capsule_of(tmp_path / "run", setting), tmp_path / "sent")
    shutil.rmtree(tmp_path / "run")
    again, healthy = (replay_capsule(capsule, ReplayConfig(backend)) for backend in (None, "cpu"))
    assert (again.verdict, again.same_bits) == ("fail", True)
    assert (healthy.verdict, healthy.same_bits) == ("pass", False)


def test_a_capsule_holds_strides_both_results_versions_and_a_warning(strided):
    manifest, tensors = json.loads((strided / "capsule.json").read_text()), load_file(strided / "tensors.safetensors")
    # The gradient reaches attention as batch, time, head, with heads and time swapped by a view.
    assert manifest["tensors"]["output_gradient/out"]["strides"] == [32 * 64, 16, 64, 1]
    assert {"observed/gradient/q", "expected/gradient/q", "input/k"} < set(tensors)
    assert manifest["origin"]["provenance"]["torch"] == torch.__version__
    assert manifest["origin"]["provenance"]["env.OMP_NUM_THREADS"] == "1"
    assert "weights and activations" in manifest["notice"]


@pytest.mark.slow
def test_a_synthetic_capsule_shares_no_values_and_still_fails(strided, tmp_path):
    done = vktrain("replay", strided, "--synthetic", tmp_path / "safe")
    assert done.returncode == 1
    assert "still fails" in done.stdout
    real, made = (load_file(folder / "tensors.safetensors") for folder in (strided, tmp_path / "safe"))
    assert {name: t.shape for name, t in made.items()} == {name: t.shape for name, t in real.items()}
    for name in real:
        assert torch.cosine_similarity(real[name].flatten().double(), made[name].flatten().double(), 0).abs() < 0.2
    assert replay_capsule(tmp_path / "safe", ReplayConfig("cpu")).verdict == "pass"
    with pytest.raises(VktrainError, match="Name a new folder"):
        replay_capsule(strided, ReplayConfig(), tmp_path / "safe")


@pytest.mark.slow
def test_random_inputs_can_hide_a_fault_that_needs_the_real_values(tmp_path):
    capsule = capsule_of(
        tmp_path / "run", "backend=leaky", "seq_len=2", "batch_size=2", "steps=8", "model.vocab_size=9000"
    )
    assert replay_capsule(capsule, ReplayConfig(), tmp_path / "safe").verdict == "pass"


@pytest.mark.parametrize("file", ["capsule.json", "tensors.safetensors"])
def test_a_damaged_capsule_is_named(strided, tmp_path, file):
    shutil.copytree(strided, tmp_path / "capsule")
    flip_a_bit(tmp_path / "capsule" / file)
    with pytest.raises(VktrainError, match=f"{file} is damaged"):
        replay_capsule(tmp_path / "capsule", ReplayConfig())
