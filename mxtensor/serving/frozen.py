"""The frozen linear layer: a packed weight, through which gradients pass to the input and bias.

It holds nothing for backward but the packed weight, which backward dequantizes again. Gradients
pass straight through any cast of the input.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.dispatch.grouped_matmul import grouped_matmul
from mxtensor.dispatch.matmul import matmul
from mxtensor.dispatch.operands import Operand
from mxtensor.dispatch.tensor_ops.views import stored_as
from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.cast.frozen_inputs import InputRounding
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import parse_scheme
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.serving.product import packed_product
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training.linear import stages
from mxtensor.training.linear.checks import check_features
from mxtensor.training.linear.gemms import Gemms
from mxtensor.training.linear.node import Forward, gradient_needs, run_node
from mxtensor.training.linear.rows import detached_matrix, with_rows_of
from mxtensor.training.linear.state import UNQUANTIZED
from mxtensor.training.recipes import FLOAT8_INPUTS

EIGHT_BIT_INPUTS = ("mxfp8", FLOAT8_INPUTS)
"""The activations that the product casts to itself, since FP8 tensor cores may multiply them."""


class FrozenWeight(NamedTuple):
    """A packed weight as `FrozenGemms` take it. With `groups`, it is a stack of experts."""

    packed: Packed
    dtype: torch.dtype
    casts_input: bool
    input_rounding: InputRounding | None
    groups: Groups | None

    @property
    def device(self) -> torch.device:
        return self.packed.codes.device


class FrozenGemms(Gemms):
    """The GEMMs of a layer whose weight is packed already, and whose other operands are plain."""

    def forward(self, x: Any, weight: FrozenWeight, bias: Tensor | None) -> tuple[Tensor, None]:
        x = x.to(self.call.dtype)
        y = packed_product(
            x if weight.input_rounding is None else weight.input_rounding.apply(x),
            weight.packed,
            bias,
            weight.groups,
            casts_input=weight.casts_input,
            backend=self.call.backend,
        )
        return y, None

    def dgrad(
        self, grad: Any, weight: FrozenWeight, dtype: torch.dtype, maxima: Tensor | None
    ) -> tuple[Tensor, None]:
        packed, groups = weight.packed, weight.groups
        if groups is None:
            b = Operand(packed, transposed=True)
            x_grad = matmul(Operand(grad), b, grad.dtype, backend="emulated", role="dgrad")
        else:
            stack = operators.dequantize(packed, grad.dtype).unflatten(0, (groups.number, -1))
            x_grad = grouped_matmul(
                grad, stack.mT, groups, grad.dtype, backend="emulated", role="dgrad"
            )
        return x_grad.to(dtype), None


class FrozenForm(NamedTuple):
    """A packed weight without its tensors, and so a part of a plan's key.

    Attributes:
        scheme: The key of its scheme.
        shape: `[N, K]`, or `[groups, N, K]`.
        dtype: The dtype that it stands for.
        casts_input: Whether the layer rounds its input to 8 bits, which the product does.
        input_rounding: How it rounds a 4-bit input, which the product takes as plain values.
    """

    scheme: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    casts_input: bool
    input_rounding: InputRounding | None

    def start(
        self,
        parts: Sequence[Tensor],
        bias: Tensor | None,
        dtype: torch.dtype,
        *,
        needs_dgrad: bool,
        groups: Groups | None = None,
        device: torch.device | None = None,
    ) -> stages.Layer:
        """Start a call of the layer whose weight has these tensors, on an input of this dtype."""
        codes, scales, *rest = parts
        scheme = parse_scheme(self.scheme)
        packed = Packed(codes, scales, rest[0] if rest else None, scheme, self.shape[-1])
        weight: Any = FrozenWeight(
            packed, self.dtype, self.casts_input, self.input_rounding, groups
        )
        call = UNQUANTIZED.call(dtype, device or codes.device, weight, (needs_dgrad, False))
        return stages.Layer(FrozenGemms(call, None, None), weight, bias)


def form_and_parts(
    weight: QuantizedTensor, activations: str | None, input_scale: float | None
) -> tuple[FrozenForm, list[Tensor]]:
    """A weight whose blocks lie along its last dimension, as its form and its plain tensors."""
    casts_input = activations in EIGHT_BIT_INPUTS
    rounding = InputRounding(activations, input_scale) if activations and not casts_input else None
    # Otherwise each read of an attribute would be a call of Python code.
    with private_api.disable_subclass_torch_function():
        if weight.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "a packed weight is frozen; set its requires_grad to False and train adapters, "
                "leave the layer out with skip=, or unpack the model with convert_from_mx"
            )
        form = FrozenForm(weight._scheme_key, weight.shape, weight.dtype, casts_input, rounding)
        return form, stored_as(weight, range(weight.ndim)).tensors()


class FrozenLinear(NamedTuple):
    """The program of a packed layer. Its tensors are x, any bias, any `Groups`, and the weight's.

    Attributes:
        needs: Whether x needs a gradient, and whether the bias does, if there is one.
    """

    key: Hashable | None
    form: FrozenForm
    needs: tuple[bool, ...]

    def forward(self, tensors: list[Tensor]) -> Forward:
        x, *biases = tensors[: len(self.needs)]
        parts = tensors[len(self.needs) :]
        groups = None
        if len(self.form.shape) == 3:
            count = len(Groups._fields)
            groups, parts = Groups(*parts[:count]), parts[count:]
        else:
            check_features(x, self.form)
        gemms, weight, _ = self.form.start(
            parts, None, x.dtype, needs_dgrad=self.needs[0], groups=groups, device=x.device
        )
        bias = biases[0].to(gemms.call.dtype) if biases else None
        y, _ = gemms.forward(detached_matrix(x), weight, bias)
        saved = gemms, weight if self.needs[0] else None, x.dtype, len(tensors)
        return Forward((with_rows_of(x, y),), saved)

    def backward(self, saved: Any, grads: list[Tensor]) -> list[Tensor | None]:
        gemms, weight, x_dtype, input_count = saved
        (grad,) = grads
        matrix = detached_matrix(grad)
        results: list[Tensor | None] = [None] * input_count
        if self.needs[0]:
            x_grad, _ = gemms.dgrad(matrix, weight, x_dtype, None)
            results[0] = with_rows_of(grad, x_grad)
        if any(self.needs[1:]):
            results[1] = matrix.sum(0)
        return results


# Dynamo can't read the parts of a tensor made inside the graph, such as a weight's transpose.
@torch.compiler.allow_in_graph
def frozen_linear(
    x: Tensor,
    weight: QuantizedTensor,
    bias: Tensor | None,
    *group_fields: Tensor,
    activations: str | None,
    input_scale: float | None,
    backend: str,
) -> Tensor:
    """`F.linear` with a packed weight, or with one matrix of it for each group of rows.

    Args:
        x: `[..., K]`, or `[M, K]` with groups.
        weight: `[N, K]`, or `[groups, N, K]`, with its blocks along K.
        bias: `[N]`, or None, which it must be with groups.
        group_fields: The fields of the rows' `Groups`, if there are any.
        activations: The format to round `x` to first, if any.
        input_scale: The tensor scale of an NVFP4 `x`, or None for one that covers it.
        backend: The backend that `use_backend` asks for, so that a compiled graph guards on it.
    """
    form, parts = form_and_parts(weight, activations, input_scale)
    given = [x] if bias is None else [x, bias]
    needs = gradient_needs(given)
    program = FrozenLinear((form, needs, backend), form, needs)
    tensors = [*given, *group_fields, *parts]
    if True not in needs and torch.compiler.is_compiling():
        return program.forward(tensors).outputs[0]
    return run_node(program, tensors, needs_grad=True in needs)[0]
