"""The mixture of experts, against transformers' Qwen3-MoE."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from tests.compare.folders import command
from tests.harness import column, rows, train
from tests.model.oracles import oracle
from vktrain.backend import Backend, Ops
from vktrain.config.recipe import load_config
from vktrain.errors import VktrainError
from vktrain.inference.export import export_run
from vktrain.model.decoder import Decoder
from vktrain.model.decoding import decode, forced
from vktrain.model.families import model_spec
from vktrain.model.pretrained import open_pretrained
from vktrain.model.spec import ComputeContext
from vktrain.numerics.ops import ReferenceOps
from vktrain_cpu import CpuOps

IDS = torch.randint(1, 256, (2, 21), generator=torch.Generator().manual_seed(0))
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "experts_implementation": "eager"}
MIXED = ["model.experts=8", "model.expert_ffn=16", "model.dense_layers=[0]"]


def ours(theirs, folder, ops):
    """Through the files that transformers saves, which have a tensor for each expert."""
    theirs.save_pretrained(folder)
    read = open_pretrained(str(folder), None, None)
    return Decoder(ComputeContext(ops(), read.config, torch.float32), 20, read.weights, torch.device("cpu"))


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_topk_prob": True, "mlp_only_layers": [0]},
        {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 7},
        {"num_experts": 64, "num_experts_per_tok": 1, "decoder_sparse_step": 2},
    ],
)
def test_logits_and_gradients_match_transformers_with_each_sequences_balancing_loss(tmp_path, settings):
    theirs = oracle("Qwen3Moe", **EXPERTS | settings).requires_grad_()
    expected, (count, picks) = (
        theirs(input_ids=IDS[:, :-1], output_router_logits=True),
        (
            theirs.config.num_experts,
            theirs.config.num_experts_per_tok,
        ),
    )
    by_sequence = [logits for layer in expected.router_logits for logits in layer.chunk(len(IDS))]
    balancing = sum(load_balancing_loss_func((logits,), count, picks) / picks for logits in by_sequence) / len(IDS)
    (torch.nn.functional.cross_entropy(expected.logits.mT, IDS[:, 1:]) + 0.001 * balancing).backward()
    gradients = oracle("Qwen3Moe", **EXPERTS | settings)
    gradients.load_state_dict({name: weight.grad for name, weight in theirs.named_parameters()})
    right = dict(ours(gradients, tmp_path / "gradients", Ops).named_parameters())
    for ops in (Ops, CpuOps, ReferenceOps):
        model, weights = ours(theirs, tmp_path / "model", ops), torch.full((2, 20), 1 / 40)
        torch.testing.assert_close(model(IDS[:, :-1]), expected.logits, atol=5e-5, rtol=0)
        model(IDS[:, :-1], IDS[:, 1:], weights).backward(-weights)
        for name, weight in model.named_parameters():
            assert torch.dist(weight.grad, right[name]) < 2e-5 * right[name].norm(), name


def test_decoding_with_a_cache_matches_transformers(tmp_path):
    theirs = oracle("Qwen3Moe", **EXPERTS)
    model = ours(theirs, tmp_path, CpuOps)
    decoded = decode(model.ctx, dict(model.named_parameters()), IDS[:, :15], 6, forced(IDS[:, 15:]))
    expected = theirs(IDS).logits[:, 14:-1].log_softmax(-1).gather(2, IDS[:, 15:, None])[..., 0]
    torch.testing.assert_close(decoded.logprobs_BN, expected, atol=5e-5, rtol=0)


def test_fused_experts_are_read_as_those_stored_one_by_one(tmp_path):
    theirs = oracle("Qwen3Moe", **EXPERTS)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    read = open_pretrained(str(tmp_path), None, None)
    model = Decoder(ComputeContext(Ops(), read.config, torch.float32), 21, read.weights, torch.device("cpu"))
    torch.testing.assert_close(model(IDS), theirs(IDS).logits, atol=5e-5, rtol=0)


def test_an_export_scores_in_transformers_as_the_run_did(tmp_path):
    summary = train(tmp_path / "run", *MIXED, "steps=2")
    export_run(tmp_path / "run", tmp_path / "model")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    windows = next(iter(load_file(tmp_path / "run/eval_windows.safetensors").values())).long()
    assert type(theirs).__name__ == "Qwen3MoeForCausalLM"
    assert theirs(windows, labels=windows).loss.item() == pytest.approx(summary.eval_loss, abs=1e-5)


def test_the_micro_batch_does_not_change_the_balancing_and_a_resume_no_bit(tmp_path):
    settings = [*MIXED, "model.balancing_weight=1", "batch_size=5", "steps=4"]
    whole = train(tmp_path / "whole", *settings)
    train(tmp_path / "split", *settings, "micro_batch_size=2")
    train(tmp_path / "none", *settings, "model.balancing_weight=0")
    norms = [column(tmp_path / name, "grad_norm") for name in ("whole", "split", "none")]
    assert norms[1] == pytest.approx(norms[0], rel=1e-5)
    assert norms[2] != pytest.approx(norms[0], rel=1e-2)
    assert rows(tmp_path / "split")[0]["expert_load"] == rows(tmp_path / "whole")[0]["expert_load"]
    train(tmp_path / "resumed", *settings, "stop_at=2", "shadow=step", "activation_checkpointing=true")
    assert train(tmp_path / "resumed", *settings, "shadow=step").weights_sha256 == whole.weights_sha256


def test_experts_with_no_token_are_counted_and_give_no_nan(tmp_path):
    tiny = ["seq_len=4", "batch_size=1", "steps=3", "model.layers=1", "model.experts=32", "model.expert_ffn=8"]
    summary = train(tmp_path, *tiny, "optimizer=muon", "shadow=twin")
    last = rows(tmp_path)[-1]
    # Eight picks among 32 experts, so one pick is four times the mean.
    assert sum(last["expert_load"]["layers.0"]) == 32
    assert set(last["expert_load"]["layers.0"]) <= {0, 4, 8, 12, 16}
    assert last["idle_experts"] >= 24
    assert (summary.shadow.verdict, summary.shadow.twin.routing_differs) == ("pass", 0)
    assert "Load of the experts" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_compiled_layer_is_one_graph_also_for_the_shadow(tmp_path, monkeypatch):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(Backend, "compile", lambda self, f: torch.compile(f, backend=counter, fullgraph=True))
    summary = train(tmp_path, "model.experts=4", "steps=2", "batch_size=2", "compile=true", "shadow=step")
    assert (summary.compiled, summary.shadow.verdict, counter.frame_count) == (True, "pass", 1)


def test_qwen3_30b_a3b_has_its_published_sizes():
    spec = model_spec(load_config(["qwen3_30b_a3b"]).model)
    # Its model card gives 30.5B in all, and 3.3B active.
    assert (spec.parameter_count, spec.active_parameter_count // 10**8) == (30_532_122_624, 33)
    matrices = 48 * (2 * 2048 * (4096 + 512) + 2048 * 128 + 8 * 3 * 2048 * 768) + 2048 * 151_936
    assert spec.flops_per_token(1) == 6 * (matrices + 48 * 2 * 4096)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.experts=2 model.experts_per_token=3", "exceeds model.experts"),
        ("model.expert_ffn=8", "need model.experts"),
        ("model.experts=4 model.dense_layers=[0,1]", "some, and not all"),
        ("model.experts=9999", "the limit is 4,096"),
        ("model.experts=4 precision=fp8", "Qwen3-MoE has no precision=fp8"),
        ("model.experts=4 exact=true", "no batch-invariant kernels"),
        ("model.experts=4 model.dense_layers=[0] fault=wrong_expert:layer=0", "a layer with experts"),
    ],
)
def test_what_a_mixture_cannot_be_is_refused(tmp_path, settings, message):
    with pytest.raises(VktrainError, match=message):
        train(tmp_path, *settings.split())


def test_the_plan_of_qwen3_30b_a3b_fits_8_b200s_and_counts_active_work():
    planned = command("train", "qwen3_30b_a3b", "shadow=step", "--dry-run", "--chip", "b200", "--ranks", "8")[1]
    dense = command("train", "qwen3_8b", "shadow=step", "--dry-run", "--chip", "b200", "--ranks", "8")[1]
    assert planned["fits"]
    assert planned["memory_per_rank_bytes"]["optimizer"] == 8 * 30_532_122_624 // 8
    assert 0 < planned["seconds"]["opening_replays"] < 2 * dense["seconds"]["opening_replays"]
