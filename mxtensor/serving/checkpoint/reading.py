"""A checkpoint's tensors as the values of a model's keys. Nothing here changes the model."""

import json
import re
import string
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mxtensor.serving import assembly, layout, selection
from mxtensor.serving.checkpoint import manifest, writers
from mxtensor.serving.checkpoint.manifest import Manifest
from mxtensor.serving.checkpoint.stored import Slot, slots_of
from mxtensor.serving.layout import PLAIN, WITHOUT_CONFIG, Layout, Part
from mxtensor.serving.libraries import library_of
from mxtensor.serving.state import Packing, packed_format
from mxtensor.training import layers

Parts = dict[str, dict[Part, Tensor]]
"""Stored tensors in row form, by the model's key. Those that it lacks keep their stored names."""


class Checkpoint(NamedTuple):
    """What a checkpoint's files hold.

    Attributes:
        folder: Where they are, for errors.
        tensors: By their stored keys, mapped from the files.
        manifest: The one in the files' metadata. Another library's checkpoint has an empty one.
        layouts: Those that its packed weights may have.
    """

    folder: Path
    tensors: Mapping[str, Tensor]
    manifest: Manifest
    layouts: tuple[Layout, ...]

    @classmethod
    def of(
        cls,
        folder: Path,
        tensors: Mapping[str, Tensor],
        metadata: Mapping[str, str],
        config: writers.Config | None,
    ) -> "Checkpoint":
        """The checkpoint with these contents. Its `quantization_config` counts if it isn't ours."""
        source = repr(str(folder))
        if manifest.KEY not in metadata:
            layouts = writers.layouts_for(config, f"the config in {source}")
            return cls(folder, tensors, Manifest({}, original_names=True), layouts)
        try:
            values = json.loads(metadata[manifest.KEY])
        except ValueError as error:
            raise ValueError(f"{source} has a broken manifest: it is not JSON: {error}") from None
        return cls(folder, tensors, Manifest.from_dict(values, source), WITHOUT_CONFIG)

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"the checkpoint in {str(self.folder)!r} {problem}")


def all_values(
    model: nn.Module, slots: Mapping[str, Slot], checkpoint: Checkpoint
) -> dict[int, Tensor]:
    """The checked new value of each of the model's tensors, by the `id` of the old one.

    The checkpoint must hold just those. Tied tensors have one `id`, so one of their keys will do.
    """
    parts, _ = _parts_by_key(model, slots, checkpoint)
    given = {id(slots[key].value) for key in parts if key in slots}
    missing = [key for key, slot in slots.items() if id(slot.value) not in given]
    extra = _extra_keys(parts, slots)
    if missing or extra:
        problems = [f"lacks {some(missing)}"] if missing else []
        problems += [f"has {some(extra)}, unknown to the model"] if extra else []
        raise checkpoint.refusal(" and ".join(problems))
    values: dict[int, Tensor] = {}
    for key, its_parts in parts.items():
        value = checked_value(key, slots[key], its_parts)
        earlier = values.get(id(slots[key].value))
        if earlier is not None and not torch.equal(earlier, value):
            raise ValueError(f"the model ties {key!r} to a tensor that differs in the checkpoint")
        values[id(slots[key].value)] = value
    for key, slot in slots.items():
        if packed_format(values[id(slot.value)]):
            _check_takes_packed(key, slot)
    _warn_about_static_scales(checkpoint, slots)
    return values


