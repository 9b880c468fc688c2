"""The autograd node that rotates q and k, after the norms of their heads if they have any."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from mxtensor.quant_kernels.fused import operators as fused_operators
from mxtensor.training.fuser import stock
from mxtensor.training.fuser.operation import Context
from mxtensor.training.linear.node import Forward, gradient_needs, run_node


@dataclass(slots=True)
class NormOfHeads:
    """The norm of q or k, as the function of a `Deferred`. A call runs it by itself.

    Attributes:
        operation: What it computes.
        name: Its module's name in the block.
        is_transposed: Whether its result's heads and tokens change places before the rotation.
    """

    operation: stock.StockNorm
    name: str
    is_transposed: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return stock.run_stock([self.operation], [self.name], x)[0]

    def forward_in_node(self, x: Tensor, parameters: Iterator[Tensor]) -> tuple[Tensor, Any]:
        """Its result, and what its backward needs. Its own parameters come next in `parameters`."""
        ctx = self._context()
        ctx.parameters = {name: next(parameters) for name in self.operation._op_parameters()}
        y = self.operation.op_forward(ctx, x)
        return self._arranged(y), (ctx.saved, y.dtype)

    def backward_in_node(self, saved: Any, grad: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradient of its input, and those of its parameters."""
        ctx = self._context()
        ctx.saved, dtype = saved
        x_grad = self.operation.op_backward(ctx, self._arranged(grad.to(dtype)))
        return x_grad, list(ctx.grads.values())

    def _context(self) -> Context:
        # A norm's backward finds all its gradients, needed or not.
        return Context(self.operation, self.name, needs_input_grad=True, needs=())

    def _arranged(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2) if self.is_transposed else heads


class _Rotation(NamedTuple):
    """The node's `Program`. Its inputs are q, k, cos, sin and then the norms' parameters."""

    key: Hashable
    norms: tuple[NormOfHeads, ...]
    keeps_dtype: bool

    def forward(self, tensors: list[Tensor]) -> Forward:
        q, k, cos, sin = tensors[:4]
        norms_saved = []
        if self.norms:
            parameters = iter(tensors[4:])
            q, q_saved = self.norms[0].forward_in_node(q, parameters)
            k, k_saved = self.norms[1].forward_in_node(k, parameters)
            norms_saved = [q_saved, k_saved]
        new_q, new_k = _rotated(q, k, cos, sin, transposed=False)
        if self.keeps_dtype:
            new_q, new_k = new_q.to(q.dtype), new_k.to(k.dtype)
        return Forward((new_q, new_k), saved=(cos, sin, norms_saved))

    def backward(self, saved: Any, grads: list[Tensor]) -> list[Tensor | None]:
        (q_grad, k_grad), (cos, sin, norms_saved) = grads, saved
        q_grad, k_grad = _rotated(q_grad, k_grad, cos, sin, transposed=True)
        if not self.norms:
            return [q_grad, k_grad, None, None]
        q_grad, q_parameter_grads = self.norms[0].backward_in_node(norms_saved[0], q_grad)
        k_grad, k_parameter_grads = self.norms[1].backward_in_node(norms_saved[1], k_grad)
        return [q_grad, k_grad, None, None, *q_parameter_grads, *k_parameter_grads]


def rotate(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[NormOfHeads, ...],
    *,
    keeps_dtype: bool,
) -> tuple[Tensor, ...]:
    """Return q and k rotated, as `[batch, heads, tokens, size]`.

    Args:
        q: The queries in that shape, or the input of their norm.
        k: Likewise, the keys.
        cos: `[batch or 1, tokens, an even number up to size]`. It gets no gradient.
        sin: The same.
        norms: Empty, or q's norm and k's.
        keeps_dtype: Whether the results keep the heads' dtypes, even if the tables' is wider.
    """
    tensors = [q, k, cos, sin]
    key: list[Hashable] = [_Rotation, keeps_dtype]
    for norm in norms:
        parameters = norm.operation._op_parameters()
        tensors += parameters.values()
        key += norm.operation._signature(), len(parameters), norm.is_transposed
    needs_grad = True in gradient_needs(tensors)
    return run_node(_Rotation(tuple(key), norms, keeps_dtype), tensors, needs_grad=needs_grad)


def _rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, transposed: bool
) -> tuple[Tensor, Tensor]:
    """`rotate_pair`, with heads before tokens. Inside a plan, the transposes cost nothing."""
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    q, k = fused_operators.rotate_pair(q, k, cos, sin, transposed=transposed)
    # Detached, because autograd treats a view made inside a Function as read-only.
    return q.transpose(1, 2).detach(), k.transpose(1, 2).detach()
