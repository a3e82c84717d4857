"""Every use of torchao by the shadow, as it is in 0.18. It is imported only by the model, or to replay a capsule.

A quantized linear of torchao is an `autograd.Function` that hands `torch.mm` two tensors of a subclass, each with its
8-bit values and its scales. Here they are put into the form of `vktrain.backend.quantization`.
"""

import importlib
import sys
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from vktrain.backend.formats import DTYPES
from vktrain.backend.quantization import MX_BLOCK, QUANTIZED_DTYPES

# For the module of each class of linears: that class, and its autograd function.
_LINEARS = {
    "torchao.float8.float8_linear": ("Float8Linear", "matmul_with_hp_or_float8_args"),
    "torchao.prototype.moe_training.mxfp8_linear": ("MXFP8Linear", "mx_mm"),
}
# The fields of a `Float8LinearConfig` for each product: the casts of its operands, and its matmul.
_CONFIGS = {
    "out": ("input", "weight", "output"),
    "dx": ("grad_output", "weight_for_grad_input", "grad_input"),
    "dweight": ("grad_output_for_grad_weight", "input_for_grad_weight", "grad_weight"),
}


@dataclass(frozen=True)
class TorchaoOp:
    """One of the ops `quantize` and `scaled_matmul`, as torchao was told to compute it."""

    op: str
    product: str
    #: For `quantize`, the tensor that it was given and the format. None for one that vktrain has no recipe for.
    operand: str | None = None
    numbers: str | None = None
    scaling: str | None = None
    #: For `scaled_matmul`, the dtype of its result.
    dtype: str = "fp32"
    emulate: bool = False
    use_fast_accum: bool = False
    pad_inner_dim: bool = False

    def __call__(self, **inputs: Tensor) -> dict[str, Tensor]:
        """Has torchao make the call."""
        if self.op == "quantize":
            values, scales = values_and_scales(self._quantize(inputs["x"]))
            return {"out": values, "scales": scales}
        a, b = (self._operand(inputs[name], inputs[f"{name}_scales"], name) for name in "ab")
        return {"out": torch.mm(a, b.t())}

    def _quantize(self, x: Tensor) -> Tensor:
        dtype, scaling = QUANTIZED_DTYPES[str(self.numbers)], str(self.scaling)
        if scaling != "mx":
            is_by_row, granularities = scaling.startswith("row"), _torchao("float8.config").ScalingGranularity
            return _torchao("float8.float8_scaling_utils").hp_tensor_to_float8_dynamic(
                *(x, dtype, None),
                scaling_granularity=granularities.AXISWISE if is_by_row else granularities.TENSORWISE,
                axiswise_dim=-1 if is_by_row else None,
                round_scales_to_power_of_2=scaling.endswith("pow2"),
            )
        mx = _torchao("prototype.moe_training.mxfp8_linear")
        mode, kernels = mx.ScaleCalculationMode.RCEIL, self._mx_kernels()
        if self.product == "dweight" or (self.product, self.operand) == ("dx", "weight"):
            choice = mx.MXFP8Dim1CastKernelChoice.CUDA
            return mx._to_mxfp8_dim1_kernel_wrapper(x.T.contiguous(), MX_BLOCK, dtype, x.dtype, kernels, choice, mode)
        choice = mx.MXFP8Dim0CastKernelChoice.TRITON
        return mx.MXTensor.to_mx(x.contiguous(), dtype, MX_BLOCK, mode, kernels, mxfp8_dim0_cast_kernel_choice=choice)

    def _operand(self, values: Tensor, scales: Tensor, name: str) -> Tensor:
        if self.scaling == "mx":
            parts = values.contiguous(), scales.to(torch.float8_e8m0fnu).contiguous(), values.dtype, MX_BLOCK
            kind = _torchao("prototype.mx_formats.mx_tensor").MXTensor
            return kind(*parts, DTYPES[self.dtype], self._mx_kernels(), None, False)
        ao = _torchao("float8.float8_training_tensor")
        config = ao.LinearMMConfig(ao.ScaledMMConfig(self.emulate, self.use_fast_accum, False, self.pad_inner_dim))
        role = ao.GemmInputRole.INPUT if name == "a" else ao.GemmInputRole.WEIGHT
        factors, axis = (1 / scales, -1) if self.scaling == "row" else (1 / scales.view(()), None)
        factors = factors.expand(len(values), 1).contiguous() if axis else factors
        return ao.Float8TrainingTensor(values, factors, DTYPES[self.dtype], config, role, axis)

    def _mx_kernels(self) -> Any:
        preferences = _torchao("quantization.quantize_.common.kernel_preference").KernelPreference
        return preferences.EMULATED if self.emulate else preferences.AUTO


