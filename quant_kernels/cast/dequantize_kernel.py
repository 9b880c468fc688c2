"""The kernel that dequantizes, into a matrix or its transpose."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor.quant_kernels.cast import tiles
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import ceil_div
from mxtensor.quant_kernels.runtime.launch import launch
from mxtensor.quant_kernels.triton_common.elements import load_codes, values_of
from mxtensor.quant_kernels.triton_common.scales import load_block_scales, times_blocks
from mxtensor.quant_kernels.triton_common.spec import spec_of


@triton.jit
def dequantize_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tensor_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    SCHEME: tl.constexpr,
    LIMIT: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    ROW_TENSOR_SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out = clamp(element * block scale * tensor scale, -LIMIT, LIMIT)

    One program reads `[BLOCK_M, BLOCK_N]` codes and their scales, and writes those values, to a
    `[rows, length]` matrix or with `TRANSPOSE` to a `[length, rows]` one.
    """
    SCALE_BLOCK: tl.constexpr = SCHEME.block_columns
    ELEMENT: tl.constexpr = SCHEME.element
    across = tl.cdiv(length, BLOCK_N)
    row = (tl.program_id(0) // across * BLOCK_M).to(tl.int64) + tl.arange(0, BLOCK_M)
    left = tl.program_id(0) % across * BLOCK_N
    codes = load_codes(codes_ptr, row, left, rows, width, BLOCK_N, ELEMENT.bits)
    unscaled = values_of(codes, ELEMENT)

    if SCHEME.block_rows == 0:  # One scale for the tensor.
        values = unscaled * tl.load(scales_ptr)
    elif SCALE_BLOCK == 0:  # One for each row.
        values = unscaled * tl.load(scales_ptr + row[:, None], (row < rows)[:, None], 0.0)
    else:
        scales = load_block_scales(
            scales_ptr, row, left, rows, width // SCALE_BLOCK, SCHEME, BLOCK_N
        )
        values = times_blocks(unscaled, scales)
    if ROW_TENSOR_SCALES:
        values *= tl.load(tensor_scale_ptr + row[:, None], (row < rows)[:, None], 0.0)
    elif tensor_scale_ptr is not None:
        values *= tl.load(tensor_scale_ptr)

    saturated = tl.clamp(values, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if ELEMENT.is_fp8 and ELEMENT.mantissa_bits == 2:
        # E5M2 has codes for infinity, which stay infinite.
        saturated = tl.where(tl.abs(unscaled) > ELEMENT.max, values, saturated)
    column = left + tl.arange(0, BLOCK_N)
    if TRANSPOSE:
        out_ptr += row[:, None] + column.to(tl.int64)[None, :] * rows
    else:
        out_ptr += row[:, None] * length + column[None, :]
    tl.store(out_ptr, saturated, (row < rows)[:, None] & (column < length)[None, :])


def dequantize(packed: Packed, dtype: torch.dtype, *, transpose: bool = False) -> Tensor:
    """`reference.dequantize` in one launch."""
    rows, length = packed.rows, packed.length
    tile = tiles.TRANSPOSING_DEQUANTIZE if transpose else tiles.DEQUANTIZE
    out = packed.codes.new_empty((length, rows) if transpose else (rows, length), dtype=dtype)
    limit, by_row = torch.finfo(dtype).max, packed.has_row_tensor_scales
    launch(
        dequantize_kernel,
        ceil_div(rows, tile.rows) * ceil_div(length, tile.columns),
        (packed.codes.contiguous(), packed.scales.contiguous(), packed.tensor_scale, out),
        (rows, length, packed.width),
        (spec_of(packed.scheme), limit, transpose, by_row, tile.rows, tile.columns),
        tile,
    )
    return out
