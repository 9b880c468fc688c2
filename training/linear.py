"""The quantized linear function and its backward.

    forward   y  = x   @ w.T     x by rows,    w by rows
    dgrad     dx = g   @ w       g by rows,    w by columns
    wgrad     dw = g.T @ x       g by columns, x by columns

Each direction is cast from the high-precision tensor. Only x's columnwise cast is held for
backward: the weight is cast again there, so no copy of it outlives the forward.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor.dispatch.matmul import matmul
from mxtensor.dispatch.operands import Operand
from mxtensor.quant_kernels import operators
from mxtensor.quant_kernels.packed import Packed
from mxtensor.training import delayed
from mxtensor.training.plan import Plan

INPUT, WEIGHT, GRAD = range(3)


class Call(NamedTuple):
    """What a forward fixes for its backward."""

    plan: Plan
    dtype: torch.dtype
    backend: str
    needs_dgrad: bool
    needs_wgrad: bool


class QuantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        history: Tensor | None,
        priors: Tensor | None,
        call: Call,
    ) -> Tensor:
        plan = call.plan
        # Drawn here for the backward too, where checkpointing would not repeat the draw.
        seeds = operators.draw_seeds(3, x.device) if plan.stochastic else None
        by_columns = plan.wgrad and call.needs_wgrad
        x_rows, x_columns, x_amax = _cast(x, INPUT, plan.forward, by_columns, plan, seeds, priors)
        w_rows, _, w_amax = _cast(weight, WEIGHT, plan.forward, False, plan, seeds, priors)

        held: tuple[Tensor | None, ...] = (None, None, None)
        if call.needs_wgrad:
            held = (x, None, None) if x_columns is None else x_columns[:3]
        ctx.save_for_backward(
            weight if call.needs_dgrad else None, seeds, priors, x_amax, w_amax, *held
        )
        ctx.call, ctx.history, ctx.dtypes = call, history, (x.dtype, weight.dtype)
        return matmul(
            _operand(x_rows, x, call),
            _operand(w_rows, weight, call),
            call.dtype,
            bias=None if bias is None else bias.detach(),
            fast_accumulation=True,
            backend=call.backend,
            role="forward",
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a converted layer has no second derivative, so create_graph=True would be wrong; "
                "leave the layer out with convert_to_mx(skip=...)"
            )
        (grad,), call, plan = grads, ctx.call, ctx.call.plan
        weight, seeds, priors, x_amax, w_amax, *held = ctx.saved_tensors
        by_rows, by_columns = plan.dgrad and call.needs_dgrad, plan.wgrad and call.needs_wgrad
        g_rows, g_columns, g_amax = _cast(grad, GRAD, by_rows, by_columns, plan, seeds, priors)

        x_grad = weight_grad = None
        if call.needs_dgrad:
            _, w_columns, seen = _cast(weight, WEIGHT, False, plan.dgrad, plan, seeds, priors)
            w_amax = seen if w_amax is None else w_amax
            a, b = _operand(g_rows, grad, call), _operand(w_columns, weight, call, transposed=True)
            x_grad = matmul(a, b, ctx.dtypes[0], backend=call.backend, role="dgrad")
        if call.needs_wgrad:
            x_columns = None
            if g_columns is not None:
                x_columns = Packed(held[0], held[1], held[2], plan.input.stored, g_columns.length)
            a = _operand(g_columns, grad, call, transposed=True)
            b = _operand(x_columns, held[0], call, transposed=True)
            weight_grad = matmul(a, b, ctx.dtypes[1], backend=call.backend, role="wgrad")
        if ctx.history is not None:
            delayed.commit(ctx.history, [x_amax, w_amax, g_amax])
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        return x_grad, weight_grad, bias_grad, None, None, None


def _cast(
    tensor: Tensor,
    operand: int,
    rowwise: bool,
    columnwise: bool,
    plan: Plan,
    seeds: Tensor | None,
    priors: Tensor | None,
) -> tuple[Packed | None, Packed | None, Tensor | None]:
    scheme = (plan.input, plan.weight, plan.grad)[operand]
    # An unused seed would stop a compiler from merging the casts of an input that layers share.
    # The weight takes one anyway, which keeps the draw from being moved to backward.
    seed = _pick(seeds, operand) if scheme.stochastic or operand == WEIGHT else None
    if plan.hadamard and operand != WEIGHT and columnwise:
        by_rows = operators.cast(tensor, scheme, rowwise, False, seed)[0]
        return (
            by_rows,
            operators.cast(operators.hadamard(tensor), scheme, False, True, seed)[1],
            None,
        )
    return operators.cast(tensor, scheme, rowwise, columnwise, seed, _pick(priors, operand))


def _pick(per_operand: Tensor | None, operand: int) -> Tensor | None:
    return None if per_operand is None else per_operand[operand]


def _operand(packed: Packed | None, plain: Tensor, call: Call, transposed: bool = False) -> Operand:
    """The cast if there is one, which is already laid out along K; otherwise the tensor itself."""
    return Operand(plain.to(call.dtype), transposed) if packed is None else Operand(packed)
