"""A `quantization_config` that also lists each layer under the names that engines may give it.

An engine looks its layers up by its own names for them, which differ from family to family. If it
misses one, it may give that layer the wrong format without a word. A spare name does no harm.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from mxtensor.serving.checkpoint import standard
from mxtensor.training import layers
from mxtensor.training.model_parts import parts_to_leave

EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
"""The start of the stored name of an expert's matrix. Its group names all the block's experts."""

# What engines call the layer that they join siblings into, by the name of the first sibling.
_JOINED_AS = {
    "q_proj": ("qkv_proj",),
    "query": ("qkv_proj",),
    "q_a_proj": ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    "in_proj_qkv": ("in_proj_qkvz",),
    "in_proj_b": ("in_proj_ba",),
    "gate_proj": ("gate_up_proj",),
    "w1": ("w13", "gate_up_proj"),
}
# Engines go by the first expert, under any of these names.
_EXPERT_MATRICES = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
_ALL_EXPERTS = r"re:.*\.experts(\.|$)"
_PREFIXES = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
_IN_A_BLOCK = re.compile(r"(?:model\.|language_model\.)*(layers\..*)")


def with_engine_names(config: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """A copy of the model's config, with more `targets` and more to `ignore`."""
    packed = filter(layers.is_packed, model.modules())
    stored = standard.stored_weights(model, packed, original_names=True)
    matrices = [key.removesuffix(".weight") for key in stored]
    groups = {}
    for key, group in config["config_groups"].items():
        names = group["targets"]
        if "Linear" in names:
            # Not every linear layer of an engine has that word in its class's name.
            names = [*names, *(name for name in matrices if not EXPERT.match(name))]
        groups[key] = group | {"targets": _with_other_names(names)}
    ignored = _with_other_names(config["ignore"]) + _unpacked_towers(model)
    if not any(".experts." in name for name in matrices):
        ignored.append(_ALL_EXPERTS)
    return config | {"config_groups": groups, "ignore": ignored}


def _with_other_names(names: list[str]) -> list[str]:
    others = dict.fromkeys(other for name in names for other in _names_in_a_block(name))
    return list(dict.fromkeys([*names, *_with_any_prefix(others)]))


def _names_in_a_block(name: str) -> list[str]:
    """The names of the layer, and of what it is joined into."""
    parent, dot, leaf = name.rpartition(".")
    if expert := EXPERT.match(f"{name}.0." if leaf == "experts" else name):
        return [f"{expert[1]}.0.{matrix}" for matrix in _EXPERT_MATRICES]
    return [name, *(parent + dot + joined for joined in _JOINED_AS.get(leaf, ()))]


def _with_any_prefix(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        yield name
        if in_a_block := _IN_A_BLOCK.fullmatch(name):
            yield from (prefix + in_a_block[1] for prefix in _PREFIXES)


def _unpacked_towers(model: nn.Module) -> list[str]:
    """Patterns for all that is in the model's towers and projectors, which engines rename."""
    parts = parts_to_leave(model)
    stored = standard.stored_weights(model, parts, original_names=True)
    others = [m for m in model.modules() if layers.kind_of(m) and m not in parts]
    taken = {
        word
        for key in standard.stored_weights(model, others, original_names=True)
        for word in key.split(".")
    }
    # The first word of its name that no other layer has, such as "vision_tower".
    own_words = ([word for word in key.split(".")[:-2] if word not in taken] for key in stored)
    return sorted({rf"re:(.*\.)?{re.escape(words[0])}\." for words in own_words if words})
