"""A packed weight as the tensors of a checkpoint, each named by the weight and a suffix.

Between a model and its files, a weight's parts are in **row form**: each has the weight's rows in
its leading dimensions, with a shared scale repeated in every row that it covers, and it has
the dtype that it has in `Packed`. A family's renaming can then stack, join and split the parts just
as it does weights. This file takes weights apart, and `assembly.py` puts them together.
"""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mxtensor.dispatch.tensor_ops.views import stored_as
from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS, Scheme, ceil_div, packed_name
from mxtensor.quant_kernels.formats.table import MX_FORMATS, PER_TENSOR
from mxtensor.tensor.quantized import QuantizedTensor, axis_last

Role = Literal["codes", "scale", "tensor_scale"]

INPUT_GLOBAL_SCALE = "input_global_scale"  # The reciprocal of NVFP4 inputs' tensor scale.
BY_ROW = "_by_row"
"""Ends the key of a scale that is stored in row form, since rows that should share it differ.

Only mxtensor reads those.
"""

FLOAT_SCALES = (torch.float32, torch.bfloat16, torch.float16)
_SCALE_DTYPES = {
    "e8m0": (torch.uint8, torch.float8_e8m0fnu),
    "e4m3": (torch.float8_e4m3fn,),
    "fp32": FLOAT_SCALES,
}


class Layout(NamedTuple):
    """How some writer stores the weights of one format. A value is its code times its scales.

    Attributes:
        format: A key of `PACKED_FORMATS`.
        codes: The suffix of the elements. Two of 4 bits share a byte, the first in its low half.
        scale: The suffix of the scales.
        tensor_scale: The suffix of NVFP4's tensor scale.
        is_reciprocal: Whether the file holds 1 divided by the tensor scale.
        has_block_dimension: Whether the codes are `[..., blocks, bytes in a block]`.
        takes_exponents: Whether Float8 scales may be E8M0 bytes.
        axis: For a writer that stores a weight as its module holds it, the dimension that is
            taken to be the inputs, -1 or -2. With None, the inputs are last whatever the module.
    """

    format: str
    codes: str = ""
    scale: str = "_scale"
    tensor_scale: str | None = None
    is_reciprocal: bool = False
    has_block_dimension: bool = False
    takes_exponents: bool = False
    axis: int | None = None

    @property
    def scheme(self) -> Scheme:
        return PACKED_FORMATS[self.format]

    def suffixes(self) -> dict[Role, str]:
        suffixes: dict[Role, str] = {"codes": self.codes, "scale": self.scale}
        return suffixes | {"tensor_scale": self.tensor_scale} if self.tensor_scale else suffixes

    def dtypes(self, role: Role) -> tuple[torch.dtype, ...]:
        """The dtypes that a part may have in a file. We write the first."""
        format = self.scheme.format
        if role == "codes":
            is_e4m3 = format.element.dtype == torch.float8_e4m3fn
            return (torch.float8_e4m3fn if is_e4m3 else torch.uint8,)
        if role == "tensor_scale":
            return (torch.float32,)
        return _SCALE_DTYPES[format.scale] + (_SCALE_DTYPES["e8m0"] if self.takes_exponents else ())

    def columns(self, role: Role, length: int) -> int:
        """The last dimension of a part in row form, for a weight with `length` inputs."""
        if role == "codes":
            return ceil_div(length * self.scheme.format.element.bits, 8)
        return self.scheme.blocks_in(length) if role == "scale" else 1


OURS = {name: Layout(name, f"_{name}") for name in MX_FORMATS} | {
    # These are the layouts of compressed-tensors.
    "mxfp8": Layout("mxfp8"),
    "mxfp4": Layout("mxfp4", "_packed"),
    "nvfp4": Layout("nvfp4", "_packed", tensor_scale="_global_scale", is_reciprocal=True),
    "float8_tensorwise": Layout("float8_tensorwise"),
    "float8_rowwise": Layout("float8_rowwise"),
    "float8_blockwise": Layout("float8_blockwise"),
}
"""The layout that we write for each format."""

GPT_OSS = Layout("mxfp4", "_blocks", "_scales", has_block_dimension=True)

WITHOUT_CONFIG = (*OURS.values(), GPT_OSS)
"""The layouts that tensors are taken to have where no config says, as in a state dict."""


