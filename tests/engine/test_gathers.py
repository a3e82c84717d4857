"""The shadow under FSDP, when a gather other than a step's first hands out a wrong weight."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from tests.harness import train

RUN = ["engine=fsdp", "engine.keep_gathered=false", "activation_checkpointing=true", "micro_batch_size=4"]


@pytest.mark.parametrize("wrong", [1, 2, 3], ids=["first backward", "last forward", "last backward"])
def test_one_wrong_bit_in_a_gathered_weight_is_found(tmp_path, monkeypatch, wrong):
    wait, gathers = FSDPParamGroup.wait_for_unshard, itertools.count()

    def corrupting(group):
        is_new = group._all_gather_result is not None
        wait(group)
        if is_new and group._module_fqn == "layers.0" and next(gathers) == wrong:
            group.fsdp_params[-1].unsharded_param.data.view(torch.int16)[3, 5] ^= 1

    monkeypatch.setattr(FSDPParamGroup, "wait_for_unshard", corrupting)
    try:
        shadow = train(tmp_path, *RUN, "model.layers=1", "precision=bf16", "steps=1", "shadow=step").shadow
    finally:
        dist.destroy_process_group()
    assert [(finding.check, finding.where) for finding in shadow.findings] == [("replicas", "layers.0")]
