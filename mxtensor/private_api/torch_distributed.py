"""Private names of process groups, DTensor, symmetric memory and FSDP2."""

import datetime
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # Defines the ops of COLLECTIVE_WAIT_OPS.
from torch import Tensor, nn

from mxtensor.private_api.guards import require_mention

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


# Process groups, DTensor and symmetric memory


def group_named(name: Any) -> "dist.ProcessGroup":
    """Return the process group whose `group_name` is `name`."""
    return dist.distributed_c10d._resolve_process_group(name)


def timeout_of(group: "dist.ProcessGroup", device: torch.device) -> datetime.timedelta:
    """Return how long a group's collectives on `device` wait for a missing rank."""
    return group._get_backend(device).options._timeout  # type: ignore[attr-defined]


def local_shard(tensor: "DTensor") -> Tensor:
    """Return this rank's part of a DTensor itself, where `to_local` would make a view of it."""
    return tensor._local_tensor


COLLECTIVE_GATHER_OP = torch.ops._c10d_functional.all_gather_into_tensor
"""The op by which a DTensor gathers its shards. Its result goes to one of `COLLECTIVE_WAIT_OPS`."""

COLLECTIVE_WAIT_OPS = (
    torch.ops._c10d_functional.wait_tensor,
    torch.ops._c10d_functional._wrap_tensor_autograd,
)
"""The op that waits for a collective's result, and the one that puts the wait off until its use."""


def symmetric_backend(device: torch.device) -> str | None:
    """Return what provides the device's symmetric memory, such as "CUDA" or "NVSHMEM"."""
    import torch.distributed._symmetric_memory as symmetric

    return symmetric.get_backend(device)


def symmetric_empty(size: int, device: torch.device) -> Tensor:
    """Allocate `size` bytes that the other ranks can map into their own memory."""
    import torch.distributed._symmetric_memory as symmetric

    return symmetric.empty(size, dtype=torch.uint8, device=device)


def symmetric_rendezvous(buffer: Tensor, group: "dist.ProcessGroup") -> Any:
    """Map every rank's `symmetric_empty` buffer. All ranks of the group must call it.

    The handle that it returns has `get_buffer`, `barrier`, `put_signal` and `wait_signal`.
    """
    import torch.distributed._symmetric_memory as symmetric

    return symmetric.rendezvous(buffer, group)


# FSDP2


class FSDPParameter(Protocol):
    """What mxtensor reads of FSDP's record of one parameter, whose class is private."""

    mesh_info: Any
    """Its `shard_mesh_size` counts the shards. Under `replicate` it has no such attribute."""
    fsdp_placement: Any
    """Its `dim` is the dimension that is sharded."""
    param_dtype: torch.dtype | None
    sharded_size: torch.Size
    padded_sharded_param_size: torch.Size


class FSDPGroup(Protocol):
    """What mxtensor uses of the parameters that FSDP gathers together, whose class is private."""

    fsdp_params: list[FSDPParameter]

    def wait_for_unshard(self) -> None: ...

    def reshard(self) -> None: ...


FSDP_MARK = "_is_fsdp_managed_module"
"""The attribute that FSDP sets on each module whose parameters it gathers.

Call `require_fsdp_mark` before trusting its absence.
"""


def require_fsdp_mark() -> None:
    """Raise if FSDP could be in use, but no longer sets `FSDP_MARK`."""
    if dist.is_available() and dist.is_initialized():
        from torch.distributed.fsdp import fully_shard

        require_mention(FSDP_MARK, fully_shard)


def fsdp_groups(module: Any) -> list[FSDPGroup]:
    """Return the groups that `fully_shard(module)` made: one for each mesh with a parameter."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    # Earlier releases allow one mesh for each call.
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def fsdp_users(parameter: Any) -> list[tuple[nn.Module, str]]:
    """Return the modules that hold an `FSDPParameter`, each with its name for it."""
    info = parameter._module_info
    shared = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *shared]


def fsdp_full_shape(parameter: Any) -> torch.Size:
    """Return the shape that an `FSDPParameter` has once it is gathered."""
    return parameter._orig_size


def fsdp_shard(parameter: Any) -> Tensor:
    """Return this rank's part of an `FSDPParameter`, without padding."""
    return parameter._sharded_local_tensor


def fsdp_gathered_dtype(parameter: Any) -> torch.dtype:
    """Return the dtype in which an `FSDPParameter` is gathered, which mixed precision may set."""
    return parameter.param_dtype or parameter._sharded_param_data.dtype


def replace_before_sharding(replacement: Callable[[nn.Parameter, bool], nn.Parameter]) -> None:
    """Make `fully_shard` shard `replacement(parameter, reshards_to_subgroup)` for each parameter.

    The second argument says whether `reshard_after_forward` is a number of ranks.
    """
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    original = FSDPParam.__init__

    @functools.wraps(original)
    def init(
        self: Any,
        param: nn.Parameter,
        module_info: Any,
        mesh_info: Any,
        post_forward_mesh_info: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        to_subgroup = post_forward_mesh_info is not None and post_forward_mesh_info != mesh_info
        param = replacement(param, to_subgroup)
        original(self, param, module_info, mesh_info, post_forward_mesh_info, *args, **kwargs)

    FSDPParam.__init__ = init  # type: ignore[method-assign]


# Whole state dicts of sharded models


def check_before_scattering(check: Callable[[dict[str, object]], None]) -> None:
    """Make `set_model_state_dict(full_state_dict=True)` call `check` before it sends a tensor.

    Every rank calls it, with the model's own entries that are about to be replaced.
    """

    def wrapper(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        keys: Iterable[str] = given.get("keys", given["full_state_dict"])
        own: Mapping[str, object] = given["local_state_dict"]
        check({key: own[key] for key in keys if key in own})
        original(*args, **kwargs)

    _wrap_state_dict_function("_broadcast_tensors", wrapper)
    _wrap_state_dict_function("_distribute_state_dict", wrapper)


def convert_after_gathering(convert: Callable[[object], object]) -> None:
    """Make `get_model_state_dict(full_state_dict=True)` pass each value through `convert`."""

    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, object]:
        return {key: convert(value) for key, value in original(*args, **kwargs).items()}

    _wrap_state_dict_function("_gather_state_dict", wrapper)


def _wrap_state_dict_function(name: str, wrapper: Callable[..., object]) -> None:
    """Route PyTorch's calls of one of its helpers to `wrapper(original, ...)`."""
    from torch.distributed import _state_dict_utils

    original = getattr(_state_dict_utils, name)
    # The second imports the helpers by name, so it gets the wrapper if it is imported later.
    for module in _state_dict_utils, sys.modules.get("torch.distributed.checkpoint.state_dict"):
        if getattr(module, name, None) is original:
            setattr(module, name, functools.partial(wrapper, original))
