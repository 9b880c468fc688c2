"""`Scheme`: everything that decides the bytes of one cast."""

import functools
from dataclasses import dataclass, field
from typing import Any

from mxtensor.quant_kernels.formats.table import (
    FORMATS,
    FOUR_OR_SIX,
    MX_FORMATS,
    NAMED_BLOCKS,
    PER_ROW,
    PER_TENSOR,
    WHOLE,
    Block,
    Format,
    block_label,
    check_choice,
)

ROUNDINGS = ("nearest", "stochastic")
_FLAGS = ("stochastic", "swizzled", "folded")


@dataclass(frozen=True, eq=False)
class Scheme:
    """How a matrix is quantized along its rows.

    Get one from `make_scheme` or `parse_scheme`. They keep one object for each key, so schemes
    compare by identity.

    Attributes:
        key: All the other fields as text, such as "mxfp8,1x32,rceil,32,swizzled". Operators take
            this in place of the object.
        format: The element type and the scales' type.
        block: The `(rows, columns)` that one scale covers. `WHOLE` spans a dimension.
        scale_mode: How a block's amax becomes its scale.
        align: The multiple that rows are zero-padded to.
        stochastic: Whether elements round stochastically, and not to nearest.
        swizzled: Whether scales are stored in cuBLAS's layout.
        folded: Whether values are rounded to `format` and then stored as FP8 with one scale per
            row, which GPUs without block scales can multiply. `stored` is that scheme.
    """

    key: str = field(repr=False)
    format: Format
    block: tuple[int, int]
    scale_mode: str
    align: int
    stochastic: bool
    swizzled: bool
    folded: bool

    def replace(self, **changes: Any) -> "Scheme":
        """The scheme that differs from this one in the given fields."""
        names = ("format", "block", "scale_mode", "align", *_FLAGS)
        return make_scheme(**{name: getattr(self, name) for name in names} | changes)

    @functools.cached_property
    def stored(self) -> "Scheme":
        """The scheme of the result, without what only matters while casting."""
        if not (self.folded or self.stochastic) and self.scale_mode == self.format.scale_modes[0]:
            return self
        scheme = self.row_scaled() if self.folded else self
        return scheme.replace(stochastic=False, scale_mode=scheme.format.scale_modes[0])

    @functools.cached_property
    def unswizzled(self) -> "Scheme":
        return self.replace(swizzled=False) if self.swizzled else self

    @functools.cached_property
    def by_group(self) -> "Scheme":
        """The scheme of a grouped cast's result, where a group's scale is in each of its rows."""
        stored = self.stored.unswizzled
        return stored.replace(block=PER_ROW) if stored.block == PER_TENSOR else stored

    @functools.cached_property
    def outer_block(self) -> tuple[int, int] | None:
        """`PER_ROW` or `PER_TENSOR`, if that amax must be known before any element is rounded."""
        if self.block == PER_TENSOR or self.format.scale == "e4m3":
            return PER_TENSOR
        return PER_ROW if self.block == PER_ROW or self.folded else None

    @property
    def scale_carry(self) -> int:
        """What to add to an amax's fp32 bits, so that its exponent rises if the scale rounds up.

        "floor", the MX specification's rule, never rounds up, so the amax may saturate. "rceil"
        does so just when the amax would saturate, "ceil" unless the amax is a power of two, and
        "even" if the amax, rounded to the element's precision, reaches the next power of two.
        """
        element = self.format.element
        largest_mantissa = int((element.max / 2**element.max_exponent - 1) * 2**23)
        carries = {
            "rceil": 2**23 - 1 - largest_mantissa,
            "floor": 0,
            "ceil": 2**23 - 1,
            "even": 2 ** (22 - element.mantissa_bits),
        }
        return carries[self.scale_mode]

    @property
    def fold_shift(self) -> int:
        """How many binades folding lifts the largest block's elements, to use the whole range."""
        headroom = self.stored.format.element.max / self.format.element.max
        return int(headroom).bit_length() - 1

    @property
    def label(self) -> str:
        """The format, with its block shape where the name does not imply it, and any folding."""
        folded = " folded" if self.folded else ""
        if self.block == self.format.blocks[0] and not self.format.is_float8:
            return self.format.name + folded
        block = block_label(self.block)
        shape = f"per {block}" if isinstance(block, str) else f"{block[0]}x{block[1]}"
        return f"{self.format.name} {shape}{folded}"

    def row_scaled(self) -> "Scheme":
        """The Float8 scheme, one power of two per row, that this format folds into."""
        if self.format.folds_to is None:
            raise ValueError(
                f"{self.format.name} can't be folded: folding needs power-of-two block scales "
                "and elements that FP8 holds exactly"
            )
        target = FORMATS[self.format.folds_to]
        return make_scheme(target, PER_ROW, "rceil", align=self.align)

    def folding(self) -> "Scheme":
        """The training cast that goes from high precision straight to folded operands."""
        row_scaled = self.row_scaled()
        if self.format.element.is_fp8 and self.scale_mode == "rceil" and self.block[0] == 1:
            # FP8 elements that never saturate can be rounded once, straight to the row's scale.
            return row_scaled.replace(stochastic=self.stochastic)
        return self.replace(folded=True, swizzled=False)

    def width(self, length: int) -> int:
        """Elements in a stored row, padding included."""
        multiple = self.align if self.align > self.block[1] else self.block[1]
        return (length + multiple - 1) // multiple * multiple

    def blocks_in(self, length: int) -> int:
        """How many scales cover `length` elements of a row."""
        return 1 if self.block[1] == WHOLE else ceil_div(length, self.block[1])

    def bytes_in(self, length: int) -> int:
        """How many bytes `length` packed elements take."""
        return length * self.format.element.bits // 8

    def scale_shape(self, rows: int, length: int) -> tuple[int, ...]:
        """The shape of the stored scales of a `[rows, length]` matrix.

        Square blocks repeat their scale in each row, so every block shape is read alike.
        """
        blocks = 1 if self.block[1] == WHOLE else self.blocks_in(self.width(length))
        if self.swizzled:
            return (round_up(rows, 128) * round_up(blocks, 4),)
        return (1 if self.block == PER_TENSOR else rows, blocks)


