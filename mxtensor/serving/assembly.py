"""A checkpoint's tensors as packed weights, without rounding: the inverse of `layout.split`.

`by_part` finds each stored weight's layout and brings its parts into row form. The caller renames
them, and `join` then makes the weights.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS, Scheme, ceil_div
from mxtensor.quant_kernels.formats.table import PER_TENSOR
from mxtensor.serving.layout import (
    BY_ROW,
    INPUT_GLOBAL_SCALE,
    PLAIN,
    WITHOUT_CONFIG,
    Layout,
    Part,
    Role,
    one_row_in_each,
    only_value,
    repeat_rows,
    split_keys,
)
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.quantized import QuantizedTensor, axis_last

# Static scales of activations and the KV cache. Our own are read from the manifest, and another
# library's checkpoint runs without them, in high precision.
_STATIC_SCALES = {
    INPUT_GLOBAL_SCALE,
    "input_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "prob_output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "gate_up_proj_input_scale",
    "down_proj_input_scale",
}


def static_scales(keys: Iterable[str], own_keys: Iterable[str]) -> list[str]:
    """The stored keys that are scales of activations or the KV cache, and not the model's own."""
    names = _STATIC_SCALES - {key.rpartition(".")[2] for key in own_keys}
    return [key for key in keys if key.rpartition(".")[2] in names]


def by_part(
    tensors: Mapping[str, Tensor],
    own_keys: Collection[str],
    layouts: Collection[Layout] = WITHOUT_CONFIG,
) -> dict[Part, dict[str, Tensor]]:
    """For each kind of part, the stored tensors of that kind in row form, by their weights' names.

    Args:
        tensors: The stored tensors, by key.
        own_keys: The model's keys, which are never taken for scales.
        layouts: Those that the checkpoint may have.
    """
    unused = set(static_scales(tensors, own_keys))
    weights: dict[str, dict[str, Tensor]] = {}
    for key, (name, suffix) in split_keys(tensors.keys(), own_keys, layouts).items():
        if key not in unused:
            weights.setdefault(name, {})[suffix] = tensors[key]
    grouped: dict[Part, dict[str, Tensor]] = {}
    for name, stored in weights.items():
        parts = {PLAIN: stored[""]} if stored.keys() == {""} else _parts(name, stored, layouts)
        for part, rows in parts.items():
            grouped.setdefault(part, {})[name] = rows
    return grouped


def by_name(by_part: Mapping[Part, Mapping[str, Tensor]]) -> dict[str, dict[Part, Tensor]]:
    """For each name, the tensors that have it, by part."""
    parts: dict[str, dict[Part, Tensor]] = {}
    for part, tensors in by_part.items():
        for name, tensor in tensors.items():
            parts.setdefault(name, {})[part] = tensor
    return parts


def is_codes(value: Tensor, like: Tensor) -> bool:
    """Whether `value` is a packed weight's codes, rather than values for the tensor `like`."""
    return value.dtype != like.dtype and value.itemsize == 1


def _parts(
    name: str, stored: Mapping[str, Tensor], layouts: Collection[Layout]
) -> dict[Part, Tensor]:
    """One stored weight's tensors, given by suffix, as its parts in row form."""
    named = {layout: keys for layout in layouts if (keys := _match(layout, stored))}
    if not named:
        found = ", ".join(f"{name + suffix!r} as {part.dtype}" for suffix, part in stored.items())
        raise ValueError(
            f"unknown quantization scheme: the checkpoint has {found}. That is not a whole weight "
            f"in {' or '.join(dict.fromkeys(layout.format for layout in layouts))}"
        )
    # Float8 layouts differ only in the shape of their scales, so a usual shape decides first.
    for is_exact in True, False:
        for layout, suffixes in named.items():
            given = {role: stored[suffix] for role, suffix in suffixes.items()}
            by_row = {role for role, suffix in suffixes.items() if suffix.endswith(BY_ROW)}
            if parts := _in_row_form(layout, given, by_row, is_exact=is_exact):
                return parts
    found = ", ".join(f"{name + suffix!r} is {tuple(t.shape)}" for suffix, t in stored.items())
    formats = " or ".join(layout.format for layout in named)
    raise ValueError(f"the shapes of a packed weight don't fit {formats}: {found}")


