"""A capsule stands alone: its script needs no vktrain, and gives the judgment of `vktrain replay`."""

import importlib.util
import json
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from markdown_it import MarkdownIt
from torch import nn

from tests.harness import flip_a_bit, python, train
from tests.shadow.external.loops import fit, mlp, regression_loss
from tests.shadow.without_vktrain import KERNELS
from vktrain.backend import Ops
from vktrain.backend.discovery import load_backend
from vktrain.backend.ops import OP_NAMES
from vktrain.config.schema import ModelConfig
from vktrain.numerics import capsule_script
from vktrain.numerics.capsule import Capsule, Origin, load_capsule, save_capsule
from vktrain.numerics.inlining import CannotInlineError, inline
from vktrain.numerics.ops import OPS
from vktrain.numerics.samples import Generator
from vktrain.record.files import plain
from vktrain.verify.candidate import Candidate
from vktrain.verify.ops import run_op, sample_batches
from vktrain.verify.replay import ReplayConfig, replay_capsule
from vktrain_cpu import CpuBackend

TINY = ModelConfig(layers=1, width=16, heads=2, kv_heads=1, ffn=24, vocab_size=32, qkv_bias=True, sliding_window=45)


def op_capsule(folder, op, precision="bf16", backend="cpu", layout="permuted", cell=None):
    """A capsule as `verify` makes it: of one layout, by default a strided one, or for a `cell` of the whole batch."""
    chip = load_backend(backend)
    candidate = Candidate(chip, chip.ops(), TINY, precision)
    base = next(sample_batches(candidate, op, Generator(0, 0, op)))
    one = base.passes(layout)[0]
    call = base.call if cell else base.cut(one, one.real_BT)
    replayed = candidate.replay_trusted(base.site, replace(call, **vars(run_op(candidate, base.site, call))))
    save_capsule(folder, Capsule(Origin(0, 0, "It is off by 5%.", backend, None, {}, cell=cell), replayed))
    return folder


def without_vktrain(cases):
    script = Path(__file__).with_name("without_vktrain.py")
    done = python(script, json.dumps([[str(folder), kernel] for folder, kernel in cases]))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def judge_of(folder):
    spec = importlib.util.spec_from_file_location("capsule_judge", folder / "capsule_judge.py")
    with patch.dict(sys.modules, capsule_judge=importlib.util.module_from_spec(spec)):
        spec.loader.exec_module(sys.modules["capsule_judge"])
        yield sys.modules["capsule_judge"]


@contextmanager
def on_cpu_backend(op, kernel):
    """The CPU backend has plain PyTorch's ops, with this kernel in one."""
    ops = Ops()
    if op:
        setattr(ops, op, KERNELS[kernel](getattr(ops, op)))
    with patch.object(CpuBackend, "ops", lambda backend: ops):
        yield


