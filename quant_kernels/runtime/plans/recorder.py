"""The recorder, which notes what one call asks of the device: its allocations, launches and ops."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.runtime.plans import zeros
from mxtensor.quant_kernels.runtime.plans.sizes import map_nested

aten = torch.ops.aten
Result = TypeVar("Result")

_ALLOCATIONS = {
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_strided.default,
    aten.new_empty.default,
}
# Their results' shapes or values reach Python, or they change a tensor's own shape.
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}
_PLACE = "_mx_place"
_ORIGINAL = "_mx_original"


class View(NamedTuple):
    """A tensor without its data: where it lies in one of the recording's buffers."""

    buffer: int
    offset: int
    """In bytes, from the buffer's first element."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        axes = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in axes)


class Allocation(NamedTuple):
    """A buffer that is not written yet."""

    buffer: int


class Launch(NamedTuple):
    """A Triton kernel's launch. `pointers` holds views, None and tuples of those."""

    compiled: Any
    programs: int
    pointers: tuple[Any, ...]
    scalars: tuple[Hashable, ...]


class Call(NamedTuple):
    """A call of an op or a function, whose result's tensors become the buffers `made`.

    `made` has an entry for each leaf of the result, and None where that is no new tensor.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    made: tuple[int | None, ...]
    gives_one_tensor: bool


Step = Allocation | Launch | Call


class _Place(NamedTuple):
    """What a recording sticks on each tensor. `origin` is the address of the buffer's start."""

    recording: object
    buffer: int
    origin: int


class Recorder(private_api.TorchDispatchMode):
    """A dispatch mode that lets a call run as usual, and notes its steps.

    Views are no steps: a tensor is described by its place in the buffer that it was taken from.

    Attributes:
        buffers: Each buffer as the tensor that it first was. The inputs come first.
        steps: What the call did, in order.
        zeros: The buffers that are small tensors of zeros, which a plan takes in one piece.
        obstacle: Why the steps could not stand in for the call. Empty if they can.
    """

    def __init__(self, device: torch.device, *, pools_zeros: bool) -> None:
        super().__init__()
        self.device = device
        self.buffers: list[View] = []
        self.steps: list[Step] = []
        self.zeros: list[int] = []
        self.obstacle = ""
        self._pools_zeros = pools_zeros
        self._token = object()

    def add_input(self, value: Any) -> Any:
        """Return an input as the call sees it. For a tensor that is an alias, which gets a mark."""
        if not isinstance(value, Tensor):
            return value
        alias = value.detach()
        vars(alias)[_ORIGINAL] = value
        self._add_buffer(alias)
        return alias

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(*args)`, and note its steps."""
        with self:
            return function(*args)

    def add_launch(
        self, compiled: Any, programs: int, tensors: Sequence[Any], scalars: tuple[Hashable, ...]
    ) -> None:
        """Note a kernel launch, which no dispatch mode can see by itself."""
        self.steps.append(Launch(compiled, programs, self.describe(tensors), scalars))

    def add_call(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        """Note a call that has given `result`."""
        described_args = self.describe(args)
        described_kwargs = {name: self.describe(value) for name, value in kwargs.items()}
        gives_one_tensor = isinstance(result, Tensor)
        leaves = [result] if gives_one_tensor else private_api.tree_leaves(result)
        made = tuple(self._add_buffer(leaf) if self._is_new(leaf) else None for leaf in leaves)
        self.steps.append(Call(function, described_args, described_kwargs, made, gives_one_tensor))

    def add_repeated_call(self, function: Callable[..., Result], args: Any) -> Result:
        """Return `function(*args)`, and note that call in place of its steps."""
        with private_api.without_dispatch_modes():
            # Aliases, because it may return the same tensor twice, or one that it keeps.
            result: Result = private_api.tree_map_only(Tensor, Tensor.detach, function(*args))
        self.add_call(function, args, {}, result)
        return result

    def describe(self, value: Any) -> Any:
        """Return `value` with a `View` in place of each tensor, inside tuples and lists too."""
        return map_nested(self._view_of, Tensor, value)

    def release(self, result: Result) -> Result:
        """Return the call's result without marks, and with inputs in place of their aliases."""
        released: Result = map_nested(_unmarked, Tensor, result)
        return released

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.is_view and _is_plain_view(args[0], result):
            self._add_views(args[0], result)
        elif op is aten.promote_types.default:
            pass  # The signature fixes its result.
        elif op in _ALLOCATIONS:
            self.steps.append(Allocation(self._add_buffer(result)))
        elif op is aten.new_zeros.default and self._pools_zeros and zeros.can_pool(result):
            self.zeros.append(self._add_buffer(result))
        else:
            if op.namespace not in ("aten", "mxtensor") or not _UNREPEATABLE.isdisjoint(op.tags):
                self.obstacle = f"{op} can't be repeated blindly"
            self.add_call(op, args, kwargs, result)
        return result

    def _is_new(self, value: object) -> bool:
        return isinstance(value, Tensor) and self._place_of(value) is None

    def _place_of(self, tensor: Tensor) -> _Place | None:
        place: _Place | None = vars(tensor).get(_PLACE)
        return place if place is not None and place.recording is self._token else None

    def _view_of(self, tensor: Tensor) -> View | None:
        place = self._place_of(tensor)
        if place is None:
            self.obstacle = "it reads a tensor that is not among its inputs"
            return None
        # An empty tensor's address is null, wherever it lies.
        offset = tensor.data_ptr() - place.origin if tensor.numel() else 0
        return View(place.buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _add_buffer(self, tensor: Tensor) -> int:
        buffer = len(self.buffers)
        self.buffers.append(View(buffer, 0, tuple(tensor.shape), tensor.stride(), tensor.dtype))
        if type(tensor) is not Tensor or tensor.device != self.device:
            self.obstacle = "it makes a tensor subclass, or a tensor on another device"
        else:
            vars(tensor)[_PLACE] = _Place(self._token, buffer, tensor.data_ptr())
        return buffer

    def _add_views(self, base: Tensor, result: Tensor | Sequence[Tensor]) -> None:
        for view in [result] if isinstance(result, Tensor) else result:
            vars(view)[_PLACE] = self._place_of(base)


def _unmarked(tensor: Tensor) -> Tensor:
    vars(tensor).pop(_PLACE, None)
    original: Tensor = vars(tensor).get(_ORIGINAL, tensor)
    return original


def _is_plain_view(base: Tensor, result: Tensor | Sequence[Tensor]) -> bool:
    """Whether a view op kept the element size and did not copy, as `reshape` may."""
    if not isinstance(result, Tensor):
        return True
    return result.itemsize == base.itemsize and result.untyped_storage() is base.untyped_storage()


def active_recorder() -> Recorder | None:
    """Return the recorder that is watching this thread, if one is."""
    if private_api.dispatch_mode_count() != 1:
        return None
    mode = private_api.current_dispatch_mode()
    return mode if isinstance(mode, Recorder) else None


def forbid_plan() -> None:
    """Have the running call, and all later ones with its signature, run without a plan."""
    if not torch.compiler.is_compiling() and (recorder := active_recorder()):
        recorder.obstacle = "it depends on more than its signature"


def called_each_time(function: Callable[..., Result], *args: Any) -> Result:
    """Return `function(*args)`. A plan will call it again, rather than repeat what it did.

    This is for code that keeps state, or that launches kernels of its own. The signature must
    still fix the shapes and strides of the tensors that it returns.
    """
    recorder = None if torch.compiler.is_compiling() else active_recorder()
    return function(*args) if recorder is None else recorder.add_repeated_call(function, args)
