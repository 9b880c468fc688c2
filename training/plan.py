"""A recipe worked out for one kind of device: the scheme of each operand of each GEMM."""

import functools
from dataclasses import dataclass

import torch

from mxtensor.dispatch import selection
from mxtensor.dispatch.device import device_facts
from mxtensor.dispatch.operands import TensorSpec
from mxtensor.quant_kernels.scheme import Scheme
from mxtensor.training.recipes import GEMMS, Recipe, quantized_operands

Pair = tuple[Scheme, Scheme] | tuple[None, None]

_ROW_ALIGNMENT = 128
"""Rows of whole cache lines keep a GEMM at full speed for any token count."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Each GEMM's operands are in the order of `GEMMS`, and None where it is not quantized."""

    forward: Pair
    dgrad: Pair
    wgrad: Pair
    folded: bool
    hadamard: bool
    stochastic: bool

    def backend(
        self, gemm: str, device: torch.device, dtype: torch.dtype, requested: str
    ) -> tuple[selection.Backend, str]:
        a, b = (TensorSpec.of(scheme and scheme.stored) for scheme in getattr(self, gemm))
        return selection.choose(device_facts(device), a, b, dtype, requested)


@functools.cache
def make_plan(recipe: Recipe, device_gains_from_folding: bool) -> Plan:
    schemes = quantized_operands(recipe)
    mx = [name for name, scheme in schemes.items() if not scheme.format.is_float8]
    possible = bool(mx) and all(schemes[name].format.folds_to for name in mx)
    folded = possible and (device_gains_from_folding if recipe.fold == "auto" else recipe.fold)
    for name, scheme in schemes.items():
        aligned = scheme.replace(align=_ROW_ALIGNMENT, swizzled=name in mx)
        schemes[name] = aligned.folding() if folded and name in mx else aligned
    forward, dgrad, wgrad = (
        (None, None) if gemm in recipe.high_precision else (schemes[a], schemes[b])
        for gemm, (a, b) in GEMMS.items()
    )
    stochastic = any(scheme.stochastic for scheme in schemes.values())
    return Plan(forward, dgrad, wgrad, folded, recipe.hadamard, stochastic)
