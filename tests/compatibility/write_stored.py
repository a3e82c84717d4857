"""Writes one of each stored thing into stored/VERSION.zip, for every later release to open.

Run it for a release that changes a format. The archives of earlier releases are never replaced.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from typer.testing import CliRunner

import vktrain
from vktrain.cli import app

TEXT = """The ferry leaves at six, unless the fog is thick. Then it leaves when the pilot can see the far post.
<|endoftext|>
Mara keeps bees behind the mill. In a wet year the honey is dark, and nobody knows which flower does it.
<|endoftext|>
To mend a net, find the last sound knot, cut back to it, and work outward one mesh at a time.
<|endoftext|>
A clock that gains a minute each day is worse than one that has stopped, because people trust it.
<|endoftext|>
Three goats crossed the bridge on Monday. Four came back, and the miller asked no questions.
<|endoftext|>
Soup for twelve: barley, two onions, whatever the garden has left, and more salt than seems wise.
<|endoftext|>
The surveyor measured the field twice and got two answers, so she sent for a second chain.
<|endoftext|>
Snow closed the upper road until April. Letters came by sledge, frozen into one block.
"""
TINY = "model.layers=1 model.width=8 model.heads=2 model.kv_heads=1 model.ffn=16 seq_len=16 batch_size=2 backend=cpu"
RUN = f"{TINY} steps=3 data.eval_windows=16"
ON_TEXT = f"{RUN} data.train=text.txt optimizer.lr=0.03"
#: What began each run, and so must resume it.
ARGUMENTS = {
    "healthy": f"out=healthy {ON_TEXT} precision=fp32 shadow=twin",
    "faulty": f"out=faulty {RUN} data.train=shard precision=bf16 shadow=step engine=fsdp fault=norm_backward",
    "sharded": f"out=sharded {ON_TEXT} precision=fp32 shadow=step engine=fsdp",
}
#: Runs with something to store that those lack, and the exit code of each.
VARIANTS = {
    "experts": (f"{ON_TEXT} model.experts=4 model.expert_ffn=8 optimizer=muon shadow=twin eval.every=1", 0),
    "misrouted": (f"{ON_TEXT} model.experts=4 model.expert_ffn=8 shadow=step fault=wrong_expert", 1),
    "quantized": (f"{ON_TEXT} precision=fp8 base_precision=bf16 shadow=step fault=scaled_matmul_shrink", 1),
    "mixture": (f"{RUN} data.train=[text.txt,more.txt] data.weights=[1,3] shadow=step", 0),
    "branch": (f"{ON_TEXT} branch_from=healthy@1 steps=4 shadow=step", 0),
    "continued": (f"{RUN} data.train=text.txt model.init=parent model.sliding_window=8 shadow=step", 0),
}
ARGUMENTS |= {name: f"out={name} precision=fp32 {settings}" for name, (settings, _) in VARIANTS.items()}


def run(command: str, code: int = 0) -> None:
    done = CliRunner().invoke(app, command.split())
    assert done.exit_code == code, done.output


def run_on_two_ranks(command: str) -> None:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launcher, "-m", "vktrain", *command.split()], check=True)


def watch_own_loop(out: str) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with vktrain.Shadow(model, optimizer, out=out).step():
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()


def write_variants(scratch: Path) -> None:
    """Stores each after step 2, and in losses.json how it goes on."""
    Path("more.txt").write_text(TEXT.upper().replace("<|ENDOFTEXT|>", "<|endoftext|>"))
    run("export healthy parent")
    losses = {}
    for name, (_, code) in VARIANTS.items():
        run(f"train {ARGUMENTS[name]} stop_at=2", code)
        run(f"train {ARGUMENTS[name]} out={scratch}/{name}", code)
        rows = Path(scratch, name, "metrics.jsonl").read_text().splitlines()
        losses[name] = [json.loads(row)["loss"] for row in rows]
    Path("losses.json").write_text(json.dumps(losses))


def write(scratch: Path) -> None:
    Path("text.txt").write_text(TEXT)
    Path("arguments.json").write_text(json.dumps(ARGUMENTS))
    run(f"data tokenizer text.txt --vocab-size 264 --out {scratch}/tokenizer.json")
    run(f"data prepare text.txt data.tokenizer={scratch}/tokenizer.json --out shard")
    run(f"train {ARGUMENTS['healthy']} stop_at=1")
    run(f"train {ARGUMENTS['faulty']} stop_at=1", code=1)
    run_on_two_ranks(f"train {ARGUMENTS['sharded']} stop_at=1")
    # The reference is the healthy run, uninterrupted.
    for precision in ("bf16", "fp32"):
        run(f"train out={scratch}/{precision} {ON_TEXT} precision={precision}")
    run(f"compare {scratch}/bf16 {scratch}/fp32 --bundle bundle")
    run(f"verify out=verify {TINY} precision=fp32")
    watch_own_loop("own-loop")
    write_variants(scratch)
    for path in [*Path().rglob("report.html"), *Path().rglob(".lock")]:
        path.unlink()


if __name__ == "__main__":
    archive = Path(__file__).resolve().parent / "stored" / f"{vktrain.__version__}.zip"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        os.environ["VKTRAIN_CACHE"] = scratch
        os.chdir(folder)
        write(Path(scratch))
        with zipfile.ZipFile(archive, "x", zipfile.ZIP_DEFLATED) as file:
            for path in sorted(Path().rglob("*")):
                file.write(path)
