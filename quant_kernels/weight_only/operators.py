"""The entries of the weight-only GEMM, which pick a kernel or the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.runtime.implementation import implementation_for
from mxtensor.quant_kernels.weight_only import reference
from mxtensor.quant_kernels.weight_only.cuda import product


def packed_product(x: Tensor, weight: Packed, bias: Tensor | None, bounds: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` as `[tokens, N]`, in Triton, which never stores the dequantized weight.

    Args:
        x: `[tokens, K]`, in bf16 or fp16, which is also the result's dtype.
        weight: `[N, K]` in an MX format, or `[groups * N, K]` with `bounds`.
        bias: `[N]`, or `[groups * N]` with `bounds`.
        bounds: `[groups + 1]`. The tokens from `bounds[g]` to `bounds[g + 1]` are multiplied by
            the weight of group `g`. The result's rows past the last bound are left unwritten.
    """
    functions = implementation_for("weight_only", x).functions
    result: Tensor = functions.packed_product(x, weight, bias, bounds)
    return result


def joined_product(
    x: Tensor | Packed,
    weights: Sequence[Packed],
    biases: Sequence[Tensor | None],
    *,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    bounds: Tensor | None = None,
) -> Tensor:
    """`packed_product` for each of several weights, side by side, in CUDA C++.

    Args:
        x: `[tokens, K]`. Or, on Hopper and for MXFP4 weights, E4M3 with a scale for each row. The
            kernel then folds the weights to E4M3 too, where the reference leaves them exact.
        weights: Up to `product.MOST_WEIGHTS`, all under one scheme of `product.FORMATS`. NVFP4's
            tensor scale may be one for each row, in all of them or in none.
        biases: One for each weight, or None.
        dtype: That of the result and of all plain operands: bf16 or fp16.
        residual: `[tokens, sum of N]`, which is added to the rounded products.
        bounds: As in `packed_product`.
    """
    functions = product if weights[0].codes.is_cuda else reference
    result: Tensor = functions.joined_product(x, weights, biases, dtype, residual, bounds)
    return result
