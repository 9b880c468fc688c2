"""peft's LoRA on packed experts, which stay packed.

For `target_parameters`, peft adds the update to the weight on every call, so backward would hold a
dequantized copy of all the experts. Here the update is two more grouped GEMMs, of low rank:

    y = x @ W[e].T + scaling * (x @ A[e].T) @ B[e].T
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.serving import libraries
from mxtensor.serving.state import PackedState
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers
from mxtensor.training.linear.state import UNQUANTIZED


class ParameterWrapper(Protocol):
    """What is used of peft's `ParamWrapper`, which adapts one parameter of a module."""

    lora_A: nn.ModuleDict

    def get_base_layer(self) -> nn.Module: ...

    def get_param(self) -> Tensor: ...

    def get_delta_factors(self, adapter_name: str) -> tuple[Tensor, Tensor, float]:
        """`left`, `right` and `scaling`, where the update is `scaling * left @ right`."""


class Update(NamedTuple):
    """One adapter's update of a stack of experts.

    Attributes:
        weight: The packed parameter that it belongs to.
        a: `[experts, rank, in_features]`.
        b: `[experts, out_features, rank]`.
    """

    weight: QuantizedTensor
    a: Tensor
    b: Tensor
    scaling: float


class AdaptedState(PackedState):
    """Stands in for the state of packed experts during a call, and adds their adapters' updates."""

    def __init__(self, state: PackedState, updates: Sequence[Update]) -> None:
        vars(self).update(vars(state))
        self.inner = state
        self.updates = updates

    def grouped(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, module: nn.Module
    ) -> Tensor:
        y = self.inner.grouped(x, weight, bias, groups, module)
        for update in self.updates:
            # `weight` may be the parameter's transpose, and all views share one count of writes.
            if isinstance(weight, QuantizedTensor) and weight._writes is update.weight._writes:
                low_rank = UNQUANTIZED.grouped(x, update.a.to(x.dtype), None, groups, module)
                delta = UNQUANTIZED.grouped(low_rank, update.b.to(x.dtype), None, groups, module)
                y = y.add(delta, alpha=update.scaling)
        return y


def _update_of(wrapper: ParameterWrapper, adapter: str, weight: QuantizedTensor) -> Update:
    left, right, scaling = wrapper.get_delta_factors(adapter)
    is_stored_transposed = weight.axis == 1
    a, b = (left.mT, right.mT) if is_stored_transposed else (right, left)
    return Update(weight, a, b, scaling)


@contextlib.contextmanager
def _activate(
    original: Callable[..., AbstractContextManager[None]],
    wrapper: ParameterWrapper,
    active_adapters: list[str],
) -> Iterator[None]:
    """The context in which peft calls the module. On all but packed experts, it is peft's own."""
    module, weight = wrapper.get_base_layer(), wrapper.get_param()
    state = layers.state_of(module)
    if not (
        isinstance(state, PackedState) and isinstance(weight, QuantizedTensor) and weight.ndim == 3
    ):
        with original(wrapper, active_adapters):
            yield
        return
    adapters = [name for name in active_adapters if name in wrapper.lora_A]
    updates = [_update_of(wrapper, name, weight) for name in adapters]
    vars(module)["_mx_state"] = AdaptedState(state, updates)
    try:
        yield
    finally:
        vars(module)["_mx_state"] = state


libraries.ADAPTERS.append(lambda: private_api.wrap_peft_parameter_lora(_activate))
