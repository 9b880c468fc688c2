"""The inputs that a model is calibrated on: checking them, and telling tokens from padding."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mxtensor.serving.libraries import library_of
from mxtensor.training import layers

GENERATED = "generated"

Calibration = str | Iterable[Tensor | Mapping[str, object]]
"""What users give: batches of a model's inputs, or `GENERATED`."""

_ENOUGH_TOKENS = 16_384
_TOKENS_PER_FEATURE = 8


class Sample(NamedTuple):
    """The arguments of one call of a model or a block."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


def checked_samples(calibration: Calibration) -> list[Sample]:
    """A user's batches, each as the arguments of the model. An iterator is read once."""
    if isinstance(calibration, str | PathLike):
        raise ValueError(
            f"calibration must be {GENERATED!r} or batches of the model's inputs, got "
            f"{str(calibration)[:40]!r}; tokenize a text first"
        )
    batches = [calibration] if isinstance(calibration, Tensor | Mapping) else calibration
    if not isinstance(batches, Iterable):
        raise TypeError(f"calibration must be an iterable of batches, got {type(batches).__name__}")
    samples = [_checked_sample(batch, number) for number, batch in enumerate(batches)]
    if not samples:
        raise ValueError("calibration has no batches; an iterator may have been used up")
    return samples


def _checked_sample(batch: object, number: int) -> Sample:
    where = f"calibration batch {number}"
    if isinstance(batch, Tensor):
        sample, values = Sample((batch,), {}), {where: batch}
    elif isinstance(batch, Mapping):
        sample = Sample((), dict(batch))
        values = {f"{key!r} of {where}": value for key, value in batch.items()}
    else:
        raise TypeError(
            f"{where} is a {type(batch).__name__}; it must be a tensor, or a dict of the model's "
            f"keyword arguments{_advice_for(batch)}"
        )
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    if not tensors:
        raise ValueError(f"{where} holds no tensor; give a tokenizer return_tensors='pt'")
    for name, tensor in tensors.items():
        if not tensor.numel():
            raise ValueError(f"{name} is empty: its shape is {tuple(tensor.shape)}")
        # A mask that is added to attention's scores hides a token with minus infinity.
        is_bad = tensor.isnan() if "mask" in name else ~tensor.isfinite()
        if is_bad.any():
            raise ValueError(f"{name} holds NaN or infinity")
    return sample


def _advice_for(batch: object) -> str:
    """The end of the error for a batch of the wrong type."""
    first = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if isinstance(first, str):
        return ", so tokenize the text first, with return_tensors='pt'"
    if isinstance(first, Tensor | Mapping):
        return ", so take the inputs out of any pair of inputs and labels"
    return ", so convert it with torch.as_tensor"


@contextlib.contextmanager
def naming_batch(number: int, sample: Sample) -> Iterator[None]:
    """A context in which a model's own error also says which batch it was given."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        arguments = sample.kwargs or {"a tensor": sample.args[0]}
        shapes = ", ".join(
            f"{name} {tuple(value.shape)}"
            for name, value in arguments.items()
            if isinstance(value, Tensor)
        )
        raise ValueError(
            f"the model fails on calibration batch {number}, which holds {shapes}; it must be "
            f"what the model takes, with its batch dimension. {type(error).__name__}: {error}"
        ) from error


def enough_tokens(modules: Iterable[nn.Module]) -> int:
    """How many tokens to calibrate these layers on: the more, the wider their inputs are."""
    widths = (
        getattr(module, name).shape[axis]
        for module in modules
        for name, axis in layers.axes_of(module).items()
    )
    return max(_ENOUGH_TOKENS, _TOKENS_PER_FEATURE * max(widths, default=0))


def generated_samples(model: nn.Module, tokens: int) -> list[Sample]:
    """Text that a language model samples itself."""
    for module in model.modules():
        if library := library_of(module):
            if batches := library.sample_text(module, tokens):
                return checked_samples(batches)
            break
    raise ValueError(
        f"calibration={GENERATED!r} needs a causal language model of transformers, with its head, "
        f"not a {type(model).__name__}; pass batches of the model's inputs"
    )


def token_masks(sample: Sample, *, sequence_first: bool) -> list[Tensor]:
    """The padding masks among a model's arguments, each True at the real tokens.

    transformers' masks are nonzero at the tokens, and those of `nn.Transformer` at the padding.
    """
    masks = []
    for name, value in sample.kwargs.items():
        if isinstance(value, Tensor) and value.ndim == 2:
            if name.endswith("attention_mask"):
                masks.append(value != 0)
            elif name.endswith("key_padding_mask"):
                masks.append((value == 0).t() if sequence_first else value == 0)
    return [mask for mask in masks if not mask.all()]


def real_rows(x: Tensor, masks: list[Tensor]) -> Tensor | None:
    """Which rows of a layer's input are real tokens, or None if no mask has the input's shape.

    Where an encoder's mask and a decoder's both fit, a row must be real in both.
    """
    fitting = [mask for mask in masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
    return (
        torch.stack([mask.flatten() for mask in fitting]).all(0).to(x.device) if fitting else None
    )
