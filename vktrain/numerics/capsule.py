"""A capsule: one recorded call, saved with what it gave and what it should have given."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vktrain.backend.formats import DTYPES
from vktrain.config.parse import Count, Whole, parse_as
from vktrain.errors import VktrainError, describe
from vktrain.model.families import model_spec
from vktrain.model.tensors import save_tensors
from vktrain.numerics import capsule_script
from vktrain.numerics.call import Call, Results, Tensors, lay_out
from vktrain.numerics.call_site import CallSite, ReplayResult
from vktrain.numerics.contract import load_contract
from vktrain.numerics.metrics import largest
from vktrain.numerics.ops import OPS, QUANTIZED_OPS
from vktrain.numerics.routing import ROUTING
from vktrain.record.atomic import DirectoryFormat
from vktrain.record.files import plain, write_atomically
from vktrain.record.schema import Finding

PRIVATE = "This capsule holds weights and activations of the run, from which its training text may be recovered."
SYNTHETIC = "This capsule holds random values. Only the shapes, strides and scales are the run's."

TENSORS = "tensors.safetensors"
#: The `module` of a call to `F.scaled_dot_product_attention`.
ATTENTION = "attention"

_FORMAT = DirectoryFormat("capsule", version=2)
# The provenance that a README shows. capsule.json has all of it.
_SHOWN = ("backend", "chip", "device", "torch", "vktrain")


@dataclass(frozen=True)
class Origin:
    """The run and the finding that a capsule comes from."""

    step: int
    rank: int
    message: str
    backend: str
    fault: str | None
    provenance: dict[str, str]
    synthetic: bool = False
    #: The call ran on the backend's batch-invariant ops.
    exact: bool = False
    #: For a failure of invariance, the layout that changes the call's bits.
    cell: str | None = None


@dataclass(frozen=True)
class TorchSite:
    """A call to one of `torch.nn`'s own modules, or to `F.scaled_dot_product_attention`, in the user's model."""

    #: The name of the class, "attention", or one of the two ops of a quantized linear of torchao's.
    module: str
    where: str
    #: JSON values. A tensor is {"tensor": its name among the call's inputs}.
    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    autocast: Literal["bf16", "fp16"] | None
    #: The kinds of FP32 product that the device was allowed to compute in TF32.
    tf32: tuple[str, ...]
    #: For the inputs of whose gradient only a part is kept, the start and step in each leading dimension.
    sampled: dict[str, tuple[tuple[Whole, Count], ...]]


@dataclass(frozen=True)
class TorchReplayResult:
    """Such a call, with what the reference and the control give for it."""

    site: TorchSite
    call: Call
    reference: Results
    control: Results
    #: The 16-bit dtype that the control used, if any.
    low_dtype: torch.dtype | None = None
    #: Whether rounding decides which way an op such as ReLU falls, so that one control does not settle the call.
    has_non_smooth_ops: bool = False


@dataclass(frozen=True)
class Capsule:
    origin: Origin
    replayed: ReplayResult | TorchReplayResult

    @property
    def notice(self) -> str:
        return SYNTHETIC if self.origin.synthetic else PRIVATE


@dataclass(frozen=True)
class _TensorLayout:
    shape: tuple[Whole, ...]
    dtype: str
    strides: tuple[Whole, ...]
    offset: Whole


@dataclass(frozen=True)
class _CapsuleManifest:
    notice: str
    origin: Origin
    subject: CallSite
    differentiable: tuple[str, ...]
    tensors: dict[str, _TensorLayout]
    #: What only the capsule's script reads.
    judge: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _TorchCapsuleManifest:
    notice: str
    origin: Origin
    subject: TorchSite
    differentiable: tuple[str, ...]
    tensors: dict[str, _TensorLayout]
    judge: dict[str, Any] = field(default_factory=dict)


def free_capsule_path(folder: Path, finding: Finding, ranks: int) -> Path:
    name = f"{finding.step}-{'.'.join(filter(None, (finding.where, finding.op)))}".replace("/", "_")
    name += f"-rank{finding.rank}" if ranks > 1 else ""
    paths = (folder / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def save_capsule(folder: Path, capsule: Capsule) -> None:
    replayed, call = capsule.replayed, capsule.replayed.call
    groups = {"input": call.inputs, "output_gradient": call.output_gradients}
    for side, results in (
        ("observed", call.results()),
        ("expected", replayed.reference),
        ("control", replayed.control),
    ):
        groups |= {f"{side}/output": results.outputs, f"{side}/gradient": results.gradients}
    if isinstance(site := replayed.site, CallSite) and site.tables and not site.op:
        spec, length = model_spec(site.model), len(call.inputs[site.tables[0]])
        groups |= {"table": spec.tables(length), "reference_table": spec.reference_tables(length)}
    tensors = {f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
    layouts = {
        name: _TensorLayout(tuple(t.shape), str(t.dtype).removeprefix("torch."), t.stride(), int(t.storage_offset()))
        for name, t in tensors.items()
    }
    with _FORMAT.write(folder) as draft:
        about = {"notice": capsule.notice, "origin": capsule.origin, "subject": replayed.site}
        draft.values.update(plain(about | {"differentiable": call.differentiable, "tensors": layouts}))
        draft.values["judge"] = plain(_for_the_script(replayed))
        save_tensors(tensors, draft.folder / TENSORS)
        given = {name: t for name, t in tensors.items() if name.startswith(("input/", "output_gradient/"))}
        for name, text in _instructions(capsule, given).items():
            write_atomically(draft.folder / name, text.encode())


def _for_the_script(replayed: ReplayResult | TorchReplayResult) -> dict[str, Any]:
    """What `vktrain replay` takes from the installation and the backend."""
    if isinstance(replayed, TorchReplayResult):
        low_dtype = replayed.low_dtype and str(replayed.low_dtype).removeprefix("torch.")
        return {"contract": load_contract(), "low_dtype": low_dtype}
    site, block = replayed.site, None
    dtypes = dict.fromkeys(
        (DTYPES[site.precision], torch.float32, *(t.dtype for t in replayed.call.inputs.values() if site.product))
    )
    formats = {f"{op} {dtype}": found for op in OPS for dtype in dtypes if (found := replayed.formats(op, dtype))}
    if not site.op:
        block = {"name": site.where, "function": getattr(site.block.function, "__name__", None)}
        block |= {"weights": list(site.block.weights), "arguments": site.arguments, "tables": site.tables}
    return {"contract": load_contract(), "formats": formats, "block": block}


def _instructions(capsule: Capsule, given: Tensors) -> dict[str, str]:
    """The README and, if the capsule can stand alone, the script."""
    origin, replayed, files, why_not = capsule.origin, capsule.replayed, {}, ""
    site = replayed.site
    try:
        if isinstance(replayed, TorchReplayResult) and replayed.has_non_smooth_ops:
            why_not = "rounding decides which way a non-smooth op in it falls, and a fair verdict must try each way"
        elif isinstance(site, TorchSite) and site.module in QUANTIZED_OPS:
            why_not = "its call is made by torchao"
        elif isinstance(site, TorchSite):
            files = capsule_script.script_for_torch(site.module == ATTENTION)
        elif origin.cell and not site.op:
            why_not = "it compares a whole block's bits between batch layouts, which needs vktrain's KV cache"
        else:
            files = capsule_script.script_for_site(site)
    # The evidence outranks its script, and the installation may have changed under a long run.
    except Exception as error:
        why_not = f"its script could not be made (`{describe(error).splitlines()[0].replace('`', '')}`)"
    if isinstance(site, TorchSite):
        subject = "F.scaled_dot_product_attention" if site.module == ATTENTION else f"torch.nn.{site.module}"
        subject = f"torchao's {site.module}" if site.module in QUANTIZED_OPS else subject
        subject += f", under autocast to {site.autocast}" * bool(site.autocast)
    else:
        subject = (f"the op {site.op}" if site.op else "a whole block") + ", compiled" * site.compiled
        subject += "".join(f", {name}={value}" for name, value in site.constants.items())
    facts = {
        "failure": origin.message,
        "call": subject,
        "where": site.where + f", step {origin.step}" * bool(origin.step) + f", rank {origin.rank}",
        "requirement": f"the same bits in the batch layout {origin.cell} as for each sequence alone"
        * bool(origin.cell),
        "backward": "no gradient was recorded, so only the forward pass is judged"
        * (not replayed.call.output_gradients),
        "injected fault": f"{origin.fault}, on purpose, which is no fault of the chip" * bool(origin.fault),
        "ran on": ", ".join(f"{key} {origin.provenance[key]}" for key in _SHOWN if key in origin.provenance),
    }
    basis = capsule_script.STORED if isinstance(site, TorchSite) else capsule_script.RECOMPUTED
    return files | {capsule_script.README: capsule_script.readme(facts, given, capsule.notice, basis, why_not)}


def load_capsule(folder: Path) -> Capsule:
    if folder == _FORMAT.manifest(folder.parent):
        folder = folder.parent
    if not folder.exists():
        raise VktrainError(f"there is no capsule at {folder}.")
    stored_manifest = _FORMAT.read_manifest(folder)
    # The README and the script are the reader's to edit. vktrain never reads them.
    editable = {capsule_script.README, capsule_script.SCRIPT, capsule_script.JUDGE}
    stored_manifest.verify(stored_manifest.checksums.keys() - editable)
    values = stored_manifest.values
    groups: dict[str, Tensors] = {}
    try:
        is_of_torch = isinstance(subject := values.get("subject"), dict) and "module" in subject
        manifest = parse_as(_TorchCapsuleManifest, values) if is_of_torch else parse_as(_CapsuleManifest, values)
        stored = load_file(folder / TENSORS)
        for name, layout in manifest.tensors.items():
            group, _, member = name.rpartition("/")
            groups.setdefault(group, {})[member] = lay_out(stored[name], layout.strides, layout.offset)
    except (VktrainError, SafetensorError, KeyError, ValueError) as error:
        raise VktrainError(f"{folder} is damaged: {error}") from None
    observed, expected, control = (
        Results(groups.get(f"{side}/output", {}), groups.get(f"{side}/gradient", {}))
        for side in ("observed", "expected", "control")
    )
    inputs, output_gradients = groups.get("input", {}), groups.get("output_gradient", {})
    call = Call(inputs, manifest.differentiable, observed.outputs, output_gradients, observed.gradients)
    if isinstance(manifest.subject, TorchSite):
        call.sampled.update(sampled_slices(manifest.subject))
        return Capsule(manifest.origin, TorchReplayResult(manifest.subject, call, expected, control))
    return Capsule(manifest.origin, ReplayResult(manifest.subject, call, expected, control))


def sampled_slices(site: TorchSite) -> dict[str, tuple[slice, ...]]:
    return {name: tuple(slice(start, None, step) for start, step in dims) for name, dims in site.sampled.items()}


def synthetic_call(site: CallSite | TorchSite, call: Call) -> Call:
    """The call with random inputs of the same shapes and strides, and of the same scale to a power of two."""
    generator = torch.Generator().manual_seed(0)

    def random(name: str, real: Tensor) -> Tensor:
        if isinstance(site, CallSite) and name in site.tables:
            values = model_spec(site.model).reference_tables(len(real))[name]
        elif "mask" in name or real.dtype == torch.bool or (isinstance(site, CallSite) and name == "ends"):
            values = real
        elif isinstance(site, CallSite) and name == ROUTING:
            scores = torch.rand(*real.shape[:-1], site.model.experts, generator=generator)
            values = scores.topk(real.shape[-1]).indices
        elif (site.op if isinstance(site, CallSite) else site.module) == "scaled_matmul":
            # A power of two is a scale in every recipe.
            typical = real.double().nan_to_num(1, 1, 1).abs().mean().log2().round().exp2()
            values = (torch.randn(real.shape, generator=generator) * typical).clamp(-largest(real), largest(real))
            values = typical.expand(real.shape) if "scales" in name else values
        elif real.is_floating_point():
            scale = real.double().nan_to_num(0, 0, 0).square().mean().sqrt().log2().round().exp2()
            values = torch.randn(real.shape, generator=generator) * scale
        else:
            count = site.model.vocab_size if isinstance(site, CallSite) else int(real.max()) + 1
            values = torch.randint(count, real.shape, generator=generator)
        return lay_out(values.to(real.dtype), real.stride(), int(real.storage_offset()))

    inputs, gradients = (
        {name: random(name, t) for name, t in group.items()} for group in (call.inputs, call.output_gradients)
    )
    return Call(inputs, call.differentiable, output_gradients=gradients, sampled=call.sampled)
