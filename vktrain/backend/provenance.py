"""The hardware, software and flags that a result came from."""

import os
import platform
from importlib import metadata

import vktrain
from vktrain.backend.base import Backend
from vktrain.backend.formats import DTYPES
from vktrain.backend.ops import OP_NAMES
from vktrain.backend.quantization import QUANTIZED_DTYPES

# Variables that choose kernels or precision. Those that name hosts, paths or credentials are left out.
_FLAG_PREFIXES = (
    "ATEN_",
    "CUBLAS_",
    "CUDA_LAUNCH",
    "DNNL_",
    "MKL_",
    "NVIDIA_TF32",
    "OMP_",
    "ONEDNN_",
    "TORCH_",
    "TORCHINDUCTOR_",
)
_PRIVATE_WORDS = ("KEY", "TOKEN", "SECRET", "PASS", "HOST", "ADDR", "/")


def provenance(backend: Backend) -> dict[str, str]:
    flags = {
        f"env.{name}": value
        for name, value in sorted(os.environ.items())
        if name.startswith(_FLAG_PREFIXES) and not any(word in name + value for word in _PRIVATE_WORDS)
    }
    facts = {
        "vktrain": vktrain.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        **{library: metadata.version(library) for library in ("torch", "numpy")},
        "backend": f"{backend.name} ({type(backend).__module__}.{type(backend).__qualname__})",
        **{f"formats.{op}": text for op, text in declared_formats(backend).items()},
        **backend.provenance(),
        **flags,
    }
    return {name: str(value) for name, value in facts.items()}


def declared_formats(backend: Backend) -> dict[str, str]:
    """The backend's number formats, by op and dtype. The control follows these, so a verdict needs them."""
    return {
        f"{op} in {precision}": f"{formats.operands} operands, {formats.result} result"
        + f", {formats.accumulator}" * bool(formats.accumulator)
        for op in OP_NAMES
        for precision, dtype in {"quantize": {}, "scaled_matmul": QUANTIZED_DTYPES}.get(op, DTYPES).items()
        if (formats := backend.formats(op, dtype))
    }