def _match(layout: Layout, stored: Mapping[str, Tensor]) -> dict[Role, str] | None:
    """The suffix of each part, if the tensors have just this layout's suffixes and dtypes."""
    suffixes = layout.suffixes()
    # Only these scales are shared by rows in such a way that a model can have them differ.
    shared: Role = "scale" if layout.scheme.block[0] > 1 else "tensor_scale"
    if shared in suffixes and suffixes[shared] + BY_ROW in stored:
        suffixes[shared] += BY_ROW
    if stored.keys() != set(suffixes.values()):
        return None
    has_dtypes = all(stored[suffix].dtype in layout.dtypes(r) for r, suffix in suffixes.items())
    return suffixes if has_dtypes else None


def _in_row_form(
    layout: Layout, given: Mapping[Role, Tensor], by_row: Collection[Role], *, is_exact: bool
) -> dict[Part, Tensor] | None:
    """The parts in row form, or None if the shapes don't fit the layout. `join` checks the rest.

    Args:
        layout: The layout to try.
        given: The stored tensors.
        by_row: The scales that are stored in row form already.
        is_exact: If not, a shared scale may have more or fewer dimensions of size 1 than ours.
    """
    codes, scale = given["codes"], given["scale"]
    if codes.ndim < (3 if layout.has_block_dimension else 2):
        return None
    if layout.has_block_dimension:
        codes = codes.flatten(-2)
    if layout.axis == -2:
        codes, scale = codes.mT, scale.mT if scale.ndim == codes.ndim else scale
    parts: dict[Role, Tensor | None] = {**given, "codes": codes.view(torch.uint8)}
    if not layout.scheme.format.is_float8:
        parts["scale"] = scale.view(torch.uint8)
    else:
        scale = (scale.view(torch.float8_e8m0fnu) if scale.itemsize == 1 else scale).float()
        if "scale" in by_row:
            parts["scale"] = scale
        elif layout.scheme.block == PER_TENSOR:
            parts["scale"] = _spread_over_matrices(scale, codes.shape, is_exact=is_exact)
        else:
            parts["scale"] = _spread_over_rows(scale, codes.shape, layout.scheme, is_exact=is_exact)
    if "tensor_scale" in given:
        whole = given["tensor_scale"]
        whole = whole.reciprocal() if layout.is_reciprocal else whole
        if "tensor_scale" in by_row:
            parts["tensor_scale"] = whole
        else:
            parts["tensor_scale"] = _spread_over_matrices(whole, codes.shape, is_exact=is_exact)
    fitting = {Part(layout, role): rows for role, rows in parts.items() if rows is not None}
    return fitting if len(fitting) == len(parts) else None


def _spread_over_matrices(scale: Tensor, shape: Sequence[int], *, is_exact: bool) -> Tensor | None:
    """In row form, the one scale of a weight with this shape, or one for each matrix of a stack."""
    *stack, rows, _ = shape
    if _has_shape(scale, [1], is_exact=is_exact) or (scale.numel() == 1 and not is_exact):
        return scale.view(1).expand(*stack, rows, 1)
    if stack and _has_shape(scale, stack, is_exact=is_exact):
        return scale.reshape(*stack, 1, 1).expand(*stack, rows, 1)
    return None


def _spread_over_rows(
    scale: Tensor, shape: Sequence[int], scheme: Scheme, *, is_exact: bool
) -> Tensor | None:
    """In row form, the scales of a weight's rows or squares. The last squares may be cut short."""
    *stack, rows, length = shape
    height = scheme.block[0]
    grid = [*stack, ceil_div(rows, height), scheme.blocks_in(length)]
    if not _has_shape(scale, grid, is_exact=is_exact):
        return None
    return repeat_rows(scale.reshape(grid), height, rows)


