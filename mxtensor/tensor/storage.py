"""How quantized tensors are pickled. `restore`'s name and its state are a stored format."""

import math
from typing import Any

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import checked_scheme
from mxtensor.quant_kernels.formats.table import FLOAT_DTYPES, block_label, find_format
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.quantized import QuantizedTensor

VERSION = 2
"""Version 2 adds NVFP4 tensor scales per row. Any other tensor is still stored as version 1."""


def stored_state(tensor: QuantizedTensor) -> dict[str, Any]:
    """The dict that a pickle holds for a quantized tensor, and that `restore` reads."""
    packed = tensor._packed
    return {
        "version": VERSION if packed.has_row_tensor_scales else 1,
        "format": packed.scheme.format.name,
        "block": block_label(packed.scheme.block),
        "swizzled": packed.scheme.swizzled,
        "shape": tuple(tensor.shape),
        "order": tensor._order,
        "dtype": tensor.dtype,
        "codes": packed.codes,
        "scales": packed.scales,
        "tensor_scale": packed.tensor_scale,
        "requires_grad": tensor.requires_grad,
        "is_parameter": isinstance(tensor, torch.nn.Parameter),
    }


def restore(state: dict[str, Any]) -> Tensor:
    """Rebuild a stored tensor. Kernels trust the parts' shapes, so every one is checked."""
    version = state.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"stored tensor is damaged: its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"stored tensor has format version {version!r}, and this mxtensor reads version "
            f"{VERSION}; upgrade mxtensor"
        )
    try:
        tensor = _tensor_from(state)
        if state["is_parameter"]:
            return torch.nn.Parameter(tensor, state["requires_grad"])
        return tensor.requires_grad_(state["requires_grad"])
    except KeyError as missing:
        raise ValueError(f"stored tensor has no {missing}") from None


def _tensor_from(state: dict[str, Any]) -> QuantizedTensor:
    """The tensor that a stored state describes, once its fields are checked against each other."""
    format = find_format(state["format"])
    shape, order = state["shape"], state["order"]
    swizzled = bool(state["swizzled"]) and not format.is_float8
    scheme = checked_scheme(format, state["block"], None, "nearest", swizzled=swizzled)
    if not shape or min(shape) < 0 or sorted(order) != list(range(len(shape))):
        raise ValueError(f"stored tensor's order {order} does not fit its shape {shape}")
    if state["dtype"] not in FLOAT_DTYPES:
        raise ValueError(f"stored tensor's dtype is {state['dtype']}, not one of {FLOAT_DTYPES}")
    rows, length = math.prod(shape[dim] for dim in order[:-1]), shape[order[-1]]
    expected = Packed.empty(torch.empty(0, device="meta"), scheme, rows, length)
    if state["version"] > 1 and scheme.block[0] == 1:
        expected = expected.with_row_tensor_scales()
    for name in ("codes", "scales", "tensor_scale"):
        found, needed = _describe(state[name]), _describe(getattr(expected, name))
        if found != needed:
            raise ValueError(
                f"stored {scheme.label} tensor of shape {tuple(shape)} needs {name} as {needed}, "
                f"but has {found}"
            )
    packed = Packed(state["codes"], state["scales"], state["tensor_scale"], scheme, length)
    if len({part.device for part in packed.tensors()}) > 1:
        raise ValueError("stored tensor's codes and scales are on different devices")
    return wrap(packed.map(Tensor.contiguous), shape, order, state["dtype"])


def _describe(part: object) -> str:
    return f"{part.dtype} {tuple(part.shape)}" if isinstance(part, Tensor) else repr(part)


# Files name the function by this path, which `mxtensor.moved` resolves.
restore.__module__ = "mxtensor.storage"
torch.serialization.add_safe_globals([restore])
QuantizedTensor._reduce = lambda tensor: (restore, (stored_state(tensor),))
