"""The two public tensor classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.tensor.quantized import QuantizedTensor, straight_through


class Float8Tensor(QuantizedTensor):
    """A tensor of FP8 elements under fp32 scales: one per tensor, row, 1x128 or 128x128 block.

    `to_float8` makes one. Like an `MXTensor`, it reports the shape and dtype of the values that it
    stands for, and only `copy_` can write to it.

    Example:
        >>> import torch, mxtensor as mx
        >>> t = mx.to_float8(torch.ones(4, 64))
        >>> t.dtype, t.qdata.dtype
        (torch.float32, torch.float8_e4m3fn)
    """


class MXTensor(QuantizedTensor):
    """A tensor of narrow elements in short blocks along one axis, each under a one-byte scale.

    `to_mx` makes one. It reports the shape and dtype of the values that it stands for. An op on it
    gives what that op gives on `dequantize()`, or raises. Only `copy_` can write to it.

    Example:
        >>> import torch, mxtensor as mx
        >>> t = mx.to_mx(torch.ones(4, 64), "mxfp4")
        >>> t.format, t.axis, t.t().axis
        ('mxfp4', 1, 0)
        >>> t.sum()
        tensor(256.)
    """

    @property
    def tensor_scale(self) -> Tensor | None:
        """NVFP4's fp32 scale over the whole tensor; None in the other formats.

        It is 0-D, unless the tensor was loaded from parts with a scale each, such as experts. Then
        it has the tensor's shape, with size 1 along `axis`.
        """
        scale = self._tensor_scale
        if scale is None:
            return None
        return scale.view(()) if scale.shape[0] == 1 else self._in_logical_order(scale)

    def fold(self) -> Float8Tensor:
        """Move the block scales into the elements' exponents, leaving one scale per row.

        This is an approximation, which lets a GPU without MX instructions run a row-scaled FP8
        GEMM. Elements within a factor of 2^13 of their row's amax keep their values exactly.

        Returns:
            A `Float8Tensor` of the same shape and dtype. Gradients pass straight through.

        Example:
            >>> import torch, mxtensor as mx
            >>> mx.to_mx(torch.ones(4, 96)).fold().block_scales().shape
            torch.Size([4, 1])
        """
        packed = self._packed
        scheme = packed.scheme.row_scaled()

        def compute() -> Tensor:
            folded = operators.cast_rows(operators.dequantize(packed, torch.float32), scheme)
            return wrap(folded, self.shape, self._order, self.dtype)

        return straight_through(self, compute)  # type: ignore[return-value]


def wrap(
    packed: Packed, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype
) -> QuantizedTensor:
    """Return a packed matrix as an `MXTensor` or a `Float8Tensor`, by its format.

    Args:
        packed: The matrix, whose columns are the dimension `order[-1]`.
        shape: The shape that the tensor reports.
        order: The dimensions of `shape` as they are stored.
        dtype: The dtype that the tensor reports, and dequantizes to.
    """
    cls = Float8Tensor if packed.scheme.format.is_float8 else MXTensor
    return cls(packed.tensors(), list(shape), dtype, packed.scheme.key, list(order))
