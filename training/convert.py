"""Converting a whole model to train under a recipe, and back.

`choice.py` decides which layers to take, and `layers.py` converts each one. This module checks the
request, applies those decisions, and adjusts the modules around the layers.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from torch import nn

from mxtensor import private_api
from mxtensor.training import layers, swap
from mxtensor.training.choice import FilterFn, checked_globs, choose_layers, first_match
from mxtensor.training.coverage import warn_about_idle_globs, warn_about_left
from mxtensor.training.layers import check_model, state_of
from mxtensor.training.parallel import fsdp_layers
from mxtensor.training.recipes import Recipe, as_recipe
from mxtensor.training.scale_sharing import share_tensor_scales

Model = TypeVar("Model", bound=nn.Module)

# The names of the attributes that conversion leaves on modules.
LEFT_BECAUSE = "_mx_left_because"
"""On a layer left in high precision: the reason, which `explain` prints."""
ASKED_TO_FUSE = "_mx_asked_to_fuse"
"""On a converted layer: `fuse`, if that was True or False, for `explain` and for packing."""
_USED_NESTED_TENSORS = "_mx_used_nested_tensors"
"""On an `nn.TransformerEncoder` whose `use_nested_tensor` must come back on when it is reverted."""

IN_NO_BLOCK = "it is in no block of a transformers model"


def convert_to_mx(
    model: Model,
    recipe: str | Recipe | Mapping[str, str | Recipe] = "mxfp8",
    filter_fn: FilterFn | None = None,
    skip: str | Iterable[str] = (),
    *,
    fuse: bool | None = None,
    low_memory: bool = False,
    fuse_loss: bool = False,
) -> Model:
    """Make the model's linear layers run quantized GEMMs, in place.

    Parameters, names, ties, hooks and state-dict keys stay as they are. Converting again changes
    the recipe of the layers chosen, returns those in `skip` to high precision, and leaves the
    others as they are. `fuse` and `low_memory` apply to the whole model, as the latest call gives
    them. `explain(model)` shows what became of each layer. There is a warning if more than a tenth
    of the matmul weights, heads aside, stays in high precision though you did not ask for that.

    Args:
        model: Any module.
        recipe: A recipe's name, a `Recipe`, or a dict of those by name glob, where the first
            match wins.
        filter_fn: `filter_fn(module, name)` says whether to convert a layer. It replaces the
            default choice, which leaves out the output head, MoE routers, peft adapters and
            layers narrower than a block.
        skip: Name globs of layers to leave in high precision, with or without `filter_fn`.
        fuse: Whether to fuse the norms, activations and rotary embeddings of a transformers
            model's blocks with their layers, and its loss. None fuses wherever only rounding and
            speed can tell. True also fuses under `torch.export`, and warns if no layer is fused.
        low_memory: Whether fused blocks hold the activation's inputs in MXFP8 for backward, which
            adds that format's error to the gradients.
        fuse_loss: Whether a transformers language model that gets labels in training mode computes
            its loss by `linear_cross_entropy`, and returns no logits. It warns if it can't.

    Returns:
        `model` itself.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a recipe's name is unknown, `low_memory` comes with `fuse=False`, or a layer
            to be reverted has changed its class since, as under FSDP.

    Example:
        >>> import torch
        >>> import mxtensor as mx
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 64))
        >>> mx.convert_to_mx(model, "mxfp8", skip="1")
        Sequential(
          (0): MXLinear(in_features=64, out_features=128, bias=True, recipe=mxfp8)
          (1): Linear(in_features=128, out_features=64, bias=True)
        )
        >>> model(torch.randn(8, 64)).sum().backward()
        >>> model[0].weight.grad.dtype
        torch.float32
    """
    check_model(model)
    recipes = recipe if isinstance(recipe, Mapping) else {"*": recipe}
    skip = checked_globs(recipes, filter_fn, skip)
    fuse = None if fuse is None else bool(fuse)
    if low_memory and fuse is False:
        raise ValueError("low_memory is a mode of the fused layers; pass fuse=True with it")
    by_glob = {pattern: as_recipe(value) for pattern, value in recipes.items()}

    # All that can fail or warn comes before the first change.
    choices = list(choose_layers(model, by_glob, filter_fn, skip))
    skipped = {
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if first_match([name], skip) is not None and not layers.is_packed(module)
    }
    _check_revertible(model, lambda module: module in skipped)
    warn_about_idle_globs(model, list(by_glob), skip)
    if not any(isinstance(choice.outcome, Recipe) for choice in choices):
        warnings.warn("convert_to_mx converted no layer; explain(model) says why", stacklevel=2)
    else:
        warn_about_left(model, choices, skip, packs=False)
    for set_loss_fused in layers.LOSS_FUSERS:
        set_loss_fused(model, fuse_loss)

    fsdp_layers.reshard(model)
    for choice in choices:
        if isinstance(choice.outcome, Recipe):
            layers.convert_layer(choice.module, choice.outcome)
        else:
            # The outcome is the reason why this layer was not chosen.
            vars(choice.module)[LEFT_BECAUSE] = choice.outcome
            if choice.module in skipped:
                layers.revert_layer(choice.module)
    share_tensor_scales(model)
    options = layers.FuseOptions(low_memory=low_memory, is_asked_for=bool(fuse))
    for module in model.modules():
        make_parent_call_its_layers(module)
        vars(module).pop(ASKED_TO_FUSE, None)
        if fuse is not None and state_of(module) and swap.is_swapped(module):
            vars(module)[ASKED_TO_FUSE] = fuse
        if fuse is False or module in skipped:
            _unfuse(module)
        else:
            for fuser in layers.BLOCK_FUSERS:
                fuser.fuse(module, options)
    if fuse or low_memory:
        _warn_unless_fused(model)
    return model


def convert_from_mx(model: Model) -> Model:
    """Undo `convert_to_mx` and dequantize any packed weights, in place.

    Args:
        model: Any module. Layers that were never converted stay as they are.

    Returns:
        `model` itself.

    Raises:
        TypeError: If `model` is not an `nn.Module`.
        ValueError: If a converted layer has changed its class since, as under FSDP.

    Example:
        >>> import torch
        >>> import mxtensor as mx
        >>> layer = mx.convert_to_mx(torch.nn.Linear(64, 32))
        >>> mx.convert_from_mx(layer)
        Linear(in_features=64, out_features=32, bias=True)
    """
    check_model(model)
    _check_revertible(model, lambda _: True)
    fsdp_layers.reshard(model)
    for module in model.modules():
        _unfuse(module)
        layers.revert_layer(module)
        for undo in layers.UNDO_STEPS:
            undo(module)
        vars(module).pop(ASKED_TO_FUSE, None)
        vars(module).pop(LEFT_BECAUSE, None)
        if vars(module).pop(_USED_NESTED_TENSORS, False):
            vars(module)["use_nested_tensor"] = True
        for key, hook in list(private_api.forward_pre_hooks(module).items()):
            if hook is stay_off_fast_path:
                del private_api.forward_pre_hooks(module)[key]
    return model


def fuse_by_default(model: nn.Module) -> None:
    """Fuse what is not fused yet, unless `convert_to_mx` was told not to."""
    if any(vars(module).get(ASKED_TO_FUSE) is False for module in model.modules()):
        return
    for module in model.modules():
        for fuser in layers.BLOCK_FUSERS:
            if not fuser.is_fused(module):
                fuser.fuse(module, layers.FuseOptions())


def fusion_obstacles(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each module inside a block: what keeps it from running fused now, or None."""
    found: dict[nn.Module, str | None] = {}
    for module in model.modules():
        for fuser in layers.BLOCK_FUSERS:
            # A block comes before those inside it, which have the last word unless it fuses.
            for inner, obstacle in fuser.obstacles(module).items():
                if found.get(inner, "") is not None:
                    found[inner] = obstacle
    return found


