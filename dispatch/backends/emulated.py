"""The `emulated` backend: dequantize, then multiply with PyTorch. It runs anything, anywhere."""

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.dispatch.operands import Gemm, GroupedGemm, Matrix, Operand
from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.formats.layouts import pad_to
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.table import PER_ROW
from mxtensor.quant_kernels.grouped.groups import BAND, Groups, owners_of
from mxtensor.quant_kernels.runtime.implementation import implementation_for


def run(gemm: Gemm) -> Tensor:
    """The GEMM as a plain matmul of the dequantized operands."""
    dtype = _compute_dtype(gemm.a.matrix, gemm.b.matrix, gemm.out_dtype)
    packed = [operand.matrix for operand in (gemm.a, gemm.b) if isinstance(operand.matrix, Packed)]
    padded_k = None
    if len(packed) == 2 and not (gemm.a.transposed or gemm.b.transposed):
        # Keeping the zero padding keeps K aligned for the tensor cores.
        padded_k = min(matrix.width for matrix in packed)
    # For a result wider than bf16, the tensor scales multiply the fp32 product instead of the
    # operands, which then stay exact in bf16.
    widens = dtype == torch.bfloat16 and gemm.out_dtype != dtype and len(packed) == 2
    if widens and any(matrix.has_row_tensor_scales for matrix in packed):
        # Such scales may lie along K, so they go into the operands, which bf16 would round.
        dtype, widens = torch.float32, False
    a, b = (
        _dequantized(operand, dtype, gemm.batch, padded_k, unscaled=widens)
        for operand in (gemm.a, gemm.b)
    )
    multiply = torch.mm if gemm.batch == 1 else torch.bmm
    in_fp32 = widens or (dtype.itemsize == 2 and gemm.out_dtype == torch.float32)
    out = gemm.out if gemm.out_dtype == (torch.float32 if in_fp32 else dtype) else None

    with private_api.disable_autocast():
        if in_fp32:
            # Not rounded to the operands' dtype first. Only CUDA has `out_dtype`.
            if a.is_cuda:
                product = multiply(a, b.mT, out_dtype=torch.float32, out=out)
            else:
                product = multiply(a.float(), b.mT.float(), out=out)
            for matrix in packed:
                if widens and matrix.tensor_scale is not None:
                    product *= matrix.tensor_scale
            if gemm.bias is not None:
                product += gemm.bias
        elif gemm.bias is not None:
            product = torch.addmm(gemm.bias.to(dtype), a, b.mT, out=out)
        else:
            product = multiply(a, b.mT, out=out)
    return product.flatten(0, -2).to(gemm.out_dtype)


def run_grouped(gemm: GroupedGemm) -> Tensor:
    """The grouped GEMM as a plain grouped matmul of the dequantized operands."""
    groups = gemm.groups
    dtype = _compute_dtype(gemm.a, gemm.b, gemm.out_dtype)
    # The product has its operands' dtype, so they can't be narrower than the result.
    dtype = torch.promote_types(dtype, gemm.out_dtype)
    if gemm.sums_groups:
        a, b = (_dequantized_columns(matrix, groups, dtype) for matrix in (gemm.a, gemm.b))
    else:
        a = _dequantized_rows(gemm.a, groups, dtype)
        b = _dequantized_rows(gemm.b, groups=None, dtype=dtype)
        b = b if b.ndim == 3 else b.unflatten(0, (groups.number, -1))
    with private_api.disable_autocast():
        product: Tensor = implementation_for("grouped", a).functions.grouped_product(a, b, groups)
    return product.to(gemm.out_dtype)


def _dequantized_rows(matrix: Matrix, groups: Groups | None, dtype: torch.dtype) -> Tensor:
    """The values of a matrix whose rows are grouped, each group under its own tensor scale.

    Without `groups`, it is a stack of equal matrices.
    """
    if isinstance(matrix, Tensor):
        return matrix
    scales = matrix.tensor_scale
    if scales is None or len(scales) == 1 or (groups is None and len(scales) == matrix.rows):
        return operators.dequantize(matrix, dtype)
    values = operators.dequantize(matrix._replace(tensor_scale=None), dtype)
    if groups is None:
        return values.mul_(scales.repeat_interleave(matrix.rows // len(scales), 0))
    # The tail belongs to no group, so any scale will do for it.
    owners = owners_of(groups.bounds, matrix.rows).clamp(max=len(scales) - 1)
    return values.mul_(scales[owners])


def _dequantized_columns(matrix: Matrix, groups: Groups, dtype: torch.dtype) -> Tensor:
    """The values of a matrix whose columns are grouped, in the padded space."""
    if isinstance(matrix, Tensor):
        return matrix
    owners = groups.owners.clamp(max=groups.number - 1)
    scales = matrix.tensor_scale
    if matrix.scheme.block == PER_ROW:
        # Each group has row scales of its own. Copied to its bands, they are block scales.
        by_band = matrix.scheme.replace(block=(1, BAND))
        matrix = matrix._replace(scales=matrix.scales[owners].t(), scheme=by_band)
    values = operators.dequantize(matrix._replace(tensor_scale=None), dtype)
    return values if scales is None else values.mul_(scales[owners].repeat(1, BAND).flatten())


def _compute_dtype(a: Matrix, b: Matrix, out_dtype: torch.dtype) -> torch.dtype:
    """The dtype to dequantize to: that of a plain operand, or else the cheapest that will do."""
    if isinstance(a, Tensor):
        return a.dtype
    if isinstance(b, Tensor):
        return b.dtype
    # Elements times one-byte scales are exact in bf16. Many CPUs have no fast bf16 matmul.
    exact = not (a.scheme.format.is_float8 or b.scheme.format.is_float8)
    if a.codes.is_cuda and out_dtype != torch.float64:
        return torch.bfloat16 if exact or out_dtype == torch.bfloat16 else torch.float32
    return torch.promote_types(out_dtype, torch.float32)


def _dequantized(
    operand: Operand, dtype: torch.dtype, batch: int, padded_k: int | None, *, unscaled: bool
) -> Tensor:
    """The operand's values as `[rows, K]`, or as `[batch, rows, K]`.

    A packed operand is padded to `padded_k`, if given. `unscaled` leaves out its tensor scale.
    """
    matrix = operand.matrix
    if isinstance(matrix, Packed):
        matrix = matrix._replace(
            length=padded_k if padded_k == matrix.width else matrix.length,
            tensor_scale=None if unscaled else matrix.tensor_scale,
        )
        matrix = operators.dequantize(matrix, dtype)
        if padded_k is not None:
            matrix = pad_to(matrix, matrix.shape[0], padded_k)
    matrix = matrix if batch == 1 else matrix.unflatten(0, (batch, -1))
    return matrix.mT if operand.transposed else matrix
