"""The quantizer through which `from_pretrained` and `save_pretrained` handle packed weights.

Importing this changes nothing in transformers. `register` does, and runs when `mxtensor.hf` is
imported, or an `MXConfig` is made or unpickled. Every packed transformers model holds one.
"""

import functools
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import CompressedTensorsConfig, QuantizationConfigMixin

from mxtensor import private_api
from mxtensor.serving import embedding, layout, offloading, packing
from mxtensor.serving.checkpoint import folder, manifest, reading
from mxtensor.serving.checkpoint import save_load as checkpoint
from mxtensor.serving.checkpoint.manifest import Manifest
from mxtensor.serving.checkpoint.stored import Slot, slots_of, stored_form
from mxtensor.serving.libraries import QUANT_METHOD, install_adapters
from mxtensor.serving.selection import choose_batches
from mxtensor.serving.state import Packing
from mxtensor.tensor.classes import MXTensor
from mxtensor.training import layers
from mxtensor.training.choice import checked_globs
from mxtensor.training.convert import LEFT_BECAUSE, convert_from_mx
from mxtensor.training.recipes import PackingTarget

private_api.require_quantizer_methods()


@functools.cache
def register() -> None:
    """Tell transformers about our quantizer, and route our checkpoints to it. It runs once."""
    auto.register_quantization_config(QUANT_METHOD)(MXConfig)
    auto.register_quantizer(QUANT_METHOD)(MXQuantizer)
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[manifest.COMPRESSED_TENSORS] = _OursOrTheirs


class MXConfig(QuantizationConfigMixin):
    """A `quantization_config` with which `from_pretrained` packs a model's weights as they load.

    Few weights are in high precision at any time, so the unpacked model need not fit in memory.

    Args:
        format: The weights' MX format, such as "mxfp8", "mxfp4" or "nvfp4".
        activations: "mxfp8", "mxfp4" or "nvfp4" to quantize the layers' inputs too.
        scale_mode: As for `quantize_weights`.
        skip: Globs for the names of layers to leave in high precision.

    Raises:
        ValueError: If `format`, `activations` or `scale_mode` is unknown.

    Example:
        Pass it as `AutoModelForCausalLM.from_pretrained(name, quantization_config=config)`.

        >>> from mxtensor.hf import MXConfig
        >>> config = MXConfig("nvfp4", skip="*.o_proj")
        >>> config.format, config.scale_mode
        ('nvfp4', 'search')
    """

    def __init__(
        self,
        format: str = "mxfp8",
        activations: str | None = None,
        *,
        scale_mode: str | None = None,
        skip: str | Iterable[str] = (),
    ) -> None:
        checked = PackingTarget(format=format, scale_mode=scale_mode, activations=activations)
        vars(self).update(vars(checked), quant_method=QUANT_METHOD)
        self.skip = checked_globs({}, None, skip)
        self._stored: dict[str, Any] | None = None
        register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register()

    def to_dict(self) -> dict[str, Any]:
        """The arguments, or for a config read from a checkpoint, its compressed-tensors config."""
        if self._stored:
            return dict(self._stored)
        return {name: value for name, value in vars(self).items() if name != "_stored"}

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if manifest.KEY in config_dict:
            packings = Manifest.from_dict(config_dict[manifest.KEY], "quantization_config").layers
            # Layers may differ. The config's arguments show the first one's packing.
            first = next(iter(packings.values()), Packing(format="mxfp8"))
            config = cls(first.format, first.activations, scale_mode=first.scale_mode)
            config._stored = config_dict
        else:
            config = cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        return (config, kwargs) if return_unused_kwargs else config