def _has_shape(scale: Tensor, shape: list[int], *, is_exact: bool) -> bool:
    if is_exact or scale.ndim == len(shape):
        return list(scale.shape) == shape
    return list(scale.squeeze().shape) == [size for size in shape if size != 1]


def join(name: str, parts: Mapping[Part, Tensor], like: Tensor, axis: int) -> QuantizedTensor:
    """The packed weight that parts in row form make up.

    Kernels trust shapes, so all are checked here.

    Args:
        name: The weight's key, for errors.
        parts: Its tensors.
        like: The model's present weight, which gives the shape and dtype.
        axis: The dimension of `like` along which the blocks lie.
    """
    layout = _only_layout(name, parts)
    if layout.axis not in (None, axis - like.ndim):
        raise ValueError(
            f"{name!r} has its inputs along dimension {axis}, which is not where this "
            "checkpoint's writer is known to store them"
        )
    order = axis_last(like.ndim, axis)
    length = like.shape[axis]
    rows = [like.shape[dim] for dim in order[:-1]]
    matrices = {}
    for role, suffix in layout.suffixes().items():
        given, needed = parts[Part(layout, role)], (*rows, layout.columns(role, length))
        is_for_all = role == "tensor_scale" or (
            role == "scale" and layout.scheme.block == PER_TENSOR
        )
        if is_for_all and (shared := only_value(given)) is not None:
            matrices[role] = shared.view(1, 1)
            continue
        if role == "scale" and _has_turned_squares(layout.scheme, given, rows, length):
            side = layout.scheme.block[0]
            given = repeat_rows(given[..., ::side], side, rows[-1])
        if given.shape != needed:
            raise ValueError(
                f"tensor {name + suffix!r} has the shape {tuple(given.shape)}, but the model "
                f"needs {needed} in {layout.format}"
            )
        matrices[role] = given.reshape(math.prod(rows), -1).contiguous()
    tensor_scale = matrices.get("tensor_scale")
    if tensor_scale is not None and ((tensor_scale <= 0) | tensor_scale.isinf()).any():
        raise ValueError(f"tensor {name + str(layout.tensor_scale)!r} is not positive and finite")
    scheme, scales = _scheme_and_scales(layout.scheme, matrices["scale"], rows[-1])
    packed = Packed.assemble(matrices["codes"], scales, tensor_scale, scheme, length)
    return wrap(packed, like.shape, order, like.dtype)


def _has_turned_squares(scheme: Scheme, scales: Tensor, rows: list[int], length: int) -> bool:
    """Whether a family's renaming has transposed a stack and its squares' scales.

    Qwen3-VL's experts are stored with their inputs first. Of a stack with as many inputs as
    outputs, transformers can't tell that, so such scales stay misshapen and are refused.
    """
    side, (*stack, height) = scheme.block[0], rows
    if side <= 1 or not stack or height == length:
        return False
    return scales.shape == (*stack, ceil_div(height, side), length)


def _only_layout(name: str, parts: Mapping[Part, Tensor]) -> Layout:
    layouts = {part.layout for part in parts}
    layout, *others = layouts
    if layout is None or others:
        kinds = sorted(layout.format if layout else "high precision" for layout in layouts)
        raise ValueError(f"the tensors that make up {name!r} are in {' and in '.join(kinds)}")
    for role, suffix in layout.suffixes().items():
        if Part(layout, role) not in parts:
            raise ValueError(f"the checkpoint lacks {name + suffix!r}")
    return layout


def _scheme_and_scales(scheme: Scheme, scales: Tensor, height: int) -> tuple[Scheme, Tensor]:
    """The scheme that holds these scales, which are in row form, and the scales as it has them.

    Matrices that were joined into one may differ in what `scheme` would have them share. `height`
    is that of each matrix of a stack.
    """
    if scheme.block == PER_TENSOR:
        return scheme if len(scales) == 1 else PACKED_FORMATS["float8_rowwise"], scales
    side = scheme.block[0]
    straddles_matrices = height % side != 0 and len(scales) > height
    if straddles_matrices or one_row_in_each(scales, side) is None:
        return scheme.replace(block=(1, scheme.block[1])), scales
    return scheme, scales
