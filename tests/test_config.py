import subprocess
import sys

import pytest

from vktrain.config.recipe import load_config
from vktrain.errors import VktrainError

RECIPE = "steps: 7\nshadow: off\nmodel: 46m\noptimizer:\n  lr: 3e-4\ndata:\n  train: 이야기.txt\n"


def test_keys_win_over_groups_whatever_their_order():
    config = load_config(["quickstart", "model.layers=3", "shadow.every=5", "model=46m", "shadow=twin"])
    assert (config.model.layers, config.model.width) == (3, 512)
    assert (config.shadow.mode, config.shadow.every) == ("twin", 5)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_recipe_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "mine.yaml").write_text(RECIPE, encoding, newline=newline)
    config = load_config([str(tmp_path / "mine.yaml")])
    assert (config.steps, config.shadow.mode, config.model.layers) == (7, "off", 12)
    assert (config.optimizer.lr, config.data.train) == (3e-4, ("이야기.txt",))


def test_a_recipe_builds_on_a_bundled_one_and_on_its_neighbour(tmp_path):
    (tmp_path / "site.yaml").write_text("batch_size: 64\n")
    (tmp_path / "mine.yaml").write_text("defaults: [quickstart, site, _self_]\nshadow: {mode: step, every: 9}\n")
    config = load_config([str(tmp_path / "mine.yaml"), "shadow=twin"])
    assert (config.batch_size, config.seq_len, config.shadow.mode, config.shadow.every) == (64, 128, "twin", 9)


def write(folder, **files):
    """Writes recipes, and returns the path of the one named `mine`."""
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.yaml").write_text(text, "utf-16" if name == "site" else "utf-8")
    return str(folder / "mine.yaml")


def test_a_recipe_that_names_a_group_is_inherited(tmp_path):
    config = load_config([write(tmp_path, mine="defaults: [twin_tinystories]")])
    assert (config.shadow.mode, config.model.layers, config.steps) == ("step", 2, 400)
    assert config == load_config(["twin_tinystories"])


def test_an_inherited_file_means_what_it_means_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "46m")
    site = "defaults: [_self_, quickstart]\nmodel: ${oc.env:SIZE}\nmodel.layers: 3\nengine: fsdp\nsteps: 5"
    site += "\nout: 2026-01-02"
    config = load_config([write(tmp_path, mine="defaults: [site]", site=site)])
    assert (config.model.width, config.model.layers, config.engine.name) == (512, 3, "fsdp")
    assert (config.steps, config.out) == (5, "2026-01-02")
    assert config == load_config([str(tmp_path / "site.yaml")])
    (tmp_path / "site.yaml").unlink()
    with pytest.raises(VktrainError, match=r"mine\.yaml.*site"):
        load_config([str(tmp_path / "mine.yaml")])


@pytest.mark.parametrize(
    ("defaults", "files"),
    [
        ("[quickstart, {optional site: absent}, {override model: 46m}]", {}),
        ("[{model: own}, {shadow: off}]", {"model/own": "defaults: [46m]\nffn: ${.width}"}),
        ("[{experiment: a}]", {"experiment/a": "# A trial.\n# @package _global_\nmodel: 46m"}),
        ("[shape@model]", {"shape": "width: 512"}),
        ("['${oc.env:UNSET_NAME,a}', b]", {"a": "seed: 1\nmodel: {width: '${seed}'}", "b": "seed: 512"}),
    ],
)
def test_a_defaults_list_is_hydras(tmp_path, defaults, files):
    assert load_config([write(tmp_path, mine=f"defaults: {defaults}", **files)]).model.width == 512


def test_anchors_and_interpolations_work(tmp_path):
    text = """
        seed: &seed 7
        checkpoint: &often {every: *seed}
        shadow: {<<: *often, mode: step}
        out: runs/${seed}/\\${seed}
        data: {train: [a, "${checkpoint.every}.txt"], eval: "${.train}", cache: "${data.eval.1}"}
        steps: ${oc.decode:${oc.select:absent,'9'}}
    """
    config = load_config([write(tmp_path, mine=text)])
    assert (config.checkpoint.every, config.shadow.every, config.steps, config.out) == (7, 7, 9, "runs/7/${seed}")
    assert (config.data.eval, config.data.cache) == (("a", "7.txt"), "7.txt")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["my stories (1).txt", "a=b,c.txt", "${HOME}.txt", "007", "off", "故事.txt"])
def test_a_path_stays_text(path):
    config = load_config([f"data.train={path}", f"out={path}"])
    assert (config.data.train, config.out) == ((path,), path)


def test_values_take_the_type_of_their_key():
    config = load_config(["steps=1e3", "compile=False", "precision=BF16", "optimizer.clip=null", "data.eval=[a, b]"])
    assert (config.steps, config.compile, config.precision) == (1000, False, "bf16")
    assert (config.optimizer.clip, config.data.eval) == (None, ("a", "b"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("stepz=3", "unknown key stepz. Did you mean steps?"),
        ("optimiser.lr=1", "unknown key optimiser.lr. Did you mean optimizer.lr?"),
        ("model.layer=2", "Did you mean model.layers?"),
        ("shadow=twinn", "Did you mean twin?"),
        ("steps=0", "steps must be a whole number, 1 or more"),
        ("seed=true", "seed must be a whole number, 0 or more, not 'true'"),
        ("exact=yes", "exact must be true or false"),
        ("data.weights=[1,0]", "data.weights must be a number above 0, not '0'"),
        ("track=1", "track must be a section of keys"),
        ("steps=2.5", "steps must be a whole number"),
        ("optimizer.lr=nan", "optimizer.lr must be a number above 0"),
        ("precision=fp4", "auto or bf16 or fp16 or fp32"),
        ("model.kv_heads=3", "must be a multiple of model.kv_heads"),
        ("steps=", "expected key=value"),
        ("quickstrat", "Did you mean quickstart?"),
    ],
)
def test_a_bad_setting_is_named(argument, message):
    with pytest.raises(VktrainError, match=message):
        load_config([argument])


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "holds no settings"), ("a: [", "not valid YAML"), ("defaults: [nowhere]", "nowhere"), ("seed: ${x}", "'x'")],
)
def test_a_bad_recipe_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(VktrainError, match=f"bad.yaml.*{message}"):
        load_config([str(tmp_path / "bad.yaml")])


def test_help_does_not_wait_for_pydantic():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "vktrain", "--help"], capture_output=True)
    assert (done.returncode, b"typer" in done.stderr, b"pydantic" in done.stderr) == (0, True, False)
