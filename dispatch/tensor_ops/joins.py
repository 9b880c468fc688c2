"""`cat` and `stack`. Tensors of one format stay quantized if their scales can all be kept."""

from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from mxtensor.dispatch.tensor_ops.views import Op, stored_as
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.table import PER_TENSOR, WHOLE
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.quantized import QuantizedTensor, implements

aten = torch.ops.aten


@implements(aten.cat.default)
def _cat(func: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | NotImplementedType:
    """`cat`: off the blocked axis it joins rows, and along it whole blocks."""
    parts = [tensor for tensor in tensors if isinstance(tensor, QuantizedTensor)]
    if len(parts) < len(tensors) or len(set(map(_kind, parts))) > 1:
        return NotImplemented
    first = parts[0]
    shape = func([torch.empty(part.shape, device="meta") for part in parts], dim).shape
    dim %= first.ndim
    rows_keep_scales = dim != first.axis and any(p._packed.has_row_tensor_scales for p in parts)
    if not (rows_keep_scales or _share_outer_scale(parts)):
        return NotImplemented
    if dim != first.axis:
        # With `dim` stored outermost, each part's rows follow those of the part before.
        order = (dim, *(other for other in first._order if other != dim))
        joined = Packed.joined([stored_as(part, order) for part in parts], 0)
        return wrap(joined, shape, order, first.dtype)
    block_size = first._packed.scheme.block[1]
    if block_size == WHOLE or any(part.shape[dim] % block_size for part in parts[:-1]):
        return NotImplemented
    joined = Packed.joined([stored_as(part, first._order) for part in parts], 1)
    return wrap(joined, shape, first._order, first.dtype)


@implements(aten.stack.default)
def _stack(func: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # Only to let PyTorch check the arguments.
    func([torch.empty(tensor.shape, device="meta") for tensor in tensors], dim)
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _kind(tensor: QuantizedTensor) -> tuple[object, ...]:
    """What tensors must have in common to be joined without dequantizing."""
    block = tensor._packed.scheme.block
    return tensor.format, block[1], block == PER_TENSOR, tensor.ndim, tensor.axis, tensor.dtype


def _share_outer_scale(parts: Sequence[QuantizedTensor]) -> bool:
    """Whether the parts have the same scale over the whole tensor, or have none.

    Without a host sync, that is known only of views of one tensor.
    """
    if parts[0]._packed.scheme.outer_block != PER_TENSOR:
        return True
    source = parts[0]._writes
    return not source.has_row_tensor_scales and all(part._writes is source for part in parts)
