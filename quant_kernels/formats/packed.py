"""`Packed`: a quantized matrix as plain tensors, and the ways to rearrange it without rounding."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats import layouts
from mxtensor.quant_kernels.formats.scheme import Scheme, round_up
from mxtensor.quant_kernels.formats.table import PER_TENSOR, WHOLE


class Packed(NamedTuple):
    """A `[rows, length]` matrix, quantized along its rows.

    Codes and one-byte scales are uint8, which every device, compiler and collective can carry.

    Attributes:
        codes: `[rows, bytes]`. Each row is a bit stream of `width` elements.
        scales: `[rows, blocks]`, `[1, 1]` for a scale per tensor, or flat if they are swizzled.
        tensor_scale: NVFP4's fp32 scale over all blocks, `[1, 1]`; or `[rows, 1]` if the rows come
            from matrices that had one each, as experts do. None in other formats.
        scheme: The format and its layout.
        length: The columns, without padding.
    """

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    scheme: Scheme
    length: int

    @classmethod
    def empty(cls, like: Tensor, scheme: Scheme, rows: int, length: int) -> "Packed":
        """Unwritten storage on the device of `like`, for the result of a cast under `scheme`."""
        stored = scheme.stored
        kind = stored.format.scale
        codes = like.new_empty((rows, stored.bytes_in(stored.width(length))), dtype=torch.uint8)
        scale_dtype = torch.float32 if kind == "fp32" else torch.uint8
        scales = like.new_empty(stored.scale_shape(rows, length), dtype=scale_dtype)
        tensor_scale = like.new_empty((1, 1), dtype=torch.float32) if kind == "e4m3" else None
        return cls(codes, scales, tensor_scale, stored, length)

    @classmethod
    def assemble(
        cls, codes: Tensor, scales: Tensor, tensor_scale: Tensor | None, scheme: Scheme, length: int
    ) -> "Packed":
        """Build from packed codes and an unswizzled scale matrix, with or without padding."""
        width = scheme.width(length)
        codes = layouts.pad_to(codes, codes.shape[0], scheme.bytes_in(width))
        scales = layouts.pad_to(scales, scales.shape[0], scheme.blocks_in(width))
        scales = layouts.swizzle(scales) if scheme.swizzled else scales
        return cls(codes.contiguous(), scales.contiguous(), tensor_scale, scheme, length)

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def width(self) -> int:
        """Elements in a stored row, padding included."""
        return self.scheme.width(self.length)

    @property
    def has_row_tensor_scales(self) -> bool:
        """Whether each row has an NVFP4 tensor scale of its own."""
        return self.tensor_scale is not None and self.tensor_scale.shape[0] != 1

    @property
    def transposable(self) -> bool:
        """Whether the same scales also cover whole blocks of the transpose."""
        return self.scheme.block[0] == self.scheme.block[1]

    def tensors(self) -> list[Tensor]:
        """The codes, the scales and any tensor scale, in the order that operators return them."""
        tensors = [self.codes, self.scales]
        return tensors if self.tensor_scale is None else [*tensors, self.tensor_scale]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        """The same matrix with `function` applied to each of its tensors, as to move them."""
        tensor_scale = None if self.tensor_scale is None else function(self.tensor_scale)
        codes, scales = function(self.codes), function(self.scales)
        return Packed(codes, scales, tensor_scale, self.scheme, self.length)

    def scale_matrix(self) -> Tensor:
        """The scales, unswizzled and without padding."""
        blocks = self.scheme.blocks_in(self.length)
        if not self.scheme.swizzled:
            return self.scales[:, :blocks]
        matrix = layouts.unswizzle(self.scales, self.rows, self.scheme.blocks_in(self.width))
        return matrix[:, :blocks]

    def element_codes(self) -> Tensor:
        """One code per byte, without padding."""
        return layouts.unpack_bits(self.codes, self.scheme.format.element.bits)[:, : self.length]

    def with_layout(self, scheme: Scheme) -> "Packed":
        """The same values under a scheme that differs in padding or swizzle."""
        if scheme is self.scheme:
            return self
        return self._rebuilt(self.codes, self.scale_matrix(), scheme, self.length)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        """Select, repeat or pad rows. Square blocks become the row blocks they are stored as."""
        if self.scheme.block == PER_TENSOR:
            return self._replace(codes=function(self.codes))
        return self._with_rows(function, function(self.scale_matrix()))

    def pick_rows(self, index: Tensor) -> "Packed":
        """A copy of the rows that `index` lists. Its cost does not depend on the other rows."""
        if not self.scheme.swizzled:
            return self.map_rows(lambda matrix: matrix.index_select(0, index))
        blocks = self.scheme.blocks_in(self.width)
        scales = layouts.swizzled_rows(self.scales, self.rows, blocks, index)
        return self._with_rows(lambda matrix: matrix.index_select(0, index), scales)

    def with_row_tensor_scales(self) -> "Packed":
        """The same matrix, with any NVFP4 tensor scale repeated for each row."""
        if self.tensor_scale is None:
            return self
        return self._replace(tensor_scale=self.tensor_scale.expand(self.rows, 1).contiguous())

    def take_rows(self, start: int, stop: int) -> "Packed":
        """Rows `start` to `stop`. They are copied, so as to be aligned wherever they start."""
        return self.map_rows(lambda matrix: matrix[start:stop].clone())

    def split(self, count: int) -> list["Packed"]:
        """The `count` matrices, of equal height, that are stacked in this one."""
        if count == 1:
            return [self]
        stack = self.with_layout(self.scheme.unswizzled)
        rows = self.rows // count
        return [stack.take_rows(start, start + rows) for start in range(0, self.rows, rows)]

    def padded_to(self, rows: int) -> "Packed":
        """The matrix with rows of zeros added, or its last rows dropped, to have `rows`."""
        if rows == self.rows:
            return self
        return self.map_rows(lambda matrix: layouts.pad_to(matrix, rows, matrix.shape[1]))

    def cuts_between_blocks(self, position: int) -> bool:
        """Whether a cut before column `position` needs no new scales."""
        block = self.scheme.block[1]
        return block == WHOLE or position == self.length or position % block == 0

    def columns(self, start: int, stop: int) -> "Packed":
        """Columns `start` to `stop`, as an aligned copy. Both ends must cut between blocks."""
        scheme, scales = self.scheme, self.scale_matrix()
        if scheme.block[1] == WHOLE:
            return self._rebuilt(self.codes[:, start:stop].clone(), scales, scheme, stop - start)
        first, last = scheme.blocks_in(start), scheme.blocks_in(stop)
        block_bytes = scheme.bytes_in(scheme.block[1])
        codes = self.codes[:, first * block_bytes : last * block_bytes].clone()
        return self._rebuilt(codes, scales[:, first:last].clone(), scheme, stop - start)

    def rewrapped(self, rows: int, length: int) -> "Packed":
        """The same elements in rows of another length; both lengths are whole blocks.

        The rows must not have tensor scales of their own.
        """
        scheme, scales = self.scheme, self.scale_matrix()
        if scheme.block != PER_TENSOR:
            scheme = self._row_blocked()
            scales = scales.reshape(rows, scheme.blocks_in(length))
        codes = self.codes[:, : scheme.bytes_in(self.length)].reshape(rows, scheme.bytes_in(length))
        return self._rebuilt(codes, scales, scheme, length)

    def transposed(self) -> "Packed":
        """The transpose of a `transposable` matrix, quantized along its own rows."""
        scheme, scales = self.scheme, self.scale_matrix()
        if scheme.block != PER_TENSOR:
            # Each square's scale is repeated in its rows: take one, transpose, and repeat again.
            side = scheme.block[0]
            scales = scales[::side].t().repeat_interleave(side, 0)[: self.length]
        codes = layouts.pad_to(self.element_codes().t(), self.length, scheme.width(self.rows))
        codes = layouts.pack_bits(codes, scheme.format.element.bits)
        return self._rebuilt(codes, scales, scheme, self.rows)

    @staticmethod
    def joined(parts: Sequence["Packed"], dim: int) -> "Packed":
        """Concatenate matrices of one format. A scale over the whole tensor is the first one's.

        If any part has a tensor scale for each row, then along `dim` 0 every row keeps its own.
        """
        first = parts[0]
        # Four elements are whole bytes in every format.
        codes = [part.codes[:, : part.scheme.bytes_in(round_up(part.length, 4))] for part in parts]
        length = first.length if dim == 0 else sum(part.length for part in parts)
        if first.scheme.block == PER_TENSOR:
            scheme = first.scheme
            scales = first.scales.clone()
        else:
            scheme = first._row_blocked()
            scales = torch.cat([part.scale_matrix() for part in parts], dim)
        tensor_scale = None if first.tensor_scale is None else first.tensor_scale.clone()
        if dim == 0 and any(part.has_row_tensor_scales for part in parts):
            tensor_scale = torch.cat([part.with_row_tensor_scales().tensors()[2] for part in parts])
        return Packed.assemble(torch.cat(codes, dim), scales, tensor_scale, scheme, length)

    def _row_blocked(self) -> Scheme:
        """The scheme that reads the same scales as blocks of a single row."""
        return self.scheme.replace(block=(1, self.scheme.block[1]))

    def _with_rows(self, function: Callable[[Tensor], Tensor], scales: Tensor) -> "Packed":
        """The rows that `function` makes of this matrix's, whose block scales are `scales`."""
        tensor_scale = self.tensor_scale
        if tensor_scale is not None and self.has_row_tensor_scales:
            tensor_scale = function(tensor_scale).contiguous()
        codes, scheme = function(self.codes), self._row_blocked()
        return Packed.assemble(codes, scales, tensor_scale, scheme, self.length)

    def _rebuilt(self, codes: Tensor, scales: Tensor, scheme: Scheme, length: int) -> "Packed":
        return Packed.assemble(codes, scales, self.tensor_scale, scheme, length)
