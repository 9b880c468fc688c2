"""Tile shapes. Measured tables rather than autotuning, so that a new shape never stalls a step."""

import functools
from typing import NamedTuple

from mxtensor.quant_kernels.formats import PER_ROW
from mxtensor.quant_kernels.scheme import Scheme

LONGEST_RESIDENT_ROW = 16384
"""A row this long fits one program's registers, so its maximum needs no pass of its own."""


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    column_load: int = 0
    """If set, the columnwise cast reads the tile itself, this many elements per load."""


AMAX = Tile(64, 256, 4)
DECODE = Tile(32, 128, 4)
HADAMARD = Tile(16, 512, 4)

# By the directions written (rowwise, columnwise), then by what one scale covers.
CAST = {
    (True, False): {
        "block": Tile(32, 128, 4),
        "outer": Tile(32, 128, 4),
        "large": Tile(32, 128, 4),
    },
    (False, True): {"block": Tile(64, 64, 2), "outer": Tile(64, 128, 4), "large": Tile(128, 64, 4)},
    (True, True): {"block": Tile(32, 64, 1), "outer": Tile(64, 128, 4), "large": Tile(128, 128, 8)},
}


@functools.cache
def cast_tile(rowwise: Scheme | None, columnwise: Scheme | None) -> Tile:
    """The table's tile, grown until it holds whole blocks of both schemes."""
    blocks = [rowwise.block] if rowwise else []
    blocks += [columnwise.block[::-1]] if columnwise else []
    tallest, widest = (max(sides) for sides in zip(*blocks, strict=True))
    side = max(tallest, widest)
    kind = "large" if side > 32 else "block" if side > 1 else "outer"
    tile = CAST[rowwise is not None, columnwise is not None][kind]
    rows, columns = max(tile.rows, tallest), max(tile.columns, widest)
    warps = min(8, tile.warps * rows * columns // (tile.rows * tile.columns))
    return Tile(rows, columns, warps, tile.column_load)


def whole_row_tile(scheme: Scheme, length: int) -> Tile | None:
    """A tile of whole rows, if the scheme needs row maxima and the rows are short enough."""
    if scheme.outer_block != PER_ROW or scheme.block[0] != 1 or length > LONGEST_RESIDENT_ROW:
        return None
    columns = max(1 << (scheme.width(length) - 1).bit_length(), 256)
    return Tile(max(4096 // columns, 1), columns, max(columns // 2048, 4))
