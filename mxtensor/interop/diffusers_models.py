"""diffusers as a `ModelLibrary`: what a `ModelMixin` needs beside its tensors.

diffusers is imported inside the methods, which are only reached with one of its models.
"""

import importlib.util
import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.serving.checkpoint.folder import CONFIG
from mxtensor.serving.footprint import FOOTPRINT, MemoryFootprint
from mxtensor.serving.libraries import MODEL_LIBRARIES, QUANT_METHOD
from mxtensor.training import layers

if TYPE_CHECKING:
    from diffusers import ModelMixin

_QUANTIZATION = "quantization_config"


class Diffusers:
    """The row for diffusers in `MODEL_LIBRARIES`. `ModelLibrary` describes each method."""

    weights_name = "diffusion_pytorch_model"

    def owns(self, module: nn.Module) -> bool:
        modeling = sys.modules.get("diffusers.models.modeling_utils")
        is_model = modeling is not None and isinstance(module, modeling.ModelMixin)
        # Some parts of models have that class too, but no config to be saved by.
        return is_model and hasattr(module, "config")

    def to_original_names(
        self, model: "ModelMixin", tensors: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return dict(tensors)

    from_original_names = to_original_names

    def config_files(
        self, model: "ModelMixin", quantization: dict[str, Any] | None
    ) -> dict[str, dict[str, Any]]:
        config = json.loads(model.to_json_string())
        config.pop(_QUANTIZATION, None)
        if quantization:
            # diffusers picks the quantizer by this name. The files' manifest says all the rest.
            config[_QUANTIZATION] = {"quant_method": QUANT_METHOD}
        return {CONFIG: config}

    def compute_buffer(
        self, model: "ModelMixin", module: nn.Module, name: str, device: torch.device
    ) -> bool:
        # Only the constructor computes them, so the model is built again, without parameters.
        if importlib.util.find_spec("accelerate") is None:
            return False
        from accelerate import init_empty_weights

        with torch.device("cpu"), init_empty_weights(include_buffers=False):
            rebuilt = type(model).from_config(model.config)
        path = next(path for path, inner in model.named_modules() if inner is module)
        buffer = dict(rebuilt.named_buffers()).get(f"{path}.{name}".removeprefix("."))
        meta = module.get_buffer(name)
        if buffer is None or buffer.shape != meta.shape:
            return False
        setattr(module, name, buffer.to(device, meta.dtype))
        return True

    def disable_cache(self, model: "ModelMixin") -> None:
        """A denoiser has no cache of keys and values to turn off."""

    def sample_text(self, model: "ModelMixin", tokens: int) -> list[dict[str, Tensor]]:
        return []

    def attach_quantizer(self, model: "ModelMixin") -> None:
        from mxtensor.interop.diffusers_quantizer import PackedConfig, PackedQuantizer

        if any(map(layers.is_packed, model.modules())):
            vars(model)["hf_quantizer"] = PackedQuantizer(PackedConfig(), model)
            vars(model)[FOOTPRINT] = MemoryFootprint(model)
            model.register_to_config(**{_QUANTIZATION: {"quant_method": QUANT_METHOD}})


def _detach_quantizer(module: nn.Module) -> None:
    quantizer = vars(module).get("hf_quantizer") if Diffusers().owns(module) else None
    if quantizer is not None and quantizer.quantization_config.quant_method == QUANT_METHOD:
        del module.hf_quantizer
        vars(module).pop(FOOTPRINT, None)
        private_api.remove_from_diffusers_config(module, _QUANTIZATION)


MODEL_LIBRARIES.append(Diffusers())
layers.UNDO_STEPS.append(_detach_quantizer)
