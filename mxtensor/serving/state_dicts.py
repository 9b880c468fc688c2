"""Lets `load_state_dict` take a packed checkpoint's tensors, as transformers' `Trainer` gives them.

A file holds each packed weight as its codes and its scales. Left alone, PyTorch would skip those
as unknown keys, or copy MXFP8's codes as if they were the weight.
"""

import itertools
from collections.abc import Mapping, MutableMapping

from torch import Tensor, nn

from mxtensor.quant_kernels.formats.scheme import packed_name
from mxtensor.serving import assembly, embedding, layout
from mxtensor.serving.layout import PLAIN
from mxtensor.serving.libraries import library_of
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers

_HOOK = "_mx_joins_parts"
_SUFFIXES = layout.suffixes_of(layout.WITHOUT_CONFIG)
_ENDINGS = tuple(_SUFFIXES - {""})


def join_on_load(model: nn.Module) -> None:
    """Give a model a hook that joins parts. Each packed layer also does that for itself.

    Only the model can undo its family's renaming, and cover its layers that are not packed.
    """
    if _HOOK not in vars(model) and not layers.is_packed(model):
        vars(model)[_HOOK] = model.register_load_state_dict_pre_hook(join_parts)


def _remove_hook(module: nn.Module) -> None:
    if handle := vars(module).pop(_HOOK, None):
        handle.remove()


layers.UNDO_STEPS.append(_remove_hook)


# Pickles of packed models name this function.
def join_parts(
    model: nn.Module, state_dict: MutableMapping[str, Tensor], prefix: str = "", *_: object
) -> None:
    """Replace the stored parts of the model's weights in `state_dict` by packed weights.

    Raises:
        RuntimeError: If a weight's parts are incomplete, or don't fit it.
    """
    given = {
        key.removeprefix(prefix): value
        for key, value in state_dict.items()
        if key.startswith(prefix) and isinstance(value, Tensor)
    }
    if not any(value.itemsize == 1 or key.endswith(_ENDINGS) for key, value in given.items()):
        return
    try:
        joined = _joined(model, given)
    except ValueError as error:
        place = f" into {prefix.removesuffix('.')!r}" if prefix else ""
        raise RuntimeError(
            f"can't load this state dict{place}: {error}. A packed weight's codes and scales must "
            "come in one call; mxtensor.load reads all the shards of a folder"
        ) from error
    for key in given.keys() - joined.keys():
        del state_dict[prefix + key]
    state_dict.update({prefix + key: value for key, value in joined.items()})


def _joined(model: nn.Module, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`given`, with one tensor for each of the model's weights that it holds in parts."""
    own = dict(
        itertools.chain(
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
    )
    axes = {
        f"{path}.{name}" if path else name: axis
        for path, module in model.named_modules(remove_duplicate=False)
        for name, axis in embedding.packable_axes(module).items()
    }
    by_part = assembly.by_part(given, own)
    library = library_of(model)
    # Names that are all the model's own were not renamed when they were stored.
    is_renamed = any(name not in own for name in itertools.chain(*by_part.values()))
    if library and is_renamed and by_part.keys() != {PLAIN}:
        by_part = {part: library.from_original_names(model, t) for part, t in by_part.items()}

    joined = {}
    for name, parts in assembly.by_name(by_part).items():
        if name in axes and name in own and parts.keys() != {PLAIN}:
            joined[name] = _weight_for(own[name], assembly.join(name, parts, own[name], axes[name]))
        else:
            joined |= dict(layout.as_stored(name, part, rows) for part, rows in parts.items())
    for name, suffix in itertools.product(axes.keys() & own.keys(), _SUFFIXES):
        key = name + suffix
        if key in joined and (key not in own or assembly.is_codes(joined[key], own[key])):
            raise ValueError(f"it has {key!r} without that weight's other parts")
    return joined


def _weight_for(present: Tensor, packed: QuantizedTensor) -> Tensor:
    """`packed`, or its values if the layer's weight is plain, as it must stay under `assign`."""
    return packed if isinstance(present, QuantizedTensor) else packed.dequantize()


def make_room_for_scales(weight: Tensor, incoming: Tensor | None) -> None:
    """Let a weight take the bytes of one in its format whose rows share fewer scales.

    NVFP4 may have a tensor scale for each row, and Float8's squares may begin at other rows.
    The weight's own values don't change.
    """
    if not (isinstance(weight, QuantizedTensor) and isinstance(incoming, QuantizedTensor)):
        return
    own, new = weight._packed, incoming._packed
    if packed_name(own.scheme) != packed_name(new.scheme):
        return
    if new.has_row_tensor_scales and not own.has_row_tensor_scales:
        roomy = own.with_row_tensor_scales()
    elif new.scheme.block[0] < own.scheme.block[0]:
        roomy = own._replace(scheme=own.scheme.replace(block=new.scheme.block))
    else:
        return
    twin = wrap(roomy, weight.shape, weight._order, weight.dtype)
    twin._writes.scale_mode = weight._writes.scale_mode
    weight.data = twin
