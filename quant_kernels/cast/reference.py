"""The definition of every cast, in plain PyTorch. The kernels give these bytes.

A block's amax is its largest magnitude. A cast derives a scale from it, divides the block by that
scale, and rounds each quotient to the element type. For the MX formats, see the specification
linked in `formats.table`. NVFP4's two levels of scales, and the random Hadamard transform, are in
https://arxiv.org/abs/2509.25149.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxtensor.quant_kernels.cast.slabs import Slab, slabs
from mxtensor.quant_kernels.formats import elements, layouts
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme, ceil_div, round_up
from mxtensor.quant_kernels.formats.sources import Source, evaluate
from mxtensor.quant_kernels.formats.table import (
    E2M1,
    E4M3,
    EXACT,
    FOUR_OR_SIX,
    PER_ROW,
    PER_TENSOR,
    WHOLE,
)

HADAMARD_SIZE = 16
HADAMARD_SIGNS = 0b1011_0010_0111_0100
"""Bit i flips token i of each group. Random once, so that both operands of a GEMM agree."""

_E8M0_NAN = 255


def cast(
    matrix: Tensor | Source,
    scheme: Scheme,
    *,
    rowwise: bool,
    columnwise: bool,
    seed: Tensor | None = None,
    prior_amax: Tensor | None = None,
    maxima: Tensor | None = None,
    measure: bool = False,
) -> tuple[list[Packed], Tensor | None]:
    """Quantize a matrix, its transpose or both. `operators.cast` describes the arguments.

    Returns:
        The casts that were asked for, rowwise first, and the measured maxima or None.
    """
    values = narrowed(evaluate(matrix) if isinstance(matrix, Source) else matrix).detach()
    results = []
    if rowwise:
        results.append(quantize(values, scheme, seed, prior_amax))
    if columnwise:
        results.append(quantize(values.t(), scheme, seed, prior_amax))
    if prior_amax is None and not measure:
        return results, None
    if scheme.outer_block == PER_TENSOR:
        return results, _amax_by_slabs(values, values.shape[1], PER_TENSOR)
    return results, _amax_by_slabs(values.t(), len(values), PER_ROW).flatten()


def cast_stacked(
    parts: Sequence[Tensor],
    scheme: Scheme,
    *,
    rowwise: bool,
    columnwise: bool,
    maxima: Tensor | None = None,
    measure: bool = False,
) -> tuple[list[Packed], Tensor | None]:
    """`cast` of the matrix that has these parts one under another."""
    stack = torch.cat(list(parts))
    return cast(
        stack, scheme, rowwise=rowwise, columnwise=columnwise, maxima=maxima, measure=measure
    )


def narrowed(x: Tensor) -> Tensor:
    """An fp64 tensor as fp32, saturating so that finite values stay finite. Others as they are."""
    if x.dtype != torch.float64:
        return x
    limit = torch.finfo(torch.float32).max
    return torch.where(x.isinf(), x, x.clamp(-limit, limit)).float()


def quantize(
    values: Tensor, scheme: Scheme, seed: Tensor | None = None, prior_amax: Tensor | None = None
) -> Packed:
    """Quantize a matrix along its rows.

    Args:
        values: `[rows, length]`, in fp32 or a narrower dtype.
        scheme: How to quantize it.
        seed: One int64, for stochastic rounding.
        prior_amax: fp32 `[1, 1]`. If positive, it stands in for the amax of every block.
    """
    rows, length = values.shape
    stored = scheme.stored
    width = scheme.width(length)
    amax = _amax_by_slabs(values, width, scheme.block)
    if prior_amax is not None:
        amax = torch.where(prior_amax > 0, prior_amax, amax)

    tensor_scale = None
    if scheme.format.scale == "e4m3":
        scales, multiplier, tensor_scale = _two_level_scales(amax, scheme)
        if scheme.scale_mode == FOUR_OR_SIX:
            scales, multiplier = _four_or_six(values, width, amax, scales, tensor_scale)
    elif scheme.scale_mode == EXACT:
        scales = _exact_scale(amax, scheme.format.element.max, 2.0**-126)
        multiplier = scales.reciprocal()
    else:
        exponents = _scale_exponents(amax, scheme)
        multiplier = _inverse(exponents)
        scales = e8m0_values(exponents) if scheme.format.is_float8 else exponents.to(torch.uint8)
    if scheme.folded:
        scales, relative_scales = _folded_scales(amax, exponents, scheme)

    element = stored.format.element
    codes = values.new_empty((rows, stored.bytes_in(width)), dtype=torch.uint8)
    for slab in slabs(rows, width, values.device):
        scaled = _times_blocks(_read(values, slab), slab.of_blocks(multiplier))
        dither = None
        if scheme.stochastic and seed is not None:
            corner = slab.rows.start, slab.columns.start
            dither = elements.dither_for(seed, *slab.shape, corner=corner)
        if scheme.folded:
            # Round to the block format, then move each block's scale into the exponents of FP8.
            rounded = elements.round_to(scaled, scheme.format.element, dither)
            scaled = _times_blocks(rounded, slab.of_blocks(relative_scales))
            dither = None
        encoded = elements.encode(scaled, element, dither)
        slab.of_codes(codes, stored).copy_(layouts.pack_bits(encoded, element.bits))
    return Packed.assemble(
        codes, scales[:, : stored.blocks_in(length)], tensor_scale, stored, length
    )


def dequantize(packed: Packed, dtype: torch.dtype, *, transpose: bool = False) -> Tensor:
    """The values, computed in fp32 and saturated to `dtype`, as a contiguous matrix."""
    scheme = packed.scheme
    element = scheme.format.element
    scales = packed.scale_matrix()
    scales = layouts.pad_to(scales, scales.shape[0], scheme.blocks_in(packed.width))
    if scheme.format.scale == "e8m0":
        scales = e8m0_values(scales.int())
    elif scheme.format.scale == "e4m3":
        scales = elements.values_of(scales, E4M3)
    limit = torch.finfo(dtype).max
    shape = (packed.length, packed.rows) if transpose else (packed.rows, packed.length)
    result = packed.codes.new_empty(shape, dtype=dtype)
    by_rows = result.t() if transpose else result
    for slab in slabs(packed.rows, packed.width, result.device):
        codes = layouts.unpack_bits(slab.of_codes(packed.codes, scheme), element.bits)
        unscaled = elements.values_of(codes, element)
        values = _times_blocks(unscaled, slab.of_blocks(scales))
        if packed.tensor_scale is not None:
            values = values * slab.of_blocks(packed.tensor_scale)
        values = torch.where(unscaled.isinf(), values, values.clamp(-limit, limit))
        without_padding = by_rows[slab.rows, slab.columns]
        without_padding.copy_(values[:, : without_padding.shape[1]])
    return result


def hadamard(x: Tensor) -> Tensor:
    """Rotate each group of 16 rows, zero-padded, by an orthogonal matrix with random signs.

    It spreads an outlier over its group. Applied to both operands, it cancels in `a.T @ b`.
    """
    rows = round_up(x.shape[0], HADAMARD_SIZE)
    columns = x.shape[1]
    groups = layouts.pad_to(x.float(), rows, columns)
    groups = groups.reshape(rows // HADAMARD_SIZE, HADAMARD_SIZE, columns)
    flipped = (HADAMARD_SIGNS >> torch.arange(HADAMARD_SIZE, device=x.device)) & 1
    groups = groups * torch.where(flipped[:, None] == 1, -0.25, 0.25).float()
    for _ in range(4):  # Butterfly stages. The factor of 1/4 above makes their product orthogonal.
        even, odd = groups[:, 0::2], groups[:, 1::2]
        groups = torch.cat([even + odd, even - odd], 1)
    return groups.view(rows, columns).to(x.dtype)


def e8m0_values(exponents: Tensor) -> Tensor:
    """2^(byte - 127) in fp32, from E8M0 bytes held as int32.

    The byte is fp32's exponent field. At its two ends that alone would give 0 and infinity, which
    the top mantissa bit turns into 2^-127 and NaN.
    """
    at_an_end = (exponents == 0) | (exponents == _E8M0_NAN)
    return ((exponents << 23) | (at_an_end.int() << 22)).view(torch.float32)


def _read(values: Tensor, slab: Slab) -> Tensor:
    """A slab's values as contiguous fp32, with zeros past the matrix's last column."""
    return layouts.pad_to(values[slab.rows, slab.columns].float(), *slab.shape).contiguous()


def _amax_by_slabs(values: Tensor, width: int, block: tuple[int, int]) -> Tensor:
    """`_amax` in fp32 of a matrix that is padded to `width`, without a temporary of its size."""
    rows = values.shape[0]
    height, side = block
    in_rows = values.new_zeros((rows, 1 if side == WHOLE else width // side), dtype=torch.float32)
    for slab in slabs(rows, width, values.device):
        so_far = slab.of_blocks(in_rows)
        so_far.copy_(so_far.maximum(_amax(_read(values, slab), (1, side))))
    if height == 1:
        return in_rows
    return _amax(in_rows, block if block == PER_TENSOR else (height, 1))


def _amax(values: Tensor, block: tuple[int, int]) -> Tensor:
    """The largest magnitude in each block, repeated in each of its rows. NaN wins."""
    rows, width = values.shape
    if block == PER_TENSOR:
        return _amax(values.reshape(1, rows * width), PER_ROW)
    if block[1] == WHOLE:
        return values.abs().amax(1, keepdim=True) if width else values.new_zeros(rows, 1)
    height, side = block
    count = width // side
    amax = values.abs().view(rows, count, side).amax(2)
    if height == 1:
        return amax
    groups = layouts.pad_to(amax, round_up(rows, height), count)
    groups = groups.view(ceil_div(rows, height), height, count)
    return groups.amax(1).repeat_interleave(height, 0)[:rows]


def _times_blocks(values: Tensor, factors: Tensor) -> Tensor:
    """`[rows, width]` values, each block of a row times its own of `[rows, blocks]` factors."""
    rows, width = values.shape
    count = factors.shape[1]
    blocks = values.view(rows, count, width // max(count, 1))
    return (blocks * factors[:, :, None]).view(rows, width)


def _scale_exponents(amax: Tensor, scheme: Scheme) -> Tensor:
    """The E8M0 byte of each block, as int32.

    It is the amax's exponent field, rounded as `Scheme.scale_carry` says, less the element type's
    largest exponent. Integer arithmetic is exact on every device, which `log2` is not.
    """
    bits = amax.view(torch.int32)
    # Gives a subnormal in the binade of 2^-127 the mantissa that it would have as a normal number.
    bits = torch.where(bits < 2**23, 2 * bits - 2**23, bits)
    exponents = ((bits + scheme.scale_carry) >> 23) - scheme.format.element.max_exponent
    return torch.where(amax.isfinite(), exponents.clamp(0, 254), _E8M0_NAN)


def _folded_scales(amax: Tensor, exponents: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The one scale of each row, and each block's scale over its row's. Both are powers of two."""
    largest = _scale_exponents(_amax(amax, PER_ROW), scheme)
    is_nan = largest == _E8M0_NAN
    row_exponent = torch.where(is_nan, largest, (largest - scheme.fold_shift).clamp(min=0))
    relative = torch.where(is_nan, largest, (exponents - row_exponent + 127).clamp(min=0))
    return e8m0_values(row_exponent), e8m0_values(relative)


