"""A quantized tensor as one run of bytes, for the libraries that move only plain tensors.

The bytes don't describe themselves: the tensor's placeholder on the meta device does.
"""

import torch
from torch import Tensor

from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import round_up
from mxtensor.tensor.quantized import QuantizedTensor

_ALIGNMENT = 16
"""The bytes to which kernels need each part to be aligned."""


def as_bytes(tensor: QuantizedTensor) -> Tensor:
    """The tensor's codes and scales, one after the other, as a vector of uint8."""
    packed, runs = tensor._packed, []
    for part, length in zip(packed.tensors(), _run_lengths(packed), strict=True):
        run = part.flatten().view(torch.uint8)
        runs += [run, run.new_zeros(length - len(run))]
    return torch.cat(runs)


def in_format_of(like: QuantizedTensor, value: Tensor, name: str) -> Tensor:
    """`value` as a tensor that is quantized as `like` is. `name` is for errors.

    `value` may be the result of `as_bytes`, a quantized tensor, or a plain one.
    """
    if value.dtype == torch.uint8 and value.ndim == 1:
        return _from_bytes(like, value, name)
    if value.shape != like.shape or value.itemsize == 1:
        raise ValueError(
            f"{name!r} needs values of shape {tuple(like.shape)}, but was given {value.dtype} "
            f"{tuple(value.shape)}; read a packed checkpoint with mxtensor.load"
        )
    if isinstance(value, QuantizedTensor):
        if (value._scheme_key, value._order) == (like._scheme_key, like._order):
            return value.detach()
        value = value.dequantize()
    return like._quantize_alike(value.detach().to(like.dtype))


def _from_bytes(like: QuantizedTensor, stored: Tensor, name: str) -> Tensor:
    # A checkpoint may bring a tensor scale for each row, where the placeholder has only one.
    by_row = like._packed.with_row_tensor_scales()
    template = by_row if len(stored) == sum(_run_lengths(by_row)) else like._packed
    size = sum(_run_lengths(template))
    if len(stored) != size:
        raise ValueError(
            f"{name!r} takes {size} bytes in {like.format}, but its offloaded copy has "
            f"{len(stored)}; offload to an empty folder"
        )
    # Copied, since a mapped file need not be aligned.
    parts = [part.clone() for part in parts_in(stored, template)]
    return like._with_parts(parts, like.shape, like.dtype)


def parts_in(stored: Tensor, template: Packed) -> list[Tensor]:
    """The codes and scales in a result of `as_bytes`, as views. More bytes may follow them."""
    lengths = _run_lengths(template)
    runs = stored[: sum(lengths)].split(lengths)
    return [
        run[: part.nbytes].view(part.dtype).view(part.shape)
        for run, part in zip(runs, template.tensors(), strict=True)
    ]


def _run_lengths(packed: Packed) -> list[int]:
    """The bytes of each part, with the padding that aligns the next."""
    *leading, last = (part.nbytes for part in packed.tensors())
    return [*(round_up(size, _ALIGNMENT) for size in leading), last]
