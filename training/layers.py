"""The kinds of layer that can be converted, and how one is converted."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, cast

from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.training import multihead, swap
from mxtensor.training.linear import reuse
from mxtensor.training.linear.state import TrainingState
from mxtensor.training.recipes import Recipe


def linear_forward(self: Any, input: Tensor) -> Tensor:
    """The `forward` of a converted `nn.Linear`."""
    y: Tensor = self._mx_state.linear(input, self.weight, self.bias, self)
    return y


class LayerState(Protocol):
    """What a converted module keeps as `_mx_state`: the object that runs its GEMMs.

    It is neither a buffer nor a submodule, so the module's state dict stays as it was.
    """

    has_run: bool
    is_packed: ClassVar[bool]

    @property
    def label(self) -> str:
        """The recipe or the packing, as `explain` and the module's `repr` show it."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, module: nn.Module, projection: int = 0
    ) -> Tensor:
        """`F.linear`. `projection` tells apart the GEMMs of a module that has several."""

    def grouped(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, module: nn.Module
    ) -> Tensor:
        """`F.linear` on each group of rows, with its own part of an `[E, N, K]` weight."""

    def follow_parameters(self, module: nn.Module) -> None:
        """Catch up with the module's parameters, after they were moved, loaded or copied."""


class PackedLayerState(LayerState, Protocol):
    """The state of a layer whose weights are stored quantized."""

    def before_load(self, module: nn.Module, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Rewrite the entries that `load_state_dict` is about to give to the module."""

    def pack_new_weights(self, module: nn.Module) -> None:
        """Pack any plain weight that the module has been given."""

    def unpack(self, module: nn.Module) -> None:
        """Dequantize the module's weights, in place."""


class FuseOptions(NamedTuple):
    """How a model is to be fused. Pickles name this class.

    Attributes:
        low_memory: As in `convert_to_mx`.
        is_asked_for: Whether `fuse=True` was given, and fusing is not just the default.
    """

    low_memory: bool = False
    is_asked_for: bool = False


class BlockFuser(NamedTuple):
    """What gives some library's modules a fused forward, and takes it away again.

    Each function is offered every module of a model, and ignores those that it doesn't know.
    `obstacles` gives the modules inside a block, each with what keeps it from running fused now, or
    with None.
    """

    fuse: Callable[[nn.Module, FuseOptions], None]
    unfuse: Callable[[nn.Module], None]
    is_fused: Callable[[nn.Module], bool]
    obstacles: Callable[[nn.Module], dict[nn.Module, str | None]] = lambda _: {}


@dataclass(frozen=True)
class LayerKind:
    """How one class of layer is converted.

    Attributes:
        forward: What replaces the class's `forward`, or None if its own will do.
        features: Gives a layer's sizes that blocks must fit along.
        axes: Gives the name of each of a layer's weights, and the axis that the forward sums over.
        projections: How many linear maps the layer has.
        grouped: Whether it is a stack of experts, which runs grouped GEMMs.
        weight: If its forward is just `F.linear`, gives the `[out_features, in_features]` weight.
    """

    forward: Callable[..., Any] | None
    features: Callable[[Any], tuple[int, ...]]
    axes: Callable[[Any], dict[str, int]] = lambda _: {"weight": 1}
    projections: int = 1
    grouped: bool = False
    weight: Callable[[Any], Tensor] | None = None


def linear_features(layer: nn.Linear) -> tuple[int, int]:
    return layer.in_features, layer.out_features


LINEAR = LayerKind(linear_forward, linear_features, weight=lambda layer: layer.weight)

# The packages above this one add their rows to these tables when `mxtensor` is imported.
KINDS: dict[Callable[[type], bool], LayerKind] = {
    lambda cls: cls is nn.Linear: LINEAR,
    lambda cls: cls is nn.MultiheadAttention: LayerKind(
        multihead.forward,
        lambda layer: (layer.embed_dim, layer.kdim, layer.vdim),
        multihead.axes,
        projections=3,
    ),
}
"""The kinds of layer, each under a test for its class. Subclasses are of the same kind."""

BLOCK_FUSERS: list[BlockFuser] = []
"""What `convert_to_mx` offers every module to, unless it is told not to fuse."""

LOSS_FUSERS: list[Callable[[nn.Module, bool], None]] = []
"""What `convert_to_mx` gives the whole model and `fuse_loss`. Each warns before any change."""

UNDO_STEPS: list[Callable[[nn.Module], None]] = []
"""What else `convert_from_mx` does to every module."""


class HoldsState(nn.Module):
    """The base of every converted class: it keeps a `LayerState` in step with the parameters."""

    def extra_repr(self) -> str:
        state = state_of(self)
        parts = [super().extra_repr(), f"recipe={state.label}" if state else ""]
        return ", ".join(filter(None, parts))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._pack_new_weights()
        self._follow_parameters()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if state := packed_state_of(self):
            state.before_load(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._pack_new_weights()
        self._follow_parameters()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # Assigning a parameter to an attribute also comes here.
        super().register_parameter(name, param)
        self._pack_new_weights()

    def _pack_new_weights(self) -> None:
        if state := packed_state_of(self):
            state.pack_new_weights(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if is_packed(self):
            self._follow_parameters()

    def _follow_parameters(self) -> None:
        reuse.forget()
        if state := state_of(self):
            state.follow_parameters(self)


def is_packed(module: nn.Module) -> bool:
    """Whether the module's weights are stored quantized, for serving."""
    state = state_of(module)
    return state is not None and state.is_packed


def axes_of(module: nn.Module) -> dict[str, int]:
    """The name of each of the layer's weights, with the axis that its forward sums over."""
    kind = kind_of(module)
    return kind.axes(module) if kind else {}


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: getattr(module, name) for name in axes_of(module)}


def kind_of(module: nn.Module) -> LayerKind | None:
    """The module's kind of layer, or None if it is not one that can be converted."""
    known = _known_base(type(module))
    return None if known is None else known.kind


class _KnownBase(NamedTuple):
    base: Any
    kind: LayerKind


def _known_base(cls: type) -> _KnownBase | None:
    """The nearest of the class and its bases that `KINDS` has a row for."""
    for base in cls.__mro__:
        for matches, kind in KINDS.items():
            if matches(base):
                return _KnownBase(base, kind)
    return None


def has_own_forward(module: nn.Module) -> bool:
    """Whether a subclass, or a patch on this instance, would be lost or would bypass ours."""
    known = _known_base(type(module))
    expected = (known.base.forward, known.kind.forward) if known else ()
    return type(module).forward not in expected or swap.has_patched_forward(module)


def convert_layer(module: Any, recipe: Recipe | None) -> None:
    """Convert one layer to `recipe`. If it has that recipe already, it keeps its history.

    Without a recipe, the layer gets the converted class but no state. That is how an attention
    module is made to call its `out_proj`.
    """
    kind = kind_of(module)
    if recipe and kind and kind.grouped:
        # An expert's tokens change too much from step to step for a history to predict its scales.
        recipe = replace(recipe, amax_history=0)
    if (state := training_state_of(module)) and state.recipe == recipe:
        return
    device = next(module.parameters()).device
    give_state(module, TrainingState(recipe, kind.projections, device) if kind and recipe else None)


def give_state(module: Any, state: LayerState | None) -> None:
    """Swap in the module's converted class, if it lacks it, and attach `state`."""
    if not isinstance(module, HoldsState):
        swap.swap_class(module, _converted_class(module.__class__))
    vars(module)["_mx_state"] = state
    module._follow_parameters()


def revert_layer(module: nn.Module) -> None:
    """Give a converted layer its own class back, and dequantize its weights if they are packed."""
    if state := packed_state_of(module):
        state.unpack(module)
    if isinstance(module, HoldsState):
        swap.restore_class(module)
        vars(module).pop("_mx_state", None)


@functools.cache
def _converted_class(base: Any) -> type[nn.Module]:
    known: Any = _known_base(base)
    cls: Any = swap.subclass(
        f"MX{base.__name__}", (HoldsState, base), known.kind.forward, new_converted
    )
    cls._mx_kind = known.kind  # For code that runs on every call, where `kind_of` is too slow.
    converted: type[nn.Module] = cls
    return converted


def new_converted(base: Any) -> nn.Module:
    """An empty instance of the converted class of `base`. Pickles call this by name."""
    cls = _converted_class(base)
    return cls.__new__(cls)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")


def state_of(module: nn.Module) -> LayerState | None:
    """The module's state, or None if it is not converted."""
    state: LayerState | None = module.__dict__.get("_mx_state")
    return state


def packed_state_of(module: nn.Module) -> PackedLayerState | None:
    """The module's state if its weights are packed."""
    return cast(PackedLayerState, state_of(module)) if is_packed(module) else None


def training_state_of(module: nn.Module) -> TrainingState | None:
    """The module's state if it has a recipe, rather than packed weights or an audit's probe."""
    state = state_of(module)
    return state if isinstance(state, TrainingState) else None


def unwrapped(name: str) -> str:
    """A module's name without what `torch.compile` and PyTorch's wrappers add to it."""
    return ".".join(part for part in name.split(".") if part not in private_api.WRAPPER_ATTRIBUTES)