class _OursOrTheirs(CompressedTensorsConfig):
    """The reader of compressed-tensors configs: those with our manifest come to us.

    Without it, transformers would hand our checkpoints to compressed-tensors.
    """

    @classmethod
    def from_dict(cls, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
        reader: Any = MXConfig if manifest.KEY in config_dict else CompressedTensorsConfig
        return reader.from_dict(config_dict, *args, **kwargs)


class MXQuantizer(HfQuantizer):
    """The hooks that transformers calls as it loads and saves a packed model.

    It loads in one of two ways. A packed checkpoint (`pre_quantized`) is read and checked whole by
    `_read`, and `_AlreadyRead` hands transformers the values. The weights of a plain checkpoint
    are packed by `_PackOnArrival` as transformers loads them.

    Attributes:
        packings: The packing of each layer, by module name.
        batches: While a plain checkpoint loads, the batch that each layer is packed with.
        arrived: While a plain checkpoint loads, the layers that have been given a weight.
        values: While a packed checkpoint loads, its tensors by the model's keys.
        device_map: Where each module goes as it loads, by name.
    """

    is_trainable = is_compileable = True  # type: ignore[assignment]

    def __init__(self, quantization_config: MXConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.packings: dict[str, Packing] = {}
        self.batches: dict[nn.Module, list[nn.Module]] = {}
        self.values: dict[str, Tensor] = {}
        self.arrived: set[nn.Module] = set()
        self.device_map: dict[str, object] = {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: object = None, **kwargs: Any) -> None:
        # This is called again once transformers has worked out an automatic map.
        self.device_map = device_map if isinstance(device_map, dict) else {}

    def is_on_disk(self, key: str) -> bool:
        """Whether the device map offloads the tensor `key` to disk."""
        while key and key not in self.device_map:
            key = key.rpartition(".")[0]
        return self.device_map.get(key) == "disk"

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, **kwargs: Any
    ) -> PreTrainedModel:
        config: Any = self.quantization_config
        install_adapters()
        if config._stored is not None:
            listed = Manifest.from_dict(config._stored[manifest.KEY], "quantization_config")
            self._read(model, [Path(name) for name in kwargs.get("checkpoint_files") or ()], listed)
            return model
        # The config only asks for packing, even if it was found beside the weights.
        self.pre_quantized = False
        wanted = Packing(
            format=config.format, scale_mode=config.scale_mode, activations=config.activations
        )
        batches = choose_batches(model, {"*": wanted}, None, config.skip)
        self.batches = {module: batch for batch, _ in batches for module in batch}
        self.packings = {name: wanted for name, m in model.named_modules() if m in self.batches}
        return model

    def _read(self, model: PreTrainedModel, paths: list[Path], listed: Manifest) -> None:
        """Fill `values` and `packings` from a packed checkpoint's files.

        It checks them as `load` does, except that a new head may be missing. `listed` is the
        config's manifest, which names every packed layer.
        """
        if not paths:
            raise ValueError("a packed model loads from safetensors files, not from a state_dict")
        tensors, metadata = folder.read_files({path: [] for path in paths})
        slots = slots_of(model)
        stored = reading.manifest_of(metadata, repr(str(paths[0])))
        parts = reading.parts_by_key(model, slots, tensors, original_names=stored.original_names)
        for key, slot in slots.items():
            path = key.rpartition(".")[0]
            if key not in parts:
                if named := checkpoint.packing_named(model, path, listed.layers):
                    if model.all_tied_weights_keys.get(key) not in parts:
                        place = str(paths[0].parent)
                        raise ValueError(f"the checkpoint in {place!r} lacks {key!r}")
                    self.packings[path] = named
                continue
            value = self.values[key] = reading.checked_value(key, slot, parts[key])
            if isinstance(value, MXTensor):
                named = checkpoint.packing_named(model, path, stored.layers)
                self.packings[path] = named or stored.default_for(value.format)
        if not self.values:
            raise ValueError(f"{str(paths[0].parent)!r} has none of this model's tensors")

    def param_needs_quantization(self, model: nn.Module, param_name: str, **kwargs: Any) -> bool:
        path, _, name = param_name.rpartition(".")
        return path in self.packings and name in embedding.packable_axes(model.get_submodule(path))

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        """Bytes per element, with scales, from which transformers sizes a `device_map`."""
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        scheme = self.packings[param_name.rpartition(".")[0]].scheme
        return scheme.format.element.bits / 8 + 1 / scheme.block[1]

    def get_quantize_ops(self) -> ConversionOps:
        return _PackOnArrival(self)

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> Any:
        if not self.pre_quantized:
            return weight_conversions
        # One conversion takes every stored tensor and gives every value, for transformers to place.
        first = next(iter(self.values))
        return [WeightConverter("^.+$", first, [_AlreadyRead(self)], force_cpu=True)]

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, **kwargs: Any
    ) -> PreTrainedModel:
        if self.pre_quantized:
            stored = Manifest(self.packings, original_names=False)
            checkpoint.adopt_packed_layers(model, stored, frozen={})
        else:
            # Layers that the checkpoint lacks are new, and stay trainable.
            for name, wanted in self.packings.items():
                module = model.get_submodule(name)
                batch = [m for m in self.batches[module] if m in self.arrived]
                if module not in batch:
                    vars(module)[LEFT_BECAUSE] = "the checkpoint does not hold it"
                elif not layers.is_packed(module):
                    packing.pack_batch(batch, wanted)
            packing.finish(model)
            if any(map(self.is_on_disk, self.packings)):
                warnings.warn(
                    "the layers on disk stay there in high precision, and are packed again on "
                    "every call; to avoid that, save this model and load the packed checkpoint",
                    stacklevel=1,
                )
        self.batches = {}
        self.values = {}
        self.arrived = set()
        private_api.set_weight_conversions(model, None)
        return model

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if private_api.has_peft_adapters(model):
            return None, {}
        tensors, metadata, config = stored_form(model)
        vars(model.config).pop("quantization_config", None)
        if config is not None:
            model.config.quantization_config = MXConfig.from_dict(config)
        # The tensors already have the names to be stored.
        private_api.set_weight_conversions(model, [])
        return tensors, metadata

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return convert_from_mx(model).to(dtype)


