"""To and from torchao's quantized tensors, without rounding again. Imports torchao when called."""

import math
from typing import Any

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats import layouts
from mxtensor.quant_kernels.formats.layouts import as_matrix
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import make_scheme
from mxtensor.quant_kernels.formats.table import (
    FLOAT8_FORMATS,
    FORMATS,
    PER_ROW,
    PER_TENSOR,
    find_format,
)
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.quantized import QuantizedTensor, axis_last

_TORCHAO_ELEMENTS: dict[str, torch.dtype | str] = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def to_torchao(tensor: QuantizedTensor) -> Tensor:
    """Copy a quantized tensor into torchao's class for its format, without rounding again.

    Args:
        tensor: An `MXTensor` or `Float8Tensor` that holds whole blocks. An `MXTensor` must be a
            matrix, or have its blocks along the last dimension.

    Returns:
        torchao's `MXTensor`, `NVFP4Tensor` or `Float8Tensor`, of the same shape and dtype.

    Raises:
        TypeError: If `tensor` is not quantized.
        ValueError: If torchao can't hold its format, shape or axis, or its rows' tensor scales.

    Example:
        >>> import torch, mxtensor as mx
        >>> type(mx.to_torchao(mx.to_mx(torch.ones(4, 64), "nvfp4"))).__name__
        'NVFP4Tensor'
    """
    if not isinstance(tensor, QuantizedTensor):
        raise TypeError(f"expected an MXTensor or Float8Tensor, got {type(tensor).__name__}")
    packed = tensor._packed
    format, block_width = packed.scheme.format, packed.scheme.block[1]
    if block_width and packed.length % block_width:
        raise ValueError(
            f"torchao needs whole blocks, but {packed.length} is no multiple of {block_width}"
        )
    if packed.has_row_tensor_scales:
        raise ValueError("torchao has no tensor scale for each row; pass it the dequantize()")
    mx_class, nvfp4_class, float8_class = _torchao_classes()
    if format.is_float8:
        return _export_float8(tensor, float8_class)
    if format.name not in (*_TORCHAO_ELEMENTS, "nvfp4"):
        raise ValueError(f"torchao has no {format.name}; pass it the tensor's dequantize()")
    if (tensor.ndim, tensor.axis) == (2, 0):
        if format.element.bits == 4 and packed.rows == 1:
            raise ValueError("torchao would misread a single FP4 column; pass its transpose")
        return to_torchao(tensor.t()).t()  # type: ignore[arg-type]
    if tensor.axis != tensor.ndim - 1 or (format.name == "nvfp4" and tensor.ndim == 1):
        raise ValueError(
            f"torchao can't hold a {tensor.ndim}-D {format.name} tensor blocked along axis "
            f"{tensor.axis}; make it a matrix, or move the axis last"
        )
    codes = tensor._in_logical_order(packed.element_codes())
    data = layouts.pack_bits(codes, 4) if format.element.bits == 4 else _contiguous_copy(codes)
    data = data.view(format.element.dtype or torch.uint8) if format.element.is_fp8 else data
    scales = tensor.block_scales()
    if packed.tensor_scale is not None:
        tensor_scale = packed.tensor_scale.view(()).clone()
        return nvfp4_class(data, scales, block_width, tensor.dtype, tensor_scale)
    from torchao.quantization.quantize_.common import KernelPreference

    element = _TORCHAO_ELEMENTS[format.name]
    # The last two say that activations aren't quantized, and that the scales aren't swizzled.
    return mx_class(
        data, scales, element, block_width, tensor.dtype, KernelPreference.EMULATED, None, False
    )


