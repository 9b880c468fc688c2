"""Whether other readers can take a packed model: whether it is standard, and has sound scales.

Each check gives the problem and its fix as a clause, or None.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from mxtensor.serving.checkpoint.description import THEIR_FORMATS
from mxtensor.serving.libraries import library_of
from mxtensor.serving.state import Packing
from mxtensor.tensor.classes import MXTensor
from mxtensor.training import layers
from mxtensor.training.layers import unwrapped
from mxtensor.training.scale_sharing import siblings_in

Packings = Mapping[nn.Module, Packing]
"""How a model's layers are packed, or are to be. The others are in high precision."""


def obstacle(model: nn.Module, packings: Packings, *, original_names: bool) -> str | None:
    """Why compressed-tensors can't describe the model. This reads no values."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, module in model.named_modules():
        if (packing := packings.get(module)) is None:
            continue
        if packing.format not in THEIR_FORMATS:
            return f"only mxtensor reads {packing.format}; choose from {', '.join(THEIR_FORMATS)}"
        block = 1 if packing.scheme.format.is_float8 else packing.scheme.block[1]
        for weight_name, axis in layers.axes_of(module).items():
            weight = getattr(module, weight_name)
            if id(weight) in tables:
                # Serving engines would take a packed table's codes for its values.
                return f"{name!r} is packed along with the embedding that it is tied to; skip it"
            if axis != weight.ndim - 1:
                return f"the weight of {name!r} is stored transposed; skip layers of its kind"
            if weight.shape[axis] % block:
                return (
                    f"the {weight.shape[axis]} inputs of {name!r} are not whole blocks of "
                    f"{block}; skip it, or choose float8_rowwise"
                )
    for key, weight in stored_weights(model, packings, original_names=original_names).items():
        if key.rpartition(".")[2] != "weight" or weight.ndim != 2:
            return f"{key!r} is not stored as one layer's matrix; skip layers of its kind"
    return None


def missing_input_scale(model: nn.Module, packings: Packings) -> str | None:
    """A layer that finds its NVFP4 inputs' tensor scale at run time, as no other reader does."""
    for name, module in model.named_modules():
        packing = packings.get(module)
        if packing and packing.activations == "nvfp4" and packing.input_scale is None:
            return (
                f"layer {name!r} has no fixed scale for its NVFP4 inputs, so only mxtensor can "
                "read this checkpoint; to export it, pack it with calibration=, or first run it "
                "under Recipe.qat on typical inputs"
            )
    return None


def unshared_scale(model: nn.Module, packings: Packings) -> str | None:
    """NVFP4 weights that engines join under one global scale, though theirs differ."""
    names = {module: name for name, module in model.named_modules()}
    for group in *([module] for module in packings), *siblings_in(model):
        members = [module for module in group if module in packings]
        weights = [weight for module in members for weight in layers.weights_of(module).values()]
        scales = [found for weight in weights if (found := _tensor_scales(weight)) is not None]
        if not scales:
            continue
        # Each matrix needs one scale. Only siblings must also agree with each other.
        joined = scales if len(group) == 1 else [torch.cat(scales, 1)]
        inputs_differ = len({packings[module].input_scale for module in members}) > 1
        if inputs_differ or any((rows.amin(1) < rows.amax(1)).any() for rows in joined):
            return (
                f"serving engines join {names[members[0]]!r} with its siblings under one global "
                "scale, but theirs differ; to export NVFP4, convert_from_mx and quantize_weights "
                "again"
            )
    return None


def _tensor_scales(weight: Tensor) -> Tensor | None:
    """An NVFP4 weight's tensor scales, with a row for each matrix that has its own."""
    if not isinstance(weight, MXTensor) or weight.is_meta or weight.tensor_scale is None:
        return None
    scales = weight.tensor_scale.cpu()
    return scales.flatten(1) if scales.ndim == 3 else scales.reshape(1, -1)


def has_experts(module: nn.Module) -> bool:
    kind = layers.kind_of(module)
    return kind is not None and kind.grouped


def described(packing: Packing) -> Packing:
    """What of a packing a config describes: the formats, and not how the scales were found."""
    return replace(packing, scale_mode=None, input_scale=None)


def stored_weights(
    model: nn.Module, modules: Iterable[nn.Module], *, original_names: bool
) -> dict[str, Tensor]:
    """Meta tensors like these layers' weights, with the keys and shapes that they have in files."""
    wanted = set(modules)
    stand_ins = {
        unwrapped(f"{path}.{name}").removeprefix("."): torch.empty(weight.shape, device="meta")
        for path, module in model.named_modules()
        if module in wanted
        for name, weight in layers.weights_of(module).items()
    }
    library = library_of(model) if original_names else None
    return library.to_original_names(model, stand_ins) if library else stand_ins
