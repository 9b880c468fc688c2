"""Decode, then multiply with PyTorch. Runs anything, anywhere."""

import torch
from torch import Tensor

from mxtensor.dispatch.operands import Gemm, Operand
from mxtensor.quant_kernels import operators
from mxtensor.quant_kernels.layouts import pad_to
from mxtensor.quant_kernels.packed import Packed


def run(gemm: Gemm) -> Tensor:
    dtype = _compute_dtype(gemm)
    packed = [operand.matrix for operand in gemm[:2] if isinstance(operand.matrix, Packed)]
    padded_k = None
    if len(packed) == 2 and not (gemm.a.transposed or gemm.b.transposed):
        # Keeping the zero padding keeps K aligned for the tensor cores.
        padded_k = min(matrix.width for matrix in packed)
    widens = dtype == torch.bfloat16 and gemm.out_dtype != dtype and len(packed) == 2
    a, b = (_decoded(operand, dtype, gemm.batch, padded_k, widens) for operand in (gemm.a, gemm.b))
    multiply = torch.mm if gemm.batch == 1 else torch.bmm

    with torch._C._DisableAutocast():
        if widens:
            product = multiply(a, b.mT, out_dtype=torch.float32)
            for matrix in packed:
                if matrix.tensor_scale is not None:
                    product *= matrix.tensor_scale
            if gemm.bias is not None:
                product += gemm.bias
        elif gemm.bias is not None:
            product = torch.addmm(gemm.bias.to(dtype), a, b.mT)
        else:
            product = multiply(a, b.mT)
    return product.flatten(0, -2).to(gemm.out_dtype)


def _compute_dtype(gemm: Gemm) -> torch.dtype:
    matrices = gemm.a.matrix, gemm.b.matrix
    for matrix in matrices:
        if isinstance(matrix, Tensor):
            return matrix.dtype
    packed = [matrix for matrix in matrices if isinstance(matrix, Packed)]
    # Elements times one-byte scales are exact in bf16. Many CPUs have no fast bf16 matmul.
    exact = not any(matrix.scheme.format.is_float8 for matrix in packed)
    if packed[0].codes.is_cuda and gemm.out_dtype != torch.float64:
        return torch.bfloat16 if exact or gemm.out_dtype == torch.bfloat16 else torch.float32
    return torch.promote_types(gemm.out_dtype, torch.float32)


def _decoded(
    operand: Operand, dtype: torch.dtype, batch: int, padded_k: int | None, unscaled: bool
) -> Tensor:
    """`[rows, K]` or a batch of them. `unscaled` leaves the tensor scale to the caller."""
    matrix = operand.matrix
    if isinstance(matrix, Packed):
        matrix = matrix._replace(
            length=padded_k if padded_k == matrix.width else matrix.length,
            tensor_scale=None if unscaled else matrix.tensor_scale,
        )
        matrix = operators.decode(matrix, dtype)
        if padded_k is not None:
            matrix = pad_to(matrix, matrix.shape[0], padded_k)
    matrix = matrix if batch == 1 else matrix.unflatten(0, (batch, -1))
    return matrix.mT if operand.transposed else matrix
