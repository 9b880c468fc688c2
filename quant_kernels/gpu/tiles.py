"""Tile shapes. Measured tables rather than autotuning, so that a new shape never stalls a step."""

import functools
from typing import NamedTuple

import torch

from mxtensor.quant_kernels.scheme import Scheme

_LONGEST_WHOLE_ROW = 16384
_SHORTEST_PERSISTENT_ROW = 3072
_LARGEST_SMALL_SIDE = 512


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    band: int = 1
    """How many tiles, one under another, run in sequence."""
    stages: int = 1
    registers: int | None = None
    """A cap per thread that lets more programs run at once."""


LINE_AMAX = Tile(64, 128, 2)
TENSOR_AMAX = Tile(128, 128, 4)
DECODE = Tile(8, 512, 4)
TRANSPOSING_DECODE = Tile(64, 128, 4)
HADAMARD = Tile(16, 256, 4)

# By the directions written (rowwise, columnwise), then by what one scale covers: a row or more,
# a short block, or 128 elements.
_CAST = {
    (True, False): {"outer": Tile(16, 256, 2), "short": Tile(8, 512, 2), "long": Tile(16, 256, 2)},
    (False, True): {
        "outer": Tile(64, 128, 4),
        "short": Tile(32, 128, 1, 16),
        "long": Tile(128, 32, 1),
    },
    (True, True): {
        "outer": Tile(64, 128, 4),
        "short": Tile(32, 64, 1, 8),
        "long": Tile(128, 128, 4),
    },
}
_FP4_ROWWISE = Tile(16, 256, 2)
_MXFP8_BOTH = Tile(32, 128, 1, registers=168)
_SQUARES = {16: Tile(32, 64, 1), 32: Tile(32, 64, 1), 128: Tile(128, 128, 8)}


@functools.cache
def cast_tile(scheme: Scheme, rowwise: bool, columnwise: bool) -> Tile:
    height, side = scheme.block
    if height > 1:
        return _SQUARES[height]
    if not columnwise and scheme.format.element.bits == 4:
        return _FP4_ROWWISE
    plain_mxfp8 = scheme.format.element.is_fp8 and side == 32 and not scheme.folded
    if rowwise and columnwise and plain_mxfp8 and not scheme.stochastic:
        return _MXFP8_BOTH
    return _CAST[rowwise, columnwise]["long" if side > 32 else "short" if side else "outer"]


def is_small(rows: int, columns: int) -> bool:
    """Whether two more launches would cost more than each tile reading its rows and columns."""
    return max(rows, columns) <= _LARGEST_SMALL_SIDE


def holds_whole_rows(scheme: Scheme, length: int, columnwise: bool) -> bool:
    """Whether a row fits in one program's registers, and is long enough to collect maxima."""
    shortest = _SHORTEST_PERSISTENT_ROW if columnwise else 0
    return scheme.block[0] == 1 and shortest <= length <= _LONGEST_WHOLE_ROW


@functools.cache
def whole_rows(width: int, persistent: bool) -> Tile:
    columns = max(1 << (width - 1).bit_length(), 256)
    if persistent:
        rows = max(8192 // columns, 1)
        return Tile(rows, columns, rows * columns // 1024, stages=3)
    return Tile(max(4096 // columns, 1), columns, max(columns // 2048, 4))


@functools.cache
def resident_programs(device: torch.device, tile: Tile) -> int:
    """How many programs the device runs at once, at up to 128 registers a thread."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return processors * max(16 // tile.warps, 1)
