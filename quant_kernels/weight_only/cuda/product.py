"""Launches the CUDA kernels of the weight-only GEMM."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme, ceil_div
from mxtensor.quant_kernels.formats.table import WHOLE
from mxtensor.quant_kernels.runtime.cuda_launch import CudaKernel, TensorMap, launch_cuda
from mxtensor.quant_kernels.runtime.device import device_facts
from mxtensor.quant_kernels.weight_only.cuda import tiles
from mxtensor.quant_kernels.weight_only.cuda.tiles import FewTokens, ManyTokens, Problem

FORMATS = ("mxfp8", "mxfp4", "nvfp4", "float8_e4m3")
MOST_WEIGHTS = 3

_FOLDER = Path(__file__).parent
_PIECE_BYTES = 16
"""What a thread loads at once, and so the alignment that the kernels need."""
_ARRANGED_AT_ONCE = 16
"""The tokens that a program of `arrange_tokens.cu` takes."""


def joined_product(
    x: Tensor | Packed,
    weights: Sequence[Packed],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    residual: Tensor | None,
    bounds: Tensor | None,
) -> Tensor:
    """Launch the weights' products side by side, as `operators.joined_product` describes them."""
    rows, token_scales = (x.codes, x.scales.contiguous()) if isinstance(x, Packed) else (x, None)
    rows = _with_aligned_rows(rows)
    scheme, width = weights[0].scheme, weights[0].width
    groups = 1 if bounds is None else len(bounds) - 1
    problem = Problem(
        tokens=len(rows),
        groups=groups,
        outputs=tuple(weight.rows // groups for weight in weights),
        steps=ceil_div(width, tiles.STEP),
        bits=scheme.format.element.bits,
        block=scheme.block[1],
        has_fp8_tokens=token_scales is not None,
    )
    tiling = tiles.choose(device_facts(rows.device), problem)
    token_tiles = problem.token_tiles(tiling)
    padded_tokens = token_tiles * tiling.tile_tokens
    tile_count = problem.tiles(tiling)

    out = rows.new_empty((problem.tokens, sum(problem.outputs)), dtype=dtype)
    arranged = None
    if isinstance(tiling, ManyTokens):
        arranged = rows.new_empty(padded_tokens * problem.steps * tiles.STEP)

    # The fields of `Problem` in problem.cuh.
    absent = MOST_WEIGHTS - len(weights)
    tensors = [rows, arranged, token_scales, _contiguous(residual), bounds, out]
    codes_places, has_scale_for_each_row = [], False
    for weight, bias in zip(weights, biases, strict=True):
        codes_places.append((len(tensors), (weight.rows, weight.codes.shape[1])))
        block_scales, row_scales = _scales_of(weight)
        if block_scales is not None and isinstance(tiling, ManyTokens):
            block_scales = _in_whole_words(block_scales)
        # Ask every weight: one with a single row has a single scale either way.
        has_scale_for_each_row |= row_scales is not None and len(row_scales) > 1
        tensors += _aligned(weight.codes), block_scales, row_scales, _contiguous(bias)
    tensors += [None] * 4 * absent
    sizes = *problem.outputs, *[0] * absent, groups, problem.tokens, token_tiles
    sizes += rows.stride(0), rows.shape[1], width
    sizes += (int(has_scale_for_each_row),)

    kernels = kernels_for(scheme, dtype, problem, tiling)
    if isinstance(tiling, FewTokens):
        launch_cuda(kernels[0], tile_count, tensors, sizes)
        return out
    arranging, multiplying = kernels
    box = tiling.tile_rows, 4 * _PIECE_BYTES
    two_steps = 2 * tiles.STEP * problem.bits // 8
    maps = [TensorMap(place, shape, box, two_steps) for place, shape in codes_places]
    multiplying = multiplying._replace(tensor_maps=(*maps, *maps[:1] * absent))
    launch_cuda(arranging, padded_tokens // _ARRANGED_AT_ONCE * problem.steps, tensors, sizes)
    launch_cuda(multiplying, tile_count * tiling.splits, tensors, sizes)
    return out


def kernels_for(
    scheme: Scheme, dtype: torch.dtype, problem: Problem, tiling: FewTokens | ManyTokens
) -> list[CudaKernel]:
    """The variants of the kernels that a tiling launches, in their order."""
    macros = {
        "BITS": problem.bits,
        "NVFP4": scheme.format.name == "nvfp4",
        "FLOAT8": scheme.format.is_float8,
        "HAS_BLOCK_SCALES": scheme.block[1] != WHOLE,
        "SWIZZLED": scheme.swizzled,
        "FP16": dtype == torch.float16,
        "FP8_TOKENS": problem.has_fp8_tokens,
    }
    macros |= {name.upper(): value for name, value in tiling._asdict().items()}
    shared_bytes = tiling.shared_bytes(problem)
    if isinstance(tiling, FewTokens):
        del macros["WARPS"]  # The kernel reads it from its launch.
        return [
            _kernel("few_tokens", macros, 32 * tiling.warps)._replace(shared_bytes=shared_bytes)
        ]
    del macros["SPLITS"]  # Likewise.
    multiplying = _kernel("many_tokens", macros, 2 * tiling.tile_rows)
    # Arranging knows no rows, so all their tiles share one compilation.
    macros |= dict.fromkeys(("TILE_ROWS", "STAGES", "RESIDENT", "BATCH"), 1)
    return [
        _kernel("arrange_tokens", macros, 4 * _ARRANGED_AT_ONCE),
        multiplying._replace(shared_bytes=shared_bytes, cluster=tiling.splits),
    ]


def _kernel(name: str, macros: dict[str, int], threads: int) -> CudaKernel:
    return CudaKernel(_FOLDER / f"{name}.cu", tuple(macros.items()), threads, starts_early=True)


def _scales_of(weight: Packed) -> tuple[Tensor | None, Tensor | None]:
    """The scales that multiply a weight's blocks, and those that multiply its rows' sums."""
    if weight.scheme.block[1] == WHOLE:
        return None, weight.scales.contiguous()
    return _aligned(weight.scales), _contiguous(weight.tensor_scale)


def _in_whole_words(scales: Tensor) -> Tensor:
    """The scales, padded if `many_tokens.cu`, which loads four at once, would pass their end."""
    padding = -scales.nbytes % 4
    return F.pad(scales.flatten(), (0, padding)) if padding else scales


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _PIECE_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _with_aligned_rows(x: Tensor) -> Tensor:
    """`x`, or a copy padded with zeros, whose rows are aligned and hold whole octets."""
    if padding := -x.shape[1] % 8:
        x = F.pad(x, (0, padding))
    rows_are_aligned = x.stride(1) == 1 and x.stride(0) % 8 == 0 and x.stride(0) < 2**31
    if rows_are_aligned and x.data_ptr() % _PIECE_BYTES == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
