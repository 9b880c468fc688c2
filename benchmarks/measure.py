"""Timing, checking and printing, shared by the suites."""

import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

Row = dict[str, object]
Work = Callable[[], object]
Result = TypeVar("Result")


def milliseconds(works: Mapping[str, Work], repeats: int, rounds: int = 4) -> dict[str, float]:
    """The median time of each. They take turns, there and back, so that drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for turn in range(rounds):
        for name, work in list(works.items())[:: -1 if turn % 2 else 1]:
            work()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
            marks[0].record()
            for mark in marks[1:]:
                work()
                mark.record()
            torch.cuda.synchronize()
            times[name] += map(torch.cuda.Event.elapsed_time, marks, marks[1:])
    return {name: statistics.median(samples) for name, samples in times.items()}


def captured(work: Callable[[], Result]) -> Callable[[], Result]:
    """A replay of the work from a CUDA graph, which takes the host out of its time."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def print_table(title: str, rows: list[Row]) -> None:
    table = Table(*rows[0], title=title, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(str, row.values()))
    Console(width=120, markup=False).print(table)


def checked_error(name: str, got: list[Tensor], want: list[Tensor], limit: float) -> float:
    """The largest relative error among the tensors. Past the limit, nothing is timed."""
    errors = [
        (g.float() - w.float()).norm() / w.float().norm() for g, w in zip(got, want, strict=True)
    ]
    worst = torch.stack(errors).max().item()
    if not worst <= limit:
        raise RuntimeError(f"{name} is wrong: relative error {worst:.3g}, limit {limit}")
    return worst
