"""A model as the tensors and the config of a checkpoint."""

import json
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mxtensor import private_api
from mxtensor.serving import embedding, layout
from mxtensor.serving.checkpoint import description, manifest, standard
from mxtensor.serving.layout import INPUT_GLOBAL_SCALE, PLAIN, Part
from mxtensor.serving.libraries import ModelLibrary, library_of
from mxtensor.serving.state import PackedState, Packing, packed_format
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers
from mxtensor.training.choice import output_heads
from mxtensor.training.layers import state_of, unwrapped


class Stored(NamedTuple):
    """What a checkpoint holds. `config` is its `quantization_config`; None if nothing is packed."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    config: dict[str, Any] | None


class Slot(NamedTuple):
    """Where a state-dict entry lives: the attribute `name` of `module`, which holds `value`.

    `axis` is where the blocks lie in a weight that can be packed, and None for any other tensor.
    """

    module: nn.Module
    name: str
    value: Tensor
    axis: int | None

    @classmethod
    def of(cls, module: nn.Module, name: str) -> "Slot":
        return cls(module, name, getattr(module, name), embedding.packable_axes(module).get(name))


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """The slot of each key of the model's state dict, named without PyTorch's wrappers."""
    slots = {}
    modules = {unwrapped(name): m for name, m in model.named_modules(remove_duplicate=False)}
    for full_key, value in model.state_dict(keep_vars=True).items():
        key = unwrapped(full_key)
        path, _, name = key.rpartition(".")
        module = modules.get(path)
        if module is None or isinstance(value, DTensor) or getattr(module, name, None) is not value:
            raise TypeError(
                f"{key!r} is sharded, or is not a parameter or buffer; use torch.save or "
                "torch.distributed.checkpoint for this model"
            )
        slots[key] = Slot.of(module, name)
    return slots


def packings_of(slots: dict[str, Slot]) -> dict[nn.Module, Packing]:
    """The packing of each layer that has a packed weight among the slots."""
    of_layers = (slot for slot in slots.values() if layers.kind_of(slot.module))
    return {slot.module: _packing(slot) for slot in of_layers if packed_format(slot.value)}


def stored_form(model: nn.Module) -> Stored:
    """What a checkpoint of this model holds, with its tensors on the CPU."""
    slots = slots_of(model)
    # Of tied tensors, the first name is kept.
    first_keys = {id(slot.value): key for key, slot in reversed(slots.items())}
    of_layers = {key: slot for key, slot in slots.items() if layers.kind_of(slot.module)}
    in_layers = {id(slot.value) for slot in of_layers.values()}
    by_part: dict[Part, dict[str, Tensor]] = {}
    for key in reversed(first_keys.values()):
        slot = slots[key]
        # An embedding's table is stored packed only if it is a head's weight too.
        slot = slot if id(slot.value) in in_layers else slot._replace(axis=None)
        for part, rows in _parts(key, slot).items():
            by_part.setdefault(part, {})[key] = rows
    library = library_of(model)
    original_names = False
    if library and all(_survives_renaming(library, model, *kind) for kind in by_part.items()):
        original_names = True
        by_part = {part: library.to_original_names(model, t) for part, t in by_part.items()}
    tensors = _by_stored_key(by_part, slots)
    packed = {key: slot for key, slot in of_layers.items() if packed_format(slot.value)}
    packings = {_module_name(key): _packing(slot) for key, slot in packed.items()}
    our_manifest = manifest.Manifest(packings, original_names=original_names)
    tensors = _input_scales(model, packed, our_manifest) | tensors
    metadata = {"format": "pt", manifest.KEY: json.dumps(our_manifest.shortened().to_dict())}
    config = _config(model, slots, our_manifest, tensors) if packed else None
    return Stored(tensors, metadata, config)


def _by_stored_key(
    by_part: dict[Part, dict[str, Tensor]], slots: dict[str, Slot]
) -> dict[str, Tensor]:
    """The tensors as they go into files, after checking that their keys will be read as meant."""
    meant = [
        (name, *layout.as_stored(name, part, rows))
        for part, named in by_part.items()
        for name, rows in named.items()
    ]
    read_as = layout.split_keys({key for _, key, _ in meant}, slots)
    tensors: dict[str, Tensor] = {}
    storages = set()
    for name, key, tensor in sorted(meant, key=lambda stored: stored[:2]):
        if key in tensors or read_as[key][0] != name:
            raise ValueError(
                f"the model has a tensor whose name ends as a part of a packed weight's does, so "
                f"{key!r} would be misread; rename it, or use torch.save for this model"
            )
        # safetensors refuses tensors that overlap, as a buffer that is a view of another does.
        storage = tensor.untyped_storage().data_ptr()
        tensors[key] = tensor.clone() if storage in storages and key in slots else tensor
        storages.add(storage)
    return tensors


def _input_scales(
    model: nn.Module, packed: dict[str, Slot], our_manifest: manifest.Manifest
) -> dict[str, Tensor]:
    """What other readers need beside each weight whose inputs are NVFP4, by its stored key."""
    by_weight = {}
    for key, (_, _, weight, axis) in packed.items():
        if scale := our_manifest.layers[_module_name(key)].input_scale:
            # Repeated for each row, so that renaming splits it as it splits the weight.
            rows = [size for dim, size in enumerate(weight.shape) if dim != axis]
            by_weight[key] = torch.full((*rows, 1), 1 / scale, dtype=torch.float32, device="cpu")
    library = library_of(model)
    if by_weight and library and our_manifest.original_names:
        by_weight = library.to_original_names(model, by_weight)
    return {
        f"{_module_name(key)}.{INPUT_GLOBAL_SCALE}".removeprefix("."): rows.flatten()[:1].clone()
        for key, rows in by_weight.items()
    }


def _survives_renaming(
    library: ModelLibrary, model: nn.Module, part: Part, tensors: dict[str, Tensor]
) -> bool:
    """Whether the tensors come back from their original names with the same names and shapes.

    A few families' conversions expect a weight's shape, which a packed weight's parts don't have.
    Those parts must also keep their rows whole, or their scales could not be read.
    """
    stand_ins = {key: tensor.to("meta") for key, tensor in tensors.items()}
    try:
        renamed = library.to_original_names(model, stand_ins)
        again = library.from_original_names(model, renamed)
    except (RuntimeError, ValueError, KeyError):
        return False
    if part != PLAIN and _row_lengths(renamed) != _row_lengths(tensors):
        return False
    return {k: t.shape for k, t in again.items()} == {k: t.shape for k, t in tensors.items()}


def _row_lengths(tensors: dict[str, Tensor]) -> set[int]:
    return {tensor.shape[-1] for tensor in tensors.values()}


def _parts(key: str, slot: Slot) -> dict[Part, Tensor]:
    """The tensors that store one slot, in row form."""
    value = slot.value.detach()
    if value.is_meta and private_api.is_offloaded(slot.module):
        value = private_api.offloaded_tensor(slot.module, slot.name).detach()
    if value.is_meta:
        raise ValueError(f"{key!r} is on the meta device, so it has no values to save")
    if not isinstance(value, QuantizedTensor):
        return {PLAIN: value.cpu()}
    if not packed_format(value) or value.axis != slot.axis:
        raise TypeError(
            f"{key!r} is quantized, but not as a layer's weight with scales along its inputs; "
            "use torch.save for this model"
        )
    return layout.split(value, value.axis)


def _packing(slot: Slot) -> Packing:
    """The packing of a packed weight's layer, or its format's default if the layer has another."""
    state = state_of(slot.module)
    format = str(packed_format(slot.value))
    if isinstance(state, PackedState) and state.packing.format == format:
        return state.packing
    return Packing(format=format)


def _config(
    model: nn.Module,
    slots: dict[str, Slot],
    our_manifest: manifest.Manifest,
    tensors: dict[str, Tensor],
) -> dict[str, Any]:
    """The model's `quantization_config`."""
    packed: dict[Packing, dict[str, Tensor]] = {}
    plain: dict[str, Tensor] = {}
    for key, (module, name, value, axis) in slots.items():
        if isinstance(module, nn.Embedding):
            continue
        if isinstance(value, QuantizedTensor):
            how = standard.described(our_manifest.layers[_module_name(key)])
            packed.setdefault(how, {})[key] = value
        elif axis is not None or (name == "weight" and value.ndim == 2):
            plain[key] = value
    packings = packings_of(slots)
    is_standard = not (
        any(key.endswith(layout.BY_ROW) for key in tensors)
        or standard.obstacle(model, packings, original_names=our_manifest.original_names)
    )
    if is_standard and (problem := standard.missing_input_scale(model, packings)):
        warnings.warn(problem, stacklevel=4)
        is_standard = False
    if is_standard:
        _warn_about_nvfp4(model, packings)
    heads = output_heads(model)
    of_heads = {key: slot.value for key, slot in slots.items() if slot.module in heads}
    return description.quantization_config(
        our_manifest,
        {how: _layer_names(model, weights, our_manifest) for how, weights in packed.items()},
        _layer_names(model, plain, our_manifest),
        heads=_layer_names(model, of_heads, our_manifest),
        is_standard=is_standard,
    )


def _layer_names(
    model: nn.Module, weights: dict[str, Tensor], our_manifest: manifest.Manifest
) -> list[str]:
    """The names of these weights' layers, both as the model has them and as they are stored.

    Some other readers go by the one, and some by the other.
    """
    stand_ins = {key: value.new_empty(value.shape, device="meta") for key, value in weights.items()}
    library = library_of(model)
    stored = (
        library.to_original_names(model, stand_ins)
        if library and our_manifest.original_names
        else {}
    )
    return list(dict.fromkeys(map(_module_name, [*weights, *stored])))


def _warn_about_nvfp4(model: nn.Module, packings: standard.Packings) -> None:
    """Warn of the two NVFP4 cases that other readers are known to get wrong without a word."""
    if problem := standard.unshared_scale(model, packings):
        warnings.warn(problem, stacklevel=5)
    in_nvfp4 = (module for module, packing in packings.items() if packing.format == "nvfp4")
    if any(map(standard.has_experts, in_nvfp4)):
        warnings.warn(
            "transformers' own reader ignores the global scales of NVFP4 experts; import "
            "mxtensor.hf before from_pretrained reads this checkpoint",
            stacklevel=5,
        )


def _module_name(key: str) -> str:
    return key.rpartition(".")[0]
