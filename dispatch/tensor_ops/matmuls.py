"""`mm`, `addmm`, `bmm` and their kin, which `matmul` and `F.linear` decompose into."""

from types import NotImplementedType

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.dispatch import selection
from mxtensor.dispatch.grouped_matmul import grouped_matmul
from mxtensor.dispatch.matmul import matmul
from mxtensor.dispatch.operands import Matrix, Operand
from mxtensor.dispatch.tensor_ops.views import Op, stored_as
from mxtensor.quant_kernels.grouped.operators import groups_of
from mxtensor.tensor.quantized import QuantizedTensor, axis_last, implements

aten = torch.ops.aten


@implements(aten.mm.default, aten.bmm.default)
def _mm(func: Op, a: Tensor, b: Tensor) -> Tensor:
    _check_operands(func, a, b)
    return _product(a, b, a.dtype)


@implements(aten.mv.default)
def _mv(func: Op, a: Tensor, vector: Tensor) -> Tensor:
    return _mm(aten.mm.default, a, vector.unsqueeze(1)).squeeze(1)


@implements(aten.addmm.default, aten.baddbmm.default)
def _addmm(
    func: Op, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`beta * bias + alpha * (a @ b)`. A plain row of bias goes into the GEMM itself."""
    _check_operands(func, a, b, bias)
    bias = bias._dequantize(bias.dtype) if isinstance(bias, QuantizedTensor) else bias
    if a.ndim == 2 and bias.shape == b.shape[1:] and alpha == 1 and beta == 1:
        return _product(a, b, a.dtype, bias.detach())
    product = _product(a, b, torch.promote_types(a.dtype, torch.float32)) * alpha
    bias = bias.expand(product.shape)
    # As in PyTorch, a zero beta ignores the bias even where it is NaN.
    return (product if beta == 0 else product.add(bias, alpha=beta)).to(a.dtype)


@implements(aten.mm.out, aten.bmm.out, aten.mv.out, aten.addmm.out, aten.baddbmm.out)
def _into_out(func: Op, *args: Tensor, out: Tensor, **factors: float) -> Tensor:
    if isinstance(out, QuantizedTensor):
        out._refuse_write(str(func))
    result = func.overloadpacket.default(*args, **factors)
    if result.dtype != out.dtype:
        raise ValueError(f"{func} gives {result.dtype}, but out is {out.dtype}")
    return out.resize_(result.shape).copy_(result)


@implements(aten.addmm_.default, aten.baddbmm_.default)
def _in_place(func: Op, target: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    if isinstance(target, QuantizedTensor):
        target._refuse_write(str(func))
    out_of_place = aten.addmm if func is aten.addmm_.default else aten.baddbmm
    return target.copy_(out_of_place.default(target, a, b, **factors))


@implements(aten._grouped_mm.default)
def _grouped_mm(
    func: Op,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | NotImplementedType:
    """`grouped_mm` of `[tokens, K]` by `[groups, K, N]`, or of two batches.

    In its other forms the groups cut K or N, and blocks may cross them, so those dequantize.
    """
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if (a.ndim, b.ndim) == (3, 3) and offs is None:
        return _mm(aten.bmm.default, a, b)
    a_along_k = isinstance(a, QuantizedTensor) and a.axis == 1
    b_along_k = isinstance(b, QuantizedTensor) and b.axis == 1
    groups_rows = (a.ndim, b.ndim) == (2, 3)
    in_backward = private_api.current_autograd_node() is not None
    if not in_backward and not (groups_rows and (a_along_k or b_along_k)):
        _refuse_if_forced("a grouped matmul needs (T, K) and (E, K, N), with blocks along K")
    if not groups_rows:
        return NotImplemented
    if offs is None or offs.shape != b.shape[:1] or offs.dtype != torch.int32 or not len(b):
        raise ValueError(f"grouped_mm needs int32 offs, one for each of the {len(b)} matrices")
    if a.shape[1] != b.shape[1] or offs.device != a.device:
        raise ValueError(
            f"grouped_mm needs shapes (T, K) and (E, K, N), and offs on {a.device}; "
            f"got {tuple(a.shape)}, {tuple(b.shape)} and {offs.device}"
        )
    _check_device_and_dtype("grouped_mm", a, b)
    # A grouped GEMM would read the left operand's tensor scales as one for each group.
    has_row_scales = isinstance(a, QuantizedTensor) and a._packed.has_row_tensor_scales
    left = _grouped_operand(a, stays_packed=a_along_k and not has_row_scales)
    right = _grouped_operand(b.mT, stays_packed=b_along_k)
    backend = "emulated" if in_backward else None
    return grouped_matmul(left, right, groups_of(offs, len(a)), a.dtype, backend=backend)


def _grouped_operand(tensor: Tensor, *, stays_packed: bool) -> Matrix:
    """The tensor's packed data, whose blocks must then lie along K, or else its values."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    if stays_packed:
        return stored_as(tensor, range(tensor.ndim))
    return tensor._dequantize(tensor.dtype)


def _check_operands(func: Op, a: Tensor, b: Tensor, *others: Tensor) -> None:
    """Raise unless `func` can multiply these shapes, devices and dtypes."""
    name = func.overloadpacket.__name__
    is_batched = name in ("bmm", "baddbmm")
    ndim = 3 if is_batched else 2
    if (
        a.ndim != ndim
        or b.ndim != ndim
        or a.shape[-1] != b.shape[-2]
        or a.shape[:-2] != b.shape[:-2]
    ):
        batch = "B, " if is_batched else ""
        raise ValueError(
            f"{name} can't multiply shapes {tuple(a.shape)} and {tuple(b.shape)}; "
            f"it needs ({batch}M, K) and ({batch}K, N)"
        )
    _check_device_and_dtype(name, a, b, *others)


def _check_device_and_dtype(name: str, a: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.device != a.device:
            raise ValueError(
                f"{name} got tensors on {a.device} and {other.device}; move one with .to()"
            )
        if other.dtype != a.dtype:
            raise ValueError(
                f"{name} got dtypes {a.dtype} and {other.dtype}; convert one with .to()"
            )


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` through the matmul operator, for two matrices or two batches of them."""
    shape = (*a.shape[:-1], b.shape[-1])
    batch = a.shape[0] if a.ndim == 3 else 1
    if batch == 0:
        return torch.empty(shape, dtype=dtype, device=a.device)
    # Autograd multiplies a plain gradient by a saved operand, which only emulation can do. A
    # forced backend that ran the forward must not fail here.
    mixed = isinstance(a, QuantizedTensor) != isinstance(b, QuantizedTensor)
    backend = "emulated" if mixed and private_api.current_autograd_node() is not None else None
    if not any(
        isinstance(tensor, QuantizedTensor) and tensor.axis >= tensor.ndim - 2 for tensor in (a, b)
    ):
        _refuse_if_forced("neither operand has blocks inside its matrices")
    operands = _operand(a, k_dim=a.ndim - 1), _operand(b, k_dim=b.ndim - 2)
    return matmul(*operands, dtype, bias=bias, batch=batch, backend=backend).view(shape)


def _refuse_if_forced(reason: str) -> None:
    """Raise if `use_backend` forces a backend, for a matmul that only emulation can run."""
    if selection.request.backend not in (selection.AUTO, "emulated"):
        raise selection.refused(selection.request.backend, reason)


def _operand(tensor: Tensor, k_dim: int) -> Operand:
    """The tensor as a GEMM's operand. One with blocks along its batch is dequantized."""
    if isinstance(tensor, QuantizedTensor):
        if tensor.axis >= tensor.ndim - 2:
            order = axis_last(tensor.ndim, tensor.axis)
            return Operand(stored_as(tensor, order), transposed=tensor.axis != k_dim)
        tensor = tensor._dequantize(tensor.dtype)
    return Operand(tensor.flatten(0, -2), transposed=k_dim != tensor.ndim - 1)
