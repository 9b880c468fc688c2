"""The `triton` backend: plain rows by an MX matrix, which is dequantized inside the kernel.

With few rows, reading that matrix is all the work. With more, dequantizing it once is faster.
"""

import typing

import torch
from torch import Tensor

from mxtensor.dispatch.operands import Gemm, GroupedGemm, OperandSpec
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.quant_kernels.runtime.device import DeviceFacts
from mxtensor.quant_kernels.weight_only.operators import packed_product

MOST_ROWS = 64
"""Up to this many rows for each weight, the Triton kernel is faster than emulation."""


def refusal(
    facts: DeviceFacts, a: OperandSpec, b: OperandSpec, out_dtype: torch.dtype
) -> str | None:
    """The reason why the Triton kernel can't multiply these operands here, or None."""
    if reason := common_refusal(facts, a, b, out_dtype):
        return reason
    if b.format is None or b.format.is_float8:
        return "the Triton kernel takes only MX formats"
    if b.has_row_tensor_scales:
        return "the Triton kernel takes one NVFP4 tensor scale, not one for each row"
    return None


def common_refusal(
    facts: DeviceFacts, a: OperandSpec, b: OperandSpec, out_dtype: torch.dtype
) -> str | None:
    """The reason why no kernel of the weight-only GEMM can multiply these operands, or None."""
    if facts.triton_refusal:
        return f"the weight-only GEMM needs Triton and an NVIDIA GPU of sm_80 or later, not {facts}"
    if a.format is not None or b.format is None:
        return "the weight-only GEMM needs a plain left operand and a quantized right one"
    if not b.blocks_along_k:
        return "the weight-only GEMM needs blocks that lie along the contracted axis"
    if out_dtype not in (torch.bfloat16, torch.float16):
        return "the weight-only GEMM computes only in bf16 and fp16"
    return None


def run(gemm: Gemm) -> Tensor:
    """The GEMM on the Triton kernel, which takes a batch as equal groups."""
    x, bounds = rows_and_bounds(gemm)
    return packed_product(x, gemm.b.along_k(), gemm.bias, bounds)


def run_grouped(gemm: GroupedGemm) -> Tensor:
    """Multiply each group of plain rows by its own packed weight."""
    x, weight = typing.cast(Tensor, gemm.a), typing.cast(Packed, gemm.b)
    return packed_product(x, weight, bias=None, bounds=gemm.groups.bounds)


def rows_and_bounds(gemm: Gemm) -> tuple[Tensor, Tensor | None]:
    """The plain operand as `[batch * M, K]`, and where each matrix of a batch starts and ends."""
    x = typing.cast(Tensor, gemm.a.matrix)
    if gemm.a.transposed:
        x = x.unflatten(0, (gemm.batch, -1)).mT.flatten(0, 1)
    bounds = None
    if gemm.batch > 1:
        bounds = Groups.equal(gemm.batch, len(x) // gemm.batch, x.device).bounds
    return x.to(gemm.out_dtype), bounds
