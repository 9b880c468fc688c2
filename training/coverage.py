"""The warnings that a choice of layers may not be what the user meant."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from mxtensor.training import layers
from mxtensor.training.choice import (
    NARROWEST_FLOAT8,
    ROUTER,
    Choice,
    first_match,
    is_adapter,
    is_router,
    output_heads,
)

MOST_LEFT = 0.1
"""The share of a model's matmul weights that may be left by default without a warning."""

# In the name of a module's class or of its parameter: a matrix that is not for a matmul.
# "emb" alone would also match "Ensemble" and "RemBert".
_NOT_MULTIPLIED = re.compile(r"embed|embs?(\b|_)|conv|norm|bias|[._]pos", re.IGNORECASE)
_MOST_REASONS = 3


class Left(NamedTuple):
    """A module whose weights stay in high precision, though the user did not ask for that."""

    name: str
    reason: str
    elements: int


def warn_about_idle_globs(
    model: nn.Module, ordered: list[str], skip: list[str], *, stacklevel: int = 3
) -> None:
    """Warn about each glob that has no effect, which is probably a typo or a wrong order.

    Args:
        model: The model whose modules they name.
        ordered: The keys of a dict of recipes or formats, of which the first match wins.
        skip: The globs of the layers to leave out.
        stacklevel: As for `warnings.warn`.
    """
    names = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if layers.kind_of(module) or any(True for _ in _matmul_weights(module))
    ]
    winners = {first_match([name], ordered) for name in names}
    for pattern in (*(glob for glob in ordered if glob != "*"), *skip):
        if first_match(names, [pattern]) is None:
            warnings.warn(f"{pattern!r} matches the name of no linear layer", stacklevel=stacklevel)
        elif pattern not in winners and pattern not in skip:
            message = f"{pattern!r} has no effect: earlier globs match all its layers. Put it first"
            warnings.warn(message, stacklevel=stacklevel)


def warn_about_left(
    model: nn.Module, choices: Iterable[Choice], skip: list[str], *, packs: bool
) -> None:
    """Warn if more than `MOST_LEFT` of the model's matmul weights is left by default.

    Args:
        model: The model, before the choices are applied.
        choices: What is to become of each of its layers.
        skip: The user's globs, which also excuse modules that are not layers.
        packs: Whether the caller is `quantize_weights`, and not `convert_to_mx`.
    """
    left, total = _left_by_default(model, choices, skip, packs=packs)
    elements = sum(module.elements for module in left)
    if elements <= MOST_LEFT * total:
        return
    by_reason: dict[str, list[Left]] = {}
    for module in left:
        by_reason.setdefault(module.reason, []).append(module)
    groups = sorted(by_reason.values(), key=lambda group: -sum(each.elements for each in group))
    examples = [
        f"{first.name!r}{f' and {len(others)} more' if others else ''} ({first.reason})"
        for first, *others in groups[:_MOST_REASONS]
    ]
    caller, stacklevel = ("quantize_weights", 4) if packs else ("convert_to_mx", 3)
    warnings.warn(
        f"{caller} left {elements / total:.0%} of the model's matmul weights in high precision: "
        f"{', '.join(examples)}. explain(model) lists them; name them in skip= to silence this",
        stacklevel=stacklevel,
    )


def _left_by_default(
    model: nn.Module, choices: Iterable[Choice], skip: list[str], *, packs: bool
) -> tuple[list[Left], int]:
    """The modules that are left unasked, and the number of all the model's matmul weights.

    Neither counts heads and adapters. They are left on purpose, and a small model's head alone
    is a fifth of it.
    """
    by_module = {choice.module: choice for choice in choices}
    heads = output_heads(model)
    counted: set[int] = set()
    left, total = [], 0
    for name, module in model.named_modules():
        weights = [weight for weight in _matmul_weights(module) if id(weight) not in counted]
        if not weights or module in heads or is_adapter(model, name):
            continue
        counted.update(map(id, weights))
        elements = sum(math.prod(weight.shape) for weight in weights)
        total += elements
        if choice := by_module.get(module):
            is_unasked = isinstance(choice.outcome, str) and not choice.is_expected
            was_taken = layers.is_packed(module) if packs else layers.state_of(module) is not None
            if is_unasked and not was_taken:
                left.append(Left(name, str(choice.outcome), elements))
        elif first_match([name], skip) is None:
            left.append(Left(name, why_not_a_layer(model, name, module), elements))
    return left, total


def why_not_a_layer(model: nn.Module, name: str, module: nn.Module) -> str:
    """The reason to give for a module that has weights, but is of no known kind."""
    return ROUTER if is_router(model, name) else f"{type(module).__name__} is not a linear layer"


def _matmul_weights(module: nn.Module) -> Iterator[Tensor]:
    """The module's own weight matrices. For one of no known kind, shapes and names must tell."""
    if isinstance(module, ParametrizationList):
        return
    if layers.kind_of(module):
        # Reading a parametrized weight would compute it.
        holder = getattr(module, "parametrizations", None)
        stored = [*module.parameters(recurse=False), *(holder.parameters() if holder else ())]
        yield from (each for each in stored if not nn.parameter.is_lazy(each) and each.ndim > 1)
        return
    for name, parameter in module.named_parameters(recurse=False):
        if nn.parameter.is_lazy(parameter) or parameter.ndim < 2:
            continue
        # Any two dimensions will do: XLNet's attention has [features, a few heads, head size].
        is_wide = sorted(parameter.shape)[-2] >= NARROWEST_FLOAT8
        if is_wide and not _NOT_MULTIPLIED.search(f"{type(module).__name__}.{name}"):
            yield parameter
