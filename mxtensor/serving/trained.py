"""How a converted layer has rounded its operands in training, so that packing can do the same."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS, Scheme
from mxtensor.serving.state import Batch, PackedState, Packing
from mxtensor.training import layers
from mxtensor.training.linear.qat import Rounding
from mxtensor.training.recipes import scheme_of


def training_scheme(module: nn.Module, format: str) -> Scheme | None:
    """The cast of the layer's weight in a quantized forward GEMM, if it is to this format."""
    state = layers.training_state_of(module)
    if state is None or "forward" in state.recipe.high_precision:
        return None
    scheme, wanted = scheme_of(state.recipe.weight), PACKED_FORMATS[format]
    # The squares of an MX format can be stored as its row blocks. Float8's blocks must be the same.
    has_other_blocks = wanted.format.is_float8 and scheme.block != wanted.block
    if scheme.format is not wanted.format or has_other_blocks:
        return None
    return scheme.replace(stochastic=False)


def with_trained_scale_mode(module: nn.Module, packing: Packing) -> Packing:
    """The packing, with the scale mode of the layer's recipe if that has the same format."""
    state = layers.training_state_of(module)
    if state and state.recipe.packing and state.recipe.packing.format == packing.format:
        return replace(packing, scale_mode=state.recipe.packing.scale_mode)
    scheme = training_scheme(module, packing.format)
    return replace(packing, scale_mode=scheme.scale_mode) if scheme else packing


def with_input_scale(module: nn.Module, packing: Packing) -> Packing:
    """The packing, with the scale of NVFP4 inputs that the layer has trained or served with."""
    if packing.activations != "nvfp4" or packing.input_scale is not None:
        return packing
    if isinstance(packed := layers.state_of(module), PackedState):
        return replace(packing, input_scale=packed.packing.input_scale)
    state = layers.training_state_of(module)
    scale = state.rounding.input_scale if state and state.rounding else None
    if scale is None or scale.is_meta or scale == 0:
        return packing
    return replace(packing, input_scale=scale.item())


def warn_if_rounded_anew(
    batches: Iterable[Batch], scale_mode: str | None, *, is_calibrated: bool
) -> None:
    """Warn once if layers are to be packed otherwise than `Recipe.qat` has trained them for."""
    for batch in batches:
        for state in filter(None, map(layers.training_state_of, batch.modules)):
            if state.rounding is None:
                continue
            how = _departure(state.rounding, batch, scale_mode)
            if is_calibrated or how:
                warnings.warn(
                    f"Recipe.qat has trained layers for {state.rounding.target.formats}, and "
                    f"packing them {how or 'with calibration'} rounds otherwise; to keep what they "
                    "learned, pack the same layers with the recipe's arguments, and no calibration",
                    stacklevel=3,
                )
                return


def _departure(rounding: Rounding, batch: Batch, scale_mode: str | None) -> str | None:
    """How the batch's packing differs from the one that a layer has trained for, if at all."""
    target, (modules, packing) = rounding.target, batch
    if packing.format != target.format:
        return f"as {packing.format}"
    if packing.activations != target.activations:
        return f"with activations={packing.activations!r}"
    if scale_mode not in (None, target.scale_mode):
        return f"with scale_mode={scale_mode!r}"
    in_training = {id(parameters[name]) for parameters, name in rounding.scale_sharers}
    in_batch = {id(weight) for module in modules for weight in layers.weights_of(module).values()}
    if in_training and in_training != in_batch:
        return "with other layers under their tensor scale"
    return None
