"""Each way to convert a model that the benchmarks compare."""

from collections.abc import Callable

from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.blockwise_fp8_training import kernels as blockwise_kernels
from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.quantization.quantize_.common import KernelPreference

import mxtensor as mx


def _swapped(model: nn.Module, make: Callable[[int, int], nn.Linear]) -> nn.Module:
    for name, layer in model.named_children():
        if isinstance(layer, nn.Linear):
            twin = make(layer.in_features, layer.out_features)
            twin.weight = layer.weight
            setattr(model, name, twin)
    return model


def _blockwise(model: nn.Module) -> nn.Module:
    # Its casts have no loop, so tuning their pipeline depth only triples a wait of minutes.
    configs = blockwise_kernels.quant_kernel_configs_with_groups
    configs[:] = [config for config in configs if config.num_stages == 2]
    return _swapped(model, lambda *sizes: Float8BlockwiseLinear(*sizes, bias=False, device="meta"))


def _float8(model: nn.Module, recipe: str) -> nn.Module:
    return convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(recipe))


_BASELINES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "bf16": lambda model: model,
    "torchao tensorwise": lambda model: _float8(model, "tensorwise"),
    "torchao rowwise": lambda model: _float8(model, "rowwise"),
    "torchao blockwise": _blockwise,
    # Its default mode needs Blackwell.
    "torchao MXFP8": lambda model: _swapped(
        model,
        lambda *sizes: MXFP8Linear(
            *sizes, bias=False, device="meta", kernel_preference=KernelPreference.EMULATED
        ),
    ),
}


def converted(model: nn.Module, name: str) -> nn.Module:
    """`name` is a baseline or one of our recipes."""
    return _BASELINES[name](model) if name in _BASELINES else mx.convert_to_mx(model, name)
