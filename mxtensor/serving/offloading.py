"""A quantized tensor as one run of bytes, for the libraries that offload only plain tensors.

The bytes don't describe themselves: the tensor's placeholder on the meta device does.
"""

import torch
from torch import Tensor

from mxtensor.tensor.quantized import QuantizedTensor


def as_bytes(tensor: QuantizedTensor) -> Tensor:
    """The tensor's codes and scales, one after the other, as a vector of uint8."""
    return torch.cat([part.flatten().view(torch.uint8) for part in tensor._packed.tensors()])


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
    templates = like._packed.tensors()
    # A checkpoint may bring a tensor scale for each row, where the placeholder has only one.
    by_row = like._packed.with_row_tensor_scales().tensors()
    if len(stored) == sum(part.nbytes for part in by_row):
        templates = by_row
    sizes = [part.nbytes for part in templates]
    if len(stored) != sum(sizes):
        raise ValueError(
            f"{name!r} takes {sum(sizes)} bytes in {like.format}, but its offloaded copy has "
            f"{len(stored)}; offload to an empty folder"
        )
    # Copied, since kernels need each part to be aligned.
    parts = [
        run.clone().view(template.dtype).view(template.shape)
        for run, template in zip(stored.split(sizes), templates, strict=True)
    ]
    return like._with_parts(parts, like.shape, like.dtype)
