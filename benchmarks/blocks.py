"""One transformer block, forward and backward."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.contenders import converted
from benchmarks.measure import Row, checked_error, milliseconds

HEAD_SIZE = 128


class Shape(NamedTuple):
    name: str
    width: int
    kv_width: int
    hidden: int
    batch: int = 4
    context: int = 4096
    qkv_bias: bool = False


LLAMA_8B = Shape("Llama-3-8B", 4096, 1024, 14336)
OTHER_SHAPES = (
    LLAMA_8B._replace(context=4093),
    LLAMA_8B._replace(batch=3, context=5003),
    Shape("Qwen2.5-7B", 3584, 512, 18944, qkv_bias=True),
    Shape("Llama-3-70B", 8192, 1024, 28672),
)
MAIN = ("mxfp8", "mxfp8_exact", "torchao tensorwise", "torchao MXFP8")
OTHER_RECIPES = (
    *("float8_tensorwise", "torchao tensorwise", "float8_rowwise", "torchao rowwise"),
    *("float8_delayed", "mxfp6", "mxfp4", "nvfp4"),
)


def attend(*qkv: Tensor) -> Tensor:
    q, k, v = (tensor.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for tensor in qkv)
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return heads.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, linear = shape.width, functools.partial(nn.Linear, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v = (
            nn.Linear(width, size, bias=shape.qkv_bias)
            for size in (width, shape.kv_width, shape.kv_width)
        )
        self.o = linear(width, width)
        self.gate, self.up = linear(width, shape.hidden), linear(width, shape.hidden)
        self.down = linear(shape.hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        x = x + self.o(attend(self.q(normed), self.k(normed), self.v(normed)))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def probes(self) -> list[Tensor]:
        return [self.q.weight.grad, self.down.weight.grad]


class Step:
    """A model's forward and backward. `probes()` gives the weight gradients to check."""

    def __init__(self, model: nn.Module, compiled: bool, x: Tensor, grad: Tensor) -> None:
        self.model, self.x, self.grad = model, x, grad
        self.run = torch.compile(model, dynamic=False) if compiled else model

    def __call__(self) -> list[Tensor]:
        y = self.run(self.x)
        y.backward(self.grad)
        results = [y.detach(), self.x.grad, *self.model.probes()]
        self.model.zero_grad()
        self.x.grad = None
        return results

    def held_mib(self) -> int:
        before = torch.cuda.memory_allocated()
        y = self.run(self.x)
        held = torch.cuda.memory_allocated() - before
        del y
        return round(held / 2**20)


def setup(shape: Shape) -> tuple[Block, Tensor, Tensor]:
    with torch.device("cuda"):
        x = torch.randn(shape.batch, shape.context, shape.width, dtype=torch.bfloat16)
        return Block(shape).bfloat16(), x.requires_grad_(), torch.randn_like(x)


def race(
    steps: Mapping[str, Step], repeats: int = 5, limit: float = 0.25, **labels: object
) -> Iterator[Row]:
    """The first is the baseline, for results, speed and memory."""
    baseline = next(iter(steps))
    torch._dynamo.config.recompile_limit = 64
    want = steps[baseline]()
    errors = {
        name: checked_error(name, step(), want, 0.6 if "fp4" in name else limit)
        for name, step in steps.items()
    }
    held = {name: step.held_mib() for name, step in steps.items()}
    times = milliseconds(steps, repeats)
    for name, time in times.items():
        yield labels | {
            "contender": name,
            "ms": round(time, 2),
            "speed": round(times[baseline] / time, 3),
            "held MiB": held[name],
            "error": round(errors[name], 3),
        }
    torch.compiler.reset()


def compare(shape: Shape, names: Sequence[str]) -> Iterator[Row]:
    block, x, grad = setup(shape)
    for mode in ("eager", "compiled"):
        steps = {
            name: Step(converted(copy.deepcopy(block), name), mode == "compiled", x, grad)
            for name in ("bf16", *names)
        }
        yield from race(steps, block=shape.name, tokens=shape.batch * shape.context, mode=mode)


def main_comparison() -> Iterator[Row]:
    return compare(LLAMA_8B, MAIN)


def other_recipes() -> Iterator[Row]:
    return compare(LLAMA_8B, OTHER_RECIPES)


def blockwise() -> Iterator[Row]:
    """Apart from the other recipes, because torchao tunes these kernels for minutes."""
    return compare(LLAMA_8B, ["float8_blockwise", "torchao blockwise"])


def other_shapes() -> Iterator[Row]:
    for shape in OTHER_SHAPES:
        yield from compare(shape, ["mxfp8"])
