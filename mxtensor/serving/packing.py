"""`quantize_weights`: packing the weights of a model's layers, a batch at a time."""

import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from mxtensor.quant_kernels.cast.frozen_weight import largest_magnitude
from mxtensor.quant_kernels.formats.table import PER_TENSOR
from mxtensor.serving import embedding, state_dicts, trained
from mxtensor.serving.calibration.run import calibrate
from mxtensor.serving.calibration.samples import Calibration
from mxtensor.serving.libraries import library_of
from mxtensor.serving.selection import choose_batches, revert_left_parts
from mxtensor.serving.state import Batch, PackedState, Packing, frozen_weights
from mxtensor.serving.weight_shard import placeholder_of
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers
from mxtensor.training.choice import (
    FilterFn,
)
from mxtensor.training.convert import (
    LEFT_BECAUSE,
    Model,
    fuse_by_default,
    make_parent_call_its_layers,
)


def quantize_weights(
    model: Model,
    format: str | torch.dtype | Mapping[str, str | torch.dtype],
    activations: str | None = None,
    *,
    scale_mode: str | None = None,
    filter_fn: FilterFn | None = None,
    skip: str | Iterable[str] = (),
    calibration: Calibration | None = None,
    bits: float | None = None,
    device: torch.device | str | None = None,
) -> Model:
    """Replace a model's weights by frozen, packed `MXTensor`s or `Float8Tensor`s, in place.

    Layers are chosen as by `convert_to_mx`, but a transformers model's classifier, projector and
    vision or audio tower are left too. A weight that is already packed in `format` is kept.
    Gradients still pass through a packed layer to its input, so adapters can train on top of it.

    Args:
        model: Any module. It may be converted for training, or packed already.
        format: An MX format, such as "mxfp8", "mxfp4" or "nvfp4"; or "float8_tensorwise",
            "float8_rowwise" or "float8_blockwise", for E4M3 with a scale per tensor, row or 128x128
            block. Or a dict of formats by glob, where the first match wins and a layer without one
            is left as it is.
        activations: "mxfp8", "mxfp4" or "nvfp4" to quantize the layers' inputs too. With Float8
            weights it is "float8", which scales each token, or each 1x128 beside 128x128 blocks.
        scale_mode: One of the format's own, or "search", which gives each block the nearby scale
            with the lowest error. By default, 4-bit formats search, Float8 is "exact" and the
            others use "rceil", and a layer that was converted to train in `format` keeps the scales
            of its recipe. Float8 has no search.
        filter_fn: Called with a layer and its name; says whether to pack it. If it takes a head
            that is tied to an embedding, both hold the one packed weight.
        skip: Globs for the names of layers to leave as they are.
        calibration: Batches of the model's inputs, each a tensor or a dict of keyword arguments; or
            "generated", for a causal language model to sample its own. The weights are then rounded
            so as to change the outputs on these least. Nothing but the packed weights changes.
            It takes only MX formats.
        bits: With `calibration`, the most that the packed weights may take on average, scales
            included. The layers that `format` damages most get MXFP8, as far as that allows.
        device: With `calibration`, where to run one block at a time. By default, where it is.

    Returns:
        The same model. There is a warning if no layer was packed, or if more than a tenth of the
        matmul weights was left by default, and `explain` says why.

    Raises:
        TypeError: If `model` is not a module, or a batch is not a tensor or a dict.
        ValueError: If `format`, `activations` or `scale_mode` is unknown, a batch is empty or not
            finite, or `bits` is too few. If calibration fails, the model is unchanged.

    Example:
        >>> import torch, mxtensor as mx
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> model = mx.quantize_weights(model, "nvfp4")
        >>> model[0].weight.format, model[0].weight.requires_grad
        ('nvfp4', False)
        >>> model(torch.randn(4, 64)).shape
        torch.Size([4, 32])
    """
    formats = format if isinstance(format, Mapping) else {"*": format}
    packings = {
        glob: Packing(format=wanted, scale_mode=scale_mode, activations=activations)  # type: ignore[arg-type]
        for glob, wanted in formats.items()
    }
    if calibration is not None and scale_mode is not None:
        raise ValueError("calibration chooses the scales itself; leave out scale_mode")
    if calibration is None and (bits is not None or device is not None):
        raise ValueError("bits and device are settings of calibration; pass calibration= too")
    batches = choose_batches(model, packings, filter_fn, skip)
    trained.warn_if_rounded_anew(batches, scale_mode, is_calibrated=calibration is not None)
    if calibration is None:
        pack_layers(model, batches, as_trained=scale_mode is None)
    else:
        place = None if device is None else torch.device(device)
        pack_calibrated(model, batches, calibration, bits, place)
    return model


