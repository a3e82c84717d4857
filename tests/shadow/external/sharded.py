"""Loops over FSDP2 models as their users write them, healthy and faulty. `on_ranks` runs them."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

import vktrain
from tests.shadow.external import float8
from tests.shadow.external.loops import language_loss, llama, mlp, regression_loss, spoil

FP32 = MixedPrecisionPolicy()
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        # On three ranks, the gate's bias has shards of one element, one and none.
        self.mix, self.gate = nn.Linear(16, 16), nn.Linear(16, 2)

    def forward(self, x):
        return x + self.mix(x) * self.gate(x).sigmoid().mean(-1, keepdim=True)


class Titan(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(64, 16), nn.ModuleDict({"0": Layer()})
        self.norm, self.head = nn.RMSNorm(16), nn.Linear(16, 64, bias=False)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers.values():
            x = layer(x)
        return self.head(self.norm(x))


def titan_loss(model):
    # The last rank's rows of the embedding get no gradient.
    ids = torch.randint(20, (4, 12))
    return nn.functional.cross_entropy(model(ids).float().flatten(0, 1), ids.roll(-1, 1).flatten())


def titan(shard, wrap=lambda layer: layer, prepare=lambda model: None):
    with torch.device("meta"):
        model = Titan()
    prepare(model)
    model.layers["0"] = wrap(model.layers["0"])
    for unit in (model.embedding, model.layers["0"], [model.norm, model.head], model):
        shard(unit)
    model.to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    for weight in model.parameters():
        weight.detach().to_local().normal_(std=0.3)
    return model


def tied_llama(shard):
    model = llama(num_hidden_layers=1)
    for unit in (*model.model.layers, model):
        shard(unit)
    return model


def small(shard, model=None):
    model = model or mlp()
    shard(model[0])
    return shard(model)


def train(model, loss_of=regression_loss, steps=1, syncs=(True,), watch=True, prepare=None, fused=None, **options):
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=fused)
    weights = list(model.parameters())
    shadow = vktrain.Shadow(model, optimizer, **{"every": 1} | options) if watch else None
    if prepare:
        prepare(optimizer)
    for _ in range(steps):
        with shadow.step() if shadow else nullcontext():
            for sync in syncs:
                if len(syncs) > 1:
                    model.set_requires_gradient_sync(sync)
                loss_of(model).backward()
            if loss_of is not regression_loss:
                nn.utils.clip_grad_norm_(weights, 0.1)
            optimizer.step()
        optimizer.zero_grad()
        # This leaves the root's weights gathered.
        with torch.no_grad():
            loss_of(model)
    return shadow, [weight.detach().to_local() if hasattr(weight, "to_local") else weight for weight in weights]


def on_rank_1(act):
    return lambda subject: act(subject) if dist.get_rank() == 1 else None


def overshoot(optimizer):
    """The kernel's learning rate is not the one that the shadow, whose hook runs first, has read."""
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=1.05e-3))


def skip_first_step(optimizer):
    optimizer.step = lambda: delattr(optimizer, "step")


def after_collective(kind, change):
    """Spoils the output of FSDP2's collective, whose name depends on the version of torch."""
    name = next(name for name in (f"{kind}_single", f"{kind}_tensor", f"{kind}_into_tensor") if hasattr(dist, name))
    healthy = getattr(dist, name)

    def faulty(*arguments, **keywords):
        work = healthy(*arguments, **keywords)
        change(arguments[0] if arguments else keywords.get("output", keywords.get("output_tensor")))
        return work

    return patch.object(dist, name, faulty)


def in_float8(shard):
    model = float8.converted(model=float8.plain(48, torch.float32), enable_fsdp_float8_all_gather=True)
    # torchao gathers only even shards, and this weight's rows do not divide by three.
    model[0].down = nn.Linear(48, float8.WIDTH)
    return small(shard, model)


def cases(folder):
    """Each case's shadow, and whether watching changed no bit."""
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (size,))
    fp32, bf16, mixed = (partial(fully_shard, mesh=mesh, mp_policy=policy) for policy in (FP32, BF16, MIXED))
    copies = 2 if size % 2 == 0 else size
    grid = init_device_mesh("cpu", (copies, size // copies), mesh_dim_names=("copies", "shards"))
    hybrid = partial(fully_shard, mesh=grid)
    runs, same_bits = {}, True

    for name, make, loop in (
        ("titan", lambda: titan(mixed, checkpoint_wrapper), {"loss_of": titan_loss, "syncs": (False, True)}),
        ("llama", lambda: tied_llama(bf16), {"loss_of": language_loss, "syncs": (False, True), "every": 3}),
        ("float8", lambda: in_float8(mixed), {"loss_of": float8.loss_of}),
    ):
        runs[name] = train(make(), steps=2, out=folder / name, **loop)
        alone = train(make(), steps=2, watch=False, **loop)
        same_bits = same_bits and all(map(torch.equal, runs[name][1], alone[1]))
    runs["always in sync"] = train(small(fp32), syncs=(True, True), fused=True)
    runs["hybrid"] = train(small(hybrid))
    if hasattr(summing := small(fp32), "set_force_sum_reduction_for_comms"):
        for unit in (summing, summing[0]):
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
    runs["summing"] = train(summing)

    faulty = titan(mixed, prepare=on_rank_1(lambda model: spoil(model.layers["0"].mix, backward=0.97)))
    runs["kernel"] = train(faulty, titan_loss, reference=Titan().to("meta"))
    with after_collective("reduce_scatter", lambda output: output.mul_(size / (size + 1))):
        runs["divisor"] = train(small(bf16))
    with after_collective("reduce_scatter", on_rank_1(lambda output: output.copy_(output.bfloat16()))):
        runs["narrow sum"] = train(small(mixed))
    with after_collective("all_gather", on_rank_1(lambda output: output.view(torch.int16)[0].bitwise_xor_(1))):
        runs["gather"] = train(small(mixed))
    runs["update"] = train(small(fp32), prepare=on_rank_1(overshoot))
    runs["other rate"] = train(small(fp32), prepare=on_rank_1(lambda it: it.param_groups[0].update(lr=2e-3)))
    runs["no step"] = train(small(fp32), prepare=on_rank_1(skip_first_step), steps=4, every=3)
    drifted = small(hybrid)
    on_rank_1(lambda model: model[2].bias.detach().to_local().add_(1e-6))(drifted)
    runs["drifted copy"] = train(drifted)

    # The scales that FSDP2 gathers by are computed once, and not again after the update.
    precompute_float8_dynamic_scale_for_fsdp(stale := in_float8(mixed))
    runs["stale scale"] = train(stale, float8.loss_of, steps=2)

    tied = Titan()
    tied.head.weight = tied.embedding.weight
    runs["untied"] = train(titan(fp32), titan_loss, reference=tied)

    runs["never in sync"] = train(small(fp32), syncs=(True, False))
    layer_only = mlp()
    fp32(layer_only[0])
    runs["root left out"] = train(layer_only)
    runs["fsdp1"] = train(FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), use_orig_params=True))
    return {f"sharded {name}": shadow for name, (shadow, _) in runs.items()}, same_bits
