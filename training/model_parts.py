"""The parts of a transformers model that packing leaves by default, besides its output head.

Serving engines build many of their layers as plain ones, which can't take packed weights.
"""

from collections.abc import Iterator

from torch import nn

from mxtensor.training import layers

TASK_HEAD = "it is part of a classifier or another task's head"
PROJECTOR = "it is part of a multimodal projector"
_TOWERS = {
    "vision_config": "it is part of a vision tower",
    "audio_config": "it is part of an audio tower",
}
REASONS = (TASK_HEAD, PROJECTOR, *_TOWERS.values())


def parts_to_leave(model: nn.Module) -> dict[nn.Module, str]:
    """The layers of task heads, projectors and towers, each with the reason to leave it."""
    reasons: dict[nn.Module, str] = {}
    for inner in filter(_is_pretrained_model, model.modules()):
        for module in _beside_the_language_model(inner):
            reasons.setdefault(module, PROJECTOR)
        for head in _task_heads(inner):
            reasons |= dict.fromkeys(head.modules(), TASK_HEAD)
    # These come last, so that a tower's own pooler is put down to the tower.
    for inner in filter(_is_pretrained_model, model.modules()):
        for name, reason in _TOWERS.items():
            for tower in _built_from(getattr(inner.config, name, None), inner):
                reasons |= dict.fromkeys(tower.modules(), reason)
    return {module: reason for module, reason in reasons.items() if layers.kind_of(module)}


def _is_pretrained_model(module: nn.Module) -> bool:
    # The class is asked, since wrappers such as peft's pass on their model's attributes.
    return hasattr(type(module), "base_model_prefix") and hasattr(module, "config")


def _task_heads(model: nn.Module) -> Iterator[nn.Module]:
    """The model's pooler, and what it adds to its base model, unless that is a stack of blocks."""
    base = model.base_model
    for name, child in model.named_children():
        is_added = base is not model and child is not base
        has_blocks = any(isinstance(module, nn.ModuleList) for module in child.modules())
        if name == "pooler" or (is_added and not has_blocks):
            yield child


def _beside_the_language_model(model: nn.Module) -> set[nn.Module]:
    """The modules of a multimodal model that are outside its language model. Others have none."""
    if all(getattr(model.config, name, None) is None for name in _TOWERS):
        return set()
    languages = _built_from(getattr(model.config, "text_config", None), model)
    if not languages:
        return set()
    return set(model.modules()).difference(*(language.modules() for language in languages))


def _built_from(config: object, model: nn.Module) -> list[nn.Module]:
    """The model's modules that hold a config of this one's class."""
    if config is None or type(config) is type(model.config):
        return []
    return [m for m in model.modules() if type(vars(m).get("config")) is type(config)]
