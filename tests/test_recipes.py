import json
import math
from dataclasses import replace

import pytest
import torch
import transformers
from typer.testing import CliRunner

from tests.harness import TEXT
from vktrain.backend import Ops
from vktrain.backend.formats import DTYPES
from vktrain.backend.quantization import RECIPES
from vktrain.cli import app
from vktrain.config.recipe import load_config
from vktrain.config.schema import Config, ModelConfig
from vktrain.io import hub
from vktrain.model.decoder import Decoder
from vktrain.model.families import model_spec
from vktrain.model.memory import estimate_memory
from vktrain.model.quantized import QuantizedLinear
from vktrain.model.spec import ComputeContext
from vktrain.model.weights import seeded_weights

KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
PUBLISHED = {
    "vkore_46m": (45_756_928, "Llama", (12, 512, 2048, 8, 2), {"vocab_size": 256, "tie_word_embeddings": True}),
    "vkore_325m": (325_624_832, "Llama", (20, 1024, 3584, 8, 2), {"vocab_size": 256, "head_dim": 256}),
    "llama_1b": (1_100_048_384, "Llama", (22, 2048, 5632, 32, 4), {"vocab_size": 32_000}),
    "qwen3_8b": (8_190_735_360, "Qwen3", (36, 4096, 12288, 32, 8), {"vocab_size": 151_936}),
}


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda kind, name, *_: pytest.fail(f"downloads {name}"))


def train(*arguments):
    done = CliRunner().invoke(app, ["train", *map(str, arguments), "--json"])
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_dry_run_counts_the_published_parameters_and_allocates_nothing(recipe, tmp_path, monkeypatch):
    count, family, sizes, rest = PUBLISHED[recipe]
    with torch.device("meta"):
        config = getattr(transformers, f"{family}Config")(**dict(zip(KEYS, sizes, strict=True)), **rest)
        theirs = getattr(transformers, f"{family}ForCausalLM")(config)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vktrain.model.weights.initial_weight", lambda *_: pytest.fail("allocates"))
    plan = train(recipe, "--dry-run")
    assert plan["parameters"] == theirs.num_parameters() == count
    assert plan["config"]["data"]["tokenizer"] == load_config([recipe]).data.tokenizer
    assert plan["config"]["data"]["eval_windows"] == 1024
    assert not list(tmp_path.iterdir())


def test_a_dry_run_says_the_epochs_without_the_data_or_the_tokenizer(tmp_path):
    assert train("llama_1b", "--dry-run")["epochs"].startswith("about 1 epochs")
    assert train("qwen3_8b", "steps=47682", "--dry-run")["epochs"].startswith("about 2 epochs")
    (tmp_path / "a.bin").write_bytes(b"\1\1" * 2048)
    local = [f"data.train={tmp_path / 'a.bin'}", f"data.eval={TEXT}", "steps=3", "batch_size=1"]
    assert train("llama_1b", *local, "--dry-run")["epochs"].startswith("about 3 epochs of 2,048 tokens")


def test_the_325m_recipe_has_the_published_length():
    config = load_config(["vkore_325m"])
    assert (config.steps, config.tokens_per_step, config.seq_len) == (76_293, 65_536, 256)


def test_a_model_group_replaces_the_whole_shape_of_a_recipe():
    assert load_config(["qwen3_8b", "model=tiny"]).model == ModelConfig()


@pytest.mark.slow
def test_the_46m_recipe_trains_on_local_text(tmp_path):
    small = ["steps=1", "batch_size=1", "data.eval_windows=1", "precision=fp32"]
    summary = train("vkore_46m", f"data.train={TEXT}", *small, f"out={tmp_path}")
    assert (summary["status"], summary["parameters"]) == ("finished", 45_756_928)
    assert summary["loss"] == pytest.approx(math.log(256), abs=0.5)


def test_ranks_without_a_dry_run_points_to_torchrun():
    done = CliRunner().invoke(app, ["train", "--ranks", "2"])
    assert (done.exit_code, "torchrun --nproc-per-node 2" in done.stderr) == (2, True)


@pytest.mark.parametrize("activation_checkpointing", [False, 2, True])
@pytest.mark.parametrize(("precision", "qk_norm"), [("fp32", False), ("fp32", True), ("bf16", False), ("bf16", True)])
def test_the_activation_estimate_is_what_autograd_keeps(precision, qk_norm, activation_checkpointing):
    shape = ModelConfig(layers=3, width=64, head_size=32, ffn=160, qk_norm=qk_norm)
    config = Config(seq_len=32, precision=precision, model=shape, activation_checkpointing=activation_checkpointing)
    model = Decoder(ComputeContext(Ops(), shape, DTYPES[precision]), 32, seeded_weights(shape, 0), torch.device("cpu"))
    for layer in model.layers[: {False: 0, 2: 2, True: 3}[activation_checkpointing]]:
        layer.activation_checkpointing = True
    kept, ids = {}, torch.zeros(3, 32).long()

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(ids, ids)
    for weight in model.parameters():
        kept.pop(weight.data_ptr(), None)
    measured = sum(storage.nbytes() for storage in kept.values())
    assert estimate_memory(config, 1, 3, 1).activations == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_estimate_of_a_compiled_layer_is_a_little_above_what_the_compiler_keeps(is_quantized):
    shape = ModelConfig(layers=1, width=128, heads=2, kv_heads=1, ffn=384, qk_norm=True)
    spec, ctx, kept = model_spec(shape), ComputeContext(Ops(), shape, torch.bfloat16), {}
    (layer,) = spec.layers
    ctx = replace(
        ctx, linears={key: QuantizedLinear(key, RECIPES["fp8"], Ops) for key in layer.linears if is_quantized}
    )
    weights = {
        key: torch.ones(weight.shape, dtype=torch.bfloat16 if len(weight.shape) > 1 else None, requires_grad=True)
        for key, weight in layer.weights.items()
    }

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    # Inductor's own choice of what to keep, without its kernels.
    compiled = torch.compile(layer.function, backend="aot_eager_decomp_partition", dynamic=False)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        compiled(ctx, weights, torch.ones(16, 16, 128, requires_grad=True), *spec.tables(16).values())
    for weight in weights.values():
        kept.pop(weight.data_ptr(), None)
    measured = sum(storage.nbytes() for storage in kept.values()) / 256
    assert measured < spec.saved_bytes(layer, 2) - spec.bytes_spared_by_compiling(layer, 2) < 1.1 * measured
