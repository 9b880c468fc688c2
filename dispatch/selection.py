"""Which backend runs a matmul, and why."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mxtensor.dispatch.backends import cublas, emulated, scaled_grouped_mm
from mxtensor.dispatch.device import DeviceFacts
from mxtensor.dispatch.operands import Gemm, GroupedGemm, TensorSpec
from mxtensor.quant_kernels.formats import check_choice

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class Backend:
    """`refusal` gives the reason why it can't multiply two operands, or None if it can."""

    name: str
    refusal: Callable[[DeviceFacts, TensorSpec, TensorSpec, torch.dtype], str | None]
    run: Callable[[Gemm], Tensor]
    run_grouped: Callable[[GroupedGemm], Tensor] | None = None

    def refuses(
        self, facts: DeviceFacts, a: TensorSpec, b: TensorSpec, out_dtype: torch.dtype
    ) -> str | None:
        if a.grouped and self.run_grouped is None:
            return f"{self.name} has no grouped matmul"
        return self.refusal(facts, a, b, out_dtype)


_EMULATED = Backend(
    name="emulated", refusal=lambda *_: None, run=emulated.run, run_grouped=emulated.run_grouped
)
_UNQUANTIZED = replace(_EMULATED, name="torch")
# Fastest first; the last takes everything.
BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            name="cublas", refusal=cublas.refusal, run=cublas.run, run_grouped=scaled_grouped_mm.run
        ),
        _EMULATED,
    )
}


@dataclass
class _Request:
    backend: str = AUTO


# Process-wide, so that a checkpoint recomputed on CUDA's backward thread sees it too. An instance,
# because Dynamo does not guard on a class's attributes.
request = _Request()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run quantized matmuls on "cublas" or "emulated", or let "auto" choose.

    A matmul that the backend can't run raises with the reason. A converted layer's backward uses
    what its forward saw.
    """
    check_choice("backend", name, [*BACKENDS, AUTO])
    previous, request.backend = request.backend, name
    try:
        yield
    finally:
        request.backend = previous


def choose(
    facts: DeviceFacts, a: TensorSpec, b: TensorSpec, out_dtype: torch.dtype, requested: str
) -> tuple[Backend, str]:
    """The backend, and the reason if it is not the fastest one."""
    if a.format is None and b.format is None:
        return _UNQUANTIZED, "kept in high precision"
    reasons: list[str] = []
    for backend in BACKENDS.values() if requested == AUTO else [BACKENDS[requested]]:
        refusal = backend.refuses(facts, a, b, out_dtype)
        if refusal is None:
            return backend, "; ".join(reasons) if requested == AUTO else "forced by use_backend"
        reasons.append(refusal)
    raise refused(requested, reasons[0])


def refused(backend: str, reason: str) -> RuntimeError:
    return RuntimeError(f"use_backend('{backend}') can't run this matmul: {reason}")
