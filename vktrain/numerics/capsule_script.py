"""The README and the script by which a capsule stands alone, for someone who has torch but no vktrain.

Nothing that a user wrote enters the script, which reads that from capsule.json. In the README it is in code blocks.
"""

import inspect
import re
import textwrap
from collections.abc import Iterable, Mapping

from torch import Tensor

from vktrain.backend import Ops
from vktrain.numerics.call_site import CallSite
from vktrain.numerics.inlining import CannotInlineError, globals_in, inline

README, SCRIPT, JUDGE = "README.md", "reproduce.py", "capsule_judge.py"

_SCRIPT = '''\
"""Runs `candidate` forward and backward on this capsule's inputs, and judges its results. See README.md."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from capsule_judge import {names}


# Put your kernel here. If the call has gradients, it must be differentiable, as a torch.autograd.Function is.
{candidate}


if __name__ == "__main__":
    raise SystemExit(main(candidate))
'''
_JUDGE = '''\
"""The judge that reproduce.py calls. vktrain copied it from its own source, and there is no need to change it."""

{imports}

{definitions}
'''
_ATTENTION = """\
def candidate(query, key, value, *arguments, **keywords):
    return F.scaled_dot_product_attention(query, key, value, *arguments, **keywords)"""
_MODULE = '''\
def candidate(module, *arguments, **keywords):
    """`module` is the torch.nn module, with the recorded attributes and weights."""
    return module(*arguments, **keywords)'''

_README = """\
# A call that gave a wrong result

vktrain recorded this call, and compared its results with a reference in higher precision.

{facts}

Its tensors are in `tensors.safetensors`, which stores them contiguously. In memory they were:

{tensors}

{notice}

## Run it

{how}
"""
_HOW = """\
`reproduce.py` needs only torch and safetensors.

    python reproduce.py --device DEVICE    # such as cuda:0, npu:0 or cpu

It puts the inputs on the device with their strides and the alignment of their offsets, runs its function `candidate`
forward and backward, and judges the results. It exits with 0 for a pass, 1 for a failure, 3 if rounding would hide a
fault, and 2 for an error. `--recorded` judges the capsule's own results, and `--json` is for programs.

`candidate` is plain PyTorch. **If the kernel that failed is another, put it there**, or from your own code call
`capsule_judge.judge(function, device)`. You may edit the script and this file.

A result fails if its error, its worst element or its bias is well beyond that of the control, a correct kernel in the
same precision. The limits and their reasons are in `capsule.json`, under `judge`.
{basis}"""
RECOMPUTED = "The reference and the control are computed afresh on the CPU."
STORED = "The reference and the control are those that the run computed and stored."
_NO_SCRIPT = """\
**This capsule cannot stand alone**, because {why}.
Install vktrain, and run `vktrain replay` on this folder. Without it, you can still compare the tensors under
`expected/` with those that your kernel gives."""


def script_for_site(site: CallSite) -> dict[str, str]:
    """The script's files for a call in our own model. `candidate` is a copy of the default op, or of the block."""
    function = getattr(Ops, site.op) if site.op else site.block.function
    if not function.__module__.startswith("vktrain."):
        raise CannotInlineError("its block is no function of vktrain's own")
    source = textwrap.dedent(inspect.getsource(function)).strip()
    source = re.sub(rf"def {function.__name__}\((self, )?", "def candidate(", source, count=1)
    helpers = (function.__globals__.keys() & globals_in(function.__code__)) - {"torch", "F", "Tensor"}
    decorator = "@torch.compile(dynamic=False)\n" * site.compiled
    if site.op:
        source, count = re.subn(r"\bself\b", "default_ops", source)
        return _files(decorator + source, [*helpers, *["default_ops"] * bool(count)])
    root, wrapper = (function.__module__, function.__name__), "with_compiled_softmax"
    if site.compiled and site.block.role == "head":
        source += f"\n\n\ncandidate = {wrapper}(candidate, torch.compile)"
        return _files(source, [*helpers, wrapper], root, ("vktrain.backend.head", wrapper))
    return _files(decorator + source, helpers, root)


def script_for_torch(is_attention: bool) -> dict[str, str]:
    return _files(_ATTENTION if is_attention else _MODULE, [])


def readme(facts: Mapping[str, str], tensors: Mapping[str, Tensor], notice: str, basis: str, why_not: str) -> str:
    """The README. `why_not` says why there is no script, if there is none."""
    layouts = {
        name: f"{str(t.dtype).removeprefix('torch.')} {list(t.shape)}, strides {list(t.stride())}"
        + f", offset {t.storage_offset()}" * bool(t.storage_offset())
        for name, t in tensors.items()
    }
    how = _NO_SCRIPT.format(why=why_not) if why_not else _HOW.format(basis=basis)
    return _README.format(
        facts=_code_block(facts.items()), tensors=_code_block(layouts.items()), notice=notice, how=how
    )


def _files(candidate: str, helpers: Iterable[str], *roots: tuple[str, str]) -> dict[str, str]:
    imports, definitions = inline(
        ("vktrain.verify.standalone", "main"), *roots, replaced=("load_contract", "model_spec")
    )
    return {
        SCRIPT: _SCRIPT.format(names=", ".join(sorted({"main", *helpers})), candidate=candidate),
        JUDGE: _JUDGE.format(imports=imports, definitions=definitions),
    }


def _code_block(rows: Iterable[tuple[str, str]]) -> str:
    """Labelled lines as an indented Markdown block, which nothing in them can end."""
    printable = [["".join(c if c.isprintable() else " " for c in text) for text in row] for row in rows if row[1]]
    width = min(max((len(label) for label, _ in printable), default=0), 32)
    lines = (f"{label:{width}}  {text}" for label, text in printable)
    return "\n".join(
        textwrap.fill(line, 116, initial_indent=" " * 4, subsequent_indent=" " * (6 + width)) for line in lines
    )
