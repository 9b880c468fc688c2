"""The cast: one read of a matrix gives its rowwise form, its columnwise form or both."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor.quant_kernels.gpu import tiles
from mxtensor.quant_kernels.gpu.amax_kernel import load_tile, maxima, raise_maxima
from mxtensor.quant_kernels.gpu.quantize import quantize_tile
from mxtensor.quant_kernels.gpu.scales import largest
from mxtensor.quant_kernels.gpu.spec import spec_of
from mxtensor.quant_kernels.packed import Packed
from mxtensor.quant_kernels.scheme import Scheme, ceil_div, round_up


@triton.jit
def _outer_amax(
    tile: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    maxima_ptr: tl.tensor,
    offset: tl.tensor,
    prior_ptr: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    if S.outer == "tensor":
        amax = tl.load(maxima_ptr)
        if prior_ptr is not None:
            prior = tl.load(prior_ptr)
            amax = tl.where(prior > 0, prior, amax)
        return tl.broadcast_to(amax, (1, 1))
    elif S.outer == "row" and maxima_ptr is not None:
        return tl.load(maxima_ptr + offset + row[:, None], (row < rows)[:, None], 0.0)
    else:
        # The tile holds whole rows, or the result goes unused.
        return largest(tl.abs(tile), 1)[:, None]


@triton.jit(do_not_specialize=["rows", "across"])
def cast_kernel(
    x_ptr: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    across: tl.tensor,
    rowwise_codes: tl.tensor,
    rowwise_scales: tl.tensor,
    rowwise_tensor_scale: tl.tensor,
    rowwise_width: tl.tensor,
    columnwise_codes: tl.tensor,
    columnwise_scales: tl.tensor,
    columnwise_tensor_scale: tl.tensor,
    columnwise_width: tl.tensor,
    maxima_ptr: tl.tensor,
    prior_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    ROWWISE: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    COLUMN_LOAD: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    top, left = tl.program_id(0) // across * R, tl.program_id(0) % across * C
    row, column = top + tl.arange(0, R), left + tl.arange(0, C)
    tile = load_tile(x_ptr, stride, row, column, rows, columns).to(tl.float32)
    if ROWWISE is not None:
        quantize_tile(
            tile,
            top,
            left,
            rows,
            columns,
            rowwise_width,
            _outer_amax(tile, row, rows, maxima_ptr, 1, prior_ptr, ROWWISE),
            rowwise_codes,
            rowwise_scales,
            rowwise_tensor_scale,
            seed_ptr,
            ROWWISE,
        )
    if COLUMNWISE is not None:
        if COLUMN_LOAD:
            # Narrow loads leave each thread whole column blocks, whose maxima need no shuffles.
            narrow = tl.max_contiguous(left + tl.arange(0, C), COLUMN_LOAD)
            tile = load_tile(x_ptr, stride, row, narrow, rows, columns).to(tl.float32)
        flipped = tl.trans(tile)
        quantize_tile(
            flipped,
            left,
            top,
            columns,
            rows,
            columnwise_width,
            _outer_amax(flipped, column, columns, maxima_ptr, 1 + rows, prior_ptr, COLUMNWISE),
            columnwise_codes,
            columnwise_scales,
            columnwise_tensor_scale,
            seed_ptr,
            COLUMNWISE,
        )
    if prior_ptr is not None:
        raise_maxima(maxima_ptr, largest(tl.abs(tile), None), None)


def cast(
    x: Tensor,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    seed: Tensor | None = None,
    prior_amax: Tensor | None = None,
) -> tuple[list[Packed], Tensor | None]:
    if x.stride(1) != 1:
        if x.stride(0) == 1:
            results, amax = cast(x.t(), columnwise, rowwise, seed, prior_amax)
            return results[::-1], amax
        x = x.contiguous()
    rows, columns = x.shape
    by_rows = Packed.empty(x, rowwise, rows, columns) if rowwise else None
    by_columns = Packed.empty(x, columnwise, columns, rows) if columnwise else None
    specs = spec_of(rowwise), spec_of(columnwise)
    outer = [spec.outer if spec else "" for spec in specs]
    tile = tiles.whole_row_tile(rowwise, columns) if rowwise and not columnwise else None

    with torch.cuda.device_of(x):
        first_pass = None
        if tile is None and any(outer):
            first_pass = maxima(
                x, outer[0] == "row", outer[1] == "row", "tensor" in outer, prior_amax
            )
        tile = tile or tiles.cast_tile(rowwise, columnwise)
        # The grid covers the padding too, of codes and of swizzled scales: 128 bounds them all.
        across = ceil_div(round_up(columns, 128), tile.columns)
        cast_kernel[(ceil_div(round_up(rows, 128), tile.rows) * across,)](
            x,
            x.stride(0),
            rows,
            columns,
            across,
            *_destination(by_rows),
            *_destination(by_columns),
            first_pass,
            prior_amax,
            seed,
            *specs,
            tile.column_load,
            tile.rows,
            tile.columns,
            num_warps=tile.warps,
        )
    results = [packed for packed in (by_rows, by_columns) if packed]
    return results, None if prior_amax is None or first_pass is None else first_pass.view(1, 1)


def _destination(packed: Packed | None) -> tuple[object, ...]:
    return (*packed[:3], packed.width) if packed else (None,) * 4