def shared_values(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The checked values of the keys that both have, for a model that may have another head."""
    slots = slots_of(model)
    parts, packed_names = _parts_by_key(model, slots, checkpoint)
    if checkpoint.layouts is not WITHOUT_CONFIG:
        # Such a tensor may change what the weights beside it mean, as a zero point or a rotation.
        blocks = {_block_of(name) for name in packed_names if name in slots or name not in parts}
        if extra := [key for key in _extra_keys(parts, slots) if _block_of(key) in blocks]:
            raise checkpoint.refusal(f"has {some(extra)}, unknown to the model")
        if missing := _missing_beside_packed(model, slots, parts):
            raise checkpoint.refusal(f"lacks {some(missing)}")
    values = {key: checked_value(key, slots[key], parts[key]) for key in slots if key in parts}
    if not values:
        raise checkpoint.refusal("has none of this model's tensors")
    _warn_about_static_scales(checkpoint, slots)
    return values


def packing_of(model: nn.Module, name: str, format: str, stored: Manifest) -> Packing:
    """The packing of the module `name`, whose weights are stored in `format`."""
    known = packing_named(model, name, stored.layers) or stored.default_for(format)
    return known.with_format(format)


def packing_named(model: nn.Module, name: str, packings: Mapping[str, Packing]) -> Packing | None:
    """The packing that a manifest gives to the module `name`, or None.

    The name is tried with and without the base model's prefix, since a transformers model with a
    head reads a checkpoint without one, and the reverse.
    """
    name = layers.unwrapped(name)
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    names = name, prefix + name, name.removeprefix(prefix)
    return next((packings[known] for known in names if known in packings), None)


def checked_value(key: str, slot: Slot, parts: Mapping[Part, Tensor]) -> Tensor:
    """The plain or packed tensor that `parts` make up, after checking that it fits `slot`."""
    like = slot.value
    if parts.keys() != {PLAIN}:
        return assembly.join(key, parts, like, _check_takes_packed(key, slot))
    value = parts[PLAIN]
    if assembly.is_codes(value, like) or value.is_floating_point() != like.is_floating_point():
        raise ValueError(
            f"tensor {key!r} is {value.dtype} with no scales, but the model needs {like.dtype}"
        )
    if value.shape != like.shape:
        raise ValueError(
            f"tensor {key!r} has the shape {tuple(value.shape)}, but the model "
            f"needs {tuple(like.shape)}"
        )
    return value


def some(names: Iterable[str]) -> str:
    """The first name, and a count of the others, for a message."""
    first, *others = names
    return f"{first!r} and {len(others)} more" if others else repr(first)


def _check_takes_packed(key: str, slot: Slot) -> int:
    """Raise unless this slot can take a packed weight. Returns the axis of its blocks."""
    reason: str | None
    if slot.axis is None:
        reason = "it is not the weight of a layer that can be packed"
    elif layers.kind_of(slot.module) and layers.has_own_forward(slot.module):
        reason = "its layer has a forward of its own"
    elif not (reason := selection.obstacle(slot.module)):
        return slot.axis
    raise ValueError(f"{key!r} is packed in the checkpoint, but {reason}")


def _parts_by_key(
    model: nn.Module, slots: Mapping[str, Slot], checkpoint: Checkpoint
) -> tuple[Parts, set[str]]:
    """The checkpoint's tensors under the model's keys, and its packed weights' stored names."""
    by_part = assembly.by_part(checkpoint.tensors, slots, checkpoint.layouts)
    _check_no_lone_parts(by_part.get(PLAIN, {}), slots, checkpoint)
    packed_names = {name for part, named in by_part.items() if part != PLAIN for name in named}
    library = library_of(model)
    if checkpoint.manifest.original_names and library:
        by_part = {part: library.from_original_names(model, t) for part, t in by_part.items()}
    return assembly.by_name(by_part), packed_names


def _check_no_lone_parts(
    plain: Mapping[str, Tensor], slots: Collection[str], checkpoint: Checkpoint
) -> None:
    """Refuse codes without scales, and the reverse, while they still have their stored names."""
    suffixes = layout.suffixes_of([*checkpoint.layouts, *WITHOUT_CONFIG]) - {""}
    for key, tensor in plain.items():
        names = [key.removesuffix(suffix) for suffix in suffixes if key.endswith(suffix)]
        is_part = any(name in slots or name.endswith(".weight") for name in names)
        is_codes = key.endswith(".weight") and tensor.itemsize == 1
        if key not in slots and (is_part or is_codes):
            raise checkpoint.refusal(f"has {key!r} without the other parts of a packed weight")


def _missing_beside_packed(model: nn.Module, slots: Mapping[str, Slot], parts: Parts) -> list[str]:
    """The weights that a list of packed blocks lacks. transformers would make them up."""
    lists = {_list_of(key) for key in slots if key in parts and PLAIN not in parts[key]}
    tied = getattr(model, "all_tied_weights_keys", {})
    weights = (key for key, slot in slots.items() if slot.axis is not None and key not in tied)
    return [key for key in weights if key not in parts and _list_of(key) in lists]


def _warn_about_static_scales(checkpoint: Checkpoint, slots: Collection[str]) -> None:
    """Warn that another writer's static scales are dropped. Our own are kept, in the manifest."""
    is_ours = bool(checkpoint.manifest.layers or checkpoint.manifest.defaults)
    if not is_ours and (dropped := assembly.static_scales(checkpoint.tensors, slots)):
        warnings.warn(
            f"the checkpoint's static scales, {some(dropped)}, are not used, and a save won't "
            "hold them: activations and the KV cache run in high precision",
            stacklevel=4,
        )


def _extra_keys(parts: Parts, slots: Collection[str]) -> list[str]:
    return [name + part.suffix for name in parts if name not in slots for part in parts[name]]


def _block_of(key: str) -> str:
    """The numbered module that a key is in, such as "model.layers.3", or else its own module."""
    numbered = re.match(r"(.*?\.)?\d+(?=\.)", key)
    return numbered.group() if numbered else key.rpartition(".")[0]


def _list_of(key: str) -> str:
    """The list of blocks that a key is in, such as "model.layers.", or else its own module."""
    return _block_of(key).rstrip(string.digits)
