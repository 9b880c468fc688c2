"""Compares a model's weights with the parameters that an engine holds after loading it.

Engines rename, join and pad weights, so rows are matched by their values alone.
"""

import torch

from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_DIRECTION = torch.randn(2**15, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def lost_layers(model, parameters):
    """The names of the model's layers that have a row which the engine's parameters lack."""
    held = torch.cat([_projected(matrix) for matrix in _matrices(parameters)]).sort().values
    lost = []
    for name, module in model.named_modules():
        for weight_name, axis in layers.axes_of(module).items():
            weight = getattr(module, weight_name).detach()
            if isinstance(weight, QuantizedTensor):
                weight = weight.dequantize(torch.float32)
            rows = weight.movedim(axis, -1).double()
            wanted, slack = _projected(rows), 1e-6 * rows.norm(dim=-1).flatten()
            low = torch.searchsorted(held, wanted - slack)
            high = torch.searchsorted(held, wanted + slack, right=True)
            if (low == high).any():
                lost.append(name)
    return lost


def _projected(rows):
    """A number for each row, which zeros at its end don't change."""
    return (rows.nan_to_num() @ _DIRECTION[: rows.shape[-1]]).nan_to_num().flatten()


def _matrices(parameters):
    for name, value in parameters.items():
        base = name.removesuffix("_packed")
        if f"{base}_scale" in parameters:
            global_scales = parameters.get(f"{base}_global_scale")
            yield _dequantized(value, parameters[f"{base}_scale"], global_scales)
        elif value.ndim > 1 and value.dtype in (torch.bfloat16, torch.float32):
            yield value.double()


def _dequantized(codes, scales, global_scales):
    if codes.dtype == torch.uint8:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
        values = torch.cat([_E2M1, -_E2M1])[nibbles]
    else:
        values = codes.double()
    scales = 2 ** (scales.double() - 127) if scales.dtype == torch.uint8 else scales.double()
    if scales.ndim < values.ndim:
        return values * _largest(scales, values)
    for dim in -2, -1:
        scales = scales.repeat_interleave(values.shape[dim] // scales.shape[dim], dim)
    values = values * scales
    return values if global_scales is None else values / _largest(global_scales, values)


def _largest(scales, values):
    """The one scale that an engine keeps of those of a joined matrix, or of each expert's."""
    stack = values.shape[:-2]
    return scales.double().reshape(*stack, 1, -1).amax(-1, keepdim=True)