def _slot(model: nn.Module, key: str) -> Slot:
    path, _, name = key.rpartition(".")
    return Slot.of(model.get_submodule(path), name)


def _weights_of(batch: list[nn.Module]) -> list[Tensor]:
    return [weight for module in batch for weight in layers.weights_of(module).values()]


class _PackOnArrival(ConversionOps):
    """A loading step that packs a batch of layers once the last of its weights has come."""

    def __init__(self, quantizer: MXQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: Any, *args: Any, model: Any = None, **kwargs: Any) -> Any:
        arrived = {key: v[0] if isinstance(v, list) else v for key, v in input_dict.items()}
        slots = {key: _slot(model, key) for key in arrived}
        for key, slot in slots.items():
            if slot.module in self.quantizer.batches and slot.axis is not None:
                self._receive(key, slot, arrived[key])
        # transformers places what is returned, so a weight that is already in place stands.
        results = {}
        for key, slot in slots.items():
            held = getattr(slot.module, slot.name)
            results[key] = arrived[key] if held.is_meta else held
        return results

    def _receive(self, key: str, slot: Slot, weight: Tensor) -> None:
        value = reading.checked_value(key, slot, {layout.PLAIN: weight})
        self.quantizer.arrived.add(slot.module)
        if self.quantizer.is_on_disk(key):
            return
        setattr(slot.module, slot.name, nn.Parameter(value))
        batch = self.quantizer.batches[slot.module]
        if not any(weight.is_meta for weight in _weights_of(batch)):
            packing.pack_batch(batch, self.quantizer.packings[key.rpartition(".")[0]])
            for packed in _weights_of(batch):
                private_api.mark_initialized(packed)


class _AlreadyRead(ConversionOps):
    """A loading step that ignores the stored tensors, and gives the values that `_read` made."""

    def __init__(self, quantizer: MXQuantizer) -> None:
        # With this attribute, transformers does not convert the stored tensors' dtypes.
        self.hf_quantizer = True
        self.quantizer = quantizer

    def __deepcopy__(self, memo: dict[int, object]) -> "_AlreadyRead":
        # transformers copies its conversions, and the values are the whole model.
        return self

    def convert(self, *args: Any, model: Any = None, **kwargs: Any) -> Any:
        in_fp32 = private_api.float32_patterns(model)

        def dtype_of(key: str) -> torch.dtype:
            is_kept = any(re.search(name.replace("*", ".*"), key) for name in in_fp32)
            like = _slot(model, key).value
            return torch.float32 if is_kept and like.is_floating_point() else like.dtype

        values = {key: value.to(dtype_of(key)) for key, value in self.quantizer.values.items()}
        for tied, key in model.all_tied_weights_keys.items():
            # On disk, each module looks for its bytes under its own name.
            if isinstance(values.get(key), MXTensor) and self.quantizer.is_on_disk(tied):
                values[tied] = values[key]
        for key, value in values.items():
            if isinstance(value, MXTensor) and self.quantizer.is_on_disk(key):
                # transformers writes the bytes to disk, and leaves the layer's weight as it is.
                slot = _slot(model, key)
                placeholder = nn.Parameter(value.to("meta"), requires_grad=False)
                private_api.mark_initialized(placeholder)
                setattr(slot.module, slot.name, placeholder)
                values[key] = offloading.as_bytes(value)
        return values
