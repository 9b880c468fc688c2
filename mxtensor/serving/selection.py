"""Which of a model's layers are packed, and in which batches.

A batch is the layers that must be packed together, since they share a weight or a tensor scale.
It includes any embedding that is tied to one of them.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import nn
from torch.distributed.tensor import DTensor

from mxtensor import private_api
from mxtensor.quant_kernels.formats.table import block_label
from mxtensor.serving import embedding
from mxtensor.serving.state import Batch, Packing
from mxtensor.training import layers, model_parts, swap
from mxtensor.training.choice import (
    Choice,
    FilterFn,
    checked_globs,
    choose_layers,
    first_match,
)
from mxtensor.training.convert import (
    LEFT_BECAUSE,
)
from mxtensor.training.coverage import warn_about_idle_globs, warn_about_left
from mxtensor.training.layers import check_model
from mxtensor.training.recipes import Cast, Recipe
from mxtensor.training.scale_sharing import batches_of


def choose_batches(
    model: nn.Module,
    packings: Mapping[str, Packing],
    filter_fn: FilterFn | None,
    skip: str | Iterable[str],
) -> list[Batch]:
    """The layers to pack, given packings by glob. Each other is marked with why it was left."""
    check_model(model)
    globs = checked_globs(packings, filter_fn, skip)
    # `choose_layers` goes by a recipe's block sizes.
    casts = {
        glob: Cast(format=packing.scheme.format.name, block=block_label(packing.scheme.block))
        for glob, packing in packings.items()
    }
    recipes = {glob: Recipe(input=cast, weight=cast, grad=cast) for glob, cast in casts.items()}
    choices = list(choose_layers(model, recipes, filter_fn, globs, packs=True))
    warn_about_idle_globs(model, list(packings), globs, stacklevel=4)
    reasons = _reasons_to_leave(model, choices)
    for module, reason in reasons.items():
        if reason:
            vars(module)[LEFT_BECAUSE] = reason
    chosen = [choice for choice in choices if not reasons[choice.module]]
    wanted = {c.module: packings[str(first_match(c.names, packings))] for c in chosen}
    groups = batches_of(model, {module: packing.format for module, packing in wanted.items()})
    batches = [Batch(modules, wanted[modules[0]]) for modules in groups]
    by_weight = {
        id(weight): batch
        for batch in batches
        for module in batch.modules
        for weight in layers.weights_of(module).values()
    }
    batch_of = {module: batch for batch in batches for module in batch.modules}
    for choice in chosen:
        own, shared = wanted[choice.module], batch_of[choice.module].packing
        if own != shared:
            raise ValueError(
                f"{choice.names[0]!r} is to be {own.format}, but shares its weight with a "
                f"layer that is to be {shared.format}; give them one format"
            )
    for module in filter(_can_follow_its_head, model.modules()):
        if id(module.weight) in by_weight:
            by_weight[id(module.weight)].modules.append(module)
    if not batches:
        warnings.warn("quantize_weights packed no layer; explain(model) says why", stacklevel=3)
    else:
        final = [replace(c, outcome=reasons[c.module] or c.outcome) for c in choices]
        warn_about_left(model, final, globs, packs=True)
    return batches


def revert_left_parts(model: nn.Module) -> None:
    """Return to high precision the heads and towers that were converted, and are not to be packed.

    They would go on quantizing at every call, and the model would differ from its checkpoint.
    """
    for module in filter(layers.training_state_of, model.modules()):
        if vars(module).get(LEFT_BECAUSE) in model_parts.REASONS and not swap.is_rewrapped(module):
            layers.revert_layer(module)


def _reasons_to_leave(model: nn.Module, choices: list[Choice]) -> Mapping[nn.Module, str | None]:
    """For each layer, why it is not to be packed, or None if it is."""
    reasons = {
        choice.module: choice.outcome
        if isinstance(choice.outcome, str)
        else obstacle(choice.module)
        for choice in choices
    }
    packable = {module for module, reason in reasons.items() if reason is None}
    kept_parameters = {
        id(parameter)
        for module in model.modules()
        if module not in packable and not _can_follow_its_head(module)
        for parameter in module.parameters(recurse=False)
    }
    tables = {id(module.weight) for module in filter(_can_follow_its_head, model.modules())}
    for module in packable:
        for name, axis in layers.axes_of(module).items():
            weight = id(getattr(module, name))
            if weight in kept_parameters or (weight in tables and axis != embedding.AXIS):
                reasons[module] = "it shares its weight with a module that is not packed"
    return reasons


def _can_follow_its_head(module: nn.Module) -> bool:
    """Whether this is an embedding that is packed along with a layer that it is tied to."""
    return embedding.takes_packed_table(module) and not private_api.is_offloaded(module)


def obstacle(module: nn.Module) -> str | None:
    """Why this layer can't hold packed weights, or None if it can."""
    if embedding.takes_packed_table(module):
        return None
    kind = layers.kind_of(module)
    if kind is None or kind.forward is None:
        return "the fuser has no packed route"
    weights = layers.weights_of(module).values()
    # FSDP's mark also covers a weight that is gathered for now.
    is_wrapped = swap.is_rewrapped(module) or private_api.FSDP_MARK in vars(module)
    if is_wrapped or any(isinstance(weight, DTensor) for weight in weights):
        return "it is sharded"
    if not all(isinstance(weight, nn.Parameter) for weight in weights):
        return "its weight is computed from other parameters"
    if private_api.is_offloaded(module):
        return "its weight is offloaded"
    return None
