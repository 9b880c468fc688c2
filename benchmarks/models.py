"""Whole training steps of stock transformers models: wall time, the host's time and peak memory.

A step is the model's own loss, its backward, and AdamW: torch's fused one in bf16, unless the
contender has its own. Two large models don't fit on one card, so a cell's contenders run one after
another, each on a new model with the same weights.
"""

import contextlib
import gc
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor, nn
from torch._inductor import config as inductor_config
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measure import Row, Timing, kernel_milliseconds, settle, timed
from benchmarks.model_cells import (
    CELLS,
    CONTENDERS,
    LEAN,
    OPTIMIZERS,
    Batch,
    Cell,
    fused_adamw,
    prepared_model,
    random_batch,
)
from mxtensor.quant_kernels.runtime.plans.cache import forget_plans
from mxtensor.training import layers

# A contender takes timed steps until it has both of these.
LEAST_STEPS, LEAST_SECONDS = 3, 0.75
# How far the first step may be from bf16's. Rounding moves these far less, even in 4 bits.
TOLERANCES = {"loss": 0.02, "gradient norm": 0.25}

_COMPILER_SETTINGS = {
    # A pool of compiler processes would compete with the host that is being timed.
    "compile_threads": 1,
    # What the warm-up tunes on a busy card must not decide a peer's speed.
    "autotune_local_cache": False,
}


class TrainingStep:
    """A model and its optimizer. A call trains on one batch, without waiting for the GPU."""

    def __init__(self, model: nn.Module, contender: str) -> None:
        self.model = model
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # The update costs the same at any rate. At zero, every step and contender sees the same
        # weights, so an MoE's routing stays the same too.
        self.optimizer = OPTIMIZERS.get(contender, fused_adamw)(self.trained, lr=0.0)

    def __call__(self, batch: Batch) -> None:
        self._backward(batch)
        self._update()

    def first(self, batch: Batch) -> dict[str, float]:
        """Take a step, and return the figures by which it is compared with bf16's."""
        # Hooks take the norms, since an optimizer may free each gradient as it arrives.
        norms: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for parameter in self.trained:
                hooks.enter_context(parameter.register_hook(lambda grad: norms.append(grad.norm())))
            loss = self._backward(batch)
        norm = torch.stack(norms).float().norm()
        self._update()
        return {"loss": round(loss.item(), 4), "gradient norm": round(norm.item(), 4)}

    def _backward(self, batch: Batch) -> Tensor:
        loss = self.model(**batch).loss
        loss.backward()
        return loss.detach()

    def _update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


@contextlib.contextmanager
def training(cell: Cell, contender: str, device: torch.device) -> Iterator[TrainingStep]:
    """Give the contender's training step, under the settings that it is timed with."""
    gc.collect()  # The last contender's model may be in a reference cycle.
    forget_plans()  # Each starts as a new process does, with no plan or graph of another's.
    with contextlib.ExitStack() as stack:
        stack.enter_context(inductor_config.patch(_COMPILER_SETTINGS))
        if cell.varying:
            # cuDNN builds a graph for each new length, which would hide every other cost.
            backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
            stack.enter_context(sdpa_kernel(backends))
        yield TrainingStep(stack.enter_context(prepared_model(cell, contender, device)), contender)


