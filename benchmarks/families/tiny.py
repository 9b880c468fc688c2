"""A tiny model with random weights, for each causal family in transformers.

A family's default config is shrunk by the names of its fields, and those that the rule doesn't fit
have a row in `OWN_FIELDS`.
"""

import copy
import dataclasses

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.families.fields import OWN_FIELDS, SIZES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_PARAMETERS = 3_000_000


def tiny_model(family: str) -> PreTrainedModel:
    """The family's causal language model, the same at every call."""
    cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
    config = _shrunk(transformers.CONFIG_MAPPING[family])
    # Of a family with several parts, the language model may take only its own part's config.
    own_parts = [part for part in vars(config).values() if type(part) is cls.config_class]
    config = own_parts[0] if own_parts else config
    with torch.device("meta"):
        size = cls(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"its config still has {size:,} parameters")
    torch.manual_seed(0)
    model = cls(config)
    # With the usual small or zero weights, a layer's mistakes would hardly reach the logits.
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.shape[-1] >= 32:
            parameter.data.normal_(std=0.1)
        elif parameter.is_floating_point() and not parameter.any():
            parameter.data.normal_(std=0.02)
    return model


def _shrunk(cls: type[PreTrainedConfig]) -> PreTrainedConfig:
    default = cls()
    fields: dict[str, object] = {}
    for name in (field.name for field in dataclasses.fields(cls)):
        value = vars(default).get(cls.attribute_map.get(name, name))
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrunk(type(value))
        elif name in SIZES and type(value) is int and value > 0:
            fields[name] = SIZES[name]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            fields[name] = 0
    if hasattr(default, "is_decoder"):
        fields["is_decoder"] = True
    return cls(**fields | _one_layer_of_each_type(default) | OWN_FIELDS.get(cls.__name__, {}))


def _one_layer_of_each_type(default: PreTrainedConfig) -> dict[str, object]:
    """The fields that list a value for each layer, cut down to the layers that differ in type."""
    depth = vars(default).get("num_hidden_layers")
    names = {field.name for field in dataclasses.fields(default)}
    lists = {
        name: value
        for name, value in vars(default).items()
        if name in names and isinstance(value, list) and len(value) == depth
    }
    types = list(zip(*(each for each in lists.values() if isinstance(each[0], str)), strict=True))
    if not types:
        return {}
    kept = sorted({types.index(each) for each in types})
    kept = kept if len(kept) > 1 else [0, -1]
    shortened = {name: [value[index] for index in kept] for name, value in lists.items()}
    return {"num_hidden_layers": len(kept), **shortened}