def ceil_div(n: int, divisor: int) -> int:
    return (n + divisor - 1) // divisor


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def make_scheme(
    format: Format,
    block: tuple[int, int],
    scale_mode: str,
    *,
    align: int = 32,
    stochastic: bool = False,
    swizzled: bool = False,
    folded: bool = False,
) -> Scheme:
    """The one `Scheme` with these fields. They are not checked: `checked_scheme` does that."""
    words = [format.name, f"{block[0]}x{block[1]}", scale_mode, str(align)]
    flags = {"stochastic": stochastic, "swizzled": swizzled, "folded": folded}
    words += [name for name in _FLAGS if flags[name]]
    return parse_scheme(",".join(words))


@functools.cache
def parse_scheme(key: str) -> Scheme:
    """The one `Scheme` with this key."""
    name, block, scale_mode, align, *flags = key.split(",")
    rows, columns = map(int, block.split("x"))
    switches = {flag: flag in flags for flag in _FLAGS}
    scheme = Scheme(key, FORMATS[name], (rows, columns), scale_mode, int(align), **switches)
    # Filled now: a cached property that is first read while compiling breaks the graph.
    _ = scheme.stored, scheme.unswizzled, scheme.by_group, scheme.outer_block
    return scheme


def checked_scheme(
    format: Format,
    block: Block | None,
    scale_mode: str | None,
    rounding: str,
    *,
    swizzled: bool = False,
) -> Scheme:
    """The scheme for a user's choices, where None takes the format's default.

    Raises:
        ValueError: If the format has no such block or scale mode, or the rounding is unknown or
            does not suit the scale mode.
    """
    if block is None:
        block = block_label(format.blocks[0])
    if scale_mode is None:
        scale_mode = format.scale_modes[0]
    block = tuple(block) if isinstance(block, list) else block
    check_choice(f"{format.name} block", block, [block_label(shape) for shape in format.blocks])
    check_choice(f"{format.name} scale mode", scale_mode, format.scale_modes)
    check_choice("rounding", rounding, ROUNDINGS)
    shape = NAMED_BLOCKS[block] if isinstance(block, str) else block
    stochastic = rounding == "stochastic"
    if scale_mode == FOUR_OR_SIX and (stochastic or shape[0] > 1):
        raise ValueError(
            f"{FOUR_OR_SIX!r} compares two ways to round a block of one row to nearest, so it "
            "can't go with square blocks or stochastic rounding"
        )
    return make_scheme(format, shape, scale_mode, stochastic=stochastic, swizzled=swizzled)


PACKED_FORMATS = {
    **{name: checked_scheme(row, None, None, "nearest") for name, row in MX_FORMATS.items()},
    "float8_tensorwise": checked_scheme(FORMATS["float8_e4m3"], "tensor", None, "nearest"),
    "float8_rowwise": checked_scheme(FORMATS["float8_e4m3"], "row", None, "nearest"),
    "float8_blockwise": checked_scheme(FORMATS["float8_e4m3"], (128, 128), None, "nearest"),
}
"""The schemes that weights are packed in, by the names that `quantize_weights` takes."""


def packed_name(scheme: Scheme) -> str | None:
    """The name in `PACKED_FORMATS` of the scheme that stores its scales as this one does, if any.

    Square blocks and the row blocks that they are stored as have one name.
    """

    def layout(of: Scheme) -> tuple[Format, int, bool]:
        return of.format, of.block[1], of.block == PER_TENSOR

    return next(
        (name for name, row in PACKED_FORMATS.items() if layout(row) == layout(scheme)), None
    )