class Part(NamedTuple):
    """A kind of stored tensor. Those of one kind are renamed together."""

    layout: Layout | None
    role: Role

    @property
    def suffix(self) -> str:
        return self.layout.suffixes()[self.role] if self.layout else ""


PLAIN = Part(None, "codes")
"""The one part of a tensor that is not packed."""


def suffixes_of(layouts: Iterable[Layout]) -> set[str]:
    """Every suffix that a part has in these layouts."""
    found = {(role, suffix) for layout in layouts for role, suffix in layout.suffixes().items()}
    return {suffix for _, suffix in found} | {s + BY_ROW for role, s in found if role != "codes"}


def split_keys(
    keys: Collection[str], own_keys: Collection[str], layouts: Collection[Layout] = WITHOUT_CONFIG
) -> dict[str, tuple[str, str]]:
    """Each stored key as a name and a suffix, which is empty unless it is a packed weight's.

    A packed weight is known by its codes and its scales. `own_keys` are the model's, so none of
    them is taken for such scales.
    """
    scales = {layout.scale + ending for layout in layouts for ending in ("", BY_ROW)}
    codes = {layout.codes for layout in layouts}
    scaled = {
        key.removesuffix(suffix)
        for key in keys
        for suffix in scales
        if key.endswith(suffix) and key not in own_keys
    }
    packed = {name for name in scaled if any(name + suffix in keys for suffix in codes)}
    suffixes = suffixes_of(layouts)
    parts = {name + suffix: (name, suffix) for name in packed for suffix in suffixes}
    return {key: parts.get(key, (key, "")) for key in keys}


def split(weight: QuantizedTensor, axis: int) -> dict[Part, Tensor]:
    """A packed weight's parts in row form, on the CPU. `axis` is where its blocks lie."""
    order = axis_last(weight.ndim, axis)
    packed = stored_as(weight, order)
    rows = [weight.shape[dim] for dim in order[:-1]]
    layout = OURS[str(packed_name(packed.scheme))]
    matrices: dict[Role, Tensor] = {
        "codes": packed.codes[:, : layout.columns("codes", packed.length)],
        "scale": packed.scale_matrix(),
    }
    if packed.tensor_scale is not None:
        matrices["tensor_scale"] = packed.tensor_scale
    parts = {}
    for role, matrix in matrices.items():
        parts[Part(layout, role)] = matrix.cpu().expand(packed.rows, -1).unflatten(0, rows)
    return parts


def as_stored(name: str, part: Part, rows: Tensor) -> tuple[str, Tensor]:
    """The key and the tensor with which a file holds a part of the weight `name`, in row form."""
    layout, key = part.layout, name + part.suffix
    if layout is None:
        return key, rows.contiguous()
    if rows.dtype == torch.uint8:
        return key, rows.contiguous().view(layout.dtypes(part.role)[0])
    if part.role == "tensor_scale":
        rows = rows.reciprocal()
        shared = only_value(rows)
    elif layout.scheme.block == PER_TENSOR:
        shared = only_value(rows)
    else:
        shared = one_row_in_each(rows, layout.scheme.block[0])
    return (key + BY_ROW, rows.contiguous()) if shared is None else (key, shared.contiguous())


def only_value(scales: Tensor) -> Tensor | None:
    """The value that all these fp32 scales have, with the shape `[1]`. None if they differ."""
    first = scales.flatten()[:1].clone(memory_format=torch.contiguous_format)
    return first if _is_same(scales, first) else None


def one_row_in_each(scales: Tensor, height: int) -> Tensor | None:
    """The first row of every run of `height` rows of scales. None if those of a run differ."""
    if height == 1:
        return scales
    firsts = scales[..., ::height, :]
    return firsts if _is_same(scales, repeat_rows(firsts, height, scales.shape[-2])) else None


def repeat_rows(scales: Tensor, height: int, rows: int) -> Tensor:
    """The scales of blocks that are `height` high, for each of a matrix's `rows`."""
    return scales.repeat_interleave(height, -2)[..., :rows, :]


def _is_same(a: Tensor, b: Tensor) -> bool:
    # By their bits, so that a NaN equals itself.
    return bool((a.view(torch.int32) == b.view(torch.int32)).all())
