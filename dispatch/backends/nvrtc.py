"""The `nvrtc` backend: the weight-only GEMM in CUDA C++, for the common formats."""

import typing

import torch
from torch import Tensor

from mxtensor.dispatch.backends import weight_only
from mxtensor.dispatch.operands import Gemm, GroupedGemm, OperandSpec
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.runtime.cuda_compiler import compiler_refusal
from mxtensor.quant_kernels.runtime.device import DeviceFacts
from mxtensor.quant_kernels.weight_only.cuda import product, tiles
from mxtensor.quant_kernels.weight_only.operators import joined_product

_MOST_ROWS_ON_HOPPER = 512


def refusal(
    facts: DeviceFacts, a: OperandSpec, b: OperandSpec, out_dtype: torch.dtype
) -> str | None:
    """The reason why the CUDA kernels can't multiply these operands here, or None."""
    if reason := weight_only.common_refusal(facts, a, b, out_dtype):
        return reason
    if b.format is None or b.format.name not in product.FORMATS:
        return f"the CUDA kernels take only {', '.join(product.FORMATS)}"
    return compiler_refusal(facts.capability) or None


def most_rows(facts: DeviceFacts) -> int:
    """Up to how many rows for each weight this backend is the fastest."""
    return _MOST_ROWS_ON_HOPPER if tiles.has_many_tokens_kernel(facts) else weight_only.MOST_ROWS


def run(gemm: Gemm) -> Tensor:
    """The GEMM on the CUDA kernels, which take a batch as equal groups."""
    x, bounds = weight_only.rows_and_bounds(gemm)
    bias = None if gemm.bias is None else gemm.bias.to(x.dtype)
    return joined_product(x, [gemm.b.along_k()], [bias], dtype=x.dtype, bounds=bounds)


def run_grouped(gemm: GroupedGemm) -> Tensor:
    """Multiply each group of plain rows by its own packed weight."""
    x, weight = typing.cast(Tensor, gemm.a), typing.cast(Packed, gemm.b)
    return joined_product(x, [weight], [None], dtype=x.dtype, bounds=gemm.groups.bounds)
