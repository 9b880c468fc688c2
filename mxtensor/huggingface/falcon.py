"""Falcon's linear layer, whose `forward` of its own is only `F.linear` in two steps."""

from mxtensor.training import layers, swap


def _is_falcon_linear(cls: type) -> bool:
    return swap.qualified_name(cls) == "transformers.models.falcon.modeling_falcon.FalconLinear"


layers.KINDS[_is_falcon_linear] = layers.LINEAR
