"""Which layers share an NVFP4 tensor scale once they are packed, and so while they train for it.

Serving engines join layers that read the same input into one GEMM, which has one format and one
tensor scale. Such layers are called siblings here.
"""

from collections.abc import Hashable, Iterator, Mapping

from torch import nn

from mxtensor import private_api
from mxtensor.training import layers
from mxtensor.training.shared_inputs import called_on_its_input, called_on_one_input

JOINED_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
"""Names that engines join. They are siblings even if their parent's source does not show it."""


def siblings_in(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Lists of the model's layers that an engine may join. A layer may be in several."""
    for parent in model.modules():
        children = _children_of(parent)
        if len(children) < 2 or not any(map(_is_linear, children.values())):
            continue
        cls: type = type(parent)
        for names in *JOINED_NAMES, *called_on_one_input(cls, frozenset(children)):
            called = [child for name, child in children.items() if name in names]
            # Without a layer among them they are whole branches, as attention beside an MLP is.
            if any(map(_is_linear, called)):
                found = [layer for child in called for layer in _first_layers(child)]
                if len(found) > 1:
                    yield found


def _children_of(parent: nn.Module) -> dict[str, nn.Module]:
    children = private_api.children_of(parent).items()
    # A layer with an adapter is called through peft's wrapper.
    inner = {name: getattr(child, "base_layer", child) for name, child in children}
    return {name: child for name, child in inner.items() if isinstance(child, nn.Module)}


def _first_layers(module: nn.Module) -> list[nn.Module]:
    """The linear layers that get a module's input: itself, or those that it hands the input to."""
    if _is_linear(module):
        return [module]
    linear = {name: child for name, child in _children_of(module).items() if _is_linear(child)}
    cls: type = type(module)
    return [layer for name, layer in linear.items() if name in called_on_its_input(cls)]


def _is_linear(module: nn.Module) -> bool:
    kind = layers.kind_of(module)
    return kind is not None and kind.weight is not None


def batches_of(model: nn.Module, formats: Mapping[nn.Module, str]) -> list[list[nn.Module]]:
    """Some of the model's layers in batches, given each one's format.

    Those that share a weight are in one batch, and so are siblings of one format.
    """
    links: dict[Hashable, list[nn.Module]] = {}
    for module in formats:
        for weight in layers.weights_of(module).values():
            links.setdefault(id(weight), []).append(module)
    for number, siblings in enumerate(siblings_in(model)):
        for module in filter(formats.__contains__, siblings):
            links.setdefault((number, formats[module]), []).append(module)
    batch_of = {module: {module} for module in formats}
    for linked in links.values():
        merged = set().union(*(batch_of[module] for module in linked))
        batch_of |= dict.fromkeys(merged, merged)
    in_order: dict[int, list[nn.Module]] = {}
    for module, batch in batch_of.items():
        in_order.setdefault(id(batch), []).append(module)
    return list(in_order.values())


def share_tensor_scales(model: nn.Module) -> None:
    """Tell each layer that trains for NVFP4 weights which weights its tensor scale must cover."""
    roundings = {}
    for module in model.modules():
        state = layers.training_state_of(module)
        if state and state.rounding and state.rounding.scheme.outer_block is not None:
            roundings[module] = state.rounding
    if not roundings:
        return
    formats = {module: rounding.target.format for module, rounding in roundings.items()}
    for batch in batches_of(model, formats):
        slots = [
            (private_api.own_parameters(module), name)
            for module in batch
            for name in layers.axes_of(module)
        ]
        # The weights of a lone layer, such as experts' two, each have a scale of their own. A lone
        # weight is listed all the same, since a call may be given only a part of it.
        is_shared = len(batch) > 1 or len(slots) == 1
        for module in batch:
            roundings[module].scale_sharers = list(slots) if is_shared else []
