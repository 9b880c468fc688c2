"""Which GEMM a packed layer runs, for a number of tokens."""

from typing import NamedTuple

import torch

from mxtensor.dispatch import selection
from mxtensor.dispatch.backends import weight_only
from mxtensor.dispatch.operands import OperandSpec, rows_for_each
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme
from mxtensor.quant_kernels.formats.table import WHOLE
from mxtensor.quant_kernels.runtime.device import DeviceFacts, device_facts
from mxtensor.quant_kernels.weight_only.cuda import tiles
from mxtensor.training.linear.schemes import schemes_of
from mxtensor.training.recipes import RECIPES, scheme_of

_MOST_ROWS_UNFOLDED = 16
"""With so few rows, reading the weight takes longer than multiplying it in bf16."""

_MXFP8 = schemes_of(RECIPES["mxfp8"], prefer_folding=False).input.unswizzled
_FLOAT8_PER_TOKEN = scheme_of(RECIPES["float8_rowwise"].input)
_FLOAT8_BLOCKS = scheme_of(RECIPES["float8_blockwise"].input)


class Route(NamedTuple):
    """How a packed layer multiplies.

    Attributes:
        backend: The backend's name.
        reason: Why no faster one runs. Empty if none is.
        fp8_scheme: The scheme that the input is cast to, if FP8 tensor cores multiply.
        folds: Whether an MX weight's block scales move into its elements for that.
    """

    backend: str
    reason: str
    fp8_scheme: Scheme | None = None
    folds: bool = False


def input_scheme(weight: Scheme) -> Scheme:
    """The 8-bit scheme that a layer with this weight rounds its inputs to, if it casts them."""
    if not weight.format.is_float8:
        return _MXFP8
    return _FLOAT8_PER_TOKEN if weight.block[1] == WHOLE else _FLOAT8_BLOCKS


def route_for(
    packed: Packed,
    tokens: int,
    device: torch.device,
    dtype: torch.dtype,
    *,
    experts: int | None = None,
    casts_input: bool,
    requested: str,
) -> Route:
    """The route of a call. Raises if a requested backend can't run it.

    Args:
        packed: The weight. Its values are not read.
        tokens: The input's rows.
        device: Where the layer is.
        dtype: The input's.
        experts: How many weights share the tokens, or None for a dense layer.
        casts_input: Whether the layer rounds its input to 8 bits.
        requested: The backend that `use_backend` asks for.
    """
    weight, facts, grouped = packed.scheme, device_facts(device), experts is not None
    rows = rows_for_each(tokens, experts or 1)
    fp8 = _fp8_scheme(weight, facts, dtype, grouped=grouped) if casts_input else None
    folds = fp8 is not None and fp8.format.is_float8 and not weight.format.is_float8
    if fp8 and requested == "cublas":
        return Route("cublas", "forced by use_backend", fp8, folds)
    a = OperandSpec.of(None, grouped=grouped, rows=rows)
    b = OperandSpec.of(weight, grouped=grouped, has_row_tensor_scales=packed.has_row_tensor_scales)
    backend, reason = selection.choose(facts, a, b, dtype, requested)
    # cuBLAS takes a Float8 weight as it is, so it pays sooner than for one that must be cast again.
    if backend.name == "nvrtc" and not weight.format.is_float8:
        can_fold = tiles.has_many_tokens_kernel(facts) and weight.format.name == "mxfp4"
        if can_fold and not grouped and rows > _MOST_ROWS_UNFOLDED:
            return Route(backend.name, reason, fp8, folds)
        return Route(backend.name, reason)
    if fp8 and requested == selection.AUTO and rows > weight_only.MOST_ROWS:
        return Route("cublas", "", fp8, folds)
    return Route(backend.name, reason)


def _fp8_scheme(
    weight: Scheme, facts: DeviceFacts, dtype: torch.dtype, *, grouped: bool
) -> Scheme | None:
    """The scheme in which tensor cores can multiply this weight by 8-bit inputs, if any."""
    if weight.format.is_float8:
        a, b = (OperandSpec.of(each, grouped=grouped) for each in (input_scheme(weight), weight))
        refusal = selection.BACKENDS["cublas"].refuses(facts, a, b, dtype)
        return None if refusal else input_scheme(weight)
    scheme = schemes_of(RECIPES["mxfp8"], prefer_folding=facts.gains_from_folding).input
    spec = OperandSpec.of(scheme, grouped=grouped)
    fits = weight.format.folds_to == "float8_e4m3"
    if not fits or selection.BACKENDS["cublas"].refuses(facts, spec, spec, dtype):
        return None
    return scheme.unswizzled if grouped else scheme
