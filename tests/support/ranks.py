"""Runs a test's body in several processes, joined by gloo on loopback."""

import contextlib
import datetime
import faulthandler
import functools
import importlib
import multiprocessing
import os
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist

# Ranks are forked from a server that has paid for these imports once. Beside a GPU they can't be,
# since those imports wake CUDA.
_START = "spawn" if torch.cuda.is_available() else "forkserver"
multiprocessing.set_forkserver_preload(
    [
        "mxtensor",
        "peft",
        "pytest",
        "torch._inductor.compile_fx",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "transformers.models.llama.modeling_llama",
    ]
)


def on_ranks(world=2, timeout=120, backend="gloo"):
    """A `world` parameter of the test overrides the number of ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            size, deadline = arguments.get("world", world), time.monotonic() + 300
            with tempfile.TemporaryDirectory() as folder:
                group = backend, f"file://{folder}/store", datetime.timedelta(seconds=timeout), size
                job = group, body.__module__, body.__name__, arguments
                ranks = torch.multiprocessing.start_processes(
                    _run, job, size, join=False, daemon=True, start_method=_START
                )
                while not ranks.join(1, grace_period=1):
                    if time.monotonic() > deadline:
                        for process in ranks.processes:
                            process.kill()
                        raise TimeoutError("the ranks hang")

        return test

    return decorate


def _run(rank, group, module, name, arguments):
    faulthandler.enable()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    body = getattr(importlib.import_module(module), name).__wrapped__
    if arguments.get("device") == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(*group, rank)
    if body(**arguments) != "broken":
        dist.barrier()


def own(tensor, dim):
    """This rank's chunk."""
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def exact(*shape, dtype=torch.float32, device="cpu"):
    """Values that every format holds exactly, however the blocks fall."""
    return torch.randint(-2, 3, shape).to(device, dtype)


@contextlib.contextmanager
def bytes_sent():
    """The size of what this rank hands to each all-gather, all-reduce, all-to-all and send."""
    sizes = []

    def counted(owner, name, position):
        real = getattr(owner, name)

        def call(*args, **kwargs):
            data = args[position] if args[position:] else kwargs["input_tensor"]
            sizes.append((data[0] if isinstance(data, list) else data).nbytes)
            return real(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with (
        counted(dist, gather, 1),
        counted(dist, "all_reduce", 0),
        counted(dist, "all_to_all_single", 1),
        counted(dist.ProcessGroup, "send", 1),
    ):
        yield sizes
