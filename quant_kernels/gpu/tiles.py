"""Tile shapes. Measured tables rather than autotuning, so that a new shape never stalls a step."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats import WHOLE
from mxtensor.quant_kernels.scheme import Scheme

_LONGEST_WHOLE_ROW = 16384
_SHORTEST_PERSISTENT_ROW = 3072
_LARGEST_SMALL_SIDE = 512
_SCRATCH_BYTES = 18 * 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    band: int = 1
    """How many tiles, one under another, run in sequence."""
    stages: int = 1
    registers: int | None = None
    """A cap per thread that lets more programs run at once."""
    contracts: bool = True
    """Whether the compiler may skip the rounding between a product and a sum."""


DECODE = Tile(8, 512, 4)
TRANSPOSING_DECODE = Tile(64, 128, 4)
HADAMARD = Tile(16, 256, 4)
EVALUATE = Tile(8, 256, 4)
GROUPED_PRODUCT = Tile(128, 128, 8)
SUM_SPLITS = Tile(1, 512, 4)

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
_FP4_ROWWISE, _MXFP4_ROWWISE = Tile(16, 256, 2), Tile(32, 128, 1)
_COMPUTED_COLUMNS = Tile(64, 64, 4)
_MXFP8_BOTH = Tile(32, 128, 1, registers=168)
_SQUARES = {16: Tile(32, 64, 1), 32: Tile(32, 64, 1), 128: Tile(128, 128, 8)}
_LINE_AMAX, _TENSOR_AMAX = Tile(64, 128, 2), Tile(128, 128, 4)
_ACTIVATION_BACKWARD = {"two passes": Tile(32, 64, 2), "one pass": Tile(32, 64, 1, 8)}
_LONG_BLOCKS_BACKWARD = Tile(128, 128, 16)


def _spread(tile: Tile) -> Tile:
    """A tile that computes its values needs more registers for each, so a thread takes 32."""
    warps = max(tile.warps, tile.rows * tile.columns // 1024)
    return tile._replace(warps=warps, registers=None)


def amax_tile(by_line: bool, computed: bool) -> Tile:
    if computed:
        return _spread(_LINE_AMAX)
    return _LINE_AMAX if by_line else _TENSOR_AMAX


def cast_tile(scheme: Scheme, rowwise: bool, columnwise: bool, computed: bool = False) -> Tile:
    if computed and columnwise and scheme.block[1] == WHOLE:
        return _COMPUTED_COLUMNS
    if computed:
        return _spread(cast_tile(scheme, rowwise, columnwise))
    height, side = scheme.block
    if height > 1:
        return _SQUARES[height]
    # Anything more than this would spill registers in the tiles that give a thread 128 elements.
    plain_mx = side == 32 and not (scheme.folded or scheme.stochastic)
    if not columnwise and scheme.format.element.bits == 4:
        return _MXFP4_ROWWISE if plain_mx else _FP4_ROWWISE
    if rowwise and columnwise and plain_mx and scheme.format.element.is_fp8:
        return _MXFP8_BOTH
    return _CAST[rowwise, columnwise]["long" if side > 32 else "short" if side else "outer"]


def activation_backward(schemes: Sequence[Scheme], direct: bool) -> Tile:
    if any(scheme.block[1] > 32 for scheme in schemes):
        return _LONG_BLOCKS_BACKWARD
    return _ACTIVATION_BACKWARD["one pass" if direct else "two passes"]


def rotary(half: int) -> Tile:
    columns = power_of_two(half)
    return Tile(max(1024 // columns, 1), columns, 4, contracts=False)


class PackedProduct(NamedTuple):
    tile: Tile
    tokens: int
    """How many meet a tile of weights at once."""
    sharers: int = 1
    """4 if each warp takes a part of a step's columns, or 1 if they share out the rows."""
    span: int = 32
    """The neighbouring elements of a row that one thread takes."""


def packed_product(tokens: int, scheme: Scheme, dtype: torch.dtype) -> PackedProduct:
    """Many small programs hide the decoding best. Each reads all the tokens, so few must come."""
    bits = scheme.format.element.bits
    reads_to_registers = bits != 6 and dtype == torch.bfloat16 and not scheme.swizzled
    if tokens <= 8 and reads_to_registers:
        return PackedProduct(Tile(16, 512, 4, registers=64 if bits == 4 else 72), 8, 4, 128 // bits)
    if tokens <= 16 and reads_to_registers and bits == 4:
        return PackedProduct(Tile(32, 512, 4, registers=128), 16, 4)
    if tokens <= 16:
        return PackedProduct(Tile(64, 256, 4, stages=3, registers=255), 16)
    return PackedProduct(Tile(128, 128, 4, stages=3, registers=255), min(power_of_two(tokens), 64))


def splits_of_sum(device: torch.device, tile: Tile, programs: int, steps: int) -> int:
    """Into how many parts to cut a sum of `steps`, so that the programs fill the card once."""
    return max(min(resident_programs(device, tile) // programs, steps // 4), 1)


def is_small(rows: int, columns: int) -> bool:
    """Whether two more launches would cost more than each tile reading its rows and columns."""
    return max(rows, columns) <= _LARGEST_SMALL_SIDE


def holds_whole_rows(scheme: Scheme, length: int, columnwise: bool) -> bool:
    """Whether a row fits in one program's registers, and is long enough to collect maxima."""
    shortest = _SHORTEST_PERSISTENT_ROW if columnwise else 0
    return scheme.block[0] == 1 and shortest <= length <= _LONGEST_WHOLE_ROW


@functools.cache
def whole_rows(width: int, persistent: bool) -> Tile:
    columns = max(power_of_two(width), 256)
    if persistent:
        rows = max(8192 // columns, 1)
        return Tile(rows, columns, rows * columns // 1024, stages=3)
    return Tile(max(4096 // columns, 1), columns, max(columns // 2048, 4))


@functools.cache
def norm_rows(width: int) -> Tile:
    columns = max(power_of_two(width), 128)
    rows = max(4096 // columns, 1)
    return Tile(rows, columns, rows * columns // 1024, stages=3)


@functools.cache
def norm_backward_rows(width: int) -> Tile:
    columns = power_of_two(width)
    return Tile(max(8192 // columns, 1), columns, 16, stages=3)


def pipelined(tile: Tile, streams: Sequence[Tensor]) -> Tile:
    """No deeper than shared memory allows: each stage after the first holds a tile per stream."""
    stage = tile.rows * tile.columns * sum(stream.element_size() for stream in streams)
    room = _processors(streams[0].device)[1] // _programs_per_processor(tile) - _SCRATCH_BYTES
    return tile if (tile.stages - 1) * stage <= room else tile._replace(stages=1 + room // stage)


def resident_programs(device: torch.device, tile: Tile) -> int:
    return _processors(device)[0] * _programs_per_processor(tile)


def _programs_per_processor(tile: Tile) -> int:
    return max(2048 // (tile.registers or 128) // tile.warps, 1)


@functools.cache
def _processors(device: torch.device) -> tuple[int, int]:
    """How many there are, and the bytes of shared memory on each."""
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_multiprocessor


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
