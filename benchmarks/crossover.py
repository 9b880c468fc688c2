"""The size at which one converted square layer starts to beat bf16, in eager mode."""

import copy
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import mxtensor as mx
from benchmarks.measure import Row, checked_error, milliseconds, settle

FEATURES = (1024, 2048, 3072, 4096, 6144, 8192)
TOKENS = (2048, 4096, 16384, 65536)


def _step(layer: nn.Linear, x: Tensor, grad: Tensor) -> list[Tensor]:
    y = layer(x)
    return [y.detach(), *torch.autograd.grad(y, [x, layer.weight], grad)]


def _speed(features: int, tokens: int) -> float:
    with torch.device("cuda"):
        plain = nn.Linear(features, features, bias=False, dtype=torch.bfloat16)
        x = torch.randn(tokens, features, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn_like(x)
    layers = {"bf16": plain, "mxfp8": mx.convert_to_mx(copy.deepcopy(plain))}
    steps = {name: functools.partial(_step, layer, x, grad) for name, layer in layers.items()}
    checked_error("mxfp8", steps["mxfp8"](), steps["bf16"](), limit=0.06)
    settle(steps["mxfp8"], x.device, layers=1, seconds=0.4)
    times = milliseconds(steps, repeats=7)
    return times["bf16"] / times["mxfp8"]


def run() -> Iterator[Row]:
    """Yield a row for each width, with the speed of a forward and backward at each token count."""
    for features in FEATURES:
        speeds = {f"{tokens} tokens": round(_speed(features, tokens), 2) for tokens in TOKENS}
        yield {"features": features, **speeds}
