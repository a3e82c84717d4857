"""What `vktrain.Shadow` costs in someone else's loop, as ratios to the same loop without it.

python benchmarks/own_loop.py memory [--batch 4 --length 128 --bf16]    # two checked steps of distilgpt2
python benchmarks/own_loop.py time --batch 16 [--budgeted]              # a small Llama, with the defaults
python benchmarks/own_loop.py float8 [--steps 100 --hopper]             # healthy scores with torchao's linears
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

import vktrain
from vktrain.backend.discovery import load_backend
from vktrain_emulated.tensor_core import FP8_CORES, PROMOTED_AFTER


def train(options: argparse.Namespace) -> dict[str, object]:
    torch.manual_seed(0)
    if options.measure == "memory":
        model, steps = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), 2
    else:
        sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=256, **sizes)
        model, steps = transformers.LlamaForCausalLM(config), options.steps
    model.train()
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    settings = {"every": None} if options.budgeted else {}
    shadow = vktrain.Shadow(model, optimizer, **settings) if options.side == "watched" else None
    began = time.perf_counter()
    for _ in range(steps):
        ids = text[torch.randint(len(text) - options.length, (options.batch, 1)) + torch.arange(options.length)]
        with shadow.step() if shadow else nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
    return {
        "seconds": time.perf_counter() - began,
        "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        "loss": loss.item(),
        "verdict": shadow.verdict if shadow else None,
    }


def float8_scores(options: argparse.Namespace) -> None:
    """Prints the highest scores of a small Llama in each of torchao's recipes, with every step replayed."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training  # type: ignore[import-untyped]

    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    for seed, recipe in enumerate(("tensorwise", "rowwise", "rowwise_with_gw_hp")):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).bfloat16().train()
        convert_to_float8_training(model.model, config=Float8LinearConfig.from_recipe_name(recipe))
        optimizer, highest = torch.optim.AdamW(model.parameters(), lr=3e-3), defaultdict[str, float](float)
        with tempfile.TemporaryDirectory() as out, on_hopper() if options.hopper else nullcontext():
            shadow = vktrain.Shadow(model, optimizer, every=1, out=out)
            for _ in range(options.steps):
                starts = torch.randint(len(text) - options.length, (options.batch, 1))
                ids = text[starts + torch.arange(options.length)]
                with shadow.step():
                    model(input_ids=ids, labels=ids).loss.backward()
                    optimizer.step()
                optimizer.zero_grad()
            for row in map(json.loads, (Path(out) / "shadow.jsonl").read_text().splitlines()):
                key = row["op"] if row["op"] in ("quantize", "scaled_matmul") else row["check"]
                highest[key] = max(highest[key], *(tensor["score"] or 0 for tensor in row["tensors"].values()))
            print(f"{recipe}: {shadow.verdict};", ", ".join(f"{key} {top:.2f}" for key, top in sorted(highest.items())))
            del shadow


@contextmanager
def on_hopper() -> Iterator[None]:
    """Has the model of an H100's tensor core compute `torch._scaled_mm`, and the CPU declare its accumulator."""

    def kernel(a: Any, b: Any, scale_a: Any, scale_b: Any, out_dtype: Any, use_fast_accum: bool, **_: Any) -> Any:
        size = len(b) if use_fast_accum else PROMOTED_AFTER
        total = sum(FP8_CORES["h100"].matmul(*parts) for parts in zip(a.split(size, 1), b.split(size), strict=True))
        return (total * scale_a * scale_b).to(out_dtype)

    declared = load_backend("emulated:chip=h100").formats
    with patch.object(torch, "_scaled_mm", kernel), patch("vktrain_cpu.CpuBackend.formats", staticmethod(declared)):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["memory", "time", "float8"])
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--budgeted", action="store_true", help="use every=None, as vktrain watch does")
    parser.add_argument("--hopper", action="store_true", help="multiply FP8 on a model of an H100")
    parser.add_argument("--side", choices=["alone", "watched"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure == "float8":
        float8_scores(options)
        return
    if options.side:
        print(json.dumps(train(options)))
        return
    # Each side has a process of its own, since a peak never comes down.
    alone, watched = (
        json.loads(subprocess.check_output([sys.executable, *sys.argv, "--side", side]))
        for side in ("alone", "watched")
    )
    key = "peak MiB" if options.measure == "memory" else "seconds"
    print(f"{key}: {alone[key]:,.1f} alone, {watched[key]:,.1f} watched, {watched[key] / alone[key]:.2f} times")
    print(f"verdict: {watched['verdict']}; the same loss: {alone['loss'] == watched['loss']}")


if __name__ == "__main__":
    main()
