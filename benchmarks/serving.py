"""A layer with packed weights, from one token to a prefill, replayed from a CUDA graph."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mxtensor as mx
from benchmarks.measure import Row, captured, checked_error, milliseconds

CONTENDERS = {
    "mxfp8": ("mxfp8", None),
    "mxfp4": ("mxfp4", None),
    "nvfp4": ("nvfp4", None),
    "W8A8": ("mxfp8", "mxfp8"),
    "W4A8": ("mxfp4", "mxfp8"),
}
_COPIES = 8
"""Layers that take turns. In MXFP4 they are 250 MB, five times an H100's L2 cache."""


@torch.no_grad()
def _each(layers: list[nn.Module], x: Tensor) -> list[Tensor]:
    return [layer(x) for layer in layers]


def works(
    features: int, outputs: int, tokens: int, copies: int, device: torch.device
) -> dict[str, Callable[[], list[Tensor]]]:
    """Each is checked against fp32 on its own decoded operands."""
    plain = nn.Linear(features, outputs, bias=False, device=device, dtype=torch.bfloat16)
    x = torch.randn(tokens, features, device=device, dtype=torch.bfloat16)
    layers = {"bf16": plain}
    for name, (format, activations) in CONTENDERS.items():
        layers[name] = layer = mx.quantize_weights(copy.deepcopy(plain), format, activations)
        rounded = mx.to_mx(x).dequantize() if activations else x
        want = F.linear(rounded.float(), layer.weight.dequantize(torch.float32))
        checked_error(name, _each([layer], x), [want], 6e-3)
    return {
        name: functools.partial(_each, [copy.deepcopy(layer) for _ in range(copies)], x)
        for name, layer in layers.items()
    }


def expert_works(
    features: int, outputs: int, sizes: list[int], device: torch.device
) -> dict[str, Callable[[], Tensor]]:
    """`torch._grouped_mm` on plain and on packed experts, with `sizes` tokens each."""
    weights = torch.randn(len(sizes), outputs, features, device=device, dtype=torch.bfloat16)
    x = torch.randn(sum(sizes), features, device=device, dtype=torch.bfloat16)
    offsets = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    products = {"bf16": functools.partial(torch._grouped_mm, x, weights.mT, offsets)}
    for format in "mxfp8", "mxfp4":
        packed = mx.to_mx(weights, format, swizzle=False)
        products[format] = functools.partial(torch._grouped_mm, x, packed.mT, offsets)
        want = torch._grouped_mm(x, packed.dequantize().mT, offsets)
        checked_error(format, [products[format]()], [want], 6e-3)
    return products


def experts() -> Iterator[Row]:
    for sizes in [1, 0, 0, 0, 0, 1, 0, 0], [4] * 8, [16] * 8:
        eager = expert_works(4096, 14336, sizes, torch.device("cuda"))
        times = milliseconds({name: captured(work) for name, work in eager.items()}, repeats=10)
        row: Row = {"tokens per expert": sizes, "bf16 us": round(times["bf16"] * 1000)}
        yield row | {name: round(times["bf16"] / times[name], 2) for name in ("mxfp8", "mxfp4")}


def run() -> Iterator[Row]:
    for features, outputs in (4096, 14336), (14336, 4096):
        for tokens in 1, 8, 16, 64, 4096:
            eager = works(features, outputs, tokens, _COPIES, torch.device("cuda"))
            times = milliseconds({name: captured(work) for name, work in eager.items()}, repeats=10)
            row: Row = {"weight": f"{outputs} x {features}", "tokens": tokens}
            row["bf16 us"] = round(times["bf16"] * 1000 / _COPIES, 1)
            yield row | {name: round(times["bf16"] / times[name], 2) for name in CONTENDERS}
