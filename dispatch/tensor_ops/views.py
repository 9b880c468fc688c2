"""Ops that give the same elements another shape."""

import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any, Protocol

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats.layouts import as_matrix
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.table import PER_TENSOR, WHOLE
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.quantized import QuantizedTensor, axis_last, implements

aten = torch.ops.aten


class Op(Protocol):
    """An overload of an ATen op, such as `aten.mm.default`."""

    @property
    def overloadpacket(self) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def view_of(
    source: QuantizedTensor, packed: Packed, shape: Sequence[int], order: Sequence[int]
) -> QuantizedTensor:
    """A view of `source` with this data, shape and stored order of dimensions.

    If `packed` is a copy of the source's data, the view is read-only and knows when it is stale.
    """
    if packed.codes is source._codes and packed.scales is source._scales:
        view = wrap(packed.map(aten.alias.default), shape, order, source.dtype)
        view._copied_at = source._copied_at
        source._writes.add_aliases(source._codes, view._codes)
    else:
        view = wrap(packed, shape, order, source.dtype)
        view._copied_at = source._writes.value
    view._writes = source._writes
    return view


def row_numbers(tensor: QuantizedTensor) -> Tensor:
    """Each element's stored row, in the tensor's shape with size 1 along the axis."""
    # Made from the codes, so that it is a fake tensor whenever they are.
    ones = tensor._codes.new_ones((tensor._codes.shape[0], 1), dtype=torch.int64)
    return tensor._in_logical_order(ones.cumsum(0) - 1)


def gather_rows(tensor: QuantizedTensor, numbers: Tensor, order: Sequence[int]) -> Packed:
    """A copy of the stored rows that `numbers` names, listed with its dimensions in `order`."""
    index = as_matrix(numbers, order).flatten()
    return tensor._packed.pick_rows(index)


def stored_as(tensor: QuantizedTensor, order: Sequence[int]) -> Packed:
    """The tensor's data with its rows in another order; the blocked axis stays last."""

    def significant(dims: Sequence[int]) -> list[int]:
        return [dim for dim in dims if tensor.shape[dim] != 1]

    if tuple(order) == tensor._order or significant(order) == significant(tensor._order):
        return tensor._packed
    return gather_rows(tensor, row_numbers(tensor), order)


def result_shape(func: Op, tensor: Tensor, *args: Any, **kwargs: Any) -> torch.Size:
    """The shape that a view op gives. PyTorch works it out, and checks the arguments."""
    stand_in = torch.empty(tensor.shape, dtype=torch.uint8, device="meta")
    shape: torch.Size = func(stand_in, *args, **kwargs).shape
    return shape


@implements(aten.alias.default, aten.detach.default, aten.lift_fresh.default)
def _alias(func: Op, tensor: QuantizedTensor) -> Tensor:
    view = view_of(tensor, tensor._packed, tensor.shape, tensor._order)
    view._reshapes = tensor._reshapes
    return view


@implements(aten.as_strided.default)
def _as_strided(
    func: Op,
    tensor: QuantizedTensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor | NotImplementedType:
    """Only the view that changes nothing stays quantized. FSDP takes it of a gathered weight."""
    if (tuple(size), tuple(stride)) != (tensor.shape, tensor.stride()) or storage_offset:
        return NotImplemented
    return _alias(func, tensor)


@implements(aten.permute.default, aten.t.default, aten.transpose.int)
def _permute(func: Op, tensor: QuantizedTensor, *args: Any) -> Tensor:
    """A permutation moves no data: it only renumbers the dimensions in the stored order."""
    # A stand-in whose sizes are its dimensions' numbers shows where each one goes.
    dims = func(torch.empty(tuple(range(tensor.ndim)), device="meta"), *args).shape
    shape = [tensor.shape[dim] for dim in dims]
    order = [dims.index(dim) for dim in tensor._order]
    return view_of(tensor, tensor._packed, shape, order)


@implements(
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def _reshape(func: Op, tensor: QuantizedTensor, *args: Any) -> Tensor | NotImplementedType:
    """A reshape, which stays quantized if one of the new dimensions keeps the blocks whole."""
    shape = result_shape(func, tensor, *args)
    if shape == tensor.shape:
        return _alias(func, tensor)
    axis = _axis_after_reshape(tensor, shape)
    if axis is None:
        return NotImplemented
    packed = stored_as(tensor, axis_last(tensor.ndim, tensor.axis))
    order = axis_last(len(shape), axis)
    if shape[axis] != packed.length:
        packed = packed.rewrapped(math.prod(shape) // shape[axis], shape[axis])
    if func is aten._unsafe_view.default:
        # Its input is a temporary, so the result owns the data.
        return wrap(packed, shape, order, tensor.dtype)
    view = view_of(tensor, packed, shape, order)
    if view._copied_at is not None:
        view._reshapes = tensor._write_target
    return view


def _axis_after_reshape(tensor: QuantizedTensor, shape: Sequence[int]) -> int | None:
    """The dimension of `shape` along which the tensor's blocks stay whole, if there is one."""
    length = tensor.shape[tensor.axis]
    stride = math.prod(tensor.shape[tensor.axis + 1 :])
    block = tensor._packed.scheme.block
    block_size = 1 if block == PER_TENSOR else block[1]
    has_row_scales = block_size == WHOLE or tensor._packed.has_row_tensor_scales
    for axis in reversed(range(len(shape))):
        # The new axis must step through the elements as the old one did.
        if math.prod(shape[axis + 1 :]) != stride or (shape[axis] == 1 and length != 1):
            continue
        if shape[axis] == length and (tensor.numel() or (axis == 0 and tensor.axis == 0)):
            return axis
        # The innermost dimension may also change its length, from whole blocks to whole blocks.
        can_rewrap = stride == 1 and not has_row_scales and tensor.numel() > 0
        if can_rewrap and length % block_size == 0 and shape[axis] % block_size == 0:
            return axis
    return None
