"""What a backend is asked to multiply: `a @ b.T`, where both operands are `[rows, K]`."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats import Format
from mxtensor.quant_kernels.packed import Packed
from mxtensor.quant_kernels.scheme import Scheme


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """An operand without its data. A plain tensor has no `format`."""

    format: Format | None
    block: tuple[int, int] | None = None
    blocks_along_k: bool = True

    @staticmethod
    @functools.cache
    def of(scheme: Scheme | None, blocks_along_k: bool = True) -> "TensorSpec":
        if scheme is None:
            return TensorSpec(format=None)
        return TensorSpec(format=scheme.format, block=scheme.block, blocks_along_k=blocks_along_k)


class Operand(NamedTuple):
    """A matrix, `[K, rows]` if `transposed`. The matrices of a batch are stacked row-wise."""

    matrix: Packed | Tensor
    transposed: bool = False

    def shape(self, batch: int) -> tuple[int, int]:
        """Rows and K of each matrix in the batch."""
        matrix = self.matrix
        stacked, columns = (
            (matrix.codes.shape[0], matrix.length) if isinstance(matrix, Packed) else matrix.shape
        )
        return (columns, stacked // batch) if self.transposed else (stacked // batch, columns)

    @property
    def label(self) -> str:
        matrix = self.matrix
        return (
            str(matrix.dtype).removeprefix("torch.")
            if isinstance(matrix, Tensor)
            else matrix.scheme.label
        )


class Gemm(NamedTuple):
    """One call. The result is contiguous `[batch * M, N]`; none of M, N and K is zero.

    A backend may write the result into `out`, which is contiguous, and return that.
    """

    a: Operand
    b: Operand
    bias: Tensor | None
    out_dtype: torch.dtype
    fast_accumulation: bool
    batch: int
    out: Tensor | None = None
