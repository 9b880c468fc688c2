"""The base of tensors without memory of their own: no write is lost, no pointer is null."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from mxtensor import private_api

aten = torch.ops.aten

NO_POINTER = (
    "a quantized tensor, or a view of one, has no data pointer, so code outside PyTorch's "
    "operators can't read or write it; pass a plain copy, such as its dequantize(), and unpack a "
    "model with convert_from_mx before sharding it. If you packed only one module of a model, "
    "save the model with mxtensor.save, not with save_pretrained"
)

# These update running statistics, though their schemas don't say so.
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
_GATHERS_OF_STATISTICS = (aten.batch_norm_gather_stats, aten.batch_norm_gather_stats_with_counts)


@dataclass(eq=False)
class WriteCount:
    """How often a quantized tensor has been written to. All its views share one count.

    Attributes:
        value: The number of writes so far.
        scale_mode: Set only on a packed layer's weight: the mode in which it is quantized again
            after a write, such as the merge of an adapter.
        aliases: The codes of the tensor and its views, by their `id`, once it has views.
        on_freeze: Set only on a packed layer's weight: tells the layer that the user froze it.
        has_row_tensor_scales: Whether the tensor has an NVFP4 tensor scale for each row. If so, two
            of its views may have different ones, though each has only one.
    """

    value: int = 0
    scale_mode: str | None = None
    aliases: "weakref.WeakValueDictionary[int, Tensor] | None" = None
    on_freeze: Callable[[], None] | None = None
    has_row_tensor_scales: bool = False

    def add_aliases(self, *aliases: Tensor) -> None:
        if self.aliases is None:
            self.aliases = weakref.WeakValueDictionary()
        for codes in aliases:
            self.aliases[id(codes)] = codes

    def add_write(self, codes: Tensor) -> None:
        """Count a write, and tell autograd of it: a packed layer holds its codes for backward."""
        self.value += 1
        torch.autograd.graph.increment_version([codes, *(self.aliases or {}).values()])


@dataclass(frozen=True)
class NoAddress:
    """What `data_ptr()` gives in place of zero: it tells tensors apart, but is not a number.

    accelerate and peft compare pointers to find tied weights, so `data_ptr()` must not raise.
    """

    owner: WriteCount

    def __index__(self) -> NoReturn:
        raise RuntimeError(NO_POINTER)


class WrapperTensor(Tensor):
    """A quantized tensor or a view of one, whose values exist only once they are dequantized."""

    _writes: WriteCount
    _copied_at: int | None
    """For a view that had to copy its data: the source's write count at that time."""
    _reshapes: "WrapperTensor | None" = None
    """For such a view of all the elements in order: the tensor that takes its writes."""

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        """The values as a plain tensor, below autograd."""
        raise NotImplementedError

    def _plain(self) -> Tensor:
        """The values as a plain tensor that passes gradients on."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self._plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain().numpy(force=force)
        # Without `force`, the caller expects to share memory, so a write would be lost.
        array.flags.writeable = force
        return array

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError(NO_POINTER)
        return self._plain().__dlpack__(**options)

    def data_ptr(self) -> NoAddress:  # type: ignore[override]
        return NoAddress(self._writes)

    const_data_ptr = data_ptr  # type: ignore[assignment]

    def apply_(self, *args: Any) -> NoReturn:
        self._refuse_write("an elementwise callback")

    map_ = map2_ = apply_  # type: ignore[assignment]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._refuse_write("item assignment")

    def __coerce_tangent_metadata__(self) -> Tensor:
        """Tells the compiler that this tensor's gradient is a plain one."""
        inner = getattr(self, self.__tensor_flatten__()[0][0])
        return as_tangent(inner.new_empty(self.shape, dtype=self.dtype))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        raise NotImplementedError

    def _stable_hash_for_caching(self) -> str:
        names, metadata = self.__tensor_flatten__()
        inner = [(getattr(self, name).shape, getattr(self, name).stride()) for name in names]
        return repr((type(self), metadata, self.shape, self.device, self.requires_grad, inner))

    @property
    def _is_stale(self) -> bool:
        """Whether this view holds a copy of data that has since been overwritten."""
        return self._copied_at is not None and self._copied_at != self._writes.value

    @property
    def _write_target(self) -> "WrapperTensor | None":
        """The quantized tensor that a write to all of this one changes, if there is one."""
        return self if self._copied_at is None else self._reshapes

    def _check_fresh(self) -> None:
        if self._is_stale:
            raise RuntimeError(
                "this part of a quantized tensor was taken before copy_ overwrote the whole; "
                "take it again, or clone() it first to keep the old values"
            )

    def _refuse_write(self, what: str) -> NoReturn:
        # Python's operators would swallow a TypeError, and turn `t *= 2` into `t = t * 2`.
        if self._copied_at is not None:
            raise RuntimeError(
                f"{what} can't write through this {type(self).__name__}, a view that holds a copy "
                "of a quantized tensor's data: copy_ into the whole tensor, or change a plain "
                "copy. To load a sharded checkpoint, load it before quantizing"
            )
        raise RuntimeError(
            f"{what} would write to a {type(self).__name__}, which only copy_ can do: "
            "change its dequantize() instead, then copy_ the result back or quantize again"
        )


def as_tangent(plain: Tensor) -> Tensor:
    """Let a traced tensor stand for a wrapper's gradient: the compiler asks for its inner ones."""
    vars(plain)["__tensor_flatten__"] = lambda: ([], None)
    return plain


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an op changes, or gives another tensor the means to change."""
    packet = func.overloadpacket
    if func.namespace == "c10d" and packet is not torch.ops.c10d.send:
        # A collective fills its first argument, though its schema doesn't say so.
        yield from private_api.tree_leaves(args[0])
    elif (packet in _BATCH_NORMS and args[5]) or packet in _GATHERS_OF_STATISTICS:
        yield from args[3:5]
    elif packet is aten.batch_norm_update_stats:
        yield from args[1:3]
    elif packet is aten.set_:
        yield from args[1:2]
    for position, parameter in enumerate(private_api.schema_arguments(func)):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(parameter.name)
            yield from private_api.tree_leaves(given)
