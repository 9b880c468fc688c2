"""A checkpoint's tensors as the values of a model's keys."""

import json
from collections.abc import Mapping

from torch import Tensor, nn

from mxtensor.serving import layout, selection
from mxtensor.serving.checkpoint import manifest
from mxtensor.serving.checkpoint.manifest import Manifest
from mxtensor.serving.checkpoint.stored import Slot
from mxtensor.serving.layout import PLAIN
from mxtensor.serving.libraries import library_of
from mxtensor.training import layers


def manifest_of(metadata: Mapping[str, str], source: str) -> Manifest:
    """The manifest in a checkpoint's metadata. Another library's checkpoint has an empty one."""
    if manifest.KEY not in metadata:
        return Manifest({}, original_names=True)
    try:
        values = json.loads(metadata[manifest.KEY])
    except ValueError as error:
        raise ValueError(f"{source} has a broken manifest: it is not JSON: {error}") from None
    return Manifest.from_dict(values, source)


def parts_by_key(
    model: nn.Module, slots: Mapping[str, Slot], tensors: dict[str, Tensor], *, original_names: bool
) -> dict[str, dict[str, Tensor]]:
    """For each of the model's keys, its stored tensors by suffix.

    With `original_names`, the model's library first maps the stored names to the model's own.
    """
    library = library_of(model)
    by_suffix = layout.by_suffix(tensors, slots)
    if original_names and library:
        by_suffix = {s: library.from_original_names(model, parts) for s, parts in by_suffix.items()}
    return layout.by_name(by_suffix)


def checked_value(key: str, slot: Slot, parts: Mapping[str, Tensor]) -> Tensor:
    """The plain or packed tensor that `parts` make up, after checking that it fits `slot`."""
    like = slot.value
    if parts.keys() != {PLAIN}:
        if slot.axis is None:
            raise ValueError(f"{key!r} is packed in the checkpoint, but {obstacle(slot)}")
        return layout.join(key, parts, like, slot.axis)
    value = parts[PLAIN]
    if value.shape != like.shape:
        raise ValueError(
            f"tensor {key!r} has the shape {tuple(value.shape)}, but the model "
            f"needs {tuple(like.shape)}"
        )
    if layout.is_codes(value, like) or value.is_floating_point() != like.is_floating_point():
        raise ValueError(
            f"tensor {key!r} is {value.dtype} with no scales, but the model needs {like.dtype}"
        )
    return value


def obstacle(slot: Slot) -> str | None:
    """Why this slot can't take a packed weight, or None if it can."""
    if slot.axis is None:
        return "it is not the weight of a layer that can be packed"
    if layers.kind_of(slot.module) and layers.has_own_forward(slot.module):
        return "its layer has a forward of its own"
    return selection.obstacle(slot.module)
