"""Launching a kernel, at a fraction of the host time of `kernel[grid](...)`."""

from collections.abc import Hashable
from typing import Any

import torch

from mxtensor.quant_kernels.gpu.tiles import Tile

_compiled: dict[Hashable, Any] = {}


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Any, ...],
    sizes: tuple[int, ...],
    constants: tuple[Hashable, ...],
    tile: Tile,
) -> None:
    """Run on the first tensor's device. The kernel's parameters are in the order of the tuples.

    Triton works out a kernel's variant anew on each call. The key here holds all that it looks at:
    each pointer's type and alignment, and whether each size is 1, a multiple of 16 or 64-bit.
    """
    device = tensors[0].get_device()
    pointers = [None if t is None else t.data_ptr() for t in tensors]
    key = (
        id(kernel),
        device,
        tile,
        constants,
        *[(pointer or 0) % 16 == 0 for pointer in pointers],
        *[None if t is None else t.dtype for t in tensors],
        *[(size == 1, size % 16 == 0, size >= 2**31) for size in sizes],
    )
    with torch.cuda._DeviceGuard(device):
        compiled = _compiled.get(key)
        if compiled is None:
            options = {"num_warps": tile.warps, "maxnreg": tile.registers}
            _compiled[key] = kernel[(programs,)](*tensors, *sizes, *constants, **options)
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            compiled[programs, 1, 1](*pointers, *sizes, *constants, stream=stream)
