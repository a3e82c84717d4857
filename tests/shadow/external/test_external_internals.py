"""torch's private API is used in one file, and a name that has moved there prevents a pass."""

import ast

import pytest
import torch

from tests.harness import ROOT
from tests.shadow.external.loops import fit, mlp, regression_loss, same_bits
from vktrain.shadow.external import internals


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "super()", "aten", "other"):
                yield f"{path.name}: {ast.unparse(node)}"
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            yield from (f"{path.name}: {name}" for name in names if is_private(name))


def test_only_one_file_uses_private_names_of_torch():
    # zero.py has DeepSpeed's.
    others = "internals", "torchao_internals", "zero"
    paths = [path for path in (ROOT / "vktrain/shadow/external").glob("*.py") if path.stem not in others]
    assert [use for path in paths for use in private_uses(path)] == []


@pytest.mark.parametrize(
    "name",
    [
        "torch.autograd._get_sequence_nr",
        "torch.utils._python_dispatch._disable_current_modes",
        "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module",
        "torch._C._is_fwd_grad_enabled",
    ],
)
def test_a_private_name_that_torch_has_moved_prevents_a_pass_and_spares_the_training(monkeypatch, name):
    watched, alone = mlp(), mlp()
    fit(alone, regression_loss, watch=False)
    monkeypatch.delattr(name)
    shadow = fit(watched, regression_loss)
    assert shadow.verdict == "inconclusive"
    assert name.rpartition(".")[2] in shadow.reason
    assert same_bits(watched, alone)


def test_a_replay_that_raises_leaves_no_mask_in_a_sharded_embedding():
    from torch.distributed.tensor._ops import _embedding_ops

    buffer = _embedding_ops._MaskPartial().mask_buffer
    with pytest.raises(ZeroDivisionError), internals.masks_restored():
        buffer.materialize_mask(torch.tensor([True]))
        raise ZeroDivisionError
    buffer.materialize_mask(torch.tensor([False]))
    assert buffer.refcount == 1
