"""Runs a plan's launches from a CUDA graph, whenever its tensors lie where they have lain before.

A graph holds addresses. But from one training step to the next, PyTorch's allocator gives a layer
the same ones. So a graph here owns no tensor: it is found by the addresses of those that the call
has, and is then right by construction. For new addresses, the launches run one by one.
"""

import collections
import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.runtime.cuda_compiler import checked, compiler_refusal
from mxtensor.quant_kernels.runtime.device import device_facts

_MOST_GRAPHS = 4096
# While one thread captures, CUDA fails any other that waits for the whole device. These never do.
# Not all of IPython or multiprocessing, whose background jobs and thread pools run a user's code.
_HARMLESS_PACKAGES = (
    "IPython.core",
    "ipykernel",
    "mlflow",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "sentry_sdk",
    "tensorboard",
    "tensorboardX",
    "torch.utils.data",
    "tqdm",
    "wandb",
    private_api.COMPILER_PACKAGE,
)


class _Graphs:
    """The process's graphs, and how often each call without one has been seen, by their keys.

    Attributes:
        failure: Why a capture has failed, if one has. No other is tried after that.
    """

    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], _Graph] = {}
        self.sightings: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self.sightings_to_capture = 2
        self.failure: str | None = None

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


def forget_graphs() -> None:
    """Drop every graph, and all that earlier captures have shown."""
    global _graphs
    _graphs = _Graphs()


def run(work: Callable[..., None], *tensors: Tensor) -> None:
    """Do `work(*tensors)` on the current stream, by a graph if there is one for these addresses."""
    if torch.cuda.is_current_stream_capturing():
        work(*tensors)
        return
    device = tensors[0].get_device()
    stream = private_api.current_raw_stream(device)
    key = work, stream, private_api.cublas_settings(), *map(Tensor.data_ptr, tensors)
    graph = _graphs.by_key.get(key)
    if graph is None and _graphs.is_worth_capturing(key):
        graph = _captured(functools.partial(work, *tensors), tensors[0].device, stream)
        if graph is not None:
            _graphs.add(key, graph)
    if graph is None:
        work(*tensors)
    else:
        checked(graph.launch())


def capture_obstacle(device: torch.device) -> str | None:
    """Why no graph may be captured on this device now, or None."""
    if device.type != "cuda":
        return f"the model is on {device.type}"
    if refusal := _graphs.failure or compiler_refusal(device_facts(device).capability):
        return refusal
    for thread in threading.enumerate():
        if not _is_harmless(thread):
            return f"a capture could disturb the thread {thread.name!r}"
    # With its cache turned off, the allocator reserves nothing.
    if torch.cuda.get_allocator_backend() != "native" or not torch.cuda.memory_reserved(device):
        return "PyTorch's caching allocator is not in use"
    return None


def _is_harmless(thread: threading.Thread) -> bool:
    module = private_api.module_of_thread(thread)
    if module is None or thread is threading.main_thread():
        return True
    return any(f"{module}.".startswith(f"{package}.") for package in _HARMLESS_PACKAGES)


def _captured(work: Callable[[], None], device: torch.device, stream: int) -> "_Graph | None":
    """A graph of `work`, or None if there can't be one. Either way, the work has not run."""
    if capture_obstacle(device):
        return None
    try:
        return _Graph(work, device.index, stream)
    except RuntimeError as error:
        # A graph and its workspaces need new memory, and can't have what the allocator has cached.
        _graphs.failure = "a capture failed: " + str(error).partition("\n")[0]
        return None


class _Graph:
    """A capture of `work`, which has not run. Its `launch` runs it on `stream`.

    Not `torch.cuda.CUDAGraph`, whose every capture writes to the random generator's state.
    """

    def __init__(self, work: Callable[[], None], device: int, stream: int) -> None:
        from cuda.bindings import driver

        torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]  # No capture can make one.
        side = _side_of(device, stream)
        with (
            _without_garbage_collection(),
            torch.cuda.stream(side.stream),
            torch.cuda.use_mem_pool(side.pool, device),
        ):
            nodes = _nodes_of(work, side.stream.cuda_stream)
        try:
            executable = checked(driver.cuGraphInstantiate(nodes, 0))
        finally:
            driver.cuGraphDestroy(nodes)
        self.launch = functools.partial(driver.cuGraphLaunch, executable, driver.CUstream(stream))
        weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False


def _nodes_of(work: Callable[[], None], stream: int) -> Any:
    """Capture what `work` gives this stream. Whatever interrupts it, the capture is ended."""
    from cuda.bindings import driver

    # "Relaxed" lets ops allocate their workspaces.
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    try:
        checked(driver.cuStreamBeginCapture(stream, relaxed))
        work()
        return checked(driver.cuStreamEndCapture(stream))
    except BaseException:
        status, nodes = driver.cuStreamEndCapture(stream)
        if not status:
            driver.cuGraphDestroy(nodes)
        raise


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A finalizer may do anything, and its launches would become part of the graph."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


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
