"""A few plain rows times a packed matrix, or each group's times its own, decoded in registers.

The weights are the dot's left operand, where tensor cores take 64 rows, and the tokens its right.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor.quant_kernels.gpu import tiles
from mxtensor.quant_kernels.gpu.decode_kernel import load_block_scales
from mxtensor.quant_kernels.gpu.elements import decode, load_codes
from mxtensor.quant_kernels.gpu.launch import launch
from mxtensor.quant_kernels.gpu.scales import times_blocks
from mxtensor.quant_kernels.gpu.spec import spec_of
from mxtensor.quant_kernels.packed import Packed
from mxtensor.quant_kernels.scheme import ceil_div


@triton.jit
def _two_fp4(words: tl.tensor, NIBBLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This nibble of each half of the words, as bf16 values times 2^-126.

    One product copies both nibbles to the sign's place and the exponent's, and a mask picks.
    """
    LOW: tl.constexpr = 4 * (NIBBLE % 2)
    pair = (words >> 8 * (NIBBLE // 2) & 0x000F000F << LOW) * (0x1040 >> LOW) & 0x81C081C0
    return _as_bf16(pair), _as_bf16(pair >> 16)


@triton.jit
def _as_bf16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _fp4_as_bf16(
    pointer: tl.tensor, row: tl.tensor, left: tl.tensor, blocks: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """`blocks` counts runs of 32 elements."""
    word = left // 32 * 4 + tl.arange(0, C // 8)
    pointer = pointer.to(tl.pointer_type(tl.uint32)) + row[:, None] * (blocks * 4)
    words = tl.load(pointer + word[None, :], (word < blocks * 4)[None, :], 0)
    v0, v4 = _two_fp4(words, 0)
    v1, v5 = _two_fp4(words, 1)
    v2, v6 = _two_fp4(words, 2)
    v3, v7 = _two_fp4(words, 3)
    even, odd = tl.join(tl.join(v0, v4), tl.join(v2, v6)), tl.join(tl.join(v1, v5), tl.join(v3, v7))
    lift = _as_bf16(tl.full((1, 1), (127 + 126) << 7, tl.uint32))
    return tl.reshape(tl.join(even, odd), (row.shape[0], C)) * lift


@triton.jit
def _busy_group(
    bounds_ptr: tl.tensor, count: tl.tensor, nth: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """The `nth` group that has rows, or `count`."""
    group = tl.arange(0, G)
    inside = group < count
    busy = tl.load(bounds_ptr + group + 1, inside, 0) > tl.load(bounds_ptr + group, inside, 0)
    return tl.sum((inside & (tl.cumsum(busy.to(tl.int32), 0) <= nth)).to(tl.int32), 0)


@triton.jit(do_not_specialize=["count", "tokens", "splits"])
def packed_product_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tensor_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    G: tl.constexpr,
    M: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    ELEMENT: tl.constexpr = S.element
    down = tl.cdiv(outputs, R)
    output, part = tl.program_id(0) % down * R + tl.arange(0, R), tl.program_id(0) // down
    split = part % splits
    # Rows past the end repeat the last one, which spares the loop a mask.
    row = tl.minimum(output, outputs - 1).to(tl.int64)
    if bounds_ptr is None:
        start, stop = 0, tokens
    else:
        group = _busy_group(bounds_ptr, count, part // splits, G)
        if group == count:
            return
        start, stop = tl.load(bounds_ptr + group), tl.load(bounds_ptr + group + 1)
        row += group.to(tl.int64) * outputs
    steps, rows = tl.cdiv(length, C), count.to(tl.int64) * outputs
    for top in range(start, stop, M):
        token = (top + tl.arange(0, M)).to(tl.int64)
        total = tl.zeros((R, M), tl.float32)
        for step in tl.range(
            split * steps // splits, (split + 1) * steps // splits, num_stages=STAGES
        ):
            left = step * C
            column = left + tl.arange(0, C)
            inside = (column < length)[:, None] & (token < stop)[None, :]
            x = tl.load(x_ptr + column[:, None] + token[None, :] * stride, inside, 0)
            scales = load_block_scales(scales_ptr, row, left, rows, blocks, S, C)
            if ELEMENT.bits == 4 and tl.bfloat16 == DTYPE:
                elements = _fp4_as_bf16(codes_ptr, row, left, width // 32, C)
                weights = times_blocks(elements, scales.to(tl.bfloat16))
            else:
                codes = load_codes(codes_ptr, row, left, rows, width, C, ELEMENT.bits)
                weights = times_blocks(decode(codes, ELEMENT), scales)
                if tl.float16 == DTYPE:
                    weights = tl.clamp(weights, -65504.0, 65504.0, tl.PropagateNan.ALL)
            total = tl.dot(weights.to(DTYPE), x, total)
        if tensor_scale_ptr is not None:
            total *= tl.load(tensor_scale_ptr)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + row, split == 0, 0).to(tl.float32)[:, None]
        place = (split * tokens.to(tl.int64) + token[None, :]) * outputs + output[:, None]
        tl.store(out_ptr + place, total, (output < outputs)[:, None] & (token < stop)[None, :])


def packed_product(x: Tensor, weight: Packed, bias: Tensor | None, bounds: Tensor | None) -> Tensor:
    x, scheme = x if x.stride(1) == 1 else x.contiguous(), weight.scheme
    (tokens, length), count = x.shape, 1 if bounds is None else len(bounds) - 1
    outputs, busy = weight.rows // count, min(count, tokens)
    tile, height = tiles.packed_product(ceil_div(tokens, count), scheme.format.element.bits)
    programs = busy * ceil_div(outputs, tile.rows)
    splits = tiles.splits_of_sum(x.device, programs, ceil_div(length, tile.columns))
    out = x.new_empty((splits, tokens, outputs), dtype=x.dtype if splits == 1 else torch.float32)
    parts = weight.codes.contiguous(), weight.scales.contiguous(), weight.tensor_scale
    sizes = count, tokens, outputs, length, weight.width, scheme.blocks_in(weight.width), splits
    constants = triton.next_power_of_2(count), height, tile.rows, tile.columns, tile.stages
    launch(
        packed_product_kernel,
        programs * splits,
        (x, *parts, None if bias is None else bias.contiguous(), bounds, out),
        (x.stride(0), *sizes),
        (spec_of(scheme), *constants),
        tile,
    )
    # Summed in a fixed order rather than by atomics, so that results repeat.
    return out.view(tokens, outputs) if splits == 1 else out.sum(0).to(x.dtype)
