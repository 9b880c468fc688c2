"""The cast that packs a weight, which may search for its scales.

It is an operator, so that a compiled training step finds the very scales that packing will.
"""

import torch
from torch import Tensor

from mxtensor.quant_kernels.cast import operators, reference
from mxtensor.quant_kernels.formats import elements, layouts
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme, parse_scheme
from mxtensor.quant_kernels.formats.table import E4M3, PER_TENSOR
from mxtensor.quant_kernels.runtime.operators import define_operator

SEARCH = "search"

# By the kind of scale: the steps to try from the usual code, and the range of valid codes. E4M3's
# larger scales move a block's maximum from 6 down to 4, where FP4's grid is finer.
_CANDIDATES = {"e8m0": ((-1,), 0, 254), "e4m3": ((-2, -1, 1, 2, 3, 4, 5, 6), 1, 126)}
_ELEMENTS_AT_ONCE = 2**22


def cast_weight(
    matrix: Tensor, scheme: Scheme, scale_mode: str, amax: Tensor | None = None
) -> Packed:
    """Quantize a weight along its rows, a slab at a time, to bound the temporary memory.

    Args:
        matrix: `[rows, length]`.
        scheme: How to quantize it. Swizzled scales and square blocks get the ordinary cast.
        scale_mode: `SEARCH`, or a mode of the format that replaces the scheme's.
        amax: A scalar that a scale over the whole tensor must cover, as well as the matrix's amax.
    """
    if scale_mode in scheme.format.scale_modes and scheme.format.is_float8:
        scheme = scheme.replace(scale_mode=scale_mode)
    if matrix.is_meta or not matrix.numel() or scheme.swizzled or scheme.block[0] > 1:
        return operators.cast_rows(matrix, scheme)
    parts = list(_cast_weight(matrix, scheme.key, scale_mode, amax))
    return operators.take_packed(parts, scheme, matrix.shape[1])


def _cast_by_slabs(matrix: Tensor, scheme: Scheme, scale_mode: str, amax: Tensor | None) -> Packed:
    rows, length = matrix.shape
    result = Packed.empty(matrix, scheme, rows, length)
    if scale_mode in scheme.format.scale_modes:
        scheme = scheme.replace(scale_mode=scale_mode)
    # A last row that holds the maximum gives every slab the same tensor scale.
    last_row = matrix[:0].float()
    if scheme.outer_block == PER_TENSOR:
        own = largest_magnitude(matrix)
        last_row = (own if amax is None else own.maximum(amax)).expand(1, length)
    step = max(_ELEMENTS_AT_ONCE // length, 1)
    for start in range(0, rows, step):
        values = reference.narrowed(matrix[start : start + step]).float()
        slab = operators.cast_rows(torch.cat([values, last_row]), scheme).take_rows(0, len(values))
        if scale_mode == SEARCH:
            slab = _searched(values, slab)
        result.codes[start : start + step] = slab.codes
        result.scales[start : start + step] = slab.scales
    return storable(result._replace(tensor_scale=slab.tensor_scale))


def storable(packed: Packed) -> Packed:
    """The cast with a tensor scale, if it has one, that survives a checkpoint."""
    if packed.tensor_scale is None:
        return packed
    # Checkpoints store the reciprocal. Of a number that is itself one, that loses nothing.
    return packed._replace(tensor_scale=packed.tensor_scale.reciprocal().reciprocal())


def largest_magnitude(tensor: Tensor) -> Tensor:
    """The tensor's amax, as an fp32 scalar, without a temporary of the tensor's size."""
    amax: Tensor = torch.linalg.vector_norm(tensor.detach(), torch.inf)
    return reference.narrowed(amax).float()


def _searched(values: Tensor, usual: Packed) -> Packed:
    """The `usual` cast of `values`, with each block's nearby scale of lowest squared error."""
    format = usual.scheme.format
    steps, lowest, highest = _CANDIDATES[format.scale]
    padded = layouts.pad_to(values, usual.rows, usual.width)
    blocks = padded.unflatten(1, (usual.scales.shape[1], -1))

    def scale_of(codes: Tensor) -> Tensor:
        if usual.tensor_scale is None:
            return reference.e8m0_values(codes.int())[..., None]
        return (elements.values_of(codes, E4M3) * usual.tensor_scale)[..., None]

    unit = scale_of(usual.scales)

    def error_of(codes: Tensor) -> Tensor:
        scale = scale_of(codes)
        rounded = elements.round_to(blocks / scale, format.element)
        # In units of the usual scale, where squares neither overflow nor vanish.
        return (rounded * (scale / unit) - blocks / unit).square().sum(2)

    best = usual.scales
    lowest_error = error_of(best)
    for step in steps:
        codes = (usual.scales.int() + step).clamp(lowest, highest).to(torch.uint8)
        error = error_of(codes)
        best = torch.where(error < lowest_error, codes, best)
        lowest_error = error.minimum(lowest_error)
    codes = elements.encode((blocks / scale_of(best)).flatten(1), format.element)
    return usual._replace(codes=layouts.pack_bits(codes, format.element.bits), scales=best)


_cast_weight = define_operator(
    "cast_weight(Tensor matrix, str scheme, str scale_mode, Tensor? amax) -> Tensor[]",
    lambda matrix, key, *options: _cast_by_slabs(matrix, parse_scheme(key), *options).tensors(),
    lambda matrix, key, *options: Packed.empty(matrix, parse_scheme(key), *matrix.shape).tensors(),
    has_plans=False,
)
