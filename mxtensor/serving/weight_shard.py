"""`PackedShard`: one rank's share of a packed weight, which FSDP keeps inside a DTensor.

FSDP splits a weight by rows, but rows can't always be cut from a packed one: its scales may be
swizzled, cover several rows, or belong to blocks that run down the columns. So a shard holds bytes.
The weight's codes and scales are laid end to end, and cut into as many equal runs as it has rows.
Picking, padding and gathering rows is then the same op on a plain matrix of bytes, in any format.

The gathered bytes are the weight, without a copy. A part of them has no values of its own.
"""

from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from mxtensor import private_api
from mxtensor.dispatch.tensor_ops.views import Op
from mxtensor.quant_kernels.formats.scheme import ceil_div
from mxtensor.quant_kernels.formats.table import FLOAT_DTYPES
from mxtensor.serving import offloading
from mxtensor.tensor.quantized import QuantizedTensor, run_op
from mxtensor.tensor.wrapper import written_by

aten = torch.ops.aten

VERSION = 1
"""The version of a shard's pickle, which a distributed checkpoint holds."""

ONLY_WHOLE = (
    "Load, change or merge into packed weights before fully_shard, and read one with "
    "full_tensor(). A distributed checkpoint of the same packed model also loads"
)


class PackedShard(Tensor):
    """Some of a packed weight's bytes, which report the shape and dtype of as many of its rows.

    Attributes:
        _runs: uint8 `[rows, bytes for each row]`.
        _like: The whole weight on the meta device, which says how the bytes are to be read.
    """

    _runs: Tensor
    _like: QuantizedTensor
    __torch_function__ = private_api.no_torch_function  # type: ignore[assignment]

    def __new__(
        cls,
        runs: Tensor,
        like: QuantizedTensor,
        dtype: torch.dtype,
        shape: Sequence[int] | None = None,
    ) -> "PackedShard":
        shape = (len(runs), *like.shape[1:]) if shape is None else shape
        shard = private_api.make_wrapper_subclass(cls, shape, dtype=dtype, device=runs.device)
        private_api.forbid_data_pointer(shard, f"a packed shard has no data pointer. {ONLY_WHOLE}")
        shard._runs, shard._like = runs, like
        return shard

    @classmethod
    def of(cls, weight: QuantizedTensor) -> "PackedShard":
        """A copy of the whole weight, from which shards can be cut."""
        stored, rows = offloading.as_bytes(weight), len(weight)
        runs = F.pad(stored, (0, -len(stored) % rows)).view(rows, -1)
        parts = [torch.empty_like(part, device="meta") for part in weight._packed.tensors()]
        return cls(runs, weight._with_parts(parts, weight.shape, weight.dtype), weight.dtype)

    @property
    def is_whole(self) -> bool:
        return self.shape == self._like.shape

    def weight(self) -> QuantizedTensor:
        """A copy of the packed weight, if this has all of its bytes."""
        # Each part gets its own storage, since files can't hold views of several dtypes.
        parts = offloading.parts_in(self._runs.flatten(), self._like._packed)
        return self._like._with_parts([p.clone() for p in parts], self._like.shape, self.dtype)

    def with_runs(self, runs: Tensor) -> "PackedShard":
        return PackedShard(runs, self._like, self.dtype)

    # FSDP's longer signature is not used, since it requires inputs in the shard's own shape.
    def fsdp_pre_all_gather(self, mesh: DeviceMesh) -> tuple[tuple[Tensor], None]:
        """The bytes that this rank sends, padded so that all ranks send as many."""
        missing = ceil_div(len(self._like), mesh.size()) - len(self._runs)
        return (F.pad(self._runs, (0, 0, 0, missing)) if missing > 0 else self._runs,), None

    def fsdp_post_all_gather(
        self,
        outputs: Sequence[Tensor],
        metadata: None,
        param_dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[QuantizedTensor, list[Tensor]] | None:
        """The weight as views of FSDP's buffer, which later gathers fill again."""
        if out is not None:
            return None
        parts = offloading.parts_in(outputs[0].flatten(), self._like._packed)
        weight = self._like._with_parts(parts, self._like.shape, param_dtype)
        # Read-only, since a write would be lost when FSDP frees the buffer.
        weight._copied_at = weight._writes.value
        return weight, []

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        parts = ", ".join(str(tuple(part.shape)) for part in self._like._packed.tensors())
        whole = f"{self._like._packed.scheme.label} {tuple(self._like.shape)}, stored as {parts}"
        return f"PackedShard({self._runs.nbytes} bytes of {whole})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore_shard, (VERSION, self._runs, self._like, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.with_runs(self._runs.clone())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return run_op(_dispatch, func, types, args, kwargs or {})


def placeholder_of(tensor: Tensor) -> Tensor:
    """For a packed weight that FSDP has sharded, the whole one on meta. Any other tensor as is."""
    shard = private_api.local_shard(tensor) if isinstance(tensor, DTensor) else None
    return shard._like if isinstance(shard, PackedShard) else tensor


def restore_shard(
    version: int, runs: Tensor, like: QuantizedTensor, dtype: torch.dtype
) -> PackedShard:
    """Rebuild a stored shard. Distributed checkpoints name this function."""
    if version != VERSION:
        raise ValueError(
            f"stored shard has format version {version!r}, and this mxtensor reads version "
            f"{VERSION}; upgrade mxtensor"
        )
    if not isinstance(like, QuantizedTensor) or dtype not in FLOAT_DTYPES:
        raise ValueError("stored shard is damaged: it does not describe a packed weight")
    width = PackedShard.of(like)._runs.shape[1]
    if runs.dtype != torch.uint8 or runs.shape[1:] != (width,):
        raise ValueError(
            f"stored shard is damaged: it needs rows of {width} bytes, but has {runs.dtype} "
            f"{tuple(runs.shape)}"
        )
    return PackedShard(runs, like, dtype)


torch.serialization.add_safe_globals([restore_shard])


def _dispatch(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = _HANDLERS.get(func.overloadpacket)
    if handler and isinstance(args[0], PackedShard):
        result = handler(func, *args, **kwargs)
    else:
        # Under inference_mode, ops such as narrow arrive here undecomposed.
        result = func.decompose(*args, **kwargs)
    return _on_weights(func, args, kwargs) if result is NotImplemented else result


def _refuse(func: Op) -> NoReturn:
    raise RuntimeError(f"{func} can't run on a shard of a packed weight. {ONLY_WHOLE}")


def _on_weights(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op that only reads on whole weights, as the shards of a single rank are."""
    if func.is_view or any(isinstance(t, PackedShard) for t in written_by(func, args, kwargs)):
        _refuse(func)

    def weight_of(shard: PackedShard) -> Tensor:
        return shard.weight() if shard.is_whole else _refuse(func)

    args, kwargs = private_api.tree_map_only(PackedShard, weight_of, (args, kwargs))
    return func(*args, **kwargs)


# A handler takes the op and its arguments. After `NotImplemented`, the op goes to `_on_weights`.
Handler = Callable[..., Any]


def _on_bytes(func: Op, shard: PackedShard, *args: Any, **kwargs: Any) -> object:
    """An op that treats all bytes alike, such as `detach` or `is_pinned`."""
    result = func(shard._runs, *args, **kwargs)
    if not isinstance(result, Tensor):
        return result
    return PackedShard(result, shard._like, shard.dtype, shard.shape)


def _to(
    func: Op, shard: PackedShard, dtype: torch.dtype | None = None, **options: Any
) -> Tensor | NotImplementedType:
    """`to` and `empty_like`. The dtype is only what the weight dequantizes to."""
    if dtype not in (None, *FLOAT_DTYPES):
        return NotImplemented
    return PackedShard(func(shard._runs, **options), shard._like, dtype or shard.dtype, shard.shape)


def _new(func: Op, shard: PackedShard, size: Sequence[int], **options: Any) -> Tensor:
    """`new_zeros` and `new_empty`. FSDP makes a shard's padded storage with the first."""
    if tuple(size[1:]) != shard.shape[1:] or options.get("dtype") not in (None, shard.dtype):
        return func(shard._runs, size, **options | {"dtype": options.get("dtype") or shard.dtype})
    options["dtype"] = torch.uint8
    return shard.with_runs(func(shard._runs, (size[0], shard._runs.shape[1]), **options))


def _view(func: Op, shard: PackedShard, size: Sequence[int]) -> Tensor | NotImplementedType:
    """`view_as`, and the flat view that FSDP keeps of each shard but never reads."""
    shape = func(torch.empty(shard.shape, device="meta"), size).shape
    if shape not in (shard.shape, (shard.numel(),)):
        return NotImplemented
    return PackedShard(shard._runs, shard._like, shard.dtype, shape)


def _check_rows(shard: PackedShard, dim: int) -> None:
    if dim % shard.ndim != 0 or shard.ndim != shard._like.ndim:
        raise ValueError(
            f"a packed weight can only be sharded along dimension 0, not {dim}; make "
            "shard_placement_fn return None for it"
        )


def _split(func: Op, shard: PackedShard, sizes: Any, dim: int = 0) -> list[PackedShard]:
    _check_rows(shard, dim)
    return [shard.with_runs(runs) for runs in func(shard._runs, sizes)]


def _slice(func: Op, shard: PackedShard, dim: int = 0, *bounds: Any) -> Tensor:
    _check_rows(shard, dim)
    part = shard.with_runs(func(shard._runs, 0, *bounds))
    # Only a gather has more rows than the weight, and this cuts off its padding.
    return part.weight() if len(shard) > len(part) and part.is_whole else part


def _pad(
    func: Op, shard: PackedShard, padding: Sequence[int], value: float = 0
) -> Tensor | NotImplementedType:
    *others, after_rows = padding
    if len(padding) != 2 * shard.ndim or any(others):
        return NotImplemented
    return shard.with_runs(F.pad(shard._runs, (0, 0, 0, after_rows)))


def _gather(func: Op, shard: PackedShard, *group: Any) -> PackedShard:
    return shard.with_runs(func(shard._runs, *group))


def _wait(func: Op, gathered: PackedShard) -> Tensor:
    """Wait for a gather at once, since only then can its result become the weight."""
    private_api.COLLECTIVE_WAIT_OPS[0](gathered._runs)
    return gathered.weight() if gathered.is_whole else gathered.with_runs(gathered._runs)


def _copy(
    func: Op, target: PackedShard, source: Tensor, non_blocking: bool = False
) -> Tensor | NotImplementedType:
    if not isinstance(source, PackedShard):
        return NotImplemented
    if _layout_of(source) != _layout_of(target):
        raise ValueError(
            f"can't copy {source!r} into {target!r}; pack or load the model as the one that was "
            "saved, before fully_shard"
        )
    func(target._runs, source._runs, non_blocking)
    return target


def _layout_of(shard: PackedShard) -> tuple[object, ...]:
    """What two shards must have in common for their bytes to mean the same."""
    like = shard._like
    part_shapes = [part.shape for part in like._packed.tensors()]
    return shard.shape, like.shape, like._scheme_key, like._order, part_shapes


_HANDLERS: dict[object, Handler] = {
    **dict.fromkeys((aten.alias, aten.detach, aten.clone, aten.record_stream), _on_bytes),
    **dict.fromkeys((aten._pin_memory, aten.is_pinned), _on_bytes),
    **dict.fromkeys((aten._to_copy, aten.empty_like), _to),
    **dict.fromkeys((aten.new_zeros, aten.new_empty), _new),
    **dict.fromkeys((aten.split, aten.split_with_sizes), _split),
    **dict.fromkeys(private_api.COLLECTIVE_WAIT_OPS, _wait),
    private_api.COLLECTIVE_GATHER_OP: _gather,
    aten.view: _view,
    aten.slice: _slice,
    aten.constant_pad_nd: _pad,
    aten.copy_: _copy,
}
