"""`save` and `load`: a model's tensors to a checkpoint's folder, and back."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.serving import embedding, packing
from mxtensor.serving.checkpoint import export, manifest, reading
from mxtensor.serving.checkpoint import folder as files
from mxtensor.serving.checkpoint.manifest import Manifest
from mxtensor.serving.checkpoint.stored import Slot, packings_of, slots_of, stored_form
from mxtensor.serving.libraries import library_of
from mxtensor.serving.state import frozen_weights, packed_format
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers
from mxtensor.training.convert import LEFT_BECAUSE, Model
from mxtensor.training.layers import check_model, unwrapped

Frozen = Mapping[nn.Module, set[str]]
"""The names of each layer's weights that the user has frozen."""


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = 5 * 10**9,
    engine: str | None = None,
) -> None:
    """Write a model as safetensors files and a `config.json`, with packed weights as they are.

    An earlier checkpoint in `folder` stays whole until the new one is complete.

    Args:
        model: Any module, packed or not.
        folder: Where to write. It is made if it does not exist.
        max_shard_bytes: The most bytes of tensors in one file. A larger weight gets its own file.
        engine: "vllm" or "sglang", to write the config as that serving engine needs it, and to
            write nothing if the engine would refuse or misread the model.

    Raises:
        TypeError: If `model` is not a module, or has a tensor that is sharded, or that is
            quantized but is not a layer's packed weight.
        ValueError: If a tensor is on the meta device, a transformers model has adapters, a
            packed layer has a tensor of its own with a name such as `weight_scale`,
            `max_shard_bytes` is not a positive int, or `engine` is unknown or can't serve it.
        OSError: If the files can't be written.

    Example:
        >>> import os, tempfile, torch, mxtensor as mx
        >>> model = mx.quantize_weights(torch.nn.Sequential(torch.nn.Linear(64, 32)), "mxfp4")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mx.save(model, folder)
        ...     print(sorted(os.listdir(folder)))
        ['config.json', 'model.safetensors']
    """
    check_model(model)
    if type(max_shard_bytes) is not int or max_shard_bytes < 1:
        raise ValueError(f"max_shard_bytes must be a positive int, got {max_shard_bytes!r}")
    inner = private_api.without_compile(model)
    if private_api.has_peft_adapters(inner):
        raise ValueError("the model has adapters; save them with save_pretrained, or merge them")
    path = Path(folder)
    if engine is not None:
        export.check_packed(inner, packings_of(slots_of(inner)), export.engine_named(engine))
    tensors, metadata, quantization = stored_form(inner)
    if engine is not None and quantization:
        quantization = export.config_for(export.engine_named(engine), inner, quantization)
    if library := library_of(inner):
        documents = library.config_files(inner, quantization)
    else:
        config = files.read_json(path / files.CONFIG)
        documents = {files.CONFIG: files.with_quantization(config, quantization)}
    files.write(path, tensors, metadata, documents, max_shard_bytes, _file_names(inner))


def load(
    model: Model, folder: str | os.PathLike[str], *, device: torch.device | str = "cpu"
) -> Model:
    """Give a model a checkpoint's tensors, in place, packed where the checkpoint has them packed.

    It reads what `save` writes, and the FP8, MXFP4 and NVFP4 checkpoints of compressed-tensors,
    DeepSeek, ModelOpt, Quark and gpt-oss. Nothing changes unless the whole checkpoint fits.

    Args:
        model: A module with the checkpoint's keys and shapes. Its tensors keep their dtypes and
            devices. Build it on the meta device, and only the packed bytes are allocated.
        folder: The checkpoint's folder.
        device: Where the tensors that are on the meta device go.

    Returns:
        The same model.

    Raises:
        FileNotFoundError: If the folder has no checkpoint, or lacks one of its shards.
        TypeError: If `model` is not a module, or is sharded.
        ValueError: If a file is damaged or fails its checksums, the quantization scheme or the
            version is unknown, the keys, shapes or dtypes don't fit, or the model is offloaded.

    Example:
        >>> import tempfile, torch, mxtensor as mx
        >>> model = mx.quantize_weights(torch.nn.Sequential(torch.nn.Linear(64, 32)), "mxfp4")
        >>> empty = torch.nn.Sequential(torch.nn.Linear(64, 32, device="meta"))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mx.save(model, folder)
        ...     loaded = mx.load(empty, folder)
        >>> loaded[0].weight.format, torch.equal(loaded[0].weight, model[0].weight)
        ('mxfp4', True)
    """
    check_model(model)
    inner = private_api.without_compile(model)
    path = Path(folder)
    if any(map(private_api.is_offloaded, inner.modules())):
        raise ValueError("the model's weights are offloaded; load it first, and then offload it")
    # A device that does not exist fails here, before any change.
    device = torch.empty(0, device=device).device
    tensors, metadata = files.read(path, _file_names(inner))
    config = None if manifest.KEY in metadata else files.quantization_config(path)
    checkpoint = reading.Checkpoint.of(path, tensors, metadata, config)
    slots = slots_of(inner)
    values = reading.all_values(inner, slots, checkpoint)

    unsaved = []
    for name, buffer in list(inner.named_buffers()):
        is_missing = buffer.is_meta and unwrapped(name) not in slots
        if is_missing and not _compute_buffer(inner, name, device):
            unsaved.append(name)
    frozen = {module: frozen_weights(module) for module in inner.modules()}
    for module in filter(layers.is_packed, inner.modules()):
        # The checkpoint decides what is packed, so the layer must not pack what it is given.
        layers.give_state(module, None)
        layers.revert_layer(module)
    _install(slots, values, frozen, device)
    adopt_packed_layers(inner, checkpoint.manifest, frozen)
    if unsaved:
        message = f"no checkpoint holds {reading.some(unsaved)}; they are still on meta"
        warnings.warn(message, stacklevel=2)
    return model


