"""`to_mx` and `to_float8`: the casts from a plain tensor to a quantized one."""

from typing import cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from mxtensor import private_api
from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.formats.layouts import as_matrix
from mxtensor.quant_kernels.formats.scheme import Scheme, checked_scheme
from mxtensor.quant_kernels.formats.table import (
    FLOAT8_FORMATS,
    FLOAT_DTYPES,
    MX_FORMATS,
    Block,
    find_format,
)
from mxtensor.tensor.classes import Float8Tensor, MXTensor, wrap
from mxtensor.tensor.quantized import QuantizedTensor, axis_last, straight_through


@torch.compiler.allow_in_graph
def to_mx(
    x: Tensor,
    format: str | torch.dtype = "mxfp8",
    *,
    axis: int = -1,
    scale_mode: str = "rceil",
    swizzle: bool = True,
    block: tuple[int, int] | None = None,
    rounding: str = "nearest",
) -> MXTensor:
    """Quantize a tensor to a microscaling format, in blocks along one axis.

    Args:
        x: A floating-point tensor with at least one dimension, of any shape and strides.
        format: "mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8" or "nvfp4"; or
            the dtype of the elements.
        axis: The dimension that blocks lie along. For a matmul, that is the contracted one.
        scale_mode: How a block's amax becomes a power of two: "rceil", "floor", "ceil" or "even".
            In NVFP4 the default stands for "exact", and the only other mode is "four_or_six".
        swizzle: Whether to store the scales as cuBLAS reads them. No result depends on it.
        block: `(32, 32)`, or `(16, 16)` for NVFP4, shares each scale across a square, so that the
            transpose has the same values. By default a block is part of one row.
        rounding: "nearest" or "stochastic".

    Returns:
        An `MXTensor` with the shape and dtype of `x`. Gradients pass straight through.

    Raises:
        TypeError: If `x` is not a dense floating-point tensor, or is under `torch.func` or
            forward-mode AD, or `axis` is not an int.
        ValueError: If `x` has no such axis, or an option is unknown or does not suit the format.

    Example:
        >>> import torch, mxtensor as mx
        >>> t = mx.to_mx(torch.tensor([0.7, 2.2, 12.0]), "mxfp4")
        >>> t.block_scales().float(), t.dequantize()
        (tensor([2.]), tensor([ 1.,  2., 12.]))
    """
    mx_format = find_format(format, MX_FORMATS)
    mode = None if scale_mode == "rceil" else scale_mode
    scheme = checked_scheme(mx_format, block, mode, rounding, swizzled=bool(swizzle))
    return cast(MXTensor, _quantize(x, scheme, axis))


@torch.compiler.allow_in_graph
def to_float8(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    granularity: Block = "tensor",
    axis: int = -1,
    rounding: str = "nearest",
) -> Float8Tensor:
    """Quantize a tensor to FP8 elements under fp32 scales.

    Args:
        x: A floating-point tensor with at least one dimension, of any shape and strides.
        dtype: The elements' dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        granularity: What one scale covers: "tensor", "row", `(1, 128)` or `(128, 128)`.
        axis: The dimension that rows and blocks lie along.
        rounding: "nearest" or "stochastic".

    Returns:
        A `Float8Tensor` with the shape and dtype of `x`. Gradients pass straight through.

    Raises:
        TypeError: If `x` is not a dense floating-point tensor, or is under `torch.func` or
            forward-mode AD, or `axis` is not an int.
        ValueError: If `x` has no such axis, or an option is unknown.

    Example:
        >>> import torch, mxtensor as mx
        >>> x = torch.tensor([[448.0, 1.0], [896.0, 3.0]])
        >>> mx.to_float8(x, granularity="row").block_scales().tolist()
        [[1.0], [2.0]]
    """
    scheme = checked_scheme(find_format(dtype, FLOAT8_FORMATS), granularity, None, rounding)
    return cast(Float8Tensor, _quantize(x, scheme, axis))


def _quantize(x: Tensor, scheme: Scheme, axis: int) -> Tensor:
    _check_input(x, axis)
    values = x.dequantize() if isinstance(x, QuantizedTensor) else x
    order = axis_last(x.ndim, axis % x.ndim)

    def compute() -> Tensor:
        packed = operators.cast_rows(as_matrix(values, order), scheme)
        return wrap(packed, x.shape, order, x.dtype)

    return straight_through(values, compute)


def _check_input(x: Tensor, axis: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor to quantize, got {type(x).__name__}")
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"can't quantize {x.dtype}; convert to one of {FLOAT_DTYPES}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError("can't quantize a sparse or nested tensor; make it dense first")
    if private_api.is_torch_func_tensor(x) or unpack_dual(x).tangent is not None:
        raise TypeError("can't quantize under torch.func or forward-mode AD; use backward()")
    if x.ndim == 0:
        raise ValueError("can't quantize a 0-D tensor: blocks need an axis; reshape(1) gives one")
    if not isinstance(axis, int) or isinstance(axis, bool):
        raise TypeError(f"axis must be an int, got {axis!r}")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"axis {axis} is out of range for a {x.ndim}-D tensor; "
            f"choose from {-x.ndim} to {x.ndim - 1}"
        )
