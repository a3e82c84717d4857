"""Tokens per second of vktrain beside transformers' Llama, on the CPU.

    python benchmarks/peers.py [--rounds N] [key=value ...]

Every contender trains the same shape on the same batches with the same threads, clipping and fused AdamW.
Each has its own process, so that none inherits another's allocator settings. They take turns, so that a
change in the machine's load hits all alike, and the ratio is the median over rounds.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

from vktrain.bench import WARM_UP_STEPS, Bench
from vktrain.cli.launch import table
from vktrain.config import Config, load_config
from vktrain.data.corpus import load_corpus
from vktrain.data.sampler import Sampler
from vktrain.data.tokenizer import ByteTokenizer
from vktrain.engine.world import World
from vktrain.model.shapes import parameter_shapes
from vktrain_cpu import host
from vktrain_cpu.allocator import tune_allocator

SHAPE = ["model=46m", "seq_len=256", "batch_size=8", "backend=cpu"]
BOUND = "matmuls alone"


def transformers_llama(config: Config, bf16: bool, compiled: bool) -> Callable[[int], float]:
    """A function that trains some steps, as transformers' users do, and returns tokens per second."""
    import transformers

    shape, settings = config.model, config.optimizer
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=shape.vocab_size,
            hidden_size=shape.width,
            intermediate_size=shape.ffn,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            tie_word_embeddings=shape.tied,
            use_cache=False,
            attn_implementation="sdpa",
        )
    )
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr / 10, (settings.beta1, settings.beta2), fused=True)
    forward = torch.compile(model) if compiled else model
    shard = load_corpus(config.data, ByteTokenizer(), config.seq_len).train
    batches = map(Sampler(shard, config.seed, config.seq_len, config.batch_size).batch, range(1, 10**9))

    def timed(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            ids = torch.from_numpy(next(batches).windows_BW[:, :-1].copy())
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = forward(input_ids=ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return steps * config.tokens_per_step / (time.perf_counter() - began)

    timed(WARM_UP_STEPS)
    return timed


def matmuls_alone(config: Config) -> Callable[[int], float]:
    """Only the three matmuls of each linear: a bound that no trainer on this machine's BLAS can pass."""
    dtype = torch.bfloat16 if torch.bfloat16 in host.native_dtypes() else torch.float32
    tune_allocator()
    shapes = [shape for shape in parameter_shapes(config.model).values() if len(shape) == 2]
    rows = {width: torch.randn(config.tokens_per_step, width, dtype=dtype) for shape in shapes for width in shape}
    weights = [torch.randn(shape, dtype=dtype) for shape in shapes]

    def timed(steps: int) -> float:
        began = time.perf_counter()
        for weight in weights * steps:
            gradient, x = (rows[width] for width in weight.shape)
            _ = x @ weight.T, gradient @ weight, gradient.T @ x
        return steps * config.tokens_per_step / (time.perf_counter() - began)

    timed(1)
    return timed


def serve(contender: str, config: Config, steps: int) -> None:
    """Times one round for each line on standard input."""
    if contender == "vktrain":
        timed: Callable[[int], float] = Bench(config, World()).time
    elif contender == BOUND:
        timed = matmuls_alone(config)
    else:
        timed = transformers_llama(config, "bf16" in contender, "compiled" in contender)
    print("ready", flush=True)
    for _ in sys.stdin:
        print(timed(steps), flush=True)


def ask(worker: "subprocess.Popen[str]", request: str) -> str:
    assert worker.stdin and worker.stdout
    worker.stdin.write(request)
    worker.stdin.flush()
    return worker.stdout.readline() or sys.exit(f"a contender ended with code {worker.wait()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", help=f"added to {' '.join(SHAPE)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=2, help="steps in a round")
    parser.add_argument("--bf16", action="store_true", help="try the BF16 peers even without BF16 instructions")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve, load_config([*SHAPE, *args.settings]), args.steps)
        return

    # Without instructions for it, a BF16 step of transformers takes minutes.
    precisions = ["fp32", "bf16"] if args.bf16 or torch.bfloat16 in host.native_dtypes() else ["fp32"]
    peers = [f"transformers {precision} {mode}" for precision in precisions for mode in ("eager", "compiled")]
    workers = {}
    for name in ("vktrain", *peers, BOUND):
        command = [sys.executable, __file__, *sys.argv[1:], "--serve", name]
        workers[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        ask(workers[name], "")
    rates: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(args.rounds):
        for name, worker in workers.items():
            rates[name].append(float(ask(worker, "\n")))
    for worker in workers.values():
        worker.communicate()

    print(f"{host.processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    rows = [(name, f"{statistics.median(r):,.0f}", f"{min(r):,.0f} to {max(r):,.0f}") for name, r in rates.items()]
    print(table([("contender", "tokens/s", "slowest to fastest"), *rows]))
    best = max(peers, key=lambda name: statistics.median(rates[name]))
    for name in ("vktrain", BOUND):
        ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[best], strict=True)]
        print(f"{name} / {best}: {statistics.median(ratios):.2f} (rounds: {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
