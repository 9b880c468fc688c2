"""Ops that copy or move a quantized tensor."""

import typing
import warnings
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.dispatch.tensor_ops.views import Op, stored_as
from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.cast.frozen_weight import cast_weight, storable
from mxtensor.quant_kernels.formats.layouts import as_matrix
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.table import E2M1, E4M3, FLOAT_DTYPES, PER_TENSOR
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.dequantized_view import DequantizedView
from mxtensor.tensor.lost_updates import warn_if_rounded_away
from mxtensor.tensor.quantized import QuantizedTensor, implements
from mxtensor.tensor.wrapper import WrapperTensor

aten = torch.ops.aten


def _keeps_shape_order(memory_format: torch.memory_format | None) -> bool:
    return memory_format in (None, torch.preserve_format, torch.contiguous_format)


@implements(aten.clone.default)
def _clone(
    func: Op, tensor: QuantizedTensor, memory_format: torch.memory_format | None = None
) -> Tensor | NotImplementedType:
    if not _keeps_shape_order(memory_format):
        return NotImplemented
    return _copy_of(tensor, tensor._packed.map(func), tensor.dtype)


def _copy_of(tensor: QuantizedTensor, packed: Packed, dtype: torch.dtype) -> Tensor:
    """A new tensor like `tensor` that owns `packed`. A packed weight stays one."""
    twin = wrap(packed, tensor.shape, tensor._order, dtype)
    twin._writes.scale_mode = tensor._writes.scale_mode
    return twin


@implements(aten._to_copy.default)
def _to(func: Op, tensor: QuantizedTensor, **options: Any) -> Tensor | NotImplementedType:
    """`Tensor.to`, which stays quantized unless the new dtype or layout needs real values."""
    dtype = options.pop("dtype", None) or tensor.dtype
    memory_format = options.pop("memory_format", None)
    if not (_keeps_shape_order(memory_format) and _dequantizes_alike(tensor, dtype)):
        return NotImplemented
    return _copy_of(tensor, tensor._packed.map(lambda part: func(part, **options)), dtype)


def _dequantizes_alike(tensor: QuantizedTensor, dtype: torch.dtype) -> bool:
    """Whether dequantizing straight to `dtype` equals dequantizing and then converting."""
    if dtype == tensor.dtype:
        return True
    exact_now = tensor.dtype == torch.bfloat16 and tensor._packed.scheme.format.scale == "e8m0"
    # A packed model stays packed in any dtype.
    is_packed_weight = tensor._writes.scale_mode is not None
    return dtype in FLOAT_DTYPES and (exact_now or tensor.dtype.itemsize >= 4 or is_packed_weight)


@implements(aten._pin_memory.default)
def _pin(func: Op, tensor: QuantizedTensor, *args: Any) -> Tensor:
    packed = tensor._packed.map(lambda part: func(part, *args))
    return wrap(packed, tensor.shape, tensor._order, tensor.dtype)


@implements(aten.is_pinned.default)
def _is_pinned(func: Op, tensor: QuantizedTensor, *args: Any) -> bool:
    return all(func(part, *args) for part in tensor._packed.tensors())


@implements(aten.record_stream.default)
def _record_stream(func: Op, tensor: QuantizedTensor, stream: torch.Stream) -> None:
    for part in tensor._packed.tensors():
        func(part, stream)


@implements(aten.copy_.default)
def _copy(
    func: Op, target: Tensor, source: Tensor, non_blocking: bool = False
) -> Tensor | NotImplementedType:
    """`copy_`: a source in the target's format and blocks keeps its bytes; any other is cast."""
    if not isinstance(target, WrapperTensor):
        return NotImplemented
    if not isinstance(source, Tensor):
        source = torch.tensor(source)
    if not isinstance(target, QuantizedTensor) or target._copied_at is not None:
        whole = _whole_behind(func, target)
        func(whole, source.expand(target.shape).reshape(whole.shape), non_blocking)
        return _taken_again(target, whole)
    old = target._packed
    if isinstance(source, QuantizedTensor) and _same_blocks(source, target):
        new = stored_as(source, target._order).with_layout(old.scheme)
    else:
        values = source._dequantize(source.dtype) if isinstance(source, WrapperTensor) else source
        values = values.to(target.device, target.dtype, non_blocking).expand(target.shape)
        matrix = as_matrix(values, target._order)
        if scale_mode := target._writes.scale_mode:
            _warn_if_rounded_twice(source, target)
            new = cast_weight(matrix, old.scheme, scale_mode)
        else:
            new = operators.cast_rows(matrix, old.scheme)
        new = _unless_unchanged(old, new, matrix)
    return _overwrite(target, new, non_blocking=non_blocking)


def _warn_if_rounded_twice(source: Tensor, weight: QuantizedTensor) -> None:
    if isinstance(source, QuantizedTensor):
        warnings.warn(
            f"a tensor in {source._packed.scheme.label} is rounded again, to fit a weight that is "
            f"packed in {weight._packed.scheme.label}; mxtensor.load keeps a checkpoint's formats",
            stacklevel=1,
        )


def _unless_unchanged(old: Packed, new: Packed, matrix: Tensor) -> Packed:
    """`new`, or `old` if that already dequantizes to `matrix`.

    Quantizing again can move an fp32 scale, and DDP writes each buffer's values back on every step.
    """
    unchanged = (operators.dequantize(old, matrix.dtype) == matrix).all()
    parts = zip(old.tensors(), new.tensors(), strict=True)
    codes, scales, *tensor_scale = (torch.where(unchanged, kept, cast) for kept, cast in parts)
    return new._replace(codes=codes, scales=scales, tensor_scale=next(iter(tensor_scale), None))