def _warn_unless_fused(model: nn.Module) -> None:
    obstacles = fusion_obstacles(model)
    reasons = [obstacles.get(module, IN_NO_BLOCK) for module in model.modules() if state_of(module)]
    if reasons and None not in reasons:
        listed = "; ".join(list(dict.fromkeys(map(str, reasons)))[:3])
        warnings.warn(f"convert_to_mx fused no layer: {listed}", stacklevel=3)


def _unfuse(module: nn.Module) -> None:
    for fuser in layers.BLOCK_FUSERS:
        fuser.unfuse(module)


def _check_revertible(model: nn.Module, to_revert: Callable[[nn.Module], bool]) -> None:
    """Raise if a converted layer that `to_revert` picks can no longer get its own class back."""
    for name, module in model.named_modules():
        if layers.is_packed(module) and to_revert(module) and private_api.FSDP_MARK in vars(module):
            raise ValueError(
                f"layer {name!r} is packed and sharded, so it can't be unpacked; load the whole "
                "state dict, or the adapters, into a model that is not sharded"
            )
        if (
            isinstance(module, layers.HoldsState)
            and to_revert(module)
            and swap.is_rewrapped(module)
        ):
            raise ValueError(
                f"layer {name!r} became a {type(module).__name__} after it was converted; "
                "undo that first, or load its state dict into a plain model"
            )


def stay_off_fast_path(module: nn.Module, args: object) -> None:
    """The forward pre-hook of `keep_off_fast_path`. It does nothing, and pickles name it."""


def keep_off_fast_path(module: nn.Module) -> None:
    """Stop an `nn.TransformerEncoderLayer` from handing its weights to one fused kernel.

    That fast path would bypass the converted layers. PyTorch avoids it if the module has any hook.
    """
    if stay_off_fast_path not in private_api.forward_pre_hooks(module).values():
        module.register_forward_pre_hook(stay_off_fast_path)


def make_parent_call_its_layers(module: nn.Module) -> None:
    """Make one of PyTorch's transformer modules call the converted layers inside it.

    Left alone, these modules read their children's weights and multiply in high precision.
    """
    parents = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
    if not isinstance(module, parents) or not any(map(state_of, module.modules())):
        return
    if isinstance(module, nn.TransformerEncoderLayer):
        keep_off_fast_path(module)
    elif isinstance(module, nn.TransformerEncoder):
        if getattr(module, "use_nested_tensor", False):
            vars(module).update({"use_nested_tensor": False, _USED_NESTED_TENSORS: True})
    elif state_of(module) is None:
        # Only its `out_proj` is converted. Our forward calls that, and quantizes nothing itself.
        layers.convert_layer(module, recipe=None)