def varying_lengths(mean: int, contender: str) -> list[int]:
    """Return ten lengths, in pairs around the mean, the widest pair first.

    No two contenders share a length, or the second would find what the first left in a cache.
    """
    spacing = max(mean // 56, len(CONTENDERS))
    nearest = 1 + list(CONTENDERS).index(contender)
    offsets = [nearest + pair * spacing for pair in reversed(range(5))]
    return [mean + sign * offset for offset in offsets for sign in (1, -1)]


def _time_fixed(step: TrainingStep, batch: Batch, device: torch.device) -> list[Timing]:
    timings: list[Timing] = []
    deadline = time.perf_counter() + LEAST_SECONDS
    while len(timings) < LEAST_STEPS or time.perf_counter() < deadline:
        timings.append(timed(lambda: step(batch), device))
    return timings


def _time_varying(
    step: TrainingStep, cell: Cell, contender: str, device: torch.device
) -> list[Timing]:
    lengths = varying_lengths(cell.length, contender)
    batches = [random_batch(cell, length, device) for length in lengths]
    timings = [timed(lambda batch=batch: step(batch), device) for batch in batches]
    # The widest pair only warms up: it grows the memory pool and loads the kernels for odd sizes.
    return timings[2:]


def measure(cell: Cell, contender: str, device: torch.device) -> Row:
    """Return one contender's times and memory, and its first step's loss and gradient norm."""
    on_gpu = device.type == "cuda"
    batch = random_batch(cell, cell.length, device)
    with training(cell, contender, device) as step:
        untrained = torch.cuda.memory_allocated(device) if on_gpu else 0
        row: Row = {**step.first(batch)}
        # The second step is the first to hold the optimizer's state, so the memory pool grows.
        step(batch)
        if on_gpu:
            weights = sum(parameter.nbytes for parameter in step.trained)
            row["weights GiB"] = round(weights / 2**30, 2)
            row["state GiB"] = round((torch.cuda.memory_allocated(device) - untrained) / 2**30, 2)
            torch.cuda.reset_peak_memory_stats(device)
            if any(map(layers.state_of, step.model.modules())):
                blocks = cell.config["num_hidden_layers"]
                settle(lambda: step(batch), device, layers=blocks, seconds=5)
        timings = _time_fixed(step, batch, device)
        if cell.varying:
            row["fixed ms"] = round(statistics.median(timing.wall for timing in timings), 2)
            timings = _time_varying(step, cell, contender, device)
    row["ms"] = round(statistics.median(timing.wall for timing in timings), 2)
    row["host ms"] = round(statistics.median(timing.host for timing in timings), 2)
    if on_gpu:
        row["peak GiB"] = round(torch.cuda.max_memory_allocated(device) / 2**30, 2)
    return row


def _against_bf16(row: Row, bf16: Row) -> Row:
    """Return the contender's speed, or the failure that keeps it from having one."""
    if "failure" in bf16:
        return {"failure": "bf16 failed, so there is nothing to compare with"}
    for figure, tolerance in TOLERANCES.items():
        if not math.isclose(row[figure], bf16[figure], rel_tol=tolerance):
            return {"failure": f"its {figure} is {row[figure]}, and bf16's is {bf16[figure]}"}
    return {"speed": round(bf16["ms"] / row["ms"], 3)}


def _chosen(cell: Cell, contenders: Collection[str]) -> list[str]:
    return [name for name in cell.contenders if name in contenders]


def run(
    cells: Mapping[str, Cell], contenders: Collection[str], device: torch.device
) -> Iterator[list[Row]]:
    """Yield the rows of one cell at a time, bf16's first. A contender that fails says why."""
    for name, cell in cells.items():
        labels = {"cell": name, "model": cell.model, "tokens": cell.batch * cell.length}
        rows: list[Row] = []
        for contender in ("bf16", *_chosen(cell, contenders)):
            row = labels | {"contender": contender}
            rows.append(row)
            try:
                row |= measure(cell, contender, device)
                row |= _against_bf16(row, bf16=rows[0])
            except Exception as error:
                traceback.print_exc(limit=-4)
                row["failure"] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        yield rows
        # The next cell allocates other sizes.
        _release_memory()


def memory() -> Iterator[Row]:
    """Yield what a step holds at its peak under each option, in cells that fit 80 GB."""
    cells = {name: CELLS[name] for name in ("llama-1b-8k", "llama-8b-2k")}
    kept = "model", "tokens", "contender", "weights GiB", "state GiB", "peak GiB", "failure"
    for rows in run(cells, ("mxfp8", *LEAN), torch.device("cuda", 0)):
        yield from ({key: row[key] for key in kept if key in row} for row in rows)


def abridged(rows: list[Row]) -> list[Row]:
    """Return a cell's rows as they are printed, without what only repeats or checks."""
    hidden = ("cell", "model", "tokens", "weights GiB", *TOLERANCES)
    return [{key: value for key, value in row.items() if key not in hidden} for row in rows]


def _compile(cell: Cell, contender: str, device: torch.device) -> None:
    """Run one forward and backward of each kind that will be timed, in a worker process."""
    lengths = [cell.length]
    if cell.varying:
        lengths += varying_lengths(cell.length, contender)
    with training(cell, contender, device) as step:
        for length in lengths:
            batch = random_batch(cell, length, device)
            if contender in OPTIMIZERS:
                step(batch)  # These optimizers have kernels to compile too.
            else:
                step.model(**batch).loss.backward()
    # The workers share the card, so an idle one must hold no memory.
    del step
    _release_memory()


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def warm_caches(
    cells: Mapping[str, Cell], contenders: Collection[str], device: torch.device, workers: int
) -> None:
    """Fill Triton's and Inductor's caches on disk, from two-layer models in parallel processes."""
    jobs = [(name, chosen) for name, cell in cells.items() for chosen in _chosen(cell, contenders)]
    # Inductor's jobs take longest, so they start first.
    jobs.sort(key=lambda job: job[1] not in ("torchao", "compiled"))
    started = time.perf_counter()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_compile, cells[name].shallow(), who, device) for name, who in jobs]
    for (name, contender), future in zip(jobs, futures, strict=True):
        if error := future.exception():
            print(f"warming up {contender} on {name} failed: {error!r:.200}", file=sys.stderr)
    print(f"warmed the compilers' caches in {time.perf_counter() - started:.0f} s", flush=True)


def top_kernels(
    cell: Cell, contenders: Collection[str], device: torch.device, count: int = 20
) -> Iterator[tuple[str, Sequence[Row]]]:
    """Yield each chosen contender, with the kernels that take most of its step's GPU time."""
    batch = random_batch(cell, cell.length, device)
    for contender in ("bf16", *cell.contenders):
        if contender in contenders:
            spent = _profile(cell, contender, batch, device)
            largest = sorted(spent.items(), key=lambda item: item[1], reverse=True)[:count]
            listed = [("all kernels", sum(spent.values())), *largest]
            yield contender, [{"ms": round(ms, 2), "kernel": name[:110]} for name, ms in listed]


def _profile(cell: Cell, contender: str, batch: Batch, device: torch.device) -> dict[str, float]:
    with training(cell, contender, device) as step:
        step(batch)
        return kernel_milliseconds(lambda: step(batch), repeats=1)
