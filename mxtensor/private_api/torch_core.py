"""Private names of PyTorch's operators, dispatcher, autograd and tensors."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._export.wrappers import mark_subclass_constructor_exportable_experimental
from torch.autograd import forward_ad
from torch.utils import _pytree

from mxtensor.private_api.recording import TorchDispatchMode

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias


# Matmuls and launches

scaled_mm = torch._scaled_mm
"""Multiply two FP8 matrices, each times its scales. The second one must be column-major."""

scaled_grouped_mm = torch._scaled_grouped_mm
"""Run one `scaled_mm` for each group. `offs` holds the index at which each group ends."""

device_guard = torch.cuda._DeviceGuard
"""A context in which the GPU of this index is current. It is cheaper than `torch.cuda.device`."""


def _no_stream(device_index: int) -> int:
    raise RuntimeError("this build of PyTorch has no CUDA; install one that has to launch kernels")


current_raw_stream = (
    torch._C._cuda_getCurrentRawStream if torch.backends.cuda.is_built() else _no_stream
)
"""Return the `cudaStream_t` of a GPU's current stream, without building a `Stream`."""


# The state of the dispatcher and of autograd

disable_autocast = torch._C._DisableAutocast
"""A context that turns autocast off for all device types."""

disable_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
"""A context in which calls skip the `__torch_function__` of tensor subclasses."""

disable_torch_function = torch._C.DisableTorchFunction
"""The same, which also skips modes, such as that of `with torch.device(...)`."""

dispatch_below_autograd = torch._C._AutoDispatchBelowAutograd
"""A context in which autograd records no op, while grad mode stays as it is."""

dispatch_mode_count = torch._C._len_torch_dispatch_stack
"""Return how many `TorchDispatchMode`s are active, fake tensors' included."""

frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""Return what Dynamo will hand the next Python frame to, or a false value if it compiles none."""

is_profiling = torch.autograd._profiler_enabled
"""Return whether PyTorch's profiler is recording."""

is_under_torch_func = torch._C._are_functorch_transforms_active
"""Return whether a transform such as `vmap` or `torch.func.grad` is running."""

is_torch_func_tensor = torch._C._functorch.is_functorch_wrapped_tensor
"""Return whether a tensor is the wrapper that a `torch.func` transform passes to its function."""

current_autograd_node = torch._C._current_autograd_node
"""Return the node whose backward is running on this thread, or None."""


def is_forward_mode_active() -> bool:
    """Return whether a `forward_ad.dual_level` is open, so that tensors may carry tangents."""
    return forward_ad._current_level >= 0


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only serves `torch.func`."""
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    return apply


def is_in_backward() -> bool:
    """Return whether this thread runs a backward pass, as in a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


def is_in_function_forward() -> bool:
    """Return whether an `autograd.Function`'s forward is running, as a reentrant checkpoint's."""
    # It turns forward-mode gradients off, which `no_grad` does not. Inference mode does too.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@contextlib.contextmanager
def operators_run() -> Iterator[set[str]]:
    """Give a set that collects the names of the operators run inside, less any leading "_"."""
    names: set[str] = set()

    class Collector(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            names.add(op.name().partition(".")[0].removeprefix("aten::").lstrip("_"))
            return op(*args, **(kwargs or {}))

    with Collector():  # type: ignore[no-untyped-call]
        yield names


# Tensors and their subclasses

make_wrapper_subclass = Tensor._make_wrapper_subclass
"""Make an instance of a tensor subclass that has a shape, a dtype and a device, but no data."""

no_torch_function = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves calls and the types of their results alone."""

exportable_constructor = mark_subclass_constructor_exportable_experimental
"""Decorate a tensor subclass's `__init__`, so that `torch.export` records calls of it."""

tree_leaves = _pytree.tree_leaves
"""Return the values inside nested tuples, lists and dicts, in order."""

tree_map_only = _pytree.tree_map_only
"""Apply a function to the values of one type inside nested tuples, lists and dicts."""


def schema_arguments(op: Any) -> Sequence[torch.Argument]:
    """Return the parameters of an operator's overload. Their `alias_info` tells what it writes."""
    return op._schema.arguments


version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
"""Return the count of in-place changes to a tensor and its views. `.data` escapes it."""


def forbid_data_pointer(tensor: Tensor, message: str) -> None:
    """Make C++ code that asks for a wrapper subclass's data raise, in place of reading null.

    Only builds with CUDA can raise `message`. The others raise a text of PyTorch's own.
    """
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        storage = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
        torch._C._set_storage_data_ptr_access_error_msg(storage, message)
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)


def mark_static_address(tensor: Tensor) -> None:
    """Tell the compiler that a tensor never moves, so that its CUDA graphs may write to it."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def causal_mask_of(bias: "CausalBias", device: torch.device) -> Tensor:
    """Return the boolean mask for which a `CausalBias` stands."""
    return bias._materialize(device)