def _file_names(model: nn.Module) -> files.FileNames:
    """The names under which the model's library looks for its tensors."""
    library = library_of(model)
    return files.FileNames(library.weights_name) if library else files.USUAL_NAMES


def adopt_packed_layers(model: nn.Module, stored: Manifest, frozen: Frozen) -> None:
    """Make the layers whose weights are packed into packed layers."""
    for name, module in model.named_modules():
        weights = [w for w in layers.weights_of(module).values() if packed_format(w)]
        if weights:
            known = reading.packing_of(model, name, str(packed_format(weights[0])), stored)
            for weight in weights:
                weight.requires_grad_(False)
            packing.adopt(module, known, frozen.get(module, ()))
        elif layers.kind_of(module):
            vars(module)[LEFT_BECAUSE] = "the checkpoint holds it in high precision"
    embedding.unpack_untied(model)
    packing.finish(model)


def _compute_buffer(model: nn.Module, name: str, device: torch.device) -> bool:
    """Have a library fill a meta buffer, such as rotary frequencies. Returns whether one did."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    while True:
        ancestor = model.get_submodule(path)
        if library := library_of(ancestor):
            return library.compute_buffer(ancestor, module, leaf, device)
        if not path:
            return False
        path = path.rpartition(".")[0]


def _install(
    slots: dict[str, Slot], values: dict[int, Tensor], frozen: Frozen, device: torch.device
) -> None:
    """Put the values into the model, with nothing left mapped from a file.

    It empties `slots` and `values` as it goes, so that each old tensor is freed in turn.
    """
    ties: dict[int, list[Slot]] = {}
    for key in list(slots):
        ties.setdefault(id(slots[key].value), []).append(slots.pop(key))
    while ties:
        identity, tied = ties.popitem()
        old, new = tied[0].value, values.pop(identity)
        is_packed, was_packed = bool(packed_format(new)), bool(packed_format(old))
        if not (old.is_meta or is_packed or was_packed or _is_expanded(old)):
            with torch.inference_mode(old.is_inference()):
                old.detach().copy_(new)
            continue
        new = _unmapped(new.to(device if old.is_meta else old.device, old.dtype))
        if isinstance(old, nn.Parameter):
            is_thawed = was_packed and tied[0].name not in frozen[tied[0].module]
            new = nn.Parameter(new, (old.requires_grad or is_thawed) and not is_packed)
        for slot in tied:
            setattr(slot.module, slot.name, new)


def _unmapped(value: Tensor) -> Tensor:
    """`value` in memory of its own. What was made while reading, as by stacking, isn't copied."""
    if isinstance(value, QuantizedTensor):
        parts = [_unmapped(part) for part in value._packed.tensors()]
        return value._with_parts(parts, value.shape, value.dtype)
    storage = value.untyped_storage()
    # The storage of a mapped file can't be resized.
    is_whole = storage.resizable() and storage.nbytes() == value.nbytes
    return value.detach() if is_whole else value.clone()


def _is_expanded(tensor: Tensor) -> bool:
    """Whether several elements are one in memory, so that they can't be given different values."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in dimensions)
