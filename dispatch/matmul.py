"""The operator that every GEMM goes through, eager or compiled.

The backend is chosen when it runs, so a compiled graph holds no guard on sizes or alignment.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from mxtensor.dispatch import selection
from mxtensor.dispatch.operands import Gemm, Operand, OperandSpec, rows_for_each
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme, parse_scheme
from mxtensor.quant_kernels.runtime.device import DeviceFacts, device_facts
from mxtensor.quant_kernels.runtime.operators import define_operator, runs_directly
from mxtensor.quant_kernels.runtime.trace import Event, record

# An operator takes only tensors and constants, so each operand crosses it as these fields.
OPERAND_SCHEMA = (
    "Tensor {0}, Tensor? {0}_scales, Tensor? {0}_tensor_scale, str? {0}_scheme, "
    "SymInt {0}_length, bool {0}_transposed"
)
_FIELDS_PER_OPERAND = 6

# An `OperandSpec`'s scheme, `blocks_along_k`, `rows` and `has_row_tensor_scales`, cheap to hash.
_OperandKey = tuple[Scheme | None, bool, int, bool]


def matmul(
    a: Operand,
    b: Operand,
    out_dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
    batch: int = 1,
    backend: str | None = None,
    role: str = "",
) -> Tensor:
    """`a @ b.T + bias` as `[batch * M, N]`, on the fastest backend that can run it.

    Args:
        a: `batch` matrices of `[M, K]`, packed or plain.
        b: `batch` matrices of `[N, K]`, packed or plain.
        out_dtype: The result's dtype.
        bias: `[N]`.
        fast_accumulation: Whether cuBLAS may sum FP8 products in less than fp32 precision.
        batch: How many matrices each operand stacks.
        backend: A backend's name or "auto". By default, `use_backend` decides at run time.
        role: Which of a layer's GEMMs this is, for the trace.
    """
    options = bias, out_dtype, fast_accumulation, batch
    if (
        isinstance(a.matrix, Packed)
        and isinstance(b.matrix, Packed)
        and runs_directly(a.matrix.codes)
    ):
        return multiply(Gemm(a, b, *options), backend, role, a.matrix.codes)
    return _matmul(*flatten_operand(a), *flatten_operand(b), *options, backend, role)


def flatten_operand(operand: Operand) -> tuple[Any, ...]:
    """The operand as an operator's arguments, in the order of `OPERAND_SCHEMA`."""
    matrix, transposed = operand
    if isinstance(matrix, Tensor):
        return matrix.detach(), None, None, None, 0, transposed
    return (
        matrix.codes,
        matrix.scales,
        matrix.tensor_scale,
        matrix.scheme.key,
        matrix.length,
        transposed,
    )


def _unflatten(fields: tuple[Any, ...]) -> Operand:
    data, scales, tensor_scale, key, length, transposed = fields
    matrix = data if key is None else Packed(data, scales, tensor_scale, parse_scheme(key), length)
    return Operand(matrix, transposed)


def unflatten_operands(args: tuple[Any, ...], count: int) -> tuple[list[Operand], tuple[Any, ...]]:
    """The `count` operands that an operator's arguments begin with, and the other arguments."""
    end = count * _FIELDS_PER_OPERAND
    starts = range(0, end, _FIELDS_PER_OPERAND)
    return [_unflatten(args[start : start + _FIELDS_PER_OPERAND]) for start in starts], args[end:]


def _parse(args: tuple[Any, ...]) -> tuple[Gemm, str | None, str]:
    """The GEMM, the requested backend and the role, from the operator's arguments."""
    (a, b), (bias, out_dtype, fast_accumulation, batch, backend, role) = unflatten_operands(args, 2)
    return Gemm(a, b, bias, out_dtype, fast_accumulation, batch), backend, role


def _key(operand: Operand, batch: int) -> _OperandKey:
    matrix, transposed = operand
    if isinstance(matrix, Packed):
        along_k = not transposed or (matrix.transposable and batch == 1)
        return matrix.scheme, along_k, 1, matrix.has_row_tensor_scales
    return None, True, rows_for_each(operand.shape(batch)[0]), False


@functools.cache
def _choose(
    facts: DeviceFacts, a: _OperandKey, b: _OperandKey, dtype: torch.dtype, requested: str
) -> tuple[selection.Backend, str]:
    a_spec, b_spec = (
        OperandSpec.of(scheme, along_k=along_k, rows=rows, has_row_tensor_scales=by_row)
        for scheme, along_k, rows, by_row in (a, b)
    )
    return selection.choose(facts, a_spec, b_spec, dtype, requested)


forget_choices = _choose.cache_clear


def backend_for(
    gemm: Gemm, requested: str | None, device: torch.device
) -> tuple[selection.Backend, str]:
    """The backend for a GEMM, and why no faster one runs. Raises if a forced one refuses."""
    return _choose(
        device_facts(device),
        _key(gemm.a, gemm.batch),
        _key(gemm.b, gemm.batch),
        gemm.out_dtype,
        requested or selection.request.backend,
    )


def multiply(gemm: Gemm, requested: str | None, role: str, like: Tensor) -> Tensor:
    """Choose a backend, run the GEMM and trace it. `like` is any tensor on the GEMM's device.

    This is the operator's body, which other operators call too.
    """
    a, b, batch = gemm.a, gemm.b, gemm.batch
    m, k = a.shape(batch)
    n, _ = b.shape(batch)
    backend, reason = backend_for(gemm, requested, like.device)

    def describe() -> Event:
        shapes = ((m, k), (k, n)) if batch == 1 else ((batch, m, k), (batch, k, n))
        formats = a.label, b.label
        return Event(
            op="matmul",
            backend=backend.name,
            shapes=shapes,
            formats=formats,
            role=role,
            reason=reason,
        )

    with record(describe):
        if m and n and k:
            return backend.run(gemm)
        zeros = like.new_zeros((batch * m, n), dtype=gemm.out_dtype)
        return zeros if gemm.bias is None else zeros.add_(gemm.bias)


def _run(*args: Any) -> Tensor:
    gemm, requested, role = _parse(args)
    return multiply(gemm, requested, role, like=args[0])


def _fake(*args: Any) -> Tensor:
    gemm = _parse(args)[0]
    m, _ = gemm.a.shape(gemm.batch)
    n, _ = gemm.b.shape(gemm.batch)
    result: Tensor = args[0].new_empty((gemm.batch * m, n), dtype=gemm.out_dtype)
    return result


_matmul = define_operator(
    f"matmul({OPERAND_SCHEMA.format('a')}, {OPERAND_SCHEMA.format('b')}, Tensor? bias, "
    "ScalarType out_dtype, bool fast_accumulation, SymInt batch, str? backend, str role) -> Tensor",
    _run,
    _fake,
)
