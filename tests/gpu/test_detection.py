"""The gate passes the GPU's own kernels, and faults stand out from them."""

from dataclasses import asdict

import pytest

from tests.harness import launch, train
from tests.support.faults import TRUTH, in_bf16
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.faults.injection import FAULTS
from vktrain.verify.replay import ReplayConfig, replay_capsule
from vktrain.verify.verification import verify_backend

WATCHED = ["backend=cuda", "precision=bf16", "shadow=step", "shadow.every=1", "steps=3"]
REHEARSED = ("attention_dq_zero", "logprob_first_weight")


@pytest.mark.parametrize(
    "settings",
    [
        "precision=bf16",
        "precision=fp16",
        "precision=fp32",
        "precision=bf16 exact=true",
        "precision=bf16 compile=true model.head_size=256 model.qk_norm=true seq_len=256",
        "precision=bf16 compile=true model.experts=16 model.experts_per_token=4",
        "precision=fp32 model.experts=4",
    ],
)
def test_verify_passes(tmp_path, settings):
    result = verify_backend(
        load_config(["backend=cuda", "model.layers=2", f"out={tmp_path}", *settings.split()]), World()
    )
    assert result.verdict == "pass", result.reason


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.rehearsed] * (name in REHEARSED)) for name in FAULTS]
)
def test_a_fault_is_caught_within_three_checks_and_its_cause_leads(tmp_path, fault):
    if "ranks" in FAULTS[fault].needs:
        shadow = launch(tmp_path, *WATCHED, *in_bf16(fault), "backend=shared_gpu", ranks=2)["shadow"]
    else:
        shadow = asdict(train(tmp_path, *WATCHED, *in_bf16(fault)).shadow)
    assert shadow["verdict"] == "fail"
    first = shadow["findings"][0]
    assert "{check} {op} {direction}".format(**first).startswith(TRUTH[fault]), first["message"]


def test_a_capsule_fails_as_recorded_and_passes_on_healthy_backends(tmp_path):
    capsule = tmp_path / train(tmp_path, *WATCHED, "fault=backward_shrink").shadow.findings[0].capsule
    verdicts = [replay_capsule(capsule, ReplayConfig(backend=name), None).verdict for name in (None, "cuda", "cpu")]
    assert verdicts == ["fail", "pass", "pass"]
