"""transformers' expert modules: all those that its `use_experts_implementation` describes."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from mxtensor import private_api
from mxtensor.quant_kernels.grouped.operators import groups_of
from mxtensor.training import layers
from mxtensor.training.experts.routing import Routing


def is_experts_class(cls: type) -> bool:
    """Whether transformers' `use_experts_implementation` has decorated this class.

    The decorator's promise is that any implementation of its own may replace the forward.
    """
    namespace = getattr(vars(cls).get("forward"), "__globals__", {})
    return namespace.get("__name__") == "transformers.integrations.moe"


def weight_names(module: Any) -> tuple[str, str]:
    """The names of the experts' stacked up and down projections."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def axes(module: Any) -> dict[str, int]:
    """The experts' stacked weights, each with the axis that the forward sums over."""
    return dict.fromkeys(weight_names(module), 1 if module.is_transposed else 2)


def features(module: Any) -> tuple[int, ...]:
    """One expert's input and output widths, in the order in which they are stored."""
    return tuple(module.down_proj.shape[1:])


def check_not_sharded(weight: Tensor) -> None:
    if isinstance(weight, DTensor):
        raise TypeError(
            "converted experts need their own weights as plain tensors, not DTensors; leave them "
            "out with convert_to_mx(skip=...), or use mx.grouped_mm and mx.distributed.all_to_all"
        )


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The experts' MLPs, as two grouped GEMMs. Returns `[tokens, hidden size]`.

    Args:
        hidden_states: `[tokens, hidden size]`.
        top_k_index: `[tokens, k]`, the experts that each token goes to.
        top_k_weights: `[tokens, k]`, the weight of each one's output.
    """
    check_not_sharded(self.down_proj)
    routing = Routing(top_k_index, self.down_proj.shape[0], top_k_weights)
    groups = groups_of(routing.offsets, top_k_index.numel())
    up, down = weight_names(self)

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(self, name).mT if self.is_transposed else getattr(self, name)
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        y: Tensor = self._mx_state.grouped(x, weight, bias, groups, self)
        return y

    hidden = project(routing.dispatch(hidden_states), up)
    is_gated = up == "gate_up_proj"
    hidden = private_api.apply_expert_gate(self, hidden) if is_gated else self.act_fn(hidden)
    y = project(hidden, down)
    if getattr(self, "has_post_expert_norm", False):
        y = private_api.apply_post_expert_norm(
            self, y, routing._experts.clamp(max=groups.number - 1)
        )
    return routing.combine(y).to(hidden_states.dtype)


layers.KINDS[is_experts_class] = layers.LayerKind(forward, features, axes, grouped=True)
