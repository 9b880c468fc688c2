"""Private names of PyTorch and Triton with which a plan records a call and repeats it."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

_guards: Any = torch._C._dynamo.guards

TorchDispatchMode = _python_dispatch.TorchDispatchMode
"""The base of contexts that see every op which runs inside them."""

OpOverload = torch._ops.OpOverload
"""The class of one overload of an operator, such as `aten.mm.default`."""

SCALED_MM_OP = torch.ops.aten._scaled_mm.default
"""The operator behind `scaled_mm`."""

COMPILER_PACKAGE = "torch._inductor"
"""The package of `torch.compile`'s backend, whose threads wait for its worker processes."""

current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
"""Return the innermost active `TorchDispatchMode`."""

without_dispatch_modes = _python_dispatch._disable_current_modes
"""A context that suspends every active `TorchDispatchMode`."""

is_torch_function_disabled = torch._C._is_torch_function_all_disabled
"""Return whether calls skip every `__torch_function__`, those of modes included."""

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
"""Return whether autocast is on for any device type."""

EMPTY_STRIDED: dict[str, Callable[..., Tensor]] = {
    "cpu": _guards._empty_strided_cpu,
    "cuda": _guards._empty_strided_cuda,
}
"""By device type: allocate `(shape, strides, dtype)` on the current device, past the dispatcher."""

reinterpret_tensor: Callable[..., Tensor] = _guards._reinterpret_tensor
"""Return `(tensor, shape, strides, offset)`: a new tensor on the same memory, and no view of it.

The offset is in elements, from the tensor's own start.
"""


def _no_device() -> int:
    raise RuntimeError("this build of PyTorch has no CUDA; install one that has to launch kernels")


current_device_index = torch._C._cuda_getDevice if torch.backends.cuda.is_built() else _no_device
"""Return the index of the current GPU."""


def cublas_settings() -> tuple[object, ...]:
    """Return the process's settings that choose a GEMM's kernel, and so its rounding.

    `torch.backends.cuda` shows the same, but takes several times as long.
    """
    return (
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_fp16_accumulation(),
        torch._C._get_blas_preferred_backend(),
        torch._C._get_sm_carveout_experimental(),
    )


def module_of_thread(thread: threading.Thread) -> str | None:
    """Return the module whose code a thread runs, or None if C++ started it, as autograd does."""
    if isinstance(thread, threading._DummyThread):
        return None
    target = getattr(thread, "_target", None)
    return str(getattr(target or type(thread), "__module__", ""))


def launcher_of(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Return the function that launches a compiled Triton kernel, and the handles that it needs.

    It takes the grid's three sizes, the stream, the handles, and then the kernel's arguments.
    """
    launch_metadata = enter_hook = exit_hook = None
    run = compiled.run  # This loads the kernel, which sets `function`.
    return run, (
        compiled.function,
        compiled.packed_metadata,
        launch_metadata,
        enter_hook,
        exit_hook,
    )


def specializes_on(kernel: Any, index: int) -> bool:
    """Return whether Triton compiles a kernel apart where an integer is 1 or a multiple of 16."""
    return not kernel.params[index].do_not_specialize
