"""The quantizer through which `from_pretrained` and `save_pretrained` handle packed weights.

Importing this changes nothing in transformers. `register` does, and runs when `mxtensor.hf` is
imported, or an `MXConfig` is made or unpickled. Every packed transformers model holds one.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxtensor import private_api
from mxtensor.huggingface.load_packed import AlreadyRead, has_weight_scales, modelopt_config
from mxtensor.huggingface.pack_on_load import PackOnArrival
from mxtensor.serving import embedding
from mxtensor.serving.checkpoint import manifest
from mxtensor.serving.checkpoint.manifest import Manifest
from mxtensor.serving.checkpoint.stored import stored_form
from mxtensor.serving.libraries import QUANT_METHOD, install_adapters
from mxtensor.serving.state import Packing
from mxtensor.training.choice import checked_globs
from mxtensor.training.convert import convert_from_mx
from mxtensor.training.recipes import PackingTarget

private_api.require_quantizer_methods()


@functools.cache
def register() -> None:
    """Tell transformers about our quantizer, and route our checkpoints to it. It runs once."""
    auto.register_quantization_config(QUANT_METHOD)(MXConfig)
    auto.register_quantizer(QUANT_METHOD)(MXQuantizer)
    private_api.wrap_choice_of_quantizer(_choose_quantizer)


def _choose_quantizer(
    original: Callable[..., Any], config: PreTrainedConfig, asked: object, *args: Any, **kwargs: Any
) -> Any:
    """Take a quantized checkpoint if the call passes an `MXConfig`, or if it is ours.

    transformers would go by its `quant_method`, which is "compressed-tensors" in ours too. Any
    other call is passed on as it came.
    """
    holder = config
    if not getattr(holder, "quantization_config", None):
        holder = config.get_text_config(decoder=True)
    stored = getattr(holder, "quantization_config", None)
    if isinstance(stored, QuantizationConfigMixin):
        stored = stored.to_dict()
    # A config with our own `quant_method` only asks for packing.
    if not stored or not isinstance(stored, dict) or stored.get("quant_method") == QUANT_METHOD:
        return original(config, asked, *args, **kwargs)
    if isinstance(asked, MXConfig) or (asked is None and manifest.KEY in stored):
        _warn_if_ignored(asked)
        del holder.quantization_config
        asked = MXConfig._of_checkpoint(stored)
    return original(config, asked, *args, **kwargs)


def _warn_if_ignored(asked: "MXConfig | None") -> None:
    if asked and asked._stored is None and asked.to_dict() != MXConfig().to_dict():
        warnings.warn(
            "this checkpoint is quantized already, so it loads as it is, and the arguments of "
            "MXConfig are not used; call quantize_weights on the model to change its packing",
            stacklevel=1,
        )


class MXConfig(QuantizationConfigMixin):
    """A `quantization_config` with which `from_pretrained` packs a model's weights as they load.

    Few weights are in high precision at any time, so the unpacked model need not fit in memory.
    A checkpoint that another library has quantized loads packed, as it is, under `MXConfig()`.

    Args:
        format: The weights' format, such as "mxfp8", "mxfp4", "nvfp4" or "float8_rowwise".
        activations: "mxfp8", "mxfp4" or "nvfp4" to quantize the layers' inputs too, or "float8"
            with Float8 weights.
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
        """The arguments, or for a config read from a checkpoint, that checkpoint's config."""
        if self._stored:
            return dict(self._stored)
        return {name: value for name, value in vars(self).items() if name != "_stored"}

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if manifest.KEY in config_dict:
            config = cls._of_checkpoint(config_dict)
        else:
            config = cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        return (config, kwargs) if return_unused_kwargs else config

    @classmethod
    def _of_checkpoint(
        cls, stored: Mapping[str, Any], packings: Mapping[str, Packing] | None = None
    ) -> "MXConfig":
        """The config that stands for a checkpoint's own. Ours lists its layers' `packings`."""
        if manifest.KEY in stored:
            packings = Manifest.from_dict(stored[manifest.KEY], "quantization_config").layers
        # Layers may differ. The config's arguments show the first one's packing.
        first = next(iter((packings or {}).values()), Packing(format="mxfp8"))
        config = cls(first.format, first.activations, scale_mode=first.scale_mode)
        config._stored = dict(stored)
        return config


class MXQuantizer(HfQuantizer):
    """The hooks that transformers calls as it loads and saves a packed model.

    Attributes:
        loader: While a checkpoint loads, the step that reads a packed one (`pre_quantized`), or
            that packs a plain one.
        packings: The packing of each layer that was loaded, by module name.
        device_map: Where each module goes as it loads, by name.
    """

    is_trainable = is_compileable = True  # type: ignore[assignment]
    loader: AlreadyRead | PackOnArrival | None = None

    def __init__(self, quantization_config: MXConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.packings: dict[str, Packing] = {}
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
        paths = [Path(name) for name in kwargs.get("checkpoint_files") or ()]
        stored = config._stored
        self.pre_quantized = stored is not None or has_weight_scales(model, paths)
        if not self.pre_quantized:
            wanted = Packing(
                format=config.format, scale_mode=config.scale_mode, activations=config.activations
            )
            self.loader = PackOnArrival(model, wanted, config.skip, self.is_on_disk)
        else:
            if stored is None:
                _warn_if_ignored(config)
                stored = modelopt_config(str(model.name_or_path), paths[0].parent)
            self.loader = AlreadyRead(model, paths, stored, self.is_on_disk)
            self.quantization_config = MXConfig._of_checkpoint(stored or {}, self.loader.packings)
        self.packings = self.loader.packings
        return model

    def param_needs_quantization(self, model: nn.Module, param_name: str, **kwargs: Any) -> bool:
        path, _, name = param_name.rpartition(".")
        return path in self.packings and name in embedding.packable_axes(model.get_submodule(path))

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        """Bytes per element, with scales, from which transformers sizes a `device_map`."""
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        scheme = self.packings[param_name.rpartition(".")[0]].scheme
        scale_bytes = scheme.format.scale_dtype.itemsize / (scheme.block[1] or param.shape[-1])
        return scheme.format.element.bits / 8 + scale_bytes

    def get_quantize_ops(self) -> ConversionOps | None:
        return self.loader

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> Any:
        if isinstance(self.loader, AlreadyRead):
            return [self.loader.as_conversion()]
        return weight_conversions

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, **kwargs: Any
    ) -> PreTrainedModel:
        loader, self.loader = self.loader, None
        if loader:
            loader.finish(model)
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
