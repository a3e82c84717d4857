import json
import shutil
import subprocess
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

from tests.harness import flip_a_bit
from tests.model.oracles import assert_same_logits, oracle
from vktrain.errors import VktrainError
from vktrain.io import hub
from vktrain.model.pretrained import open_pretrained, pretrained_config

HEAD, EMBEDDING, QUERY = "lm_head.weight", "model.embed_tokens.weight", "model.layers.1.self_attn.q_proj.weight"
INDEX = "model.safetensors.index.json"
ABSENT = object()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    oracle(tie_word_embeddings=True).save_pretrained(root / "llama")
    oracle("Qwen3").save_pretrained(root / "qwen3", max_shard_size="20KB")
    return root


@pytest.fixture
def llama(saved, tmp_path):
    return shutil.copytree(saved / "llama", tmp_path / "llama")


@pytest.fixture
def qwen3(saved, tmp_path):
    return shutil.copytree(saved / "qwen3", tmp_path / "qwen3")


def edit_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ABSENT}))


def edit_tensors(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_read_as_transformers_does(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same_logits(open_pretrained(str(folder)), theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tied", "dtype", "shard"),
    [("Llama", True, "float32", "1GB"), ("Llama", False, "float16", "9KB"), ("Qwen3", True, "bfloat16", "9KB")],
)
def test_checkpoints_give_the_logits_of_transformers(tmp_path, family, tied, dtype, shard):
    oracle(family, tie_word_embeddings=tied).to(getattr(torch, dtype)).save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / INDEX).exists() == (shard == "9KB")
    assert_read_as_transformers_does(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": ABSENT, "rope_theta": 77, "rope_scaling": None, "torch_dtype": "float32"},
        {"rope_parameters": ABSENT, "rms_norm_eps": ABSENT, "hidden_act": ABSENT, "architectures": ABSENT},
        {"rope_theta": 77},
        {"rope_scaling": {"type": "default"}, "rope_theta": 77},
        {"hidden_act": "swish", "pretraining_tp": 2, "attention_dropout": 0.1},
    ],
)
def test_old_and_new_configs_mean_what_they_mean_to_transformers(llama, changes):
    edit_json(llama / "config.json", **changes)
    assert_read_as_transformers_does(llama)


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_keys_that_are_left_out_have_the_defaults_of_transformers(tmp_path, family):
    sizes = {"hidden_size": 256, "num_attention_heads": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"vocab_size": 9, "model_type": family.lower()}))
    ours, theirs = pretrained_config(str(tmp_path)), transformers.AutoConfig.from_pretrained(tmp_path)
    assert (ours.kv_heads, ours.head_dim) == (theirs.num_key_value_heads, theirs.head_dim)
    assert (ours.norm_eps, ours.tied) == (theirs.rms_norm_eps, theirs.tie_word_embeddings)
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"]


