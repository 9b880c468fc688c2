"""Attention's tiles and splits. Tuned on an H100 for heads of 128, four to a KV head."""

import functools

import torch

from mxtensor.quant_kernels.gpu.tiles import Tile, power_of_two, resident_programs
from mxtensor.quant_kernels.scheme import ceil_div

_MMA_ROWS = 16
_FEWEST_TOKENS_IN_A_SPLIT = 256
# More programs than fit at once, so that the long sequences of a ragged batch still fill the card.
_WAVES = 2


@functools.cache
def main(size: int, queries: int, bits: int) -> tuple[Tile, int]:
    """A tile whose columns are tokens, and how many of its rows a query takes: one per block.

    One warp is the fastest where its registers suffice, which is only for 4-bit elements.
    """
    blocks = max(power_of_two(ceil_div(size, 32)), 2)
    rows = _MMA_ROWS if blocks * queries <= _MMA_ROWS or blocks > 4 else 2 * _MMA_ROWS
    is_small = rows == _MMA_ROWS and blocks <= 4
    warps = 1 if is_small and bits == 4 else 2
    return Tile(rows, 64 if is_small else 32, warps, stages=3, registers=255), blocks


def splits(device: torch.device, tile: Tile, programs: int, tokens: int) -> int:
    wanted = _WAVES * resident_programs(device, tile) // programs
    return max(min(wanted, ceil_div(tokens, _FEWEST_TOKENS_IN_A_SPLIT)), 1)


@functools.cache
def merge(size: int) -> Tile:
    return Tile(32, max(power_of_two(size), 32), 4)
