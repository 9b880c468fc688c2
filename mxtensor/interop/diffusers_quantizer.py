"""The quantizer through which diffusers' `from_pretrained` and `save_pretrained` handle packing.

Importing this imports diffusers, and adds the method "mxtensor" to its tables of quantizers.
"""

import enum
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.serving import layout
from mxtensor.serving.checkpoint import folder, reading
from mxtensor.serving.checkpoint.save_load import adopt_packed_layers
from mxtensor.serving.checkpoint.stored import slots_of, stored_form
from mxtensor.serving.libraries import QUANT_METHOD
from mxtensor.tensor.quantized import QuantizedTensor

private_api.require_diffusers_quantizer_methods()


class Method(str, enum.Enum):
    """Our `quant_method`, which diffusers expects to be a member of an enum."""

    MXTENSOR = QUANT_METHOD


class PackedConfig(QuantizationConfigMixin):
    """The `quantization_config` of a packed model. The files' manifest has the layers' formats."""

    def __init__(self, quant_method: str = QUANT_METHOD) -> None:
        self.quant_method = Method(quant_method)

    def to_diff_dict(self) -> dict[str, str]:
        return {"quant_method": QUANT_METHOD}


class PackedQuantizer(DiffusersQuantizer):
    """The hooks that diffusers calls as it loads and saves a packed model.

    A load reads and checks all the files first, as `mxtensor.load` does, since a weight's codes and
    scales may be in different ones. diffusers then only places the values.

    Attributes:
        model: A weak reference, since diffusers does not pass the model when it saves.
        paths: The files that are being loaded.
        unplaced: Their values by the model's keys, until diffusers has been given them.
        packed: The packed ones among those, until they are placed.
    """

    is_trainable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False

    def __init__(
        self, quantization_config: PackedConfig, model: ModelMixin | None = None, **kwargs: Any
    ) -> None:
        super().__init__(quantization_config, **kwargs)
        self.model = None if model is None else weakref.ref(model)
        self.paths: list[Path] = []
        self.unplaced: dict[str, Tensor] = {}
        self.packed: dict[str, QuantizedTensor] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return PackedQuantizer, (PackedConfig(), self.model and self.model())

    # Loading, in the order of diffusers' calls

    def validate_environment(self, *args: Any, device_map: object = None, **kwargs: Any) -> None:
        if not self.pre_quantized:
            raise ValueError(
                "diffusers can't pack a model as it loads; load it without quantization_config, "
                "then call mxtensor.quantize_weights"
            )
        if isinstance(device_map, Mapping) and "disk" in device_map.values():
            raise ValueError("diffusers can't offload packed weights to disk; use the CPU instead")

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        self.paths = [Path(name) for name in checkpoint_files]
        return list({name for name, _ in layout.split_keys(set(loaded_keys), own_keys=()).values()})

    def _process_model_before_weight_loading(self, model: ModelMixin, **kwargs: Any) -> None:
        for path in self.paths:
            if path.suffix != ".safetensors":
                raise ValueError("a packed model loads only from safetensors files")
        tensors, metadata = folder.read_files({path: [] for path in self.paths})
        checkpoint = reading.Checkpoint.of(self.paths[0].parent, tensors, metadata, None)
        slots = slots_of(model)
        values = reading.all_values(model, slots, checkpoint)
        self.model = weakref.ref(model)
        for key, slot in slots.items():
            self.unplaced[key] = value = values[id(slot.value)]
            if isinstance(value, QuantizedTensor):
                self.packed[key] = value
                setattr(slot.module, slot.name, nn.Parameter(value.to("meta"), requires_grad=False))
        # Before the weights arrive, so that accelerate's hooks find packed layers to offload.
        adopt_packed_layers(model, checkpoint.manifest, frozen={})

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """All the values in the place of the first file's tensors, and none for the others."""
        values, self.unplaced = self.unplaced, {}
        return values

    def check_if_quantized_param(
        self, model: ModelMixin, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return param_name in self.packed

    def create_quantized_param(
        self,
        model: ModelMixin,
        param_value: Tensor,
        param_name: str,
        device: torch.device | str | int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Place a packed weight. Of diffusers' converted `param_value`, only the dtype is used."""
        weight = self.packed.pop(param_name)
        parts = [part.to(device, copy=True) for part in weight._packed.tensors()]
        weight = weight._with_parts(parts, weight.shape, param_value.dtype)
        path, _, name = param_name.rpartition(".")
        setattr(model.get_submodule(path), name, nn.Parameter(weight, requires_grad=False))

    def _process_model_after_weight_loading(self, model: ModelMixin, **kwargs: Any) -> None:
        # With these, diffusers would refuse to change the dtype, which a packed model can do.
        del model.is_quantized, model.quantization_method

    # Saving

    @property
    def is_serializable(self) -> bool:
        """diffusers asks this before it writes any file."""
        if private_api.has_peft_adapters(self._saved_model()):
            raise ValueError(
                "the model has adapters; save them with save_lora_adapter, or fuse them"
            )
        return True

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        if not safe_serialization:
            raise ValueError("a packed model is saved only as safetensors files")
        stored = stored_form(self._saved_model())
        return stored.tensors, stored.metadata

    def _saved_model(self) -> ModelMixin:
        model = self.model and self.model()
        if model is None:
            raise ReferenceError(
                "the model that was packed has been freed; save this one by mx.save"
            )
        return model


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[QUANT_METHOD] = PackedConfig
auto.AUTO_QUANTIZER_MAPPING[QUANT_METHOD] = PackedQuantizer
