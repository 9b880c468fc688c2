"""The operator that every grouped GEMM goes through, eager or compiled."""

from typing import Any

import torch
from torch import Tensor

from mxtensor.dispatch import selection
from mxtensor.dispatch.matmul import OPERAND_SCHEMA, flatten_operand, unflatten_operands
from mxtensor.dispatch.operands import GroupedGemm, Matrix, Operand, OperandSpec, rows_for_each
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.quant_kernels.grouped.operators import GROUPS_SCHEMA
from mxtensor.quant_kernels.runtime.device import device_facts
from mxtensor.quant_kernels.runtime.implementation import implementation_for
from mxtensor.quant_kernels.runtime.operators import define_operator
from mxtensor.quant_kernels.runtime.trace import Event, record


def grouped_matmul(
    a: Matrix,
    b: Matrix,
    groups: Groups,
    out_dtype: torch.dtype,
    *,
    sums_groups: bool = False,
    backend: str | None = None,
    role: str = "",
) -> Tensor:
    """`a @ b.T` for each group, with zeros in the rows after the last group.

    `GroupedGemm` gives the shapes, with and without `sums_groups`. `backend` and `role` are as in
    `matmul`.
    """
    operands = *flatten_operand(Operand(a)), *flatten_operand(Operand(b))
    return _grouped_matmul(*operands, *groups, sums_groups, out_dtype, backend, role)


def _parse(args: tuple[Any, ...]) -> tuple[GroupedGemm, str | None, str]:
    """The GEMM, the requested backend and the role, from the operator's arguments."""
    (a, b), others = unflatten_operands(args, 2)
    bounds, padded, owners, sums_groups, out_dtype, backend, role = others
    groups = Groups(bounds, padded, owners)
    fast_accumulation = role == "forward"
    gemm = GroupedGemm(a.matrix, b.matrix, groups, sums_groups, out_dtype, fast_accumulation)
    return gemm, backend, role


def _run(*args: Any) -> Tensor:
    gemm, requested, role = _parse(args)
    like: Tensor = args[0]  # The left operand's values or codes.
    rows = rows_for_each(len(like), gemm.groups.number)
    a, b = (
        OperandSpec.of(None, grouped=True, rows=rows)
        if isinstance(matrix, Tensor)
        else OperandSpec.of(
            matrix.scheme,
            grouped=True,
            rows=rows,
            has_row_tensor_scales=matrix.has_row_tensor_scales,
        )
        for matrix in (gemm.a, gemm.b)
    )
    backend, reason = selection.choose(
        device_facts(like.device), a, b, gemm.out_dtype, requested or selection.request.backend
    )
    m, k = Operand(gemm.a).shape(batch=1)
    n = gemm.shape[-1]

    def describe() -> Event:
        return Event(
            op="grouped_matmul",
            backend=backend.name,
            shapes=((m, k), (k, n) if gemm.sums_groups else (gemm.groups.number, k, n)),
            formats=(Operand(gemm.a).label, Operand(gemm.b).label),
            role=role,
            reason=reason,
        )

    with record(describe):
        if not (m and n and k) or backend.run_grouped is None:
            return like.new_zeros(gemm.shape, dtype=gemm.out_dtype)
        product = backend.run_grouped(gemm).contiguous()
        if not gemm.sums_groups:
            implementation_for("grouped", product).functions.clear_tail(product, gemm.groups)
        return product


def _fake(*args: Any) -> Tensor:
    gemm, _, _ = _parse(args)
    result: Tensor = args[0].new_empty(gemm.shape, dtype=gemm.out_dtype)
    return result


_grouped_matmul = define_operator(
    f"grouped_matmul({OPERAND_SCHEMA.format('a')}, {OPERAND_SCHEMA.format('b')}, "
    f"{GROUPS_SCHEMA.format('')}, bool sums_groups, ScalarType out_dtype, str? backend, str role) "
    "-> Tensor",
    _run,
    _fake,
)
