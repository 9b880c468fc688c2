"""Tile shapes. Measured tables rather than autotuning, so that a new shape never stalls a step."""

import functools
from typing import NamedTuple

import torch

from mxtensor.quant_kernels.formats import PER_ROW
from mxtensor.quant_kernels.scheme import Scheme

_LONGEST_WHOLE_ROW = 16384


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    band: int = 1
    """How many tiles, one under another, run in sequence."""
    column_load: int = 0
    """If set, the columnwise cast reads the tile itself, this many elements per load."""
    run: int = 16
    stages: int = 1


LINE_AMAX = Tile(64, 128, 2)
TENSOR_AMAX = Tile(128, 128, 4)
DECODE = Tile(8, 512, 4)
TRANSPOSING_DECODE = Tile(64, 128, 4)
HADAMARD = Tile(16, 256, 4)

# By the directions written (rowwise, columnwise), then by what one scale covers: a row or more,
# a short block, or 128 elements.
_CAST = {
    (True, False): {"outer": Tile(16, 256, 2), "short": Tile(8, 512, 2), "long": Tile(16, 256, 2)},
    (False, True): {"outer": Tile(64, 128, 4), "short": Tile(32, 128, 1), "long": Tile(128, 32, 1)},
    (True, True): {"outer": Tile(64, 128, 4), "short": Tile(32, 64, 1), "long": Tile(128, 128, 4)},
}
_NARROW_ROWWISE = Tile(16, 256, 2)
_SQUARES = {16: Tile(32, 64, 1), 32: Tile(32, 64, 1), 128: Tile(128, 128, 8)}


@functools.cache
def cast_tile(scheme: Scheme, rowwise: bool, columnwise: bool) -> Tile:
    height, side = scheme.block
    if height > 1:
        return _SQUARES[height]
    if not columnwise and scheme.format.element.bits < 8:
        return _NARROW_ROWWISE
    return _CAST[rowwise, columnwise]["long" if side > 32 else "short" if side else "outer"]


def holds_whole_rows(scheme: Scheme, length: int) -> bool:
    """Whether the scheme needs row maxima, and a row fits in one program's registers."""
    return scheme.outer_block == PER_ROW and scheme.block[0] == 1 and length <= _LONGEST_WHOLE_ROW


@functools.cache
def whole_rows(width: int, persistent: bool) -> Tile:
    columns = max(1 << (width - 1).bit_length(), 256)
    rows = max(4096 // columns, 1)
    if persistent:
        return Tile(rows, columns, rows * columns // 1024, stages=3)
    return Tile(rows, columns, max(columns // 2048, 4))


@functools.cache
def resident_programs(device: torch.device, tile: Tile) -> int:
    """How many programs the device runs at once, at up to 128 registers a thread."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return processors * max(16 // tile.warps, 1)
