"""Timing, checking and printing, shared by the suites."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.results import Row
from mxtensor.quant_kernels.runtime.plans.cache import CALLS_BEFORE_GRAPHS

Work = Callable[[], object]
Result = TypeVar("Result")


def milliseconds(works: Mapping[str, Work], repeats: int, rounds: int = 4) -> dict[str, float]:
    """Return the median time of each work, by CUDA events.

    In each round, every work runs once to warm up and then `repeats` times. The order reverses
    from round to round, so that a drift in the card's clock hits all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in works}
    order = list(works.items())
    for _ in range(rounds):
        for name, work in order:
            work()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
            marks[0].record()
            for mark in marks[1:]:
                work()
                mark.record()
            torch.cuda.synchronize()
            times[name] += [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
        order.reverse()
    return {name: statistics.median(samples) for name, samples in times.items()}


class Timing(NamedTuple):
    """The milliseconds until a call returned (`host`), and until the device finished (`wall`)."""

    host: float
    wall: float


def timed(work: Work, device: torch.device) -> Timing:
    """Time one call by the host's clock, starting with an idle device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    issued = time.perf_counter()
    synchronize()
    finished = time.perf_counter()
    return Timing(host=1000 * (issued - start), wall=1000 * (finished - start))


def settle(step: Work, device: torch.device, *, layers: int, seconds: float) -> None:
    """Repeat a training step of this many like layers until their plans replay CUDA graphs.

    It stops after `seconds`: steps that are so slow don't wait for the host anyway.
    """
    if device.type != "cuda":
        return
    deadline = time.perf_counter() + seconds
    # The forward's plans go first, then the backward's. Capturing takes a few more steps.
    for _ in range(2 * CALLS_BEFORE_GRAPHS // layers + 6):
        if time.perf_counter() < deadline:
            timed(step, device)


def kernel_milliseconds(work: Work, repeats: int) -> dict[str, float]:
    """Return the GPU time that one call spends in each kernel, by the kernel's name.

    The profiler slows every later launch in the process, so time nothing after this.
    """
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    spent: dict[str, float] = defaultdict(float)
    for event in profiler.events():
        # A named range spans kernels that are counted already.
        is_range = event.is_user_annotation or event.name.startswith("mxtensor.")
        if event.device_type == DeviceType.CUDA and not is_range:
            spent[event.name] += event.device_time / 1000 / repeats
    return spent


def captured(work: Callable[[], Result]) -> Callable[[], Result]:
    """Return a replay of the work from a CUDA graph, which takes the host out of its time."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def checked_error(name: str, got: list[Tensor], want: list[Tensor], limit: float) -> float:
    """Return the largest relative error among the tensors, and raise if it is past the limit."""
    errors = [
        (ours.float() - theirs.float()).norm() / theirs.float().norm()
        for ours, theirs in zip(got, want, strict=True)
    ]
    worst = torch.stack(errors).max().item()
    # Written this way round, a NaN fails too.
    if not worst <= limit:
        raise RuntimeError(f"{name} is wrong: relative error {worst:.3g}, limit {limit}")
    return worst


def device_name(device: torch.device) -> str:
    """Return the name under which a device's results are recorded."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def print_table(title: str, rows: Sequence[Row]) -> None:
    """Print the rows, with a column for every key that any of them has."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(str(row.get(column, "")) for column in columns))
    Console(width=130, markup=False).print(table)
