"""Prints, for each list of settings, what rank 0 sends in a step, and the most that a rank holds between its passes."""

import gc
import json
import os
import sys
from dataclasses import asdict

import torch

from tests.support.memory import tensor_bytes
from tests.support.traffic import Traffic
from vktrain.config.recipe import load_config
from vktrain.distributed.shard import full_tensor
from vktrain.distributed.world import World
from vktrain.train.build import build_components, make_plan

# Kept alive, so that none is freed while the next is measured.
world, built = World.join(), []


def most_held(settings):
    # Frozen objects are not searched, which saves most of the time.
    gc.freeze()
    before, sizes = tensor_bytes(), []
    built.append(components := build_components(make_plan(load_config(settings)), world))
    components.engine.model.register_forward_pre_hook(lambda *_: sizes.append(tensor_bytes()), prepend=True)
    components.engine.accumulate(components.loader.step(1).micro_batches)
    return max(world.gather(max(*sizes, tensor_bytes()) - before))


def second_step(settings):
    built.append(components := build_components(make_plan(load_config(settings)), world))
    engine, traffic, begun = components.engine, Traffic(), {"first layer": [], "embedding's gradient": []}
    engine.update(engine.accumulate(components.loader.step(1).micro_batches), 0.01)

    def note(when):
        begun[when].append(len(traffic.collectives))

    def note_embedding(block, inputs, result):
        result.register_hook(lambda _: note("embedding's gradient"))

    engine.model.layers[0].register_forward_pre_hook(lambda *_: note("first layer"))
    engine.model.embedding.register_forward_hook(note_embedding)
    with traffic:
        engine.accumulate(components.loader.step(2).micro_batches)
    gradient = torch.cat([full_tensor(held, world).flatten() for held in engine.gradients().values()])
    return {"collectives": list(map(asdict, traffic.collectives)), "begun": begun, "gradient": gradient[::7].tolist()}


held, stepped = json.loads(sys.argv[1])
found = {name: most_held(settings) for name, settings in held.items()}
steps = {name: second_step(settings) for name, settings in stepped.items()}
if world.is_main_process:
    print(json.dumps([found, steps]), flush=True)
world.leave()
os._exit(0)