def pack_layers(
    model: nn.Module,
    batches: Iterable[Batch],
    ready: Mapping[int, nn.Parameter] | None = None,
    *,
    as_trained: bool = False,
) -> None:
    """Pack the batches, to nearest unless `ready` has the results, by the weights' `id`."""
    for modules, packing in batches:
        pack_batch(modules, packing, ready, as_trained=as_trained)
    revert_left_parts(model)
    finish(model)


def pack_calibrated(
    model: nn.Module,
    batches: list[Batch],
    calibration: Calibration,
    bits: float | None,
    device: torch.device | None,
) -> None:
    """Calibrate all the batches' weights on the side, and only then give them to the model."""
    for _, packing in batches:
        if packing.scheme.format.is_float8:
            raise ValueError(
                f"calibration takes only MX formats, not {packing.format}; pack the Float8 layers "
                "in a call of their own, without calibration="
            )
    batches, ready = calibrate(model, batches, calibration, bits, device)
    try:
        pack_layers(model, batches, ready)
    except KeyboardInterrupt:
        pack_layers(model, batches, ready)
        warnings.warn("calibration was all but done, so the model is fully packed", stacklevel=3)
        raise


def finish(model: nn.Module) -> None:
    """The last step of packing or loading: make the model call, fuse, save and load its layers."""
    for module in model.modules():
        make_parent_call_its_layers(module)
    if any(map(layers.is_packed, model.modules())):
        fuse_by_default(model)
        state_dicts.join_on_load(model)
        for module in model.modules():
            if library := library_of(module):
                library.attach_quantizer(module)
                state_dicts.join_on_load(module)


def pack_batch(
    batch: list[nn.Module],
    packing: Packing,
    ready: Mapping[int, nn.Parameter] | None = None,
    *,
    as_trained: bool = False,
) -> None:
    """Pack a batch's weights under one amax. Each plain weight is dropped as soon as it can be.

    With `as_trained`, a layer whose recipe has the packing's format is rounded as by that recipe.
    """
    amax = None
    if ready is None and len(batch) > 1 and packing.scheme.outer_block == PER_TENSOR:
        weights = (weight for module in batch for weight in layers.weights_of(module).values())
        maxima = [largest_magnitude(weight).cpu() for weight in weights if not weight.is_meta]
        amax = torch.stack(maxima).max() if maxima else None
    frozen = {module: frozen_weights(module) for module in batch}
    for module in filter(layers.kind_of, batch):
        own, scheme = trained.with_input_scale(module, packing), None
        if as_trained:
            own = trained.with_trained_scale_mode(module, own)
            scheme = trained.training_scheme(module, packing.format)
        # A quantized GEMM gives each weight a tensor scale of its own.
        own_amax = None if scheme else amax
        for name, axis in layers.axes_of(module).items():
            weight = getattr(module, name)
            if not packing.holds(weight, axis):
                packed = ready[id(weight)] if ready else own.pack(weight, axis, own_amax, scheme)
                _replace_weight(batch, weight, packed)
        adopt(module, own, frozen[module])


def _replace_weight(batch: list[nn.Module], old: Tensor, new: nn.Parameter) -> None:
    """Give `new` to every module that holds `old`, so that tied weights stay tied."""
    for module in batch:
        for name in embedding.packable_axes(module):
            if getattr(module, name) is old:
                setattr(module, name, new)


def adopt(module: nn.Module, packing: Packing, frozen: Iterable[str]) -> None:
    """Make a module multiply its packed weights. Those named in `frozen` stay so if unpacked."""
    layers.give_state(module, PackedState(packing, frozen))
    vars(module).pop(LEFT_BECAUSE, None)


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    """The bytes that tensors take, counting a quantized one as its codes and scales."""
    return sum(
        part.nbytes
        for tensor in map(placeholder_of, tensors)
        for part in (tensor._packed.tensors() if isinstance(tensor, QuantizedTensor) else [tensor])
    )
