"""Backends from outside the package. They see public tensors, one pair of matrices at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mxtensor.dispatch import matmul
from mxtensor.dispatch.operands import Gemm, Operand, OperandSpec
from mxtensor.dispatch.selection import AUTO, BACKENDS, Backend
from mxtensor.quant_kernels.formats.table import Block, block_label, check_choice
from mxtensor.quant_kernels.runtime.device import DeviceFacts
from mxtensor.quant_kernels.runtime.plans.cache import forget_plans
from mxtensor.quant_kernels.runtime.plans.recorder import called_each_time
from mxtensor.tensor.classes import wrap


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """A description of a matmul's operand without its data, which a backend's `refusal` sees.

    Attributes:
        format: The format's name as in `Cast`, such as "mxfp8". None for a plain tensor.
        block: The elements under one scale, as in `Cast`. None for a plain tensor.

    Example:
        >>> import mxtensor as mx
        >>> spec = mx.backends.TensorSpec(format="mxfp4", block=(1, 32))
        >>> spec.format, spec.block
        ('mxfp4', (1, 32))
    """

    format: str | None = None
    block: Block | None = None


Refusal = Callable[[DeviceFacts, TensorSpec, TensorSpec, torch.dtype], str | None]
Run = Callable[[Tensor, Tensor, torch.dtype], Tensor]

BUILT_IN = tuple(BACKENDS)


def register(name: str, refusal: Refusal, run: Run) -> None:
    """Add a matmul backend, which is asked before all those that already exist.

    It is offered each matmul that has a quantized operand with blocks along K, one pair of matrices
    at a time. It is not offered grouped matmuls, nor NVFP4 with a tensor scale for each row.

    Args:
        name: What `use_backend`, `trace` and `explain` call it.
        refusal: A function `refusal(facts, a, b, out_dtype)` of a `DeviceFacts`, two `TensorSpec`s
            and a dtype. It returns the reason why the backend can't multiply such operands, or
            None if it can. Its answers are cached.
        run: A function `run(a, b, out_dtype)` of `[M, K]` and `[N, K]` tensors, quantized or
            plain. It returns `a @ b.T` as a plain `[M, N]` tensor of `out_dtype`.

    Raises:
        ValueError: If `name` is not a string, or is empty or taken.
        TypeError: If `refusal` or `run` can't be called.

    Example:
        >>> import torch
        >>> import mxtensor as mx
        >>> def refusal(facts, a, b, out_dtype):
        ...     return None if a.format == b.format == "mxfp4" else "takes only MXFP4"
        >>> def run(a, b, out_dtype):
        ...     return a.dequantize(out_dtype) @ b.dequantize(out_dtype).T
        >>> mx.backends.register("mine", refusal, run)
        >>> x = mx.to_mx(torch.ones(2, 32), "mxfp4")
        >>> with mx.trace() as log:
        ...     product = x @ x.T
        >>> log.events[0].backend
        'mine'
        >>> mx.backends.unregister("mine")
    """
    if not isinstance(name, str) or name in ("", AUTO, "torch", *BACKENDS):
        raise ValueError(f"a backend needs a name of its own, got {name!r}")
    if not (callable(refusal) and callable(run)):
        raise TypeError("a backend's refusal and run must be functions")

    def refuses(
        facts: DeviceFacts, a: OperandSpec, b: OperandSpec, dtype: torch.dtype
    ) -> str | None:
        if not (a.blocks_along_k and b.blocks_along_k):
            return f"{name} needs blocks that lie along the contracted axis"
        if a.has_row_tensor_scales or b.has_row_tensor_scales:
            return f"{name} is not offered an operand with a tensor scale for each row"
        reason = refusal(facts, _public(a), _public(b), dtype)
        if reason is not None and not (reason and isinstance(reason, str)):
            raise RuntimeError(
                f"backend {name!r} must refuse with a reason or accept with None, got {reason!r}"
            )
        return reason

    backend = Backend(
        name=name, refusal=refuses, run=functools.partial(called_each_time, _run, name, run)
    )
    _replace_all({name: backend, **BACKENDS})


def unregister(name: str) -> None:
    """Remove a backend that `register` added.

    Args:
        name: The name that it was registered under.

    Raises:
        ValueError: If no added backend has that name. The built-in ones can't be removed.

    Example:
        >>> import mxtensor as mx
        >>> mx.backends.register("idle", lambda *operands: "takes nothing", print)
        >>> mx.backends.unregister("idle")
    """
    check_choice("added backend", name, [other for other in BACKENDS if other not in BUILT_IN])
    _replace_all({other: backend for other, backend in BACKENDS.items() if other != name})


def _public(spec: OperandSpec) -> TensorSpec:
    if spec.format is None or spec.block is None:
        return TensorSpec()
    return TensorSpec(format=spec.format.name, block=block_label(spec.block))


def _replace_all(backends: dict[str, Backend]) -> None:
    """Refill the table in place, since other modules hold it, and drop the cached choices."""
    BACKENDS.clear()
    BACKENDS.update(backends)
    matmul.forget_choices()
    forget_plans()


def _run(name: str, run: Run, gemm: Gemm) -> Tensor:
    """Run a custom backend on each pair of matrices, check its results, and add the bias."""
    products = []
    for a, b in zip(_matrices(gemm.a, gemm), _matrices(gemm.b, gemm), strict=True):
        try:
            product = run(a, b, gemm.out_dtype)
        except RecursionError:
            raise RuntimeError(
                f"backend {name!r} keeps calling itself; a matmul of its operands comes back to "
                "it, so multiply their dequantize()"
            ) from None
        wanted = (len(a), len(b)), gemm.out_dtype, a.device
        found: object = type(product)
        if found is Tensor:
            found = tuple(product.shape), product.dtype, product.device
        if found != wanted:
            raise RuntimeError(f"backend {name!r} must give a plain {wanted}, got {found}")
        products.append(product)
    product = products[0].contiguous() if gemm.batch == 1 else torch.cat(products)
    return product if gemm.bias is None else (product + gemm.bias).to(gemm.out_dtype)


def _matrices(operand: Operand, gemm: Gemm) -> list[Tensor]:
    """Each matrix of the operand's batch, as a public `[rows, K]` tensor."""
    if isinstance(operand.matrix, Tensor):
        matrices = operand.matrix.chunk(gemm.batch)
        return [matrix.t() if operand.transposed else matrix for matrix in matrices]
    parts = operand.along_k().split(gemm.batch)
    return [wrap(part, (part.rows, part.length), (0, 1), gemm.out_dtype) for part in parts]
