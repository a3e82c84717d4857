import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.harness import SMALL
from tests.report.pages import read_page
from vktrain.cli import app
from vktrain.compare.models import ScoredModel, compare_models
from vktrain.compare.verdict import Margin
from vktrain.config.schema import ModelConfig
from vktrain.record.run import Score
from vktrain.report import write_comparison_report

HOSTILE = "<img src=x onerror=a>$x^$"


def vktrain(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    out = tmp_path_factory.mktemp("twin")
    settings = [*SMALL, "steps=4", "optimizer.lr=0.01", f"out={out}", "--margin", "0.02"]
    done = vktrain("twin", *settings, "--reference", "micro_batch_size=4 shadow=off")
    assert (out / "report.html").exists(), done.output
    return out


def titles(page):
    return [heading.text for heading in page.all("h2")]


@pytest.mark.slow
def test_a_twin_experiment_shows_its_verdict_checks_and_seeds(experiment):
    page, stored = read_page(experiment / "report.html"), json.loads((experiment / "comparison.json").read_text())
    assert page.verdict == stored["verdict"]
    assert titles(page) == [
        "Checks",
        "Curves",
        "Paired differences",
        "Seeds",
        "Error by layer and op",
        "Provenance",
        "Speed",
    ]
    shown = {name.split()[0]: status[2:] for name, status, _ in page.section("Checks").rows()}
    assert shown == {name: check["status"] for name, check in stored["checks"].items()}
    assert all(words in page.all("header")[0].text for words in ("0.02 nats", "shadow pass", "shadow unchecked"))
    for seed, candidate, *_ in page.section("Seeds").rows()[1:]:
        losses = json.loads((experiment / "candidate" / f"seed-{seed}" / "eval.json").read_text())["losses"]
        assert candidate == f"{np.mean(losses):.4f}"
    assert len(page.section("Seeds").rows()) == 4
    assert len(page.section("Error by layer and op").all("table", "grid")) == 1
    assert ["shadow.mode", "step", "off", "\N{EN DASH} allowed"] in page.section("Provenance").rows()


def test_report_judges_a_moved_bundle_anew_and_shows_no_local_path(experiment, tmp_path):
    vktrain("compare", experiment / "candidate", experiment / "reference", "--bundle", tmp_path / "made")
    bundle = shutil.move(tmp_path / "made", tmp_path / "moved")
    # The sides differ only in the order of FP32 sums, which no seed can tell from a margin of 1%.
    assert read_page(bundle / "report.html").verdict == "equivalent"
    for folder in (bundle, bundle / "candidate" / "seed-0"):
        assert vktrain("report", folder).exit_code == 0
        html = (folder / "report.html").read_text()
        assert str(tmp_path.parent) not in html
        assert "argparse.py" not in html
    assert read_page(bundle / "report.html").verdict == "equivalent"
    (bundle / "candidate" / "seed-1" / "shadow.jsonl").write_text("damaged\n")
    assert vktrain("report", bundle).exit_code == 0
    page = read_page(bundle / "report.html")
    assert (page.verdict, "cannot be read" in page.text) == ("inconclusive", True)
    assert "folder of runs" in vktrain("report", bundle / "candidate").stderr


@pytest.mark.parametrize(("last", "verdict"), [("2.05", "consistent"), ("nan", "different")])
def test_logs_show_curves_and_limits_and_never_a_green_verdict(tmp_path, last, verdict):
    for name, end in ((HOSTILE, last), ("gpu", "2.05")):
        rows = "".join(f"{step},{2 + 1 / step}\n" for step in range(1, 20))
        (tmp_path / name).write_text(f"step,{HOSTILE} - loss\n{rows}20,{end}\n")
    vktrain("compare", tmp_path / HOSTILE, tmp_path / "gpu", "--report", tmp_path / "page.html")
    page = read_page(tmp_path / "page.html")
    assert (page.verdict, titles(page)) == (verdict, ["Checks", "Curves", "Provenance"])
    assert not page.all("header")[0].all(style="good")
    assert page.section("Provenance").text.count(HOSTILE) == 3
    assert ("not finite, first at step 20" in page.chart("Loss").text) == (last == "nan")


def test_two_models_show_their_paired_differences(tmp_path):
    def model(name, losses):
        return ScoredModel(name, ModelConfig(), Score(np.array(losses), "same", None, None, "cpu in fp32", False), 512)

    result = compare_models(model("a", [2.0, 3.5, 4.25, 1.0]), model("b", [1.0, 3.0, 4.0, 1.5]), Margin())
    page = read_page(write_comparison_report(result, tmp_path / "page.html"))
    assert (page.verdict, titles(page)) == ("different", ["Checks", "Paired differences", "Provenance"])
    assert page.figures["Mean difference"].startswith("+0.312")
    # The means are 2.6875 and 2.375.
    assert "scored on 512 tokens, the candidate scored 13.2% worse" in page.all("p", "reason")[0].text
    assert "worse on 3 and better on 1" in page.text