def from_torchao(tensor: Any) -> QuantizedTensor:
    """Copy one of torchao's quantized tensors, without rounding again.

    Only the values come over, not torchao's settings for quantizing activations.

    Args:
        tensor: torchao's `MXTensor`, `NVFP4Tensor` or `Float8Tensor`.

    Returns:
        An `MXTensor` or `Float8Tensor` of the same shape and dtype.

    Raises:
        TypeError: If `tensor` is of another class.
        ValueError: If no format here has its blocks.

    Example:
        >>> import torch, mxtensor as mx
        >>> theirs = mx.to_torchao(mx.to_mx(torch.ones(4, 64), "mxfp4"))
        >>> mx.from_torchao(theirs).format
        'mxfp4'
    """
    mx_class, nvfp4_class, float8_class = _torchao_classes()
    if isinstance(tensor, float8_class):
        return _import_float8(tensor)
    if not isinstance(tensor, (mx_class, nvfp4_class)):
        raise TypeError(
            f"expected torchao's MXTensor, NVFP4Tensor or Float8Tensor, got {type(tensor)}"
        )
    data, scales = tensor.qdata, tensor.scale.view(torch.uint8)
    tensor_scale = None
    if isinstance(tensor, nvfp4_class):
        format, outer = FORMATS["nvfp4"], tensor.per_tensor_scale
        tensor_scale = data.new_ones(1, 1, dtype=torch.float32)
        if outer is not None:
            tensor_scale = tensor_scale * outer.float().reshape(-1, 1)
    else:
        names = {element: name for name, element in _TORCHAO_ELEMENTS.items()}
        format = FORMATS[names[tensor.elem_dtype]]
    block_width = format.blocks[0][1]
    if tensor.block_size != block_width:
        raise ValueError(f"{format.name} has blocks of {block_width}, not {tensor.block_size}")

    # torchao shows a transpose only in its strides.
    transposed = data.ndim > 1 and (data.stride(-2) < data.stride(-1) or tensor.shape[-1] == 1)
    data, scales = (data.mT, scales.mT) if transposed else (data, scales)
    codes = as_matrix(data.view(torch.uint8), range(data.ndim))
    codes = layouts.pack_bits(codes, 6) if format.element.bits == 6 else codes
    order = axis_last(data.ndim, data.ndim - 2 if transposed else data.ndim - 1)
    rows, length = len(codes), tensor.shape[order[-1]]
    if tensor_scale is not None and len(tensor_scale) > 1:
        # Each expert's scale goes to its rows.
        tensor_scale = tensor_scale.repeat_interleave(rows // len(tensor_scale), 0)
    if tensor.is_swizzled_scales:
        scales = layouts.unswizzle(scales.flatten(), rows, length // block_width)
    scheme = make_scheme(format, (1, block_width), format.scale_modes[0], swizzled=True)
    packed = Packed.assemble(
        codes, scales.reshape(rows, length // block_width), tensor_scale, scheme, length
    )
    return wrap(packed.map(_contiguous_copy), tensor.shape, order, tensor.dtype)


def _export_float8(tensor: QuantizedTensor, float8_class: Any) -> Tensor:
    """A `Float8Tensor` as torchao's, which gives a block's size in every dimension."""
    packed = tensor._packed
    height, block_width = packed.scheme.block
    scales = tensor.block_scales()
    block_size = [1] * tensor.ndim
    block_size[tensor.axis] = block_width or packed.length
    if packed.scheme.block == PER_TENSOR:
        block_size = list(tensor.shape)
    elif height > 1 and tensor.ndim == 2 and packed.rows % height == 0:
        # We repeat a square's scale for each of its rows, and torchao stores it once.
        block_size = [height, block_width]
        scales = _contiguous_copy(packed.scales[::height].permute(tensor._order))
    data = _contiguous_copy(tensor._in_logical_order(packed.element_codes())).view(
        tensor.qdata.dtype
    )
    exported: Tensor = float8_class(data, scales, block_size, dtype=tensor.dtype)
    return exported


def _import_float8(tensor: Any) -> QuantizedTensor:
    """torchao's `Float8Tensor` as ours. The shape of its scales tells the block and the axis."""
    format, shape = find_format(tensor.qdata.dtype, FLOAT8_FORMATS), tensor.shape
    scales = tensor.scale.float()
    axis, block = len(shape) - 1, PER_TENSOR
    if scales.numel() > 1:
        spans = [size // count for size, count in zip(shape, scales.shape, strict=True)]
        wide = [dim for dim, span in enumerate(spans) if span > 1]
        if not wide:
            # One scale per element is one per row, along a dimension of size 1.
            single = [dim for dim, size in enumerate(shape) if size == 1]
            wide = [single[-1] if single else axis]
        axis = wide[-1]
        if len(wide) == 1 and spans[axis] in (128, shape[axis]):
            block = PER_ROW if spans[axis] == shape[axis] else (1, 128)
        elif spans[-2:] == [128, 128] and math.prod(spans) == 128 * 128:
            block, scales = (128, 128), scales.repeat_interleave(128, -2)
        else:
            raise ValueError(
                f"can't hold Float8 blocks of {spans}; the choices are per tensor, per row, "
                "1x128 and 128x128"
            )
    order = axis_last(len(shape), axis)
    scales = scales.view(1, 1) if block == PER_TENSOR else as_matrix(scales, order)
    codes = as_matrix(tensor.qdata.view(torch.uint8), order)
    scheme = make_scheme(format, block, format.scale_modes[0])
    packed = Packed.assemble(codes, scales, None, scheme, shape[axis])
    return wrap(packed.map(_contiguous_copy), shape, order, tensor.dtype)


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _torchao_classes() -> tuple[Any, Any, Any]:
    """torchao's `MXTensor`, `NVFP4Tensor` and `Float8Tensor`."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization import Float8Tensor

    return MXTensor, NVFP4Tensor, Float8Tensor