class TorchaoCall(nn.Module):
    """A `TorchaoOp` as a module, whose attributes are its fields. So a capsule holds it as it holds any module."""

    @property
    def op_itself(self) -> TorchaoOp:
        return TorchaoOp(**{field.name: vars(self)[field.name] for field in fields(TorchaoOp)})

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self.op_itself(**inputs)


def linear_class(module: nn.Module) -> type | None:
    """The class of torchao's quantized linears that the module belongs to, if any."""
    return next((c for c in type(module).__mro__ if c.__name__ in _LINEARS.get(c.__module__, ())[:1]), None)


def autograd_functions() -> list[type]:
    """The functions behind the quantized linears that this process has imported."""
    found = (getattr(sys.modules.get(module), function, None) for module, (_, function) in _LINEARS.items())
    return [function for function in found if function]


def weight_by_rows(linear: nn.Module, given: Tensor) -> Tensor:
    """The weight that the linear's function was given, with a row for each output."""
    return given if _is_mx(linear) else given.T


def ops_of(linear: Any, product: str, operands: tuple[str, str], dtype: str) -> tuple[TorchaoOp, ...]:
    """What the linear's settings prescribe for a product: the quantizers of its operands, and the matmul."""
    if _is_mx(linear):
        emulate = linear.kernel_preference.name == "EMULATED"
        scaling = "mx" if linear.scale_calculation_mode.name == "RCEIL" else None
        quantizers = [TorchaoOp("quantize", product, name, "e4m3", scaling, emulate=emulate) for name in operands]
        return *quantizers, TorchaoOp("scaled_matmul", product, scaling="mx", dtype=dtype, emulate=emulate)
    config, (*casts, gemm) = linear.config, _CONFIGS[product]
    quantizers, suffix = [], "_pow2" * config.round_scales_to_power_of_2
    for name, cast in zip(operands, (getattr(config, f"cast_config_{key}") for key in casts), strict=True):
        scaling = {"TENSORWISE": "tensor", "AXISWISE": "row"}[cast.scaling_granularity.name]
        quantizers.append(TorchaoOp("quantize", product, name, numbers_of(cast.target_dtype), scaling + suffix))
    scaling = "row" if any(str(one.scaling).startswith("row") for one in quantizers) else "tensor"
    flags = config.emulate, getattr(config, f"gemm_config_{gemm}").use_fast_accum, config.pad_inner_dim
    return *quantizers, TorchaoOp("scaled_matmul", product, None, None, scaling, dtype, *flags)


def numbers_of(dtype: torch.dtype) -> str | None:
    """The name of an 8-bit format. None for those of ROCm's MI300, which have no recipe here."""
    return next((name for name, known in QUANTIZED_DTYPES.items() if known == dtype), None)


def is_torchaos(kind: type) -> bool:
    return kind.__module__.startswith("torchao.")


def is_quantized(tensor: object) -> bool:
    return type(tensor).__name__ in ("Float8TrainingTensor", "MXTensor")


def values_and_scales(matrix: Any, transposed: bool = False) -> tuple[Tensor, Tensor]:
    """The 8-bit values of a quantized matrix, or of its transpose, and the FP32 scales that they are multiplied by."""
    if type(matrix).__name__ == "MXTensor":
        if matrix.is_swizzled_scales:
            raise ValueError("its scales are swizzled")
        values, scales = (matrix.qdata.T, matrix.scale.t()) if transposed else (matrix.qdata, matrix.scale)
        return values, scales.float().reshape(len(values), -1)
    scales = 1 / torch.atleast_2d(matrix._scale)
    return (matrix._data.T, scales.T) if transposed else (matrix._data, scales)


def is_quantized_when_gathered(shard: Tensor) -> bool:
    return type(shard).__name__ == "WeightWithDynamicFloat8CastTensor"


def unwrapped(tensor: Any) -> Tensor:
    """The values that a weight stands for under FSDP2's float8 all-gather, be it a shard or gathered."""
    if is_quantized_when_gathered(tensor):
        return tensor._tensor
    if type(tensor).__name__ == "Float8TrainingTensor" and tensor._data.untyped_storage().size():
        return (tensor._data.float() / tensor._scale).to(tensor.dtype)
    return tensor


def _is_mx(linear: nn.Module) -> bool:
    return getattr(linear_class(linear), "__name__", None) == "MXFP8Linear"


def _torchao(module: str) -> Any:
    return importlib.import_module(f"torchao.{module}")
