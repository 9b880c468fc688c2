"""Makes accelerate's offloading, loading and saving work on packed models.

accelerate knows a fixed list of tensor subclasses, and has no way to add one. So when a model is
first packed, a few of its functions are wrapped. Without a quantized tensor in sight, each wrapper
only calls the original.
"""

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.serving import layout, libraries, offloading, state_dicts
from mxtensor.serving.checkpoint import folder, shard
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers

Original = Callable[..., Any]


@dataclass
class _Load:
    """A call of `load_checkpoint_in_model` on a packed model.

    Attributes:
        unread: A safetensors checkpoint's tensors, until accelerate has been given them. None for
            a pickled checkpoint, which accelerate reads itself.
    """

    model: nn.Module
    unread: dict[str, Tensor] | None


_current_load: ContextVar[_Load | None] = ContextVar("current_load", default=None)


def _set_module_tensor_to_device(
    original: Original,
    module: nn.Module,
    tensor_name: str,
    device: int | str | torch.device,
    value: Tensor | None = None,
    dtype: torch.dtype | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Move or replace a quantized tensor. It keeps its format, whatever `value` is."""
    old = _find(module, tensor_name)
    if not isinstance(old, QuantizedTensor):
        return original(module, tensor_name, device, value, dtype, *args, **kwargs)
    if value is None and old.is_meta and torch.device(device).type != "meta":
        raise ValueError(f"{tensor_name} is on the meta device, so it has no values to move")
    new = old.detach() if value is None else offloading.in_format_of(old, value, tensor_name)
    new = new.to(device, dtype or old.dtype)
    path, _, name = tensor_name.rpartition(".")
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, requires_grad=old.requires_grad)
    setattr(module.get_submodule(path), name, new)


def _offload_weight(
    original: Original, weight: Tensor, weight_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Write a quantized tensor to disk in its packed size."""
    if load := _current_load.get():
        placeholder = _find(load.model, weight_name)
        if isinstance(placeholder, QuantizedTensor):
            weight = offloading.in_format_of(placeholder, weight, weight_name)
    if isinstance(weight, QuantizedTensor):
        weight = offloading.as_bytes(weight)
    return original(weight, weight_name, *args, **kwargs)


def _find(module: nn.Module, key: str) -> object:
    """The attribute at a dotted path, or None, which leaves the error to accelerate."""
    found: object = module
    for name in key.split("."):
        found = getattr(found, name, None)
    return found


def _load_checkpoint_in_model(
    original: Original,
    model: nn.Module,
    checkpoint: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Join the checkpoint's codes and scales, which may be in different shards, before the load."""
    if not any(map(layers.is_packed, model.modules())):
        return original(model, checkpoint, *args, **kwargs)
    tensors = _read_safetensors(Path(checkpoint))
    if tensors is not None:
        state_dicts.join_parts(model, tensors)
    token = _current_load.set(_Load(model, tensors))
    try:
        return original(model, checkpoint, *args, **kwargs)
    finally:
        _current_load.reset(token)


def _read_safetensors(path: Path) -> dict[str, Tensor] | None:
    """The tensors of a file, an index or a folder, mapped rather than copied. None for pickles."""
    if path.suffix == ".safetensors" and path.is_file():
        return shard.read(path)[0]
    if path.name.endswith(".safetensors.index.json"):
        return folder.read_files(
            {path.parent / n: keys for n, keys in folder.indexed(path).items()}
        )[0]
    if path.is_dir() and any(path.glob("model*.safetensors")):
        return folder.read(path)[0]
    return None


def _load_state_dict(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Give all the tensors that are already read as the first file's, and none as the others'."""
    load = _current_load.get()
    if load is None or load.unread is None:
        return original(*args, **kwargs)
    tensors, load.unread = load.unread, {}
    return tensors


def _clean_state_dict_for_safetensors(original: Original, state_dict: dict[str, Any]) -> Any:
    """Store each packed weight as its codes and scales, as `mxtensor.save` does."""
    quantized = {key: v for key, v in state_dict.items() if isinstance(v, QuantizedTensor)}
    if not quantized:
        return original(state_dict)
    stored = original({key: v for key, v in state_dict.items() if key not in quantized})
    for key, weight in quantized.items():
        if weight._writes.scale_mode is None:
            raise TypeError(
                f"{key!r} is quantized, but is not a layer's packed weight, so safetensors can't "
                "hold it; pass safe_serialization=False"
            )
        for part, rows in layout.split(weight, weight.axis).items():
            part_key, tensor = layout.as_stored(key, part, rows)
            if part_key in stored:
                raise ValueError(f"{part_key!r} is named as a part of a packed weight is")
            # A copy, since safetensors refuses the shared memory of tied weights.
            stored[part_key] = tensor.clone()
    return stored


def _load_model(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Hide the packed weights from safetensors, which looks for ties by their memory."""
    if not any(map(layers.is_packed, model.modules())):
        return original(model, *args, **kwargs)
    plain = {k: v for k, v in model.state_dict().items() if not isinstance(v, QuantizedTensor)}
    stand_in = SimpleNamespace(state_dict=lambda: plain, load_state_dict=model.load_state_dict)
    return original(stand_in, *args, **kwargs)


def _fsdp2_load_full_state_dict(
    original: Original, accelerator: object, model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Raise on every rank, where accelerate would send packed bytes to ranks that expect values."""
    if any(map(layers.is_packed, model.modules())):
        raise ValueError(
            "accelerate can't broadcast packed weights from rank 0; load the model on every rank, "
            "and turn off fsdp_cpu_ram_efficient_loading"
        )
    return original(accelerator, model, *args, **kwargs)


@functools.cache
def wrap_accelerate() -> None:
    """Wrap accelerate's functions, if it is installed. It runs once."""
    for wrapper in (
        _set_module_tensor_to_device,
        _offload_weight,
        _load_checkpoint_in_model,
        _load_state_dict,
        _clean_state_dict_for_safetensors,
        _load_model,
        _fsdp2_load_full_state_dict,
    ):
        private_api.wrap_accelerate_function(wrapper.__name__.removeprefix("_"), wrapper)


libraries.ADAPTERS.append(wrap_accelerate)