class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def loop_capsule(out, model, function, autocast=torch.bfloat16, kernel="backward"):
    with patch.object(F, function, KERNELS[kernel](getattr(F, function))):
        return out / fit(model, regression_loss, steps=1, autocast=autocast, out=out).findings[0].capsule


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The capsules of an op and of each kind of block."""
    out = tmp_path_factory.mktemp("run")
    settings = ["model.layers=1", "model.qk_norm=true", "batch_size=2", "steps=1", "precision=bf16", "shadow=step"]
    train(out / "a", *settings, "fault=attention_strided_grad")
    train(out / "b", *settings, "fault=logprob_first_weight")
    train(out / "c", *settings, "model.qk_norm=false", "model.sliding_window=8", "fault=bit_flip")
    found = {path.name.removeprefix("1-"): path for path in out.glob("[ab]/capsules/*")}
    return found | {"windowed": out / "c/capsules/1-layers.0"}


@pytest.mark.slow
def test_the_script_judges_as_replay_does_without_vktrain(tmp_path, trained):
    cases = []

    def expect(verdict, folder, kernel, context, backend="cpu"):
        with context:
            cases.append((folder, kernel, verdict, replay_capsule(folder, ReplayConfig(backend))))

    for op, precision in zip((op for op in OP_NAMES if OPS[op].sample), cycle(["bf16", "fp32", "fp16"])):
        folder = op_capsule(tmp_path / op, op, precision)
        for kernel in ("healthy", "forward", "backward"):
            expect("pass" if kernel == "healthy" else "fail", folder, kernel, on_cpu_backend(op, kernel))
    for kernel in ("strides", "offset", "nan", "raises"):
        expect("fail", trained["layers.0.attention"], kernel, on_cpu_backend("attention", kernel))
    # The same faults, where the layout gives them nothing to get wrong.
    dense = op_capsule(tmp_path / "dense", "attention", layout="batch_whole")
    for kernel in ("strides", "offset"):
        expect("pass", dense, kernel, on_cpu_backend("attention", kernel))
    for block in ("layers.0", "windowed", "head"):
        expect("pass", trained[block], "healthy", on_cpu_backend(None, None))
    expect("fail", trained["head"], "backward", on_cpu_backend("linear_logprobs", "backward"))
    invariance = op_capsule(tmp_path / "invariance", "rope", "fp32", cell="batch_whole")
    for verdict, kernel in (("pass", "healthy"), ("fail", "batch")):
        expect(verdict, invariance, kernel, on_cpu_backend("rope", kernel))
    for function, middle, autocast, faults in (
        ("batch_norm", nn.BatchNorm1d(12), None, ["forward", "backward"]),
        ("silu", nn.SiLU(inplace=True), torch.bfloat16, ["forward"]),
        ("scaled_dot_product_attention", FusedAttention(), torch.bfloat16, ["backward", "strides", "offset"]),
    ):
        folder = loop_capsule(tmp_path / function, mlp(middle), function, autocast, faults[0])
        for kernel in ("healthy", *faults):
            faulty = patch.object(F, function, KERNELS[kernel](getattr(F, function)))
            expect("pass" if kernel == "healthy" else "fail", folder, kernel, faulty)

    found = without_vktrain([case[:2] for case in cases])
    for (folder, kernel, verdict, replayed), judged in zip(cases, found, strict=True):
        wanted = {key: plain(getattr(replayed, key)) for key in ("verdict", "messages", "same_bits", "observations")}
        assert judged == wanted | {"verdict": verdict} == wanted, (folder.name, kernel)


def test_the_control_rounds_to_the_formats_that_the_backend_declared(tmp_path):
    for backend, verdict in (("tf32_declared", "pass"), ("tf32_undeclared", "fail")):
        with judge_of(op_capsule(tmp_path / backend, "linear", "fp32", backend)) as script:
            assert script.judge(load_backend(backend).ops().linear).verdict == verdict


@pytest.mark.slow
def test_a_vendor_edits_the_script_and_runs_it_and_vktrain_runs_none_of_it(tmp_path, trained):
    folder = Path(shutil.copytree(trained["layers.0.attention"], tmp_path / "a capsule's copy"))
    script = folder / "reproduce.py"
    edited = script.read_text().replace("(q, k, v, is_causal=True", "(q, k, v, is_causal=False")
    script.write_text(f"{edited}open(__file__ + '.ran', 'w')\n".replace("raise SystemExit(", "print("))
    (folder / "capsule_judge.py").write_text((folder / "capsule_judge.py").read_text() + "# Read.\n")
    (folder / "README.md").unlink()
    assert replay_capsule(folder, ReplayConfig("cpu")).verdict == "pass"
    assert not (folder / "reproduce.py.ran").exists()
    script.write_text(edited)
    done = python(script, "--device", "cpu", cwd=tmp_path)
    assert done.returncode == 1
    assert "FAIL: attention forward in layers.0" in done.stdout
    assert replay_capsule(folder, ReplayConfig()).verdict == "fail"


@pytest.mark.parametrize(
    ("arguments", "damage", "code", "says"),
    [
        ([], None, 0, "PASS"),
        (["--recorded", "--json"], None, 1, '"verdict": "fail"'),
        (["--device", "cuda:99"], None, 2, "NVIDIA" if torch.version.cuda else "CUDA"),
        ([], "capsule.json", 2, "is damaged"),
        ([], "tensors.safetensors", 2, "is damaged"),
    ],
)
def test_the_exit_code_tells_a_failure_from_an_error(tmp_path, trained, capsys, arguments, damage, code, says):
    folder = Path(shutil.copytree(trained["layers.0.attention"], tmp_path / "copy"))
    if damage:
        flip_a_bit(folder / damage)
    with judge_of(folder) as script, patch.object(sys, "argv", ["reproduce.py", *arguments]):
        assert script.main(Ops().attention) == code
    assert says in "".join(capsys.readouterr())


def test_the_readme_says_what_failed_where_and_by_how_much(trained):
    text = " ".join((trained["layers.0.attention"] / "README.md").read_text().split())
    assert load_capsule(trained["layers.0.attention"]).origin.message in text
    assert "layers.0, step 1, rank 0" in text
    assert "output_gradient/out bfloat16 [2, 4, 32, 16], strides [2048, 16, 64, 1]" in text
    assert "python reproduce.py --device" in text


def test_a_users_names_stay_text(tmp_path):
    name = "PWNED\"\"\"'''\n\n```\n# <script>[a](b){imports}\\N\r\x1b"
    model = nn.Sequential()
    for key, module in zip(("a", name, "b"), mlp(nn.LayerNorm(16)), strict=True):
        model.add_module(key, module)
    folder = loop_capsule(tmp_path, model, "layer_norm")
    assert not [path for path in folder.glob("*.py") if "PWNED" in path.read_text()]
    tokens = MarkdownIt().parse((folder / "README.md").read_text())
    assert {token.type for token in tokens if "PWNED" in token.content or "script>" in token.content} == {"code_block"}
    with judge_of(folder) as script:
        assert name in script.judge(None).messages[0]


def test_a_capsule_that_cannot_stand_alone_says_why_and_still_replays(tmp_path, trained):
    block = load_capsule(trained["layers.0"])
    save_capsule(tmp_path / "KV cache", replace(block, origin=replace(block.origin, cell="packed")))
    norm = load_capsule(loop_capsule(tmp_path / "run", mlp(nn.LayerNorm(16)), "layer_norm"))
    save_capsule(tmp_path / "non-smooth", replace(norm, replayed=replace(norm.replayed, has_non_smooth_ops=True)))
    with patch.object(capsule_script, "inline", side_effect=FileNotFoundError("no source")):
        save_capsule(tmp_path / "no source", block)
    for why in ("KV cache", "non-smooth", "no source"):
        text = (tmp_path / why / "README.md").read_text()
        assert ("cannot stand alone" in text, why in text, list((tmp_path / why).glob("*.py"))) == (True, True, [])
    assert replay_capsule(tmp_path / "no source", ReplayConfig()).verdict == "fail"


def test_code_that_needs_another_package_is_never_copied():
    with pytest.raises(CannotInlineError, match="needs yaml"):
        inline(("vktrain.numerics.contract", "load_contract"))
