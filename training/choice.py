"""Which layers `convert_to_mx` takes, and why it leaves the others."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from mxtensor import private_api
from mxtensor.quant_kernels.formats.table import FLOAT_DTYPES
from mxtensor.training import layers
from mxtensor.training.layers import unwrapped
from mxtensor.training.model_parts import TASK_HEAD, parts_to_leave
from mxtensor.training.recipes import Recipe, listed, quantized_operands

FilterFn = Callable[[nn.Module, str], bool]

ROUTER = "it is an MoE router"

_ROUTER_PART = re.compile(r"(.*_)?router(_.*)?")
_GATE_PART = re.compile(r"(.*_)?gate")
NARROWEST_FLOAT8 = 16


@dataclass(frozen=True)
class Choice:
    """What to do with one layer.

    Attributes:
        outcome: Its recipe, or the reason why it stays as it is.
        is_expected: Whether it is left at the user's wish, or as a head. Others may get a warning.
    """

    module: nn.Module
    names: list[str]
    outcome: Recipe | str
    is_expected: bool = False


def checked_globs(
    recipes: Iterable[str], filter_fn: FilterFn | None, skip: str | Iterable[str]
) -> list[str]:
    """`skip` as a list, after checking its type and those of the other two arguments."""
    globs = listed(skip)
    for pattern in (*recipes, *globs):
        if not isinstance(pattern, str):
            raise TypeError(f"layers are named by glob strings, got {pattern!r}")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of (module, name), got {filter_fn!r}")
    return globs


def choose_layers(
    model: nn.Module,
    recipes: Mapping[str, Recipe],
    filter_fn: FilterFn | None,
    skip: Iterable[str],
    *,
    packs: bool = False,
) -> Iterator[Choice]:
    """One choice for each linear layer. A layer that is shared goes by all of its names.

    Args:
        model: The model, which is left unchanged.
        recipes: Recipes by name glob. The first match wins.
        filter_fn: Replaces the default choice, which leaves out heads, routers, adapters and
            narrow layers; and for packing or training for it, the `parts_to_leave`.
        skip: Globs of the layers to leave out in either case.
        packs: Whether the caller packs weights, and so may take layers that are already packed.
    """
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if layers.kind_of(module):
            names.setdefault(module, []).append(name)
    heads = output_heads(model)
    parts = parts_to_leave(model)
    attentions = {m.out_proj: m for m in names if isinstance(m, nn.MultiheadAttention)}
    for module, aliases in names.items():
        skipped = first_match(aliases, skip)
        pattern = first_match(aliases, recipes)
        outcome: Recipe | str | None
        is_expected = True
        if skipped is not None:
            outcome = f"skip has {skipped!r}"
        elif filter_fn is not None and not _passes(filter_fn, module, aliases):
            outcome = "filter_fn rejected it"
        elif layers.is_packed(module) and not packs:
            outcome = "its weight is packed"
        elif pattern is None:
            outcome = "no recipe pattern matches its name"
        else:
            is_expected = False
            outcome = _obstacle(module)
            if module in attentions and _obstacle(attentions[module]):
                outcome = "its attention module can't be converted, and would not call it"
            if outcome is None and filter_fn is None:
                outcome = _default_reason(model, module, aliases, heads, recipes[pattern])
                if outcome is None and (packs or recipes[pattern].packing):
                    outcome = parts.get(module)
                    is_expected = outcome == TASK_HEAD
            if outcome is None:
                outcome = recipes[pattern]
        yield Choice(module, aliases, outcome, is_expected)


def _passes(filter_fn: FilterFn, module: nn.Module, names: list[str]) -> bool:
    try:
        return all(filter_fn(module, name) for name in names)
    except AttributeError as error:
        raise TypeError(
            f"filter_fn failed on layer {names[0]!r}: {error}. It is given every nn.Linear, "
            "Conv1D, nn.MultiheadAttention and module of experts"
        ) from error


def first_match(names: list[str], patterns: Iterable[str]) -> str | None:
    """The first glob that matches one of the names, or a module that holds it."""
    names = [*names, *map(unwrapped, names)]
    for pattern in patterns:
        globs = pattern, f"{pattern}.*"
        if any(fnmatch.fnmatchcase(name, glob) for name in names for glob in globs):
            return pattern
    return None


def _obstacle(module: nn.Module) -> str | None:
    """What rules a layer out even if `filter_fn` picks it."""
    if layers.has_own_forward(module):
        return "it has a forward of its own"
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "it is lazy; run the model once, then convert"
    if nn.utils.parametrize.is_parametrized(module):
        return "its weight is parametrized"
    dtypes = {parameter.dtype for parameter in module.parameters()}
    if not dtypes or not dtypes <= set(FLOAT_DTYPES):
        return "its weight is not a floating-point parameter"
    return None


def _default_reason(
    model: nn.Module, module: nn.Module, names: list[str], heads: set[nn.Module], recipe: Recipe
) -> str | None:
    """Why the layer is left out when there is no `filter_fn`, or None if it is taken."""
    if module in heads:
        return "it is the output head"
    if any(is_router(model, name) for name in names):
        return ROUTER
    if any(is_adapter(model, name) for name in names):
        return "it is part of a peft adapter"
    sides = [scheme.block[1] for scheme in quantized_operands(recipe).values()]
    if recipe.packing:
        sides.append(recipe.packing.scheme.block[1])
    block = max([NARROWEST_FLOAT8, *sides])
    kind = layers.kind_of(module)
    narrowest = min(kind.features(module)) if kind else 0
    if narrowest < block:
        return f"its {narrowest} features are narrower than a block of {block}"
    return None


def output_heads(model: nn.Module) -> set[nn.Module]:
    """The layers that give logits: tied to an embedding, or named by `get_output_embeddings`."""
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    heads = set()
    for module in model.modules():
        if id(private_api.own_parameters(module).get("weight")) in embeddings:
            heads.add(module)
        getter = getattr(module, "get_output_embeddings", None)
        if callable(getter) and isinstance(head := getter(), nn.Module):
            heads.update(head.modules())
    return heads


def is_adapter(model: nn.Module, name: str) -> bool:
    """Whether the name passes through one of peft's adapters, such as `lora_A`."""
    parts = name.split(".")
    return any(
        part in getattr(model.get_submodule(".".join(parts[:depth])), "adapter_layer_names", ())
        for depth, part in enumerate(parts)
    )


def is_router(model: nn.Module, name: str) -> bool:
    """Whether the layer is part of an MoE router.

    A router is named so, or is named a gate and sits next to experts. An MLP's gate has no such
    sibling.
    """
    parts = name.split(".")
    for depth, part in enumerate(parts):
        if _ROUTER_PART.fullmatch(part):
            return True
        # Only for a gate: a look at every block's siblings would take quadratic time.
        if _GATE_PART.fullmatch(part):
            siblings = private_api.children_of(model.get_submodule(".".join(parts[:depth])))
            if any("expert" in sibling for sibling in siblings if sibling != part):
                return True
    return False
