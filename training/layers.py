"""The kinds of layer that can be converted, and the class swap that converts one.

A module keeps its identity, parameters and hooks. Only its class changes, to a generated subclass
with another `forward`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from mxtensor.training import multihead
from mxtensor.training.recipes import Recipe, name_of
from mxtensor.training.state import LayerState, state_of


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    y: Tensor = self._mx_state.linear(input, self.weight, self.bias, self.training)
    return y


def _conv1d_forward(self: Any, x: Tensor) -> Tensor:
    y: Tensor = self._mx_state.linear(x, self.weight.t(), self.bias, self.training)
    return y


@dataclass(frozen=True)
class LayerKind:
    """`features` gives the sizes that blocks must fit along."""

    forward: Callable[..., Any]
    features: Callable[[Any], tuple[int, ...]]
    projections: int = 1


# By qualified name, so that transformers need not be imported.
_KINDS = {
    "torch.nn.modules.linear.Linear": LayerKind(
        _linear_forward, lambda layer: (layer.in_features, layer.out_features)
    ),
    "transformers.pytorch_utils.Conv1D": LayerKind(
        _conv1d_forward, lambda layer: (layer.nx, layer.nf)
    ),
    "torch.nn.modules.activation.MultiheadAttention": LayerKind(
        multihead.forward, lambda layer: (layer.embed_dim, layer.kdim, layer.vdim), projections=3
    ),
}
_CLASSES: dict[type, type[nn.Module]] = {}
# accelerate's hooks call the first, and leave the second behind when they are removed.
_BOUND_FORWARDS = ("_old_forward", "forward")


def kind_of(module: nn.Module) -> LayerKind | None:
    found = _kind_of_class(type(module))
    return found and found[1]


def _kind_of_class(cls: type) -> tuple[Any, LayerKind] | None:
    names = ((base, f"{base.__module__}.{base.__qualname__}") for base in cls.__mro__)
    return next(((base, _KINDS[name]) for base, name in names if name in _KINDS), None)


def has_own_forward(module: nn.Module) -> bool:
    """Whether a subclass, or a patch on this instance, would be lost or would bypass ours."""
    found = _kind_of_class(type(module))
    known = (found[0].forward, found[1].forward) if found else ()
    patch = next((vars(module)[name] for name in _BOUND_FORWARDS if name in vars(module)), None)
    return type(module).forward not in known or (patch is not None and not _is_bound(module, patch))


def _is_bound(module: nn.Module, method: object) -> bool:
    return method == MethodType(type(module).forward, module)


def _swap_class(module: nn.Module, cls: type[nn.Module]) -> None:
    held = [name for name in _BOUND_FORWARDS if _is_bound(module, vars(module).get(name))]
    module.__class__ = cls
    vars(module).update(dict.fromkeys(held, MethodType(cls.forward, module)))


def convert_layer(module: nn.Module, recipe: Recipe | None) -> None:
    """Without a recipe, an attention module only starts calling its `out_proj`."""
    if not hasattr(module, "_mx_base"):
        _swap_class(module, _converted_class(type(module)))
    if (state := state_of(module)) and state.recipe == recipe:
        return
    kind = kind_of(module)
    device = next(module.parameters()).device
    vars(module)["_mx_state"] = kind and recipe and LayerState(recipe, kind.projections, device)


def is_rewrapped(module: nn.Module) -> bool:
    """Whether something, such as FSDP, has subclassed a converted layer's class since."""
    return hasattr(module, "_mx_base") and "_mx_base" not in vars(type(module))


def revert_layer(module: nn.Module) -> None:
    if hasattr(module, "_mx_base"):
        _swap_class(module, vars(type(module))["_mx_base"])
        del vars(module)["_mx_state"]


def _converted_class(base: Any) -> type[nn.Module]:
    if base not in _CLASSES:
        _CLASSES[base] = _subclass(base)
    return _CLASSES[base]


def _subclass(base: Any) -> type[nn.Module]:
    def extra_repr(self: nn.Module) -> str:
        state = state_of(self)
        parts = [base.extra_repr(self), f"recipe={name_of(state.recipe)}" if state else ""]
        return ", ".join(filter(None, parts))

    def moving_history_too(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = method(self, *args, **kwargs)
            if state := state_of(self):
                state.follow(next(self.parameters()).device)
            return result

        return call

    def reduce(self: nn.Module, protocol: Any) -> Any:
        return new_converted, (base,), self.__getstate__()

    found = _kind_of_class(base)
    members = {
        "_mx_base": base,
        "forward": found and found[1].forward,
        "extra_repr": extra_repr,
        "_apply": moving_history_too(base._apply),
        "_load_from_state_dict": moving_history_too(base._load_from_state_dict),
        "__reduce_ex__": reduce,
    }
    return type(f"MX{base.__name__}", (base,), members)


def new_converted(base: type[nn.Module]) -> nn.Module:
    """Pickles of converted models call this by name."""
    cls = _converted_class(base)
    return cls.__new__(cls)
