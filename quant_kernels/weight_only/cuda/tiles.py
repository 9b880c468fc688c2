"""Which CUDA kernel takes a problem, and in what tiles, as measured on Hopper."""

import functools
from typing import NamedTuple

from mxtensor.quant_kernels.formats.scheme import ceil_div
from mxtensor.quant_kernels.runtime.device import DeviceFacts
from mxtensor.quant_kernels.runtime.tiles import power_of_two

STEP = 128
"""The columns of a weight that a warp takes at once."""

_SHARED_BYTES = 192 * 1024
"""The shared memory that a multiprocessor's queues may take. The rest serves as L1 cache."""
_RESIDENT_WARPS = 16
"""The warps that fit on a multiprocessor, at 128 registers a thread."""
_LARGEST_CLUSTER = 8


class FewTokens(NamedTuple):
    """The tiling of `few_tokens.cu`, whose macros have these names."""

    tile_rows: int
    tile_tokens: int
    warps: int
    unroll: int = 1
    loads_ahead: bool = False

    def shared_bytes(self, problem: "Problem") -> int:
        """The size of the warps' sums."""
        return self.warps * self.tile_tokens * (self.tile_rows + 4) * 4


class ManyTokens(NamedTuple):
    """The tiling of `many_tokens.cu`, whose macros have these names.

    `splits` programs divide K, and `resident` must fit on a multiprocessor at once.
    """

    tile_rows: int
    tile_tokens: int
    splits: int
    stages: int
    resident: int
    batch: int

    def stage_bytes(self, problem: "Problem") -> int:
        """The size of one step's tokens and codes."""
        token_bytes = self.tile_tokens * (1 if problem.has_fp8_tokens else 2)
        return STEP * (token_bytes + self.tile_rows * problem.bits // 8)

    def shared_bytes(self, problem: "Problem") -> int:
        """The size of the kernel's `SharedMemory`, which holds the queue and then the sums."""
        sums_bytes = self.tile_tokens * (self.tile_rows + 4) * 4
        return max(self.stages * self.stage_bytes(problem), sums_bytes)


class Problem(NamedTuple):
    """The sizes of a product.

    Attributes:
        tokens: The rows of the input.
        groups: The experts that share them, or 1.
        outputs: The rows of each joined weight, or of each expert.
        steps: K, in steps.
        bits: The size of a weight's element.
        block: The elements under one scale.
        has_fp8_tokens: Whether the tokens are E4M3.
    """

    tokens: int
    groups: int
    outputs: tuple[int, ...]
    steps: int
    bits: int
    block: int = 32
    has_fp8_tokens: bool = False

    def token_tiles(self, tiling: FewTokens | ManyTokens) -> int:
        """How many tiles the tokens take at most. Each expert's tokens start a new one."""
        whole_tiles_and_a_rest_each = ceil_div(self.tokens, tiling.tile_tokens) + self.groups - 1
        return min(whole_tiles_and_a_rest_each, self.tokens)

    def row_tiles(self, tiling: FewTokens | ManyTokens) -> int:
        return sum(ceil_div(rows, tiling.tile_rows) for rows in self.outputs)

    def tiles(self, tiling: FewTokens | ManyTokens) -> int:
        return self.token_tiles(tiling) * self.row_tiles(tiling)


def has_many_tokens_kernel(facts: DeviceFacts) -> bool:
    """Whether the card runs `many_tokens.cu`, whose MMA only Hopper has."""
    return facts.capability == (9, 0)


@functools.lru_cache(maxsize=4096)
def choose(facts: DeviceFacts, problem: Problem) -> FewTokens | ManyTokens:
    """The tiling for a problem."""
    # An expert with more tokens than a tile dequantizes its weights again, so allow twice the mean.
    tokens = min(ceil_div(2 * problem.tokens, problem.groups), problem.tokens)
    are_many = tokens > _most_few_tokens(problem)
    if problem.has_fp8_tokens or (are_many and has_many_tokens_kernel(facts)):
        return _for_many_tokens(facts, problem, tokens)
    return _for_few_tokens(facts, problem, tokens)


def _most_few_tokens(problem: Problem) -> int:
    """`many_tokens` takes some microseconds longer to start, which only a large weight repays."""
    weights = problem.groups * sum(problem.outputs) * problem.steps * STEP
    if weights <= 4096**2:
        return 64 if weights <= 2048**2 else 32
    return 8 if weights > 2**27 and problem.groups == 1 else 16


def _for_few_tokens(facts: DeviceFacts, problem: Problem, tokens: int) -> FewTokens:
    """A tiling with as many warps in each program as let all the programs run at once."""
    most_tokens = 16 if has_many_tokens_kernel(facts) else 32
    tiling = _one_warp(facts, problem, min(max(power_of_two(tokens), 8), most_tokens))
    warps = _RESIDENT_WARPS // ceil_div(problem.tiles(tiling), facts.multiprocessors)
    # If even two are too many, the programs run in waves.
    return tiling._replace(warps=warps if warps >= 2 else 4)


def _one_warp(facts: DeviceFacts, problem: Problem, tile_tokens: int) -> FewTokens:
    """A warp's share: its rows, and as many loads in flight as its registers allow.

    Taller tiles read the tokens less often, and shorter ones spread a small weight better.
    """
    tall, short = FewTokens(32, tile_tokens, warps=1), FewTokens(16, tile_tokens, warps=1)
    per_processor = problem.tiles(tall) / facts.multiprocessors
    if tile_tokens > 16:
        return tall
    is_narrow = tile_tokens == 8
    if problem.bits == 8:
        if per_processor > 2:
            return tall
        return short._replace(unroll=2) if is_narrow else short._replace(loads_ahead=True)
    if per_processor <= 0.5:
        return short._replace(unroll=2 if is_narrow else 1, loads_ahead=True)
    if problem.block == 16 and is_narrow and per_processor > 2:
        return tall._replace(unroll=2)
    return tall._replace(loads_ahead=True)


def _for_many_tokens(facts: DeviceFacts, problem: Problem, tokens: int) -> ManyTokens:
    """Up to 64 tokens, small programs keep the card busiest. Past that, large ones read less."""
    if tokens <= 64:
        tile_tokens = 32 if tokens <= 32 else 64
        candidates = [ManyTokens(64, tile_tokens, splits=1, stages=4, resident=4, batch=4)]
    else:
        # Taller tiles leave each thread fewer registers for a batch.
        candidates = [
            ManyTokens(rows, 128, splits=1, stages=4, resident=1, batch=batch)
            for rows, batch in ((128, 4 if problem.bits == 4 else 2), (192, 2), (256, 1))
        ]
    tilings = [_filling_the_card(facts, problem, tiling) for tiling in candidates]
    return min(tilings, key=functools.partial(_relative_time, facts, problem))


def _filling_the_card(facts: DeviceFacts, problem: Problem, tiling: ManyTokens) -> ManyTokens:
    """The tiling with as many stages as fit, and as many splits of K as still run at once."""
    stages = min(_SHARED_BYTES // tiling.resident // tiling.stage_bytes(problem), tiling.stages)
    # A split of fewer than about six steps saves less time than adding its sums takes.
    most_splits = min(round(problem.steps / 6), _LARGEST_CLUSTER)
    splits = [
        count
        for count in range(1, most_splits + 1)
        if problem.tiles(tiling) * count <= _programs_at_once(facts, tiling, count)
    ]
    return tiling._replace(stages=stages, splits=max(splits, default=1))


def _programs_at_once(facts: DeviceFacts, tiling: ManyTokens, splits: int) -> float:
    """A cluster must fit in one group of 16 or 18 multiprocessors, so larger ones leave gaps."""
    usable = 1 if splits <= 2 else 0.85 if splits <= 5 or tiling.resident > 1 else 0.75
    return facts.multiprocessors * tiling.resident * usable


def _relative_time(facts: DeviceFacts, problem: Problem, tiling: ManyTokens) -> float:
    """A tiling's time, in units of one step of one row."""
    waves = ceil_div(problem.tiles(tiling) * tiling.splits, facts.multiprocessors * tiling.resident)
    # A step's tokens cost as much as 40 rows. Storing the sums costs 4 steps, or 6 in a cluster.
    steps = ceil_div(problem.steps, tiling.splits) + (4 if tiling.splits == 1 else 6)
    return waves * steps * (tiling.tile_rows + 40)
