"""Runs a plan's launches from a CUDA graph, whenever its tensors lie where they have lain before.

A graph holds addresses. But from one training step to the next, PyTorch's allocator gives a layer
the same ones. So a graph here owns no tensor: it is found by the addresses of those that the call
has, and is then right by construction. For new addresses, the launches run one by one.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.runtime.cuda_compiler import checked, compiler_refusal
from mxtensor.quant_kernels.runtime.device import device_facts

_MOST_GRAPHS = 4096
# While one thread captures, CUDA fails any other that waits for the whole device. These never do.
_HARMLESS_THREADS = (
    "IPython",
    "ipykernel",
    "mlflow",
    "multiprocessing",
    "sentry_sdk",
    "tensorboard",
    "torch.utils.data",
    "tqdm",
    "wandb",
    private_api.COMPILER_PACKAGE,
)


class _Graphs:
    """The process's graphs, and how often each call without one has been seen, by their keys."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], _Graph] = {}
        self.sightings: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self.sightings_to_capture = 2

    def is_worth_capturing(self, key: tuple[Any, ...]) -> bool:
        """Count a call that has no graph, and return whether it has been seen often enough."""
        if len(self.sightings) >= _MOST_GRAPHS:
            self.sightings.clear()
        self.sightings[key] += 1
        if self.sightings[key] < self.sightings_to_capture:
            return False
        del self.sightings[key]
        return True

    def add(self, key: tuple[Any, ...], graph: "_Graph") -> None:
        if len(self.by_key) >= _MOST_GRAPHS:
            # Addresses keep changing, so ask for more evidence from now on.
            self.by_key.clear()
            self.sightings_to_capture *= 2
        self.by_key[key] = graph


_graphs = _Graphs()


def run(work: Callable[..., None], *tensors: Tensor) -> None:
    """Do `work(*tensors)` on the current stream, by a graph if there is one for these addresses."""
    if torch.cuda.is_current_stream_capturing():
        work(*tensors)
        return
    device = tensors[0].get_device()
    stream = private_api.current_raw_stream(device)
    precision = torch.backends.cuda.matmul.fp32_precision
    key = work, stream, precision, *map(Tensor.data_ptr, tensors)
    graph = _graphs.by_key.get(key)
    if graph is None:
        if not _graphs.is_worth_capturing(key) or capture_obstacle(tensors[0].device):
            work(*tensors)
            return
        graph = _Graph(functools.partial(work, *tensors), device, stream)
        _graphs.add(key, graph)
    checked(graph.launch())


def capture_obstacle(device: torch.device) -> str | None:
    """Why no graph may be captured on this device now, or None."""
    if device.type != "cuda":
        return f"the model is on {device.type}"
    if refusal := compiler_refusal(device_facts(device).capability):
        return refusal
    for thread in threading.enumerate():
        module = private_api.module_of_thread(thread)
        is_harmless = module is None or module.startswith(_HARMLESS_THREADS)
        if not is_harmless and thread is not threading.main_thread():
            return f"a capture could disturb the thread {thread.name!r}"
    # With its cache turned off, the allocator reserves nothing.
    if torch.cuda.get_allocator_backend() != "native" or not torch.cuda.memory_reserved(device):
        return "PyTorch's caching allocator is not in use"
    return None


class _Graph:
    """A capture of `work`, which has not run. Its `launch` runs it on `stream`.

    Not `torch.cuda.CUDAGraph`, whose every capture writes to the random generator's state.
    """

    def __init__(self, work: Callable[[], None], device: int, stream: int) -> None:
        from cuda.bindings import driver

        side = _side_of(device, stream)
        # "Relaxed" lets ops allocate their workspaces, and the garbage collector free memory.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]  # No capture can make one.
        with torch.cuda.stream(side.stream), torch.cuda.use_mem_pool(side.pool, device):
            checked(driver.cuStreamBeginCapture(side.stream.cuda_stream, relaxed))
            try:
                work()
            finally:
                nodes = checked(driver.cuStreamEndCapture(side.stream.cuda_stream))
        executable = checked(driver.cuGraphInstantiate(nodes, 0))
        checked(driver.cuGraphDestroy(nodes))
        self.launch = functools.partial(driver.cuGraphLaunch, executable, driver.CUstream(stream))
        weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False


class _Side(NamedTuple):
    """Where the graphs of one stream are captured, and where their ops' workspaces lie."""

    stream: torch.cuda.Stream
    pool: torch.cuda.MemPool


@functools.cache
def _side_of(device: int, stream: int) -> _Side:
    # PyTorch would hand out a stream that others have too, with the cuBLAS workspace that they use.
    from cuda.bindings import driver

    own = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    return _Side(torch.cuda.ExternalStream(int(own), device), torch.cuda.MemPool())  # type: ignore[no-untyped-call]
