"""transformers as a `ModelLibrary`: what a `PreTrainedModel` needs beside its tensors.

transformers is imported inside the methods, which are only reached with one of its models.
"""

import copy
import json
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.huggingface import own_text
from mxtensor.serving.checkpoint.folder import CONFIG, WEIGHTS_NAME, with_quantization
from mxtensor.serving.footprint import FOOTPRINT, MemoryFootprint  # Pickles find it here too.
from mxtensor.serving.libraries import MODEL_LIBRARIES, QUANT_METHOD
from mxtensor.training import layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter


class Transformers:
    """The row for transformers in `MODEL_LIBRARIES`. `ModelLibrary` describes each method."""

    weights_name = WEIGHTS_NAME

    def owns(self, module: nn.Module) -> bool:
        modeling = sys.modules.get("transformers.modeling_utils")
        return modeling is not None and isinstance(module, modeling.PreTrainedModel)

    def to_original_names(
        self, model: "PreTrainedModel", tensors: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        # Use the family's conversions, not those that happened to load this model.
        unloaded = copy.copy(model)
        private_api.set_weight_conversions(unloaded, None)
        # Older versions drop the last dimension of a stack of columns, such as experts' scales.
        columns = {key: t for key, t in tensors.items() if t.ndim == 3 and t.shape[-1] == 1}
        others = {key: t for key, t in tensors.items() if key not in columns}
        renamed = revert_weight_conversion(unloaded, others) if others else {}
        if columns:
            for key, tensor in revert_weight_conversion(unloaded, columns).items():
                renamed[key] = tensor[:, None] if tensor.ndim == 1 else tensor
        return renamed

    def from_original_names(
        self, model: "PreTrainedModel", tensors: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(model)
        known = model.state_dict()
        renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        # Such as DeepSeek's layer for speculative decoding, and the buffers of earlier versions.
        unused = [*private_api.unused_key_patterns(model), r"rotary_emb\.inv_freq$"]
        renamed: dict[str, Tensor] = {}
        # A converter collects the stored tensors, such as experts, that make up one of the model's.
        pending: dict[str, loading.WeightConverter] = {}
        for key in sorted(tensors, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, known
            )
            if target not in known and any(re.search(unneeded, key) for unneeded in unused):
                continue
            if pattern is None or target not in known:
                renamed[target if target in known else key] = tensors[key]
                continue
            if target not in pending:
                pending[target] = copy.deepcopy(by_pattern[pattern])
            if "*." in pattern:
                _check_number(key, expected=len(pending[target].collected_tensors.get(pattern, ())))
            pending[target].add_tensor(target, key, pattern, tensors[key])  # type: ignore[arg-type]
        for target, converter in pending.items():
            if (stack := _stack_joined_experts(converter)) is not None:
                renamed[target] = stack
                continue
            try:
                renamed |= converter.convert(target, model=model, config=model.config)
            except (RuntimeError, ValueError, KeyError) as error:
                message = f"the tensors that make up {target!r} don't fit: {error}"
                raise ValueError(message) from error
        return renamed

    def config_files(
        self, model: "PreTrainedModel", quantization: dict[str, Any] | None
    ) -> dict[str, dict[str, Any]]:
        config = json.loads(model.config.to_json_string())
        config["architectures"] = [type(model).__name__]
        config["dtype"] = str(model.dtype).removeprefix("torch.")
        files = {CONFIG: with_quantization(config, quantization)}
        if model.can_generate():
            files["generation_config.json"] = json.loads(model.generation_config.to_json_string())
        return files

    def compute_buffer(
        self, model: "PreTrainedModel", module: nn.Module, name: str, device: torch.device
    ) -> bool:
        # The model's initializer would overwrite any parameter that has values.
        if not all(parameter.is_meta for parameter in module.parameters()):
            return False
        meta = module.get_buffer(name)
        # NaN shows a buffer that the initializer leaves alone.
        unset = torch.nan if meta.is_floating_point() else 0
        setattr(module, name, torch.full_like(meta, unset, device=device))
        with torch.no_grad():
            private_api.initialize_module(model, module)
        if module.get_buffer(name).isnan().any():
            setattr(module, name, meta)
            return False
        return True

    def disable_cache(self, model: "PreTrainedModel") -> None:
        for config in model.config, model.config.get_text_config():
            if hasattr(config, "use_cache"):
                config.use_cache = False

    def sample_text(self, model: "PreTrainedModel", tokens: int) -> list[dict[str, Tensor]]:
        return own_text.sample(model, tokens) if own_text.is_causal_lm(model) else []

    def attach_quantizer(self, model: "PreTrainedModel") -> None:
        from mxtensor.huggingface.quantizer import MXConfig, MXQuantizer

        if not _has_our_quantizer(model):
            vars(model)["hf_quantizer"] = MXQuantizer(MXConfig())
        vars(model)[FOOTPRINT] = MemoryFootprint(model)


def _stack_joined_experts(converter: "WeightConverter") -> Tensor | None:
    """What a converter gives if it stacks experts and joins their gate and up; otherwise None.

    transformers copies every byte for each of those two steps, and this does both in one.
    """
    from transformers.core_model_loading import Concatenate, MergeModulelist

    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    if steps != [(MergeModulelist, 0), (Concatenate, 1)]:
        return None
    projections: list[Any] = [
        converter.collected_tensors.get(p, []) for p in converter.source_patterns
    ]
    counts = {len(experts) for experts in projections}
    shapes = {tensor.shape for experts in projections for tensor in experts}
    if len(counts) > 1 or len(shapes) > 1:
        return None
    in_order = [tensor for expert in zip(*projections, strict=True) for tensor in expert]
    return torch.cat(in_order).unflatten(0, (counts.pop(), -1))


def _check_number(key: str, expected: int) -> None:
    """Refuse a gap among numbered tensors: they are stacked in the order in which they come."""
    numbers = [part for part in key.split(".") if part.isdecimal()]
    if not numbers or numbers[-1] != str(expected):
        raise ValueError(f"the checkpoint has {key!r}, but not number {expected} before it")


def _detach_quantizer(module: Any) -> None:
    if Transformers().owns(module) and _has_our_quantizer(module):
        module.hf_quantizer.remove_quantization_config(module)
        vars(module).pop(FOOTPRINT, None)


def _has_our_quantizer(module: nn.Module) -> bool:
    quantizer = vars(module).get("hf_quantizer")
    return quantizer is not None and quantizer.quantization_config.quant_method == QUANT_METHOD


MODEL_LIBRARIES.append(Transformers())
layers.UNDO_STEPS.append(_detach_quantizer)
