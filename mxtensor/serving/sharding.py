"""Makes PyTorch's `fully_shard` keep packed weights packed.

FSDP lets a tensor subclass say how it is gathered, but not how it is split: it copies each shard
into `new_zeros`, which for a packed weight must stay plain. So when a model is first packed, FSDP
is made to take a `PackedShard` in the place of each packed weight. Other parameters pass unchanged.
"""

import functools

import torch.distributed as dist
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.serving import libraries
from mxtensor.serving.weight_shard import ONLY_WHOLE, PackedShard, placeholder_of
from mxtensor.tensor.quantized import QuantizedTensor


def _shardable(parameter: nn.Parameter, reshards_to_subgroup: bool) -> nn.Parameter:
    """What FSDP is to shard for this parameter."""
    if not isinstance(parameter, QuantizedTensor) or parameter._writes.scale_mode is None:
        return parameter
    if reshards_to_subgroup:
        raise ValueError(
            "a packed weight can't be resharded to a number of ranks; pass True or False as "
            "reshard_after_forward, or use a 2-D mesh"
        )
    _wrap_whole_state_dicts()
    # Whatever the flag says: FSDP sets it on a tensor subclass that it moves to the mesh's device.
    return nn.Parameter(PackedShard.of(parameter), requires_grad=False)


def _refuse_whole_weights(replaced: dict[str, object]) -> None:
    """Raise on every rank, where PyTorch would send packed bytes to ranks that expect values."""
    for key, own in replaced.items():
        if isinstance(own, Tensor) and placeholder_of(own) is not own:
            raise ValueError(
                f"{key!r} is packed and sharded, so it takes no whole tensor. {ONLY_WHOLE}"
            )


def _as_weight(value: object) -> object:
    """A gathered value. On a mesh of one rank PyTorch gathers nothing, and gives the shard."""
    return value.weight() if isinstance(value, PackedShard) else value


@functools.cache
def _wrap_whole_state_dicts() -> None:
    private_api.check_before_scattering(_refuse_whole_weights)
    private_api.convert_after_gathering(_as_weight)


@functools.cache
def wrap_fsdp() -> None:
    """Make `fully_shard` take packed weights. It runs once."""
    if dist.is_available():
        private_api.replace_before_sharding(_shardable)


libraries.ADAPTERS.append(wrap_fsdp)
