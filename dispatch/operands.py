"""What a backend is asked to multiply: `a @ b.T`, where both operands are `[rows, K]`."""

import functools
import typing
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme, ceil_div
from mxtensor.quant_kernels.formats.table import Format
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.quant_kernels.runtime.tiles import power_of_two

Matrix = Packed | Tensor


def rows_for_each(rows: int, matrices: int = 1) -> int:
    """The mean rows for each of `matrices` weights, rounded up to a power of two.

    Backends' limits are powers of two, so the rounding only keeps the cache of choices small.
    """
    return power_of_two(max(ceil_div(rows, matrices), 1))


@dataclass(frozen=True, kw_only=True)
class OperandSpec:
    """A description of an operand without its data: all that the choice of a backend depends on.

    Attributes:
        format: None for a plain tensor.
        block: The rows and columns under one scale, where 0 means all of them.
        blocks_along_k: Whether the blocks lie along the contracted axis, as tensor cores need.
        grouped: Whether it belongs to a grouped GEMM.
        rows: How many rows of a plain left operand each weight multiplies, by `rows_for_each`.
        has_row_tensor_scales: Whether it has more than one NVFP4 tensor scale.
    """

    format: Format | None
    block: tuple[int, int] | None = None
    blocks_along_k: bool = True
    grouped: bool = False
    rows: int = 1
    has_row_tensor_scales: bool = False

    @staticmethod
    @functools.cache
    def of(
        scheme: Scheme | None,
        *,
        along_k: bool = True,
        grouped: bool = False,
        rows: int = 1,
        has_row_tensor_scales: bool = False,
    ) -> "OperandSpec":
        """The spec of an operand quantized under `scheme`, or of a plain one for None."""
        format, block = (None, None) if scheme is None else (scheme.format, scheme.block)
        return OperandSpec(
            format=format,
            block=block,
            blocks_along_k=along_k,
            grouped=grouped,
            rows=rows,
            has_row_tensor_scales=has_row_tensor_scales,
        )


class Operand(NamedTuple):
    """One side of a GEMM: a `[rows, K]` matrix, or a `[K, rows]` one if `transposed`.

    The matrices of a batch are stacked, one under another.
    """

    matrix: Matrix
    transposed: bool = False

    def shape(self, batch: int) -> tuple[int, int]:
        """Rows and K of each matrix in the batch."""
        matrix = self.matrix
        stacked, columns = (
            (matrix.codes.shape[0], matrix.length) if isinstance(matrix, Packed) else matrix.shape
        )
        return (columns, stacked // batch) if self.transposed else (stacked // batch, columns)

    def along_k(self) -> Packed:
        """A packed operand whose blocks lie along K, as `[rows, K]`."""
        matrix = typing.cast(Packed, self.matrix)
        return matrix.transposed() if self.transposed else matrix

    @property
    def label(self) -> str:
        """The operand's format or dtype, as a trace shows it."""
        matrix = self.matrix
        return (
            str(matrix.dtype).removeprefix("torch.")
            if isinstance(matrix, Tensor)
            else matrix.scheme.label
        )


class Gemm(NamedTuple):
    """One call of `a @ b.T + bias`, as a backend receives it.

    The result is contiguous `[batch * M, N]`. None of M, N and K is zero.

    Attributes:
        a: `batch` matrices of `[M, K]`.
        b: `batch` matrices of `[N, K]`.
        bias: `[N]`.
        fast_accumulation: Whether cuBLAS may sum FP8 products in less than fp32 precision.
        out: Contiguous memory that the backend may write the result into, and then return. A
            batch has none.
    """

    a: Operand
    b: Operand
    bias: Tensor | None
    out_dtype: torch.dtype
    fast_accumulation: bool
    batch: int
    out: Tensor | None = None


class GroupedGemm(NamedTuple):
    """One call of `a @ b.T` for all groups, on operands as the grouped cast lays them out.

    | `sums_groups` | `a` | `b` | result |
    |---|---|---|---|
    | False | `[tokens, K]` | `[groups, N, K]`, or `[groups * N, K]` if packed | `[tokens, N]` |
    | True | `[M, padded rows]` | `[N, padded rows]` | `[groups, M, N]` |

    The second form sums over each group's rows, as a weight's gradient does. In the first, a
    backend may leave the result's tail unwritten.
    """

    a: Matrix
    b: Matrix
    groups: Groups
    sums_groups: bool
    out_dtype: torch.dtype
    fast_accumulation: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        m, _ = Operand(self.a).shape(batch=1)
        count = self.groups.number
        if self.sums_groups:
            return count, m, Operand(self.b).shape(batch=1)[0]
        return m, self.b.rows // count if isinstance(self.b, Packed) else self.b.shape[1]
