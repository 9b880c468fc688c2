"""Small tensors of zeros, cut from a large one so that a plan launches no fill.

Kernels collect amaxes with atomics, into vectors that must start at zero. A slab is filled once and
handed out piece by piece; no piece is used twice, and the slab is freed with the last of them.

Slabs defeat graphs, which are found by their tensors' addresses. Each piece has a new address, and
each new slab moves the tensors that are allocated after it. So the first graph turns slabs off.
"""

import threading
from dataclasses import dataclass

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.formats.scheme import round_up

_SLAB_ELEMENTS = 2**20
_ALIGNMENT = 32
"""In elements: a cache line."""


class _Slabs(threading.local):
    """One thread's slabs, each with how much of it is used, by device and stream."""

    def __init__(self) -> None:
        self.by_stream: dict[tuple[int | None, int], tuple[Tensor, int]] = {}


@dataclass
class _Settings:
    """Whether zeros come from slabs, in all threads."""

    has_slabs: bool = True


_slabs = _Slabs()
settings = _Settings()


def can_pool(zeros: Tensor) -> bool:
    """Return whether a tensor of zeros is a vector of amaxes, of the kind that slabs hold."""
    return zeros.dtype == torch.float32 and zeros.ndim == 1 and zeros.numel() > 0


def padded(count: int) -> int:
    """Return the room that `count` zeros take, so that the next ones are aligned."""
    return round_up(count, _ALIGNMENT)


def take(count: int, device: torch.device, stream: int) -> Tensor:
    """Return `count` fp32 zeros, for use on `stream`. `count` must be `padded` already."""
    # Each replay of a CUDA graph needs its zeros anew, so the graph must hold the fill.
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if count > _SLAB_ELEMENTS or is_capturing or not settings.has_slabs:
        return torch.zeros(count, dtype=torch.float32, device=device)
    key = device.index, stream
    slab, used = _slabs.by_stream.get(key, (None, 0))
    if slab is None or used + count > _SLAB_ELEMENTS:
        # A piece of an inference tensor could not be saved for a later backward.
        with torch.inference_mode(False):
            slab, used = torch.zeros(_SLAB_ELEMENTS, dtype=torch.float32, device=device), 0
    _slabs.by_stream[key] = slab, used + count
    return private_api.reinterpret_tensor(slab, (count,), (1,), used)
