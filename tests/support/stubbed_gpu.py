"""Runs the real host path of a Hopper card on CPU tensors, with only the last C calls stubbed.

Kernels and cuBLAS are noted and not run, so the numbers that come out mean nothing.
"""

import collections
import contextlib
import sys
from pathlib import Path

import torch
import triton

import mxtensor
from mxtensor import private_api
from mxtensor.quant_kernels.runtime import cuda_launch, device, implementation, launch
from mxtensor.quant_kernels.runtime.plans.cache import forget_plans

H200 = device.DeviceFacts(
    vendor="nvidia",
    name="stub",
    capability=(9, 0),
    cuda_version=(13, 0),
    multiprocessors=132,
    shared_memory=228 * 1024,
)
_PACKAGE = str(Path(mxtensor.__file__).parent)


class _Kernel:
    """What Triton's compiler would return."""

    function = packed_metadata = None

    def __init__(self, name, card):
        self.name, self.card = name, card

    def run(self, programs, y, z, stream, function, metadata, launch_metadata, enter, leave, *args):
        self.card.launches.append(self.name)
        self.card.arguments.append((programs, stream, args))

    def __getitem__(self, grid):
        return lambda *args, stream=0, **_: self.run(grid[0], 1, 1, stream, *[None] * 5, *args)


class StubbedGpu:
    """Notes each launch by its kernel's name, each with its `arguments`, and each allocation."""

    def __init__(self, patch):
        self.launches, self.arguments, self.allocations, self.stream = [], [], 0, 0
        empty = private_api.EMPTY_STRIDED["cpu"]

        def counted_empty(*layout):
            self.allocations += 1
            return empty(*layout)

        def compile_and_launch(function, grid):
            kernel = _Kernel(function.fn.__name__, self)
            return lambda *args, **_: kernel[grid](*args) or kernel

        def scaled_mm(a, b, a_scales, b_scales, bias=None, result=None, dtype=None, fast=False):
            self.launches.append("cublas")
            return empty((a.shape[0], b.shape[1]), (b.shape[1], 1), dtype)

        def scaled_mm_out(*args, out):
            self.launches.append("cublas")
            return out

        self.library = torch.library.Library("aten", "IMPL")
        self.library.impl("_scaled_mm", scaled_mm, "CPU", allow_override=True)
        self.library.impl("_scaled_mm.out", scaled_mm_out, "CPU", allow_override=True)
        forget_plans()
        patch(device, "_probe", lambda _: H200)
        patch(implementation, "triton_refusal", lambda _: "")
        patch(launch, "_compiled", {})
        patch(cuda_launch, "_load", lambda kernel, *_: _Kernel(kernel.source.stem, self))
        patch(triton.runtime.JITFunction, "__getitem__", compile_and_launch)
        patch(torch.Tensor, "is_cuda", True)
        patch(torch.cuda, "is_current_stream_capturing", bool)
        patch(private_api, "device_guard", contextlib.nullcontext)
        patch(private_api, "current_raw_stream", lambda _: self.stream)
        patch(private_api, "EMPTY_STRIDED", {"cpu": counted_empty})

    def close(self):
        self.library._destroy()
        forget_plans()

    def count(self, step):
        """Run `step` once, and return its launches, allocations and the library's Python frames."""
        self.launches, self.arguments, self.allocations = [], [], 0
        frames = collections.Counter()

        def note(frame, event, _):
            code = frame.f_code
            if event == "call" and code.co_filename.startswith((_PACKAGE, "<mxtensor")):
                frames[code.co_name] += 1

        sys.setprofile(note)
        try:
            step()
        finally:
            sys.setprofile(None)
        return self.launches, self.allocations, frames
