"""A layer's GEMMs with their collectives, and the casts that suit shards."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor.dispatch.matmul import matmul
from mxtensor.dispatch.operands import Matrix, Operand
from mxtensor.quant_kernels.cast import operators, reference
from mxtensor.quant_kernels.cast.operators import Casts
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme
from mxtensor.quant_kernels.formats.sources import Source
from mxtensor.quant_kernels.formats.table import PER_TENSOR
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training.linear.gemms import Gemms, values_of
from mxtensor.training.parallel.operators import collective, start_matmul
from mxtensor.training.parallel.route import Route
from mxtensor.training.parallel.split import spans_ranks


class CollectiveGemms(Gemms):
    """The GEMMs of a layer that is spread over ranks.

    Each only starts its work, so that a transfer can hide behind another GEMM. In place of its
    result, it gives a `Pending`: the function that waits for it.
    """

    division: Route

    @property
    def block_unit(self) -> int:
        """A length that holds whole blocks of every operand, and whole Hadamard groups."""
        schemes = self.call.schemes
        sides = schemes.input.block[1], schemes.weight.block[1], schemes.grad.block[1]
        return max(reference.HADAMARD_SIZE, *sides)

    def forward(
        self, x: Packed | Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Any, Tensor | None]:
        """A weight that is quantized already goes into this GEMM as it is."""
        if not isinstance(weight, QuantizedTensor):
            return Gemms.forward(self, x, weight, bias)
        a, b = self._operand(x), Operand(packed_along_k(weight))
        return self._multiply("forward", a, b, self.call.dtype, bias), None

    def dgrad(
        self, grad: Packed | Tensor, weight: Tensor, dtype: torch.dtype, maxima: Tensor | None
    ) -> tuple[Any, Tensor | None]:
        return Gemms.dgrad(self, grad, dequantized(weight), dtype, maxima)

    def _quantize(
        self,
        matrix: Tensor | Source,
        operand: int,
        *,
        rowwise: bool,
        columnwise: bool,
        maxima: Tensor | None = None,
        measure: bool = False,
    ) -> Casts:
        values = values_of(matrix)
        by_rows = self._cast_for_ranks(values, operand, axis=1) if rowwise else None
        by_columns = self._cast_for_ranks(values, operand, axis=0) if columnwise else None
        ordinary = Gemms._quantize(
            self,
            values,
            operand,
            rowwise=rowwise and by_rows is None,
            columnwise=columnwise and by_columns is None,
        )
        return Casts(ordinary.by_rows or by_rows, ordinary.by_columns or by_columns, None)

    def _padded_for_rotation(self, values: Tensor, operand: int) -> Tensor:
        padded = self._with_whole_blocks(values, operand, axis=0)
        return values if padded is None else padded

    def _multiply(
        self, gemm: str, a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None
    ) -> Any:
        route, backend = self.division, self.call.backend
        left, right = _as_multiplied(a), _as_multiplied(b)
        kind = getattr(route.pattern, gemm)
        if kind is None:
            return lambda: matmul(Operand(left), Operand(right), dtype, backend=backend, role=gemm)
        return start_matmul(
            kind,
            left,
            right,
            route.ranks,
            axis=route.axis_in(gemm),
            outer=route.outer,
            bias=None if bias is None else bias.detach(),
            dtype=dtype,
            backend=backend,
            role=gemm,
            joins=route.shares_scales or gemm != "forward",
        )

    def _cast_for_ranks(self, values: Tensor, operand: int, axis: int) -> Packed | None:
        """The cast with blocks along `axis`, if the split affects it. None if an ordinary one does.

        The split matters if a block would span two ranks' slices, which are then padded; or if one
        scale covers several ranks' shards, which then share their amax.
        """
        if values.numel() == 0:
            return None
        route, scheme = self.division, self.scheme(operand)
        padded = self._with_whole_blocks(values, operand, axis)
        along_split = route.lies_along_split(operand, axis)
        if operand == route.pattern.gathered and spans_ranks(scheme.outer_block, int(along_split)):
            shard = values.detach() if padded is None else padded
            return self._cast_with_shared_amax(shard, operand, axis)
        return None if padded is None else _cast(padded, scheme, self.seed(operand), axis)

    def _with_whole_blocks(self, values: Tensor, operand: int, axis: int) -> Tensor | None:
        """The operand with each rank's slices along `axis` padded to whole blocks, if any need it.

        Both operands of a GEMM are padded alike, so the zeros meet and add nothing.
        """
        route = self.division
        if values.numel() == 0 or not route.lies_along_split(operand, axis):
            return None
        runs = route.outer * (1 if operand == route.pattern.gathered else route.ranks.world)
        padding = -(values.shape[axis] // runs) % self.block_unit
        if not padding:
            return None
        slices = values.detach().unflatten(axis, (runs, -1))
        return _padded(slices, axis + 1, padding).flatten(axis, axis + 1)

    def _cast_with_shared_amax(self, values: Tensor, operand: int, axis: int) -> Packed:
        """Cast a shard under the tensor or row scales that the whole operand would have.

        The amax of all ranks is put in an extra block past the end, so that an ordinary cast finds
        the same scales on each. That block is then cut off.
        """
        scheme = self.scheme(operand).unswizzled
        over = (0, 1) if scheme.outer_block == PER_TENSOR else (axis,)
        amax = reference.narrowed(values.abs().amax(over, keepdim=True)).float()
        amax = collective("largest", amax, self.division.ranks).to(values.dtype)
        length = values.shape[axis]
        width = scheme.width(length)
        last = amax.expand_as(values.narrow(axis, 0, 1))
        framed = torch.cat([_padded(values, axis, width - length), last], axis)
        packed = _cast(framed, scheme, self.seed(operand), axis)
        codes = packed.codes[:, : packed.scheme.bytes_in(width)].contiguous()
        scales = packed.scales[:, : packed.scheme.blocks_in(width)].contiguous()
        return Packed(codes, scales, packed.tensor_scale, packed.scheme, length)


def dequantized(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def packed_along_k(matrix: QuantizedTensor) -> Packed:
    """A quantized `[rows, K]` operand's packed matrix, with its blocks along K."""
    packed = matrix._packed
    if packed.has_row_tensor_scales:
        raise ValueError(
            "a quantized operand needs one NVFP4 tensor scale, not one for each row: pass its "
            "dequantize()"
        )
    if matrix.axis == 1:
        return packed
    if not packed.transposable:
        raise ValueError(
            "a quantized operand needs its blocks along the contracted axis: quantize a with "
            "axis=-1 and b with axis=0, or pass its dequantize()"
        )
    return packed.transposed()


def _as_multiplied(operand: Operand) -> Matrix:
    """The operand as a matrix whose rows lie along the dimension that is summed over."""
    matrix = operand.matrix
    if not isinstance(matrix, Tensor):
        return matrix
    return matrix.detach().t() if operand.transposed else matrix.detach()


def _cast(values: Tensor, scheme: Scheme, seed: Tensor | None, axis: int) -> Packed:
    """The cast whose blocks lie along `axis`."""
    casts = operators.cast(values, scheme, rowwise=axis == 1, columnwise=axis == 0, seed=seed)
    return casts.by_rows or casts.by_columns  # type: ignore[return-value]


def _padded(values: Tensor, axis: int, padding: int) -> Tensor:
    """`values` with `padding` zeros added at the end of `axis`."""
    return F.pad(values, (0, 0) * (values.ndim - 1 - axis) + (0, padding))
