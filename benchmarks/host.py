"""What a call costs the host, against stock PyTorch in bf16.

The layers are wide enough to take the routes that a real model takes. The tokens are few, so that
the GPU keeps up with the host; each row's wall time shows whether it did.
"""

import copy
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel

import mxtensor as mx
from benchmarks.measure import Row, Timing, checked_error, settle, timed

Work = Callable[[], list[Tensor]]

BLOCKS, LAYERS = 8, 32
# Rounding errors add up along a chain of random layers. A wrong kernel would give 1 or more.
_ERROR_LIMIT = 0.6


def _training_step(model: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Work:
    inputs = [x, *model.parameters()]
    grad = x.detach().flip(-1)

    def step() -> list[Tensor]:
        y = forward(x)
        return [y.detach(), torch.autograd.grad(y, inputs, grad)[0]]

    return step


def _block_step(llama: LlamaModel, x: Tensor) -> Work:
    """Return a step of the decoder layers alone, without what the model does once per forward."""
    positions = torch.arange(x.shape[1], device=x.device)[None]
    rotation = llama.rotary_emb(x, positions)

    def forward(hidden: Tensor) -> Tensor:
        for layer in llama.layers:
            hidden = layer(hidden, position_embeddings=rotation)
        return hidden

    return _training_step(llama.layers, forward, x)


def _row(name: str, stock: Work, ours: Work, calls: int, device: torch.device, rounds: int) -> Row:
    """Time both in turns. Each of them runs a chain of `calls` blocks or layers."""
    timings: dict[str, list[Timing]] = {"bf16": [], "mx": []}
    settle(ours, device, layers=calls, seconds=3)
    for _ in range(rounds):
        timings["bf16"].append(timed(stock, device))
        timings["mx"].append(timed(ours, device))
    row: Row = {"call": name}
    for side, samples in timings.items():
        host, wall = (
            statistics.median(times) * 1000 / calls for times in zip(*samples, strict=True)
        )
        row |= {f"{side} us": round(host, 1), f"{side} wall us": round(wall, 1)}
    return row | {"ratio": round(row["mx us"] / row["bf16 us"], 2)}


def _fused_block(width: int, tokens: int, device: torch.device, rounds: int) -> Row:
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        num_hidden_layers=BLOCKS,
        vocab_size=8,
    )
    with device:
        llama = LlamaModel(config).bfloat16()
        x = torch.randn(1, tokens, width, dtype=torch.bfloat16, requires_grad=True)
    stock = _block_step(llama, x)
    ours = _block_step(mx.convert_to_mx(copy.deepcopy(llama), fuse=True), x)
    checked_error("the fused block", ours(), stock(), _ERROR_LIMIT)
    return _row("a fused decoder block's step", stock, ours, BLOCKS, device, rounds)


def _chain(width: int, device: torch.device) -> nn.Sequential:
    layers = (nn.Linear(width, width, bias=False, device=device) for _ in range(LAYERS))
    return nn.Sequential(*layers).bfloat16()


def _lone_layer(width: int, tokens: int, device: torch.device, rounds: int) -> Row:
    plain = _chain(width, device)
    converted = mx.convert_to_mx(copy.deepcopy(plain))
    x = torch.randn(tokens, width, dtype=torch.bfloat16, device=device, requires_grad=True)
    stock, ours = (_training_step(chain, chain, x) for chain in (plain, converted))
    checked_error("the converted layer", ours(), stock(), _ERROR_LIMIT)
    return _row("a lone layer's step", stock, ours, LAYERS, device, rounds)


@torch.no_grad()
def _packed_layer(width: int, device: torch.device, rounds: int) -> Row:
    packed = mx.quantize_weights(_chain(width, device), "mxfp4")
    plain = mx.convert_from_mx(copy.deepcopy(packed))
    x = torch.randn(1, width, dtype=torch.bfloat16, device=device)
    checked_error("the packed layer", [packed(x)], [plain(x)], limit=0.1)
    name = "one token through a packed layer"
    return _row(name, lambda: [plain(x)], lambda: [packed(x)], LAYERS, device, rounds)


def run(
    width: int = 2048, tokens: int = 256, device: str = "cuda", rounds: int = 15
) -> Iterator[Row]:
    """Yield the host's microseconds for each kind of call. The default width is Llama-3.2-1B's."""
    yield _fused_block(width, tokens, torch.device(device), rounds)
    yield _lone_layer(width, tokens, torch.device(device), rounds)
    yield _packed_layer(width, torch.device(device), rounds)
