"""Run under torchrun: faulty and healthy modules under tensor parallelism and ZeRO-3. Writes what the shadow said."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import vktrain
from tests.shadow.external.loops import language_loss, llama, regression_loss, spoil

COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")


def small_llama():
    return llama(num_hidden_layers=1, tie_word_embeddings=False, use_cache=False)


def parallel_llama(mesh, model):
    plan = {name: ColwiseParallel() for name in COLUMNS}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    parallelize_module(model.model.layers[0], mesh, plan)
    ends = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, ends)


def sequence_parallel(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 8))
    plan = {
        "0": ColwiseParallel(),
        "1": RowwiseParallel(output_layouts=Shard(1)),
        "2": SequenceParallel(),
        "3": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan)


class ShortSum(TorchDispatchMode):
    """A collective library whose sums are 1% too small, alike on every rank."""

    def __torch_dispatch__(self, func, kinds, args=(), kwargs=None):
        if set(kinds) - {torch.Tensor}:
            return NotImplemented
        if func is torch.ops._c10d_functional.all_reduce.default:
            args = (args[0] * 0.99, *args[1:])
        return func(*args, **kwargs or {})


def train(model, loss_of=language_loss, autocast=False, around=nullcontext, watch=True, **options):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    shadow = vktrain.Shadow(model, optimizer, **options) if watch else None
    for _ in range(2):
        with shadow.step() if shadow else nullcontext():
            with around(), torch.autocast("cpu", enabled=autocast):
                loss = loss_of(model)
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
    return shadow


def train_zero(model, **options):
    import deepspeed

    vars(deepspeed.ops).setdefault("__compatible_ops__", {})
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3, "param_persistence_threshold": 40}}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(dist.get_rank())
    shadow = vktrain.Shadow(engine, optimizer, **options)
    for _ in range(2):
        with shadow.step():
            engine.backward(language_loss(engine))
            engine.step()
    return shadow


def faulty_on_rank_1(model):
    if dist.get_rank() == 1:
        spoil(model.model.layers[0].mlp.up_proj, backward=0.99)
    return model


def main(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    watched, alone = (parallel_llama(mesh, small_llama()) for _ in range(2))
    train(alone, autocast=True, watch=False)
    shadows = {
        "llama": train(watched, autocast=True),
        "llama with a reference": train(parallel_llama(mesh, small_llama()), reference=small_llama()),
        "sequence parallel": train(sequence_parallel(mesh), regression_loss),
        "kernel": train(parallel_llama(mesh, faulty_on_rank_1(small_llama())), reference=small_llama()),
        "short sum": train(parallel_llama(mesh, small_llama()), around=ShortSum),
        "zero": train_zero(small_llama()),
        "zero kernel": train_zero(faulty_on_rank_1(small_llama()), reference=small_llama()),
    }
    said = {
        name: {
            "verdict": s.verdict,
            "reason": s.reason,
            "findings": list(map(vars, s.findings)),
            "unchecked": s.unchecked,
        }
        for name, s in shadows.items()
    }
    local = [[getattr(w.data, "to_local", w.data.clone)() for w in model.parameters()] for model in (watched, alone)]
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(said | {"same bits": all(map(torch.equal, *local))}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
