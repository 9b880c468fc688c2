"""What `MXTensor` and `Float8Tensor` share: a `Packed` matrix behind an ordinary tensor's shape."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.cast.frozen_weight import cast_weight
from mxtensor.quant_kernels.formats.layouts import as_matrix
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import parse_scheme
from mxtensor.quant_kernels.formats.table import FLOAT_DTYPES, PER_TENSOR
from mxtensor.quant_kernels.runtime.operators import define_operator
from mxtensor.tensor.dequantized_view import DequantizedView
from mxtensor.tensor.lost_updates import warn_if_rounded_away
from mxtensor.tensor.wrapper import NO_POINTER, WrapperTensor, WriteCount, written_by

aten = torch.ops.aten

Handler = Callable[..., Any]
Q = TypeVar("Q", bound="QuantizedTensor")

_PARTS = ("_codes", "_scales", "_tensor_scale")
WHOLE_WRITES = (aten.copy_.default, torch.ops.c10d.broadcast_.default)
"""The writes whose handlers also take a reshaped view as their target, or any view as a source."""
_READ_ONLY = "read-only"
# These give views, though their schemas don't say so.
_UNDECLARED_VIEWS = (aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)


class QuantizedTensor(WrapperTensor):
    """A tensor subclass that stores a `Packed` matrix, and reports the shape of its values.

    `_order` lists the dimensions as they are stored. The last is the blocked axis, and the others,
    flattened, are the matrix's rows. So a permutation moves no data, and the strides that the
    tensor reports are always contiguous.
    """

    _ops: ClassVar[dict[Any, Handler]] = {}
    """The handler of each ATen op. `mxtensor.dispatch` fills it through `implements`."""
    _functions: ClassVar[dict[Any, Handler]] = {}
    """Like `_ops`, for the functions that decompose before `__torch_dispatch__` sees them."""
    _reduce: ClassVar[Callable[["QuantizedTensor"], tuple[Callable[..., Tensor], tuple[Any, ...]]]]
    """How to pickle a tensor. `storage.py` sets it, since it builds this class's subclasses."""
    _codes: Tensor
    _scales: Tensor
    _tensor_scale: Tensor | None
    _scheme_key: str
    _order: tuple[int, ...]

    def __new__(
        cls: type[Q], parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *_: Any
    ) -> Q:
        tensor = private_api.make_wrapper_subclass(cls, shape, dtype=dtype, device=parts[0].device)
        private_api.forbid_data_pointer(tensor, NO_POINTER)
        return tensor

    # Takes only tensors and constants, so that `torch.export` can record the call.
    @private_api.exportable_constructor
    def __init__(
        self,
        parts: Sequence[Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        scheme_key: str,
        order: Sequence[int],
    ) -> None:
        self._codes, self._scales = parts[:2]
        self._tensor_scale = parts[2] if len(parts) > 2 else None
        self._scheme_key = scheme_key
        self._order = tuple(order)
        self._writes = WriteCount(has_row_tensor_scales=len(parts) > 2 and parts[2].shape[0] != 1)
        self._copied_at = None

    @property
    def format(self) -> str:
        """The name of the format, such as "mxfp8"."""
        return parse_scheme(self._scheme_key).format.name

    @property
    def axis(self) -> int:
        """The dimension that blocks lie along."""
        return self._order[-1]

    @property
    def qdata(self) -> Tensor:
        """The quantized elements as stored. Their padding and packing may change in a release."""
        packed = self._packed
        element = packed.scheme.format.element
        return (
            packed.codes.view(element.dtype or torch.uint8) if element.bits == 8 else packed.codes
        )

    @property
    def scale(self) -> Tensor:
        """The scales as stored, whose padding and layout may change. See `block_scales`."""
        packed = self._packed
        return packed.scales.view(packed.scheme.format.scale_dtype)

    def block_scales(self) -> Tensor:
        """Return a copy of the scales, without padding or swizzling.

        Returns:
            A tensor in the format's scale dtype. It has this tensor's shape, but with one entry per
            block along `axis`. A scale over the whole tensor has size 1 in every dimension.

        Example:
            >>> import torch, mxtensor as mx
            >>> mx.to_mx(torch.ones(4, 96)).block_scales().shape
            torch.Size([4, 3])
        """
        packed = self._packed
        scales = packed.scale_matrix().clone()
        if packed.scheme.block == PER_TENSOR:
            return scales.reshape([1] * self.ndim)
        return self._in_logical_order(scales).contiguous().view(packed.scheme.format.scale_dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the values as a plain tensor. Gradients pass straight through.

        Args:
            dtype: The result's dtype, by default this tensor's. Values beyond its range saturate.

        Returns:
            A contiguous tensor of the same shape.

        Raises:
            TypeError: If `dtype` is not one of the floating-point dtypes that can be quantized.

        Example:
            >>> import torch, mxtensor as mx
            >>> mx.to_mx(torch.tensor([1.1, 2.9, 6.0]), "mxfp4").dequantize()
            tensor([1., 3., 6.])
        """
        dtype = self.dtype if dtype is None else dtype
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"can't dequantize to {dtype}; choose from {FLOAT_DTYPES}")
        if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            # Export can't see a read of the parts of a tensor that the program itself made.
            return straight_through(self, lambda: torch.ops.mxtensor.dequantize(self, dtype))
        return straight_through(self, lambda: self._dequantize(dtype))

    def _plain(self) -> Tensor:
        return self.dequantize()

    def share_memory_(self) -> Tensor:
        self._packed.map(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._packed.tensors())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # How `Module.to` installs a parameter, how `.data +=` ends, and how peft replaces a weight.
        is_packed = isinstance(value, QuantizedTensor) and value._writes.scale_mode is not None
        is_plain = type(value) in (Tensor, torch.nn.Parameter, DequantizedView)
        if not isinstance(self, torch.nn.Parameter) or not (is_plain or is_packed):
            self._refuse_write("assigning to .data")
        if _is_alias(value, self):
            return
        value = value._plain().detach() if isinstance(value, DequantizedView) else value.detach()
        if is_plain and self._writes.scale_mode is not None:
            wanted, value = value, self._quantize_alike(value)
            if (value.shape, value.device) == (self.shape, self.device):
                old = self._dequantize(value.dtype)
                warn_if_rounded_away(old, wanted, value._dequantize(value.dtype), self.format)
        if isinstance(value, QuantizedTensor):
            value._writes.on_freeze = self._writes.on_freeze
        torch.utils.swap_tensors(self, torch.nn.Parameter(value, self.requires_grad))

    def _quantize_alike(self: Q, values: Tensor) -> Q:
        """A new tensor of these plain values, in this one's format, blocks and scale mode."""
        if values.ndim != self.ndim or values.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"a packed weight needs floating-point values with {self.ndim} dimensions, got "
                f"{values.dtype} {tuple(values.shape)}; unpack the model with convert_from_mx first"
            )
        matrix, scheme = as_matrix(values, self._order), parse_scheme(self._scheme_key)
        mode = self._writes.scale_mode
        packed = cast_weight(matrix, scheme, mode) if mode else operators.cast_rows(matrix, scheme)
        return self._with_parts(packed.tensors(), values.shape, values.dtype)

    def _with_parts(
        self: Q, parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> Q:
        """A new tensor of these codes and scales, in this one's format, blocks and scale mode."""
        twin = type(self)(parts, list(shape), dtype, self._scheme_key, list(self._order))
        twin._writes.scale_mode = self._writes.scale_mode
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        scheme = parse_scheme(self._scheme_key)
        details = [scheme.label, f"shape={tuple(self.shape)}", f"dtype={self.dtype}"]
        details.append(f"axis={self.axis}")
        if scheme.swizzled:
            details.append("swizzled")
        if self.device.type != "cpu":
            details.append(f"device='{self.device}'")
        if self.requires_grad:
            details.append("requires_grad=True")
        summary = f"{type(self).__name__}({', '.join(details)})"
        if self.is_meta or type(self._codes) is not Tensor or self._is_stale:
            return summary
        return f"{summary}\n{self._dequantize(self.dtype)}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return QuantizedTensor._reduce(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        restore, (state,) = self.__reduce_ex__(None)
        twin: Tensor = restore(private_api.tree_map_only(Tensor, Tensor.clone, state))
        if self.is_leaf and self.grad is not None:
            twin.grad = self.grad.clone()
        return twin

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in _PARTS if getattr(self, name) is not None]
        metadata = self._scheme_key, self._order, self.dtype
        return names, metadata if self._copied_at is None else (*metadata, _READ_ONLY)

    @classmethod
    def __tensor_unflatten__(
        cls: type[Q], inner: dict[str, Tensor], metadata: Any, shape: Sequence[int], stride: Any
    ) -> Q:
        key, order, dtype, *flags = metadata
        tensor = cls([inner[name] for name in _PARTS if name in inner], shape, dtype, key, order)
        if _READ_ONLY in flags:
            tensor._copied_at = 0
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = QuantizedTensor._functions.get(func)
        if len(types) > 1 and func is not F.scaled_dot_product_attention:
            # Another subclass's override must still run, and disabling ours would skip it.
            # Attention's handler takes care of its causal masks, which are such a subclass.
            others = tuple(
                t for t in types if t is not Tensor and not issubclass(t, QuantizedTensor)
            )
            if others:
                return others[0].__torch_function__(func, others, args, kwargs or {})
        with private_api.disable_subclass_torch_function():
            if handler is None:
                return func(*args, **(kwargs or {}))
            return handler(func, *args, **(kwargs or {}))

    @property
    def _packed(self) -> Packed:
        """The stored matrix, `[product of the other dimensions, size of axis]`."""
        self._check_fresh()
        scheme, length = parse_scheme(self._scheme_key), self.shape[self.axis]
        return Packed(self._codes, self._scales, self._tensor_scale, scheme, length)

    def _in_logical_order(self, matrix: Tensor) -> Tensor:
        """Give this tensor's dimensions to a matrix that has one row per stored row."""
        stored = matrix.reshape(*(self.shape[dim] for dim in self._order[:-1]), matrix.shape[1])
        return stored.movedim(tuple(range(self.ndim)), self._order)

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        if self._order == (*range(1, self.ndim), 0) and self.ndim > 1:
            # Blocks lie along the first dimension: the kernel transposes, which saves a copy.
            return operators.dequantize(self._packed, dtype, transpose=True).view(self.shape)
        return self._in_logical_order(operators.dequantize(self._packed, dtype)).contiguous()


def _is_alias(tensor: Tensor, other: QuantizedTensor) -> bool:
    """Whether `tensor` shows the same storage as `other`, in the same shape and order."""
    return (
        isinstance(tensor, QuantizedTensor)
        and tensor._writes is other._writes
        and (tensor.shape, tensor._order, tensor._copied_at) == (other.shape, other._order, None)
    )


def implements(*ops: Any) -> Callable[[Handler], Handler]:
    """A decorator that registers the handler of these ATen ops on quantized tensors.

    The handler is called with the op and its arguments. If it returns `NotImplemented`, the op runs
    on the dequantized values.
    """

    def register(handler: Handler) -> Handler:
        QuantizedTensor._ops.update(dict.fromkeys(ops, handler))
        return handler

    return register


define_operator(
    "dequantize(Tensor quantized, ScalarType dtype) -> Tensor",
    lambda plain, dtype: plain.to(dtype, copy=True),
    lambda tensor, dtype: tensor.new_empty(tensor.shape, dtype=dtype),
    has_plans=False,
)
implements(torch.ops.mxtensor.dequantize.default)(
    lambda _, tensor, dtype: tensor._dequantize(dtype)
)


def axis_last(ndim: int, axis: int) -> tuple[int, ...]:
    """The storage order that keeps the other dimensions in sequence."""
    return (*(dim for dim in range(ndim) if dim != axis), axis)


def straight_through(source: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """The result of `compute`, whose gradient goes to `source` unchanged."""
    if not (source.requires_grad and torch.is_grad_enabled()):
        return compute()
    result: Tensor = _StraightThrough.apply(source, compute)
    return result


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        # Detached, since autograd forbids in-place changes to a view made inside a Function.
        return compute().detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


def _torch_dispatch(
    cls: type, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
) -> Any:
    return run_op(_dispatch, func, types, args, kwargs or {})


def run_op(
    dispatch: Handler, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a wrapper subclass's `dispatch`, such that it can make views under inference mode."""
    if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        # A view shares its base's version counter, which an inference tensor can't hold.
        with torch.inference_mode(False), private_api.dispatch_below_autograd():
            return dispatch(func, types, args, kwargs)
    return dispatch(func, types, args, kwargs)


WrapperTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]


def _dispatch(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op by its handler or its decomposition, or else on the dequantized values."""
    handler = QuantizedTensor._ops.get(func)
    if DequantizedView in types and func not in WHOLE_WRITES:
        # A handler would take it for a plain tensor, so it is unwrapped first.
        _refuse_writes(func, args, kwargs, DequantizedView)
        result = func.decompose(*args, **kwargs) if func.is_view else NotImplemented
        return (
            _on_values(func, args, kwargs, DequantizedView) if result is NotImplemented else result
        )
    result = handler(func, *args, **kwargs) if handler else NotImplemented
    if handler is None:
        _refuse_writes(func, args, kwargs, QuantizedTensor)
        # Under inference_mode, ops such as linear and reshape arrive here undecomposed.
        result = func.decompose(*args, **kwargs)
    return _on_values(func, args, kwargs, WrapperTensor) if result is NotImplemented else result


def _refuse_writes(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], kind: type[WrapperTensor]
) -> None:
    for target in written_by(func, args, kwargs):
        if isinstance(target, kind):
            target._refuse_write(str(func))


def _on_values(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], kind: type[WrapperTensor]
) -> Any:
    """Run an op with each argument of this kind replaced by its values. A view stays a view."""
    plain_args, plain_kwargs = private_api.tree_map_only(
        kind, lambda tensor: tensor._dequantize(tensor.dtype), (args, kwargs)
    )
    result = func(*plain_args, **plain_kwargs)
    is_view = func.is_view or func in _UNDECLARED_VIEWS
    if not (is_view and isinstance(args[0], kind)):
        return result
    result = private_api.tree_map_only(Tensor, lambda v: DequantizedView.of(args[0], v), result)
    if func is aten.view.default:
        result._reshapes = args[0]._write_target
    return result