def _inverse(exponents: Tensor) -> Tensor:
    """The reciprocal of each E8M0 scale, in fp32."""
    return e8m0_values(torch.where(exponents == _E8M0_NAN, exponents, 254 - exponents))


def _exact_scale(amax: Tensor, largest: float, smallest_scale: float) -> Tensor:
    """`amax / largest`, and at least `smallest_scale`. NaN unless the amax is finite."""
    # A tensor divisor: CUDA turns division by a Python number into a multiplication.
    scale = (amax / torch.full_like(amax, largest)).clamp(min=smallest_scale)
    return torch.where(amax.isfinite(), scale, torch.nan)


def _two_level_scales(amax: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
    """E4M3 block scales, the blocks' multipliers and the fp32 tensor scale."""
    largest = scheme.format.element.max
    # The floor keeps the multiplier of the smallest block scale finite.
    tensor_scale = _exact_scale(_amax(amax, PER_TENSOR), largest * E4M3.max, 2.0**-118)
    inverse = tensor_scale.reciprocal()
    wanted = _wanted_scales(amax, inverse, largest)
    scales = elements.encode(wanted, E4M3)
    if scheme.stochastic:
        # A scale that rounds down would saturate the block's largest elements: a bias.
        scales = scales + (elements.values_of(scales, E4M3) < wanted)
    return scales, inverse / elements.values_of(scales, E4M3), tensor_scale


def _wanted_scales(amax: Tensor, inverse: Tensor, peak: float) -> Tensor:
    """The block scales, in E4M3's range but not yet rounded, that map each amax to `peak`."""
    return (amax * (inverse * (1 / peak))).clamp(2.0**-9, E4M3.max)


def _four_or_six(
    values: Tensor, width: int, amax: Tensor, for_six: Tensor, tensor_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Each block's scale of lower squared error, for a peak of 6 or of 4, and its multiplier."""
    inverse = tensor_scale.reciprocal()
    for_four = elements.encode(_wanted_scales(amax, inverse, 4.0), E4M3)
    scales = for_six.clone()
    for slab in slabs(len(values), width, values.device):
        part, six, four = _read(values, slab), slab.of_blocks(scales), slab.of_blocks(for_four)
        is_better = _block_errors(part, four, inverse) < _block_errors(part, six, inverse)
        six.copy_(torch.where(is_better, four, six))
    return scales, inverse / elements.values_of(scales, E4M3)


def _block_errors(values: Tensor, scale_codes: Tensor, inverse: Tensor) -> Tensor:
    """A multiple of each NVFP4 block's squared error under these scales.

    It is summed in integers, 1,024 to an element's unit, so that the order of the sum can't matter.
    """
    scales = elements.values_of(scale_codes, E4M3)
    scaled = _times_blocks(values, inverse / scales).abs().clamp(max=8.0)
    errors = (elements.round_to(scaled, E2M1) * 1024).int() - (scaled * 1024).int()
    return errors.square().unflatten(1, (scales.shape[1], -1)).sum(2).float() * (scales * scales)
