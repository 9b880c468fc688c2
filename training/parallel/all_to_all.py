"""The all-to-all of expert parallelism, which sends rows quantized."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mxtensor.dispatch.operands import Matrix
from mxtensor.quant_kernels import operators
from mxtensor.quant_kernels.formats import MX_FORMATS, check_choice
from mxtensor.quant_kernels.scheme import checked_scheme
from mxtensor.training.linear import refuse_second_derivative
from mxtensor.training.parallel import transfers
from mxtensor.training.parallel.split import from_parts, parts_of
from mxtensor.training.parallel.workspace import Group, find, ranks_of
from mxtensor.training.state import check_input

# NVFP4's tensor scale would differ from sender to sender.
_FORMATS = (*(name for name, format in MX_FORMATS.items() if format.scale == "e8m0"), None)


def all_to_all(
    x: Tensor,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
    *,
    group: Group = None,
    format: str | None = "mxfp8",
) -> Tensor:
    """Send `input_split_sizes[r]` rows to each rank `r`, and receive `output_split_sizes[r]`.

    Rows travel in `format`, and arrive decoded; so do their gradients. None sends them as they are.
    """
    ranks = ranks_of(group, None, None)
    check_choice("format", format, _FORMATS)
    if not isinstance(x, Tensor) or x.ndim != 2:
        raise ValueError(f"all_to_all takes a matrix, got {getattr(x, 'shape', type(x).__name__)}")
    check_input(x, "all_to_all")
    for sizes in output_split_sizes, input_split_sizes:
        if not isinstance(sizes, (list, tuple)) or not all(isinstance(n, int) for n in sizes):
            raise TypeError(f"split sizes are lists of ints, got {sizes!r}")
        if len(sizes) != ranks.world or min(sizes) < 0:
            raise ValueError(f"all_to_all needs {ranks.world} sizes of 0 or more, got {sizes}")
    if sum(input_split_sizes) != x.shape[0]:
        raise ValueError(f"input_split_sizes {input_split_sizes} don't add up to {len(x)} rows")
    splits = list(output_split_sizes), list(input_split_sizes)
    received: Tensor = _AllToAll.apply(x, *splits, format, ranks.key)
    return received


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, received: list[int], sent: list[int], format: str | None, key: str
    ) -> Tensor:
        ctx.way_back = sent, received, format, key
        return _exchange(x, received, sent, format, key)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return _exchange(grads[0], *ctx.way_back), None, None, None, None


def _run(x: Tensor, received: list[int], sent: list[int], format: str | None, key: str) -> Tensor:
    group = find(key, len(sent), x.device)._group
    shard: Matrix = x
    if format is not None:
        shard = operators.cast_rows(x, checked_scheme(MX_FORMATS[format], None, None, "nearest"))
    parts = parts_of(shard)
    rows = torch.cat(parts, 1) if len(parts) > 1 else x.contiguous()
    arrived = rows.new_empty(sum(received), rows.shape[1])
    with transfers.recorded("all_to_all", dist.get_backend(group), shard):
        dist.all_to_all_single(arrived, rows, received, sent, group)
    whole = from_parts(shard, arrived.split([part.shape[1] for part in parts], 1))
    return arrived if isinstance(whole, Tensor) else operators.decode(whole, x.dtype)


_exchange = operators.define_operator(
    "all_to_all(Tensor x, SymInt[] received, SymInt[] sent, str? format, str workspace) -> Tensor",
    _run,
    lambda x, received, *_: x.new_empty(sum(received), x.shape[1]),
)
