"""An estimate of which converted layers and blocks train slower than they would in bf16.

The host launches kernels while the GPU runs earlier ones, so a forward and backward pass takes the
larger of their two times. Each fused block, and each other layer, is judged by itself.
"""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mxtensor.dispatch import selection
from mxtensor.huggingface.blocks import fusion
from mxtensor.training import layers
from mxtensor.training.linear.state import TrainingState
from mxtensor.training.recipes import GEMMS

CARD = "an H200"
"""Where the rates and times below were measured. Only their ratios decide anything."""

_BF16_FLOPS, _FP8_FLOPS, _BYTES_A_SECOND = 700e12, 1300e12, 3.5e12
# The host's seconds for a forward and backward pass, once ours replay their CUDA graphs.
_STOCK_LAYER, _CONVERTED_LAYER = 75e-6, 115e-6
_STOCK_BLOCK, _FUSED_BLOCK = 2000e-6, 1250e-6

# These follow from counting operators and bytes.
_LIGHT_STOCK_BLOCK = _STOCK_BLOCK / 2
"""With PyTorch's own norms, as in ViT: as many layers as Llama, but a third of its kernels."""
_CAST_BYTES = 3
"""For each element: it is read in bf16 and written in FP8."""
_NORM_BYTES = 100
"""What fusing saves on each element of a norm that is written out as passes in fp32."""


@dataclass(frozen=True)
class _Time:
    """The seconds that a forward and backward pass keeps the host and the GPU busy."""

    host: float
    gpu: float

    @property
    def step(self) -> float:
        return max(self.host, self.gpu)


def slower_parts(
    model: nn.Module, tokens: int, obstacles: Mapping[nn.Module, str | None]
) -> list[str]:
    """Globs of the layers and blocks that are likely to lose time, as `skip` takes them.

    Args:
        model: A converted model.
        tokens: The rows of each layer's input.
        obstacles: For the modules inside blocks: what keeps each from running fused, or None.
    """
    names = {module: name for name, module in model.named_modules()}
    judged: set[nn.Module] = set()
    slower: set[nn.Module] = set()
    # Inner blocks come first, so that each layer counts towards the one that fuses it.
    for block in filter(fusion.is_fused, reversed(names)):
        converted = [module for module in block.modules() if layers.state_of(module)]
        dense = [layer for layer in converted if _is_dense(layer) and layer not in judged]
        lone = [layer for layer in dense if obstacles.get(layer) is not None]
        if len(lone) < len(dense):
            judged.update(dense)
            if _is_block_slower(block, dense, len(lone), tokens):
                # Skipping the block would also take its experts, which were not judged.
                slower.update([block] if dense == converted else dense)
    for layer in filter(layers.training_state_of, names):
        if layer not in judged and _is_layer_slower(layer, tokens):
            slower.add(layer)
    return [glob.escape(name) for module, name in names.items() if module in slower]


def _is_dense(layer: nn.Module) -> bool:
    """Whether the layer trains under a recipe, and every token passes through all of it."""
    kind = layers.kind_of(layer)
    return layers.training_state_of(layer) is not None and not (kind and kind.grouped)


def _is_layer_slower(layer: nn.Module, tokens: int) -> bool:
    if _is_emulated(layer):
        return True
    if not _is_dense(layer):
        return False
    calls = _state(layer).projections
    stock_gpu, our_gpu = _gpu_seconds([layer], tokens)
    stock = _Time(calls * _STOCK_LAYER, stock_gpu)
    return _Time(calls * _CONVERTED_LAYER, our_gpu).step > stock.step


def _is_block_slower(block: nn.Module, dense: list[nn.Module], lone: int, tokens: int) -> bool:
    """`dense` are the block's converted layers, of which `lone` run unfused."""
    if any(map(_is_emulated, dense)):
        return True
    stock_gpu, our_gpu = _gpu_seconds(dense, tokens)
    norm_features = fusion.written_out_norm_features(block)
    stock = _Time(
        _STOCK_BLOCK if norm_features else _LIGHT_STOCK_BLOCK,
        stock_gpu + tokens * norm_features * _NORM_BYTES / _BYTES_A_SECOND,
    )
    # The measured block has one lone layer, after its attention.
    return _Time(_FUSED_BLOCK + (lone - 1) * _CONVERTED_LAYER, our_gpu).step > stock.step


def _gpu_seconds(dense: list[nn.Module], tokens: int) -> tuple[float, float]:
    """The time of the layers' GEMMs in bf16, and their time as converted, casts included."""
    stock = ours = 0.0
    for layer in dense:
        for weight, in_features, gemm in _gemms(layer):
            flops = 2 * tokens * weight.numel()
            stock += flops / _BF16_FLOPS
            if gemm in _state(layer).recipe.high_precision:
                ours += flops / _BF16_FLOPS
                continue
            sizes = {
                "input": tokens * in_features,
                "weight": weight.numel(),
                "grad": tokens * weight.numel() // max(in_features, 1),
            }
            cast_bytes = _CAST_BYTES * sum(sizes[operand] for operand in GEMMS[gemm])
            ours += flops / _FP8_FLOPS + cast_bytes / _BYTES_A_SECOND
    return stock, ours


def _gemms(layer: nn.Module) -> Iterator[tuple[Tensor, int, str]]:
    """Each GEMM of a step: its weight, that weight's input features, and the GEMM's name."""
    for name, axis in layers.axes_of(layer).items():
        weight = getattr(layer, name)
        for gemm in GEMMS:
            if gemm != "wgrad" or weight.requires_grad:
                yield weight, weight.shape[axis], gemm


def _is_emulated(layer: nn.Module) -> bool:
    """Whether a GEMM is quantized, only to be dequantized and multiplied in high precision."""
    for weight, _, gemm in _gemms(layer):
        if weight.is_meta:
            raise ValueError(
                "explain(tokens=...) estimates for the device that the weights are on, and these "
                "are on the meta device; move or load the model first"
            )
        schemes = _state(layer).schemes_on(weight.device)
        backend, _reason = schemes.backend(
            gemm, weight.device, torch.bfloat16, selection.request.backend, not _is_dense(layer)
        )
        if backend.name == "emulated" or _state(layer).rounding:
            return True
    return False


def _state(layer: nn.Module) -> TrainingState:
    state: TrainingState = vars(layer)["_mx_state"]
    return state