def test_a_sliding_window_that_is_turned_off_is_no_obstacle(qwen3):
    edit_json(qwen3 / "config.json", sliding_window=4, use_sliding_window=False, layer_types=ABSENT)
    assert_read_as_transformers_does(qwen3)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling has factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters has full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial rotary"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"rope_interleaved": True}, "interleaved"),
        ({"attention_bias": True, "mlp_bias": True}, "attention_bias=true.*mlp_bias=true"),
        ({"sliding_window": 8}, "sliding windows"),
        ({"use_sliding_window": True}, "sliding windows"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention layers"),
        ({"hidden_act": "gelu"}, 'activation .*"gelu"'),
        ({"is_causal": False}, "bidirectional"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantisation"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "code of its own"),
        ({"model_type": "qwen2_moe"}, 'model_type is "qwen2_moe"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_size": ABSENT}, "hidden_size is missing"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers must be a whole number"),
        ({"num_hidden_layers": 3}, "missing: model.layers.2.* and 6 more"),
        ({"num_hidden_layers": 1}, "without a place in the model: model.layers.1"),
        ({"tie_word_embeddings": False}, f"missing: {HEAD}"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused_by_name(llama, changes, named):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(VktrainError, match=named):
        open_pretrained(str(llama))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.pop(QUERY), f"missing: {QUERY}"),
        (lambda t: t.update({QUERY.replace("weight", "bias"): torch.ones(96)}), "without a place.*q_proj.bias"),
        (lambda t: t.update({QUERY: t[QUERY].T.contiguous()}), r"another shape.*\[48, 96\], not \[96, 48\]"),
        (lambda t: t.update({QUERY: t[QUERY].to(torch.float8_e4m3fn)}), "quantised.*F8_E4M3"),
        (lambda t: t.update({HEAD: t[EMBEDDING] * 1.001}), f"{HEAD} differs"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(llama, change, named):
    edit_tensors(llama, change)
    with pytest.raises(VktrainError, match=named):
        open_pretrained(str(llama))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.update({HEAD: t[EMBEDDING].clone()}),
        lambda t: t.update({HEAD: t.pop(EMBEDDING)}),
        lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
    ],
)
def test_other_ways_to_store_the_same_model_are_read(llama, change):
    edit_tensors(llama, change)
    assert_same_logits(open_pretrained(str(llama)), oracle(tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "never reads pickles"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "cut short"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda file: file.with_name("adapter_config.json").write_text("{}"), "adapter"),
        (lambda file: file.with_name("config.json").write_text("{"), "not valid JSON"),
        (lambda file: file.with_name("config.json").unlink(), "config.json"),
    ],
)
def test_broken_folders_are_refused(llama, damage, named):
    damage(llama / "model.safetensors")
    with pytest.raises(VktrainError, match=named):
        open_pretrained(str(llama))


def test_shards_must_all_be_in_the_folder_and_not_overlap(qwen3):
    first, second, *_ = sorted(qwen3.glob("*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(VktrainError, match="is in both"):
        open_pretrained(str(qwen3))
    second.unlink()
    with pytest.raises(VktrainError, match=f"{second.name} is missing"):
        open_pretrained(str(qwen3))
    edit_json(qwen3 / INDEX, weight_map={QUERY: "../llama/model.safetensors"})
    with pytest.raises(VktrainError, match="own folder"):
        open_pretrained(str(qwen3))


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_the_content_hash_is_that_of_sha256sum_and_pins_every_bit(qwen3):
    command = "sha256sum config.json *.safetensors | sha256sum"
    expected = subprocess.check_output(command, shell=True, cwd=qwen3, text=True).split()[0]
    assert open_pretrained(str(qwen3), sha256=expected.upper()).sha256 == expected
    flip_a_bit(max(qwen3.glob("*.safetensors")))
    with pytest.raises(VktrainError, match=f"content hash .*, not {expected}"):
        open_pretrained(str(qwen3), sha256=expected)


def test_the_hub_is_asked_for_weights_only_once_they_will_be_used(qwen3, tmp_path, monkeypatch):
    (snapshot := tmp_path / ("c0" * 20)).mkdir()
    (qwen3 / "pytorch_model.bin").touch()

    def fetch(kind, name, revision, patterns):
        assert (name, revision) == ("owner/model", "v1")
        for path in qwen3.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in patterns):
                shutil.copy(path, snapshot)
        return SimpleNamespace(folder=snapshot)

    monkeypatch.setattr(hub, "fetch", fetch)
    assert pretrained_config("hf://owner/model", "v1").qk_norm
    edit_json(qwen3 / "config.json", attention_bias=True)
    with pytest.raises(VktrainError, match="biases"):
        open_pretrained("hf://owner/model", "v1")
    assert {path.suffix for path in snapshot.iterdir()} == {".json"}

    edit_json(qwen3 / "config.json", attention_bias=False)
    model = open_pretrained("hf://owner/model", "v1")
    assert (model.revision, model.sha256) == (snapshot.name, open_pretrained(str(qwen3)).sha256)
    assert {path.suffix for path in snapshot.iterdir()} == {".json", ".safetensors"}


def test_changing_a_weight_that_was_read_changes_no_other_reading(llama):
    weights = open_pretrained(str(llama)).weights
    weights["head.norm"].zero_()
    assert torch.equal(weights["head.norm"], oracle(tie_word_embeddings=True).model.norm.weight)
