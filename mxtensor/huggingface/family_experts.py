"""Experts that a single family of transformers defines, each with a call of its own.

Those that share transformers' common interface are in `experts.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxtensor.huggingface.experts import check_not_sharded
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.quant_kernels.grouped.operators import groups_of
from mxtensor.training import layers, swap
from mxtensor.training.experts.routing import Routing


def _llama4_forward(self: Any, hidden_states: Tensor) -> Tensor:
    """Llama 4's routed experts, from `[experts * tokens, hidden size]` to the same shape.

    The caller gives every token to every expert, scaled by the router's score. That is zero unless
    the token chose the expert, and zeros give zeros, so only the other rows are multiplied.
    """
    check_not_sharded(self.down_proj)
    experts, _, width = self.down_proj.shape
    x = hidden_states.reshape(-1, width)
    is_chosen = (x != 0).any(dim=1).view(experts, -1)
    numbers = torch.arange(experts, device=x.device)[:, None]
    routing = Routing(torch.where(is_chosen, numbers, -1).view(-1, 1), experts)
    groups = groups_of(routing.offsets, x.shape[0])
    state = self._mx_state
    gate_up = state.grouped(routing.dispatch(x), self.gate_up_proj.mT, None, groups, self)
    gate, up = gate_up.chunk(2, dim=-1)
    y = state.grouped(self.act_fn(gate) * up, self.down_proj.mT, None, groups, self)
    return routing.combine(y)


def _jetmoe_forward(self: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
    """One projection of JetMoE's experts. `inputs` is sorted, with `expert_size` rows for each."""
    check_not_sharded(self.weight)
    ends = torch.tensor(expert_size, device=inputs.device).cumsum(0)
    groups = groups_of(ends, inputs.shape[0])
    y: Tensor = self._mx_state.grouped(inputs, self.weight, None, groups, self)
    return y


def _inkling_forward(self: Any, hidden_states: Tensor, gammas: Tensor) -> Tensor:
    """Inkling's shared experts, which all take every token. `gammas` is `[tokens, experts]`."""
    check_not_sharded(self.down_proj)
    experts, width, _ = self.down_proj.shape
    tokens = hidden_states.reshape(-1, width)
    groups = Groups.equal(experts, tokens.shape[0], tokens.device)

    def project(x: Tensor, weight: Tensor) -> Tensor:
        y: Tensor = self._mx_state.grouped(x, weight, None, groups, self)
        return y

    copies = tokens.repeat(experts, 1)
    factors = gammas.reshape(-1, experts).t().reshape(-1, 1)
    hidden = self.act_fn(project(copies, self.gate_proj)) * project(copies, self.up_proj) * factors
    outputs = project(hidden, self.down_proj).view(experts, *hidden_states.shape)
    return outputs.sum(0, dtype=torch.float32).to(hidden_states.dtype)


def _add_kind(family: str, name: str, forward: Callable[..., Tensor], axes: dict[str, int]) -> None:
    """Add the row of one class, given the axis that each of its stacked weights is summed over."""
    qualified_name = f"transformers.models.{family}.modeling_{family}.{name}"
    *_, last_weight = axes
    layers.KINDS[lambda cls: swap.qualified_name(cls) == qualified_name] = layers.LayerKind(
        forward,
        features=lambda module: tuple(getattr(module, last_weight).shape[1:]),
        axes=lambda _: axes,
        grouped=True,
    )


_add_kind("llama4", "Llama4TextExperts", _llama4_forward, {"gate_up_proj": 1, "down_proj": 1})
_add_kind("jetmoe", "JetMoeParallelExperts", _jetmoe_forward, {"weight": 2})
_add_kind(
    "inkling",
    "InklingSharedExperts",
    _inkling_forward,
    {"gate_proj": 2, "up_proj": 2, "down_proj": 2},
)
