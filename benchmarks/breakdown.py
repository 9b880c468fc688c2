"""Where the fused block's step goes, beside a floor for each part.

The GEMMs' floor is their work at the sustained rate of a large square FP8 GEMM. They can beat it,
since other kernels let a power-limited card recover between them. Any other kernel's floor is the
bytes that it reads and writes, at the rate of a copy.
"""

import functools
import re
from collections.abc import Iterator

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.blocks import LLAMA_8B, Step, setup
from benchmarks.fused import FusedBlock
from benchmarks.measure import Row, milliseconds

STEPS, SIDE = 10, 8192
_KERNELS = {
    "attention": "sdpa|flash|fmha|cudnn",
    "GEMMs": "nvjet|gemm|cutlass",
    "SwiGLU backward": "^activation_backward_kernel",
    "rowwise casts": "^rows_kernel",
    "other casts": "^(cast|amax)_kernel",
    "norms": "^norm_kernel",
    "norms backward": "^norm_backward_kernel",
    "the rest": "",
}


def _floors() -> dict[str, float]:
    a = torch.randn(SIDE, SIDE, device="cuda").to(torch.float8_e4m3fn)
    one, big = torch.ones((), device="cuda"), torch.empty(2**29, dtype=torch.uint8, device="cuda")
    gemm = functools.partial(torch._scaled_mm, a, a.t(), one, one, out_dtype=torch.bfloat16)
    # Long enough for the card to settle at its power limit, as it does in training.
    times = milliseconds(
        {
            "forward": functools.partial(gemm, use_fast_accum=True),
            "backward": gemm,
            "copy": functools.partial(torch.empty_like(big).copy_, big),
        },
        repeats=400,
    )
    _, width, kv_width, hidden, batch, context, _ = LLAMA_8B
    tokens, qkv_width = batch * context, width + 2 * kv_width
    weights = width * (qkv_width + width + 3 * hidden)
    x, qkv, h = tokens * width, tokens * qkv_width, tokens * hidden
    # Bytes per element: 2 for each bf16 tensor read or written, 1 for each cast.
    moved = {
        "SwiGLU backward": 11 * h,
        "rowwise casts": 5 * h + 3 * (weights + 3 * x + qkv),
        "other casts": 8 * h + 3 * (weights + 5 * x + qkv),
        "norms": 10 * x,
        "norms backward": 16 * x,
        "the rest": 6 * x + 4 * qkv,
    }
    floors = {name: size / (2 * big.nbytes) * times["copy"] for name, size in moved.items()}
    squares = tokens * weights / SIDE**3
    return floors | {"GEMMs": squares * (times["forward"] + 2 * times["backward"])}


def run() -> Iterator[Row]:
    plain, x, grad = setup(LLAMA_8B)
    step = Step(FusedBlock(plain), False, x, grad)
    for _ in range(STEPS):
        step()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    spent = dict.fromkeys(_KERNELS, 0.0)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA and not event.name.startswith("mxtensor."):
            part = next(name for name, kernel in _KERNELS.items() if re.search(kernel, event.name))
            spent[part] += event.device_time / 1000 / STEPS
    floors = _floors()
    for part, time in spent.items():
        floor = round(floors[part], 2) if part in floors else "-"
        yield {"part": part, "ms": round(time, 2), "floor": floor}
