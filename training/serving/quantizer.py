"""The transformers quantizer. Importing this registers it."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import CompressedTensorsConfig, QuantizationConfigMixin

from mxtensor.classes import MXTensor
from mxtensor.training import layers
from mxtensor.training.choice import checked_globs
from mxtensor.training.convert import convert_from_mx
from mxtensor.training.serving import checkpoint, layout, manifest, packing, pretrained
from mxtensor.training.serving.manifest import Manifest
from mxtensor.training.serving.state import Packing
from mxtensor.training.serving.stored import Slot, stored_form


@auto.register_quantization_config(pretrained.QUANT_METHOD)
class MXConfig(QuantizationConfigMixin):
    """For `from_pretrained(quantization_config=...)`, with the arguments of `quantize_weights`."""

    def __init__(
        self,
        format: str = "mxfp8",
        activations: str | None = None,
        *,
        scale_mode: str | None = None,
        skip: str | Iterable[str] = (),
    ) -> None:
        checked = Packing(format=format, scale_mode=scale_mode, activations=activations)
        vars(self).update(vars(checked), quant_method=pretrained.QUANT_METHOD)
        self.skip = checked_globs({}, None, skip)
        self._stored: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        """That of a checkpoint is a compressed-tensors config."""
        return dict(self._stored or {k: v for k, v in vars(self).items() if k != "_stored"})

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if manifest.KEY in config_dict:
            own = Manifest.from_dict(config_dict[manifest.KEY], "quantization_config")
            config = cls(**vars(next(iter(own.layers.values()))))
            config._stored = config_dict
        else:
            config = cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        return (config, kwargs) if return_unused_kwargs else config


class _OursOrTheirs(CompressedTensorsConfig):
    """Checkpoints with our manifest come to us. Without this, compressed-tensors reads them."""

    @classmethod
    def from_dict(cls, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
        reader: Any = MXConfig if manifest.KEY in config_dict else CompressedTensorsConfig
        return reader.from_dict(config_dict, *args, **kwargs)


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[manifest.COMPRESSED_TENSORS] = _OursOrTheirs


@auto.register_quantizer(pretrained.QUANT_METHOD)
class MXQuantizer(HfQuantizer):
    is_trainable = is_compileable = True  # type: ignore[assignment]

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.packings: dict[str, Packing] = {}
        self.batches: dict[nn.Module, list[nn.Module]] = {}
        self.original_names = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "packed weights can't be offloaded; give them a device_map of GPUs alone"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        config: Any = self.quantization_config
        if config._stored is not None:
            own = Manifest.from_dict(config._stored[manifest.KEY], "quantization_config")
            # A model with a head reads a checkpoint without one, and the reverse.
            prefix, self.original_names = f"{model.base_model_prefix}.", own.original_names
            known = {name.removeprefix(prefix): value for name, value in own.layers.items()}
            names = {name: name.removeprefix(prefix) for name, _ in model.named_modules()}
            self.packings = {name: known[short] for name, short in names.items() if short in known}
            return model
        # The config only asks for packing, even if it was found beside the weights.
        self.pre_quantized = False
        wanted = Packing(
            format=config.format, scale_mode=config.scale_mode, activations=config.activations
        )
        batches = packing.choose_batches(model, wanted, None, config.skip)
        self.batches = {module: batch for batch in batches for module in batch}
        self.packings = {name: wanted for name, m in model.named_modules() if m in self.batches}
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        path, _, name = param_name.rpartition(".")
        return path in self.packings and name in layers.axes_of(model.get_submodule(path))

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        scheme = self.packings[param_name.rpartition(".")[0]].scheme
        return scheme.format.element.bits / 8 + 1 / scheme.block[1]

    def get_quantize_ops(self) -> Any:
        return _PackOnArrival(self)

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        if not self.pre_quantized:
            return weight_conversions
        leaves = {
            ".".join([*path.split(".")[-1:], name])
            for path in self.packings
            for name in layers.axes_of(model.get_submodule(path))
        }
        theirs = weight_conversions if self.original_names else []
        return [
            *(self._with_parts(t) if isinstance(t, WeightConverter) else t for t in theirs),
            *(WeightConverter(_all_parts([leaf]), leaf, [_Join([leaf], [])]) for leaf in leaves),
        ]

    def _with_parts(self, converter: Any) -> Any:
        sources, targets = converter._original_source_patterns, converter._original_target_patterns
        if not all(re.search(r"\w$", source) for source in sources):
            return converter
        join = _Join(sources, converter.operations)
        return converter.copy(_all_parts(sources), targets, operations=[join])

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.pre_quantized:
            checkpoint.adopt_packed_layers(model, self.packings)
        else:
            # Those that were not in the checkpoint, or were waiting for one that is not.
            for name, wanted in self.packings.items():
                packing.pack_batch(self.batches[model.get_submodule(name)], wanted)
            packing.finish(model)
        self.batches, model._weight_conversions = {}, None
        return model

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        tensors, metadata, config = stored_form(model)
        vars(model.config).pop("quantization_config", None)
        if config is not None:
            model.config.quantization_config = MXConfig.from_dict(config)
        # The tensors already have the names to be stored.
        model._weight_conversions = []
        return tensors, metadata

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        return convert_from_mx(model).to(dtype)


def _all_parts(sources: list[str]) -> list[str]:
    return [f"{source}{suffix}$" for source in sources for suffix in layout.SUFFIXES]


def _slot(model: nn.Module, key: str) -> Slot:
    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    return Slot(module, name, getattr(module, name), layers.axes_of(module).get(name))


class _PackOnArrival(ConversionOps):
    """Packs a batch of layers once its last weight has come, so few are ever held unpacked."""

    def __init__(self, quantizer: MXQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: Any, *args: Any, model: Any = None, **kwargs: Any) -> Any:
        arrived = {key: v[0] if isinstance(v, list) else v for key, v in input_dict.items()}
        slots = {key: _slot(model, key) for key in arrived}
        for key, slot in slots.items():
            if slot.module in self.quantizer.batches and slot.axis is not None:
                value = checkpoint.checked_value(key, slot, {layout.PLAIN: arrived[key]})
                setattr(slot.module, slot.name, nn.Parameter(value))
                batch = self.quantizer.batches[slot.module]
                weights = [(m, name) for m in batch for name in layers.axes_of(m)]
                if not any(getattr(*weight).is_meta for weight in weights):
                    packing.pack_batch(batch, self.quantizer.packings[key.rpartition(".")[0]])
                    for weight in weights:
                        getattr(*weight)._is_hf_initialized = True
        return {
            key: value if (held := getattr(*slots[key][:2])).is_meta else held
            for key, value in arrived.items()
        }


class _Join(ConversionOps):
    """Runs the model's own conversions on each kind of part, and joins the results."""

    supports_many_to_many = True

    def __init__(self, sources: list[str], operations: list[Any]) -> None:
        # With this attribute, transformers leaves the parts in their stored dtypes.
        self.hf_quantizer, self.sources, self.operations = True, sources, operations

    def convert(
        self, input_dict: Any, source_patterns: Any, target_patterns: Any, **kwargs: Any
    ) -> Any:
        name = kwargs["full_layer_name"]
        parts: dict[str, dict[str, Tensor]] = {}
        for suffix in layout.SUFFIXES:
            patterns = {source: f"{source}{suffix}$" for source in self.sources}
            found = {s: input_dict[p] for s, p in patterns.items() if p in input_dict}
            if suffix == layout.GLOBAL_SCALE:
                found = {s: [t.reshape(-1, 1) for t in tensors] for s, tensors in found.items()}
            for operation in self.operations if found else ():
                found = operation.convert(
                    found, source_patterns=self.sources, target_patterns=target_patterns, **kwargs
                )
            for pattern, value in found.items():
                key = name.replace(target_patterns[0], pattern) if len(found) > 1 else name
                parts.setdefault(key, {})[suffix] = value[0] if isinstance(value, list) else value
        joined = {}
        for key, own in parts.items():
            slot = _slot(kwargs["model"], key)
            value = checkpoint.checked_value(key, slot, own).to(slot.value.dtype)
            joined[key] = nn.Parameter(value, False) if isinstance(value, MXTensor) else value
        return joined