@implements(torch.ops.c10d.broadcast_.default)
def _broadcast(func: Op, targets: list[WrapperTensor], *args: Any, **kwargs: Any) -> Any:
    """`dist.broadcast`, which sends the codes and scales. Every rank must hold the same format."""
    (target,) = targets
    whole = _whole_behind(func, target)
    for part in whole._packed.tensors():
        _, boxed = func([part], *args, **kwargs)
        # The caller can wait for only one transfer. NCCL gives none for a blocking call.
        if (work := torch.distributed.Work.unbox(boxed)) is not None:
            work.wait()
    whole._writes.add_write(whole._codes)
    return [target if target is whole else _taken_again(target, whole)], boxed


def _whole_behind(func: Op, target: WrapperTensor) -> QuantizedTensor:
    """The tensor that takes a write to `target`: itself, or the one that it reshapes."""
    whole = target._write_target
    if not isinstance(whole, QuantizedTensor):
        target._refuse_write(str(func))
    return whole


def _taken_again(view: WrapperTensor, whole: QuantizedTensor) -> Tensor:
    """Give a reshaped view the data that was just written through it."""
    if isinstance(view, QuantizedTensor):
        fresh = typing.cast(QuantizedTensor, whole.view(view.shape))
        view._codes, view._scales = fresh._codes, fresh._scales
        view._tensor_scale = fresh._tensor_scale
    elif isinstance(view, DequantizedView):
        view._held = whole._dequantize(view.dtype).view(view.shape)
    view._copied_at = whole._writes.value
    return view


# Not every in-place op: `trunc_normal_`, for one, would give nonsense if each of its steps rounded.
_UPDATES = (
    *(aten.add_, aten.sub_, aten.mul_, aten.div_, aten.neg_, aten.lerp_),
    *(aten.addcmul_, aten.addcdiv_, aten.clamp_, aten.clamp_min_, aten.clamp_max_),
    *(aten.zero_, aten.fill_, aten.masked_fill_, aten.normal_, aten.uniform_),
)
# After these, the old tensor scale says nothing about the values.
_RESCALING = (aten.mul_, aten.div_, aten.zero_, aten.fill_, aten.normal_, aten.uniform_)


@implements(*(getattr(op, overload) for op in _UPDATES for overload in op.overloads()))
def _update(func: Op, target: Tensor, *args: Any, **kwargs: Any) -> Tensor | NotImplementedType:
    """An in-place op, such as the `add_` that merges an adapter: dequantize, run, quantize again.

    Only a packed layer's weight takes them.
    """
    if not isinstance(target, QuantizedTensor):
        return NotImplemented
    old = target._packed
    mode = target._writes.scale_mode
    if mode is None or target._copied_at is not None:
        target._refuse_write(str(func))
    values = target._dequantize(torch.float32)
    if func.overloadpacket is aten.lerp_:
        # It doesn't promote its operands.
        args = private_api.tree_map_only(Tensor, Tensor.float, args)
    matrix = as_matrix(func(values, *args, **kwargs), target._order)
    if func.overloadpacket in _RESCALING:
        new = cast_weight(matrix, old.scheme, mode)
    else:
        new = _cast_under_old_scale(matrix, old, mode)
    before, after = (operators.dequantize(packed, torch.float32) for packed in (old, new))
    warn_if_rounded_away(before, matrix, after, target.format)
    return _overwrite(target, new, non_blocking=False)


def _cast_under_old_scale(matrix: Tensor, old: Packed, mode: str) -> Packed:
    """Cast under the old tensor scale, or a larger one, so unchanged values keep their bytes."""
    if old.tensor_scale is None:
        is_per_tensor = old.scheme.block == PER_TENSOR
        amax = old.scales[0, 0] * old.scheme.format.element.max if is_per_tensor else None
        return cast_weight(matrix, old.scheme, mode, amax)
    largest = E2M1.max * E4M3.max
    if not old.has_row_tensor_scales:
        return cast_weight(matrix, old.scheme, mode, old.tensor_scale[0, 0] * largest)
    # In units of each row's tensor scale, one cast serves all rows.
    relative = matrix / old.tensor_scale
    new = cast_weight(relative, old.scheme, mode, matrix.new_full((), largest))
    return storable(new._replace(tensor_scale=old.tensor_scale * new.tensors()[2]))


def _overwrite(target: QuantizedTensor, new: Packed, *, non_blocking: bool) -> Tensor:
    """Write `new` into the target's storage, and mark the views that copied it as stale."""
    for part, value in zip(target._packed.tensors(), new.tensors(), strict=True):
        part.copy_(value, non_blocking)
    target._writes.add_write(target._codes)
    return target


def _same_blocks(source: QuantizedTensor, target: QuantizedTensor) -> bool:
    """Whether the source's codes and scales are valid for the target as they are."""
    if (source.shape, source.axis, source.format) != (target.shape, target.axis, target.format):
        return False
    if source._packed.has_row_tensor_scales and not target._packed.has_row_tensor_scales:
        return False
    have, need = source._packed.scheme.block, target._packed.scheme.block
    if need[0] > 1:
        return have == need and source._order == target._order
    # Square blocks hold their scale in every row, so they are valid row blocks too.
    return have == need or (have[0] > 1 and have[1] == need[1])
