"""The product of plain rows and a packed weight, or of each group of rows and its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxtensor.dispatch.grouped_matmul import grouped_matmul
from mxtensor.dispatch.matmul import OPERAND_SCHEMA, flatten_operand, matmul, unflatten_operands
from mxtensor.dispatch.operands import Matrix, Operand
from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.quant_kernels.grouped.operators import GROUPS_SCHEMA
from mxtensor.quant_kernels.runtime.operators import define_operator, runs_directly
from mxtensor.quant_kernels.runtime.trace import Event, record
from mxtensor.quant_kernels.weight_only import operators as weight_only
from mxtensor.quant_kernels.weight_only.cuda.product import MOST_WEIGHTS
from mxtensor.serving.routes import Route, input_scheme, route_for


def packed_product(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    groups: Groups | None,
    *,
    casts_input: bool,
    backend: str,
) -> Tensor:
    """`x @ weight.T + bias`, of shape `[M, N]`, with no gradient.

    Args:
        x: `[M, K]` rows, in the output's dtype.
        weight: `[N, K]`, or `[groups * N, K]`, with its blocks along K.
        bias: `[N]`, or None, which it must be with groups.
        groups: Which rows go with which of the weight's matrices.
        casts_input: Whether to round `x` to 8 bits first, as `input_scheme` says.
        backend: The backend that `use_backend` asks for.
    """
    group_fields = groups or (None, None, None)
    weight_fields = flatten_operand(Operand(weight))
    y: Tensor = _product(*weight_fields, x, bias, *group_fields, casts_input, backend)
    return y


def joined_product(
    x: Tensor,
    weights: Sequence[Packed],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
    *,
    casts_input: bool,
    backend: str,
) -> Tensor:
    """The products of `x` and several weights side by side, `[M, sum of N]`, with no gradient.

    Args:
        x: `[M, K]` rows, in the output's dtype.
        weights: Each is `[N, K]`, with its blocks along K.
        biases: For each weight, `[N]` or None.
        residual: `[M, sum of N]`, in the dtype of `x`, to add to the rounded products, or None.
        casts_input: Whether to round `x` to 8 bits first, as `input_scheme` says.
        backend: The backend that `use_backend` asks for.
    """
    layouts = {(weight.scheme, weight.has_row_tensor_scales) for weight in weights}
    is_one_launch = len(weights) <= MOST_WEIGHTS and len(layouts) == 1 and runs_directly(x)
    if is_one_launch and len(x) and all(weight.codes.numel() for weight in weights):
        route = route_for(
            weights[0], len(x), x.device, x.dtype, casts_input=casts_input, requested=backend
        )
        if route.backend == "nvrtc":
            return _on_cuda_kernels(x, weights, biases, residual, route, casts_input=casts_input)
    products = [
        packed_product(x, weight, bias, None, casts_input=casts_input, backend=backend)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    joined = products[0] if len(products) == 1 else torch.cat(products, 1)
    return joined if residual is None else joined + residual


def _run(*args: Any) -> Tensor:
    """The kernel of `mxtensor::packed_product`, which picks the GEMM by the number of rows.

    That happens inside an operator, so that a compiled graph holds no guard on the number.
    """
    (operand,), others = unflatten_operands(args, 1)
    x, bias, bounds, padded, owners, casts_input, backend = others
    weight = operand.matrix
    groups = None if bounds is None else Groups(bounds, padded, owners)
    operands: tuple[Matrix, Matrix] = x, weight
    if casts_input and isinstance(weight, Packed):
        route = route_for(
            weight,
            len(x),
            x.device,
            x.dtype,
            experts=groups.number if groups else None,
            casts_input=True,
            requested=backend,
        )
        if route.fp8_scheme is None:
            operands = _rounded(x, weight), weight
        elif route.backend == "nvrtc" and weight.codes.numel():
            return _on_cuda_kernels(x, [weight], [bias], None, route, casts_input=True)
        else:
            operands = operators.cast_rows(x, route.fp8_scheme), _recast(weight, route.fp8_scheme)
    options = {"backend": backend, "role": "forward"}
    if groups is not None:
        return grouped_matmul(*operands, groups, x.dtype, **options)
    a, b = map(Operand, operands)
    return matmul(a, b, x.dtype, bias=bias, fast_accumulation=True, **options)


def _on_cuda_kernels(
    x: Tensor,
    weights: Sequence[Packed],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
    route: Route,
    *,
    casts_input: bool,
) -> Tensor:
    """The weights' products side by side, from the `nvrtc` backend's kernels, with a trace.

    This goes past `matmul`, which knows no joined weights and no residual, and never folds.
    """
    rows: Matrix = x
    if route.fp8_scheme is not None:
        rows = operators.cast_rows(x, route.fp8_scheme)
    elif casts_input:
        rows = _rounded(x, weights[0])

    def describe() -> Event:
        tokens, features = x.shape
        label = weights[0].scheme.label
        return Event(
            op="matmul",
            backend=route.backend,
            shapes=((tokens, features), (features, sum(weight.rows for weight in weights))),
            formats=(Operand(rows).label, f"{label} folded" if route.fp8_scheme else label),
            role="forward",
            reason=route.reason,
        )

    own_biases = [None if bias is None else bias.to(x.dtype) for bias in biases]
    with record(describe):
        return weight_only.joined_product(
            rows, weights, own_biases, dtype=x.dtype, residual=residual
        )


def _rounded(x: Tensor, weight: Packed) -> Tensor:
    """`x` with its 8-bit values. Without an FP8 GEMM, that is what gives the same numbers."""
    return operators.dequantize(operators.cast_rows(x, input_scheme(weight.scheme)), x.dtype)


def _recast(weight: Packed, scheme: Scheme) -> Packed:
    """The weight in the scheme of an FP8 GEMM.

    bf16 and MXFP8 hold the weight's values exactly, so only folding can change one.
    """
    if weight.scheme.format is scheme.format:
        return weight
    return operators.cast_rows(operators.dequantize(weight, torch.bfloat16), scheme)


def _fake(*args: Any) -> Tensor:
    _, (x, _, bounds, *_) = unflatten_operands(args, 1)
    weight_codes = args[0]
    count = 1 if bounds is None else bounds.shape[0] - 1
    result: Tensor = x.new_empty(x.shape[0], weight_codes.shape[0] // count)
    return result


_product = define_operator(
    f"packed_product({OPERAND_SCHEMA.format('weight')}, Tensor x, Tensor? bias, "
    f"{GROUPS_SCHEMA.format('?')}, bool casts_input, str backend) -> Tensor",
    _run,
    _fake,
)
