"""Single layers: the host's cost per step, and the size at which MX starts to win."""

import copy
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from benchmarks.contenders import converted
from benchmarks.measure import Row, checked_error, milliseconds


def _step(model: nn.Module, x: Tensor, grad: Tensor) -> list[Tensor]:
    y = model(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], grad)]


def _times(features: int, tokens: int, names: Sequence[str], repeats: int) -> dict[str, float]:
    with torch.device("cuda"):
        layer = nn.Sequential(nn.Linear(features, features, bias=False)).bfloat16()
        x, grad = (torch.randn(tokens, features, dtype=torch.bfloat16) for _ in range(2))
    x.requires_grad_()
    models = {name: converted(copy.deepcopy(layer), name) for name in ("bf16", *names)}
    steps = {name: functools.partial(_step, model, x, grad) for name, model in models.items()}
    for name, step in steps.items():
        checked_error(name, step(), steps["bf16"](), 0.06)
    return milliseconds(steps, repeats)


def host_time() -> Iterator[Row]:
    """So small that the GPU only waits."""
    times = _times(256, 128, ["mxfp8", "mxfp8_exact", "torchao MXFP8"], repeats=100)
    for name, time in times.items():
        share = round(time / times["torchao MXFP8"], 3)
        yield {"contender": name, "us per step": round(time * 1000), "of torchao": share}


def crossover() -> Iterator[Row]:
    for features in (1024, 2048, 3072, 4096, 6144, 8192):
        row: Row = {"features": features}
        for tokens in (2048, 4096, 16384, 65536):
            times = _times(features, tokens, ["mxfp8"], repeats=7)
            row[f"{tokens} tokens"] = round(times["bf16"] / times["mxfp8"], 2)
        yield row
