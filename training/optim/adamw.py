"""`AdamW`, the optimizer whose moments take a byte each."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mxtensor.quant_kernels.adamw import operators
from mxtensor.quant_kernels.adamw.reference import Coefficients, Operands
from mxtensor.training.optim import in_backward, loading, shards
from mxtensor.training.optim.loading import Group
from mxtensor.training.optim.state import (
    State,
    check_gradient,
    check_parameter,
    local_moments,
    new_state,
)


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with block-scaled 8-bit moments, in 2.06 bytes a parameter.

    The update runs in fp32. Moments, and bf16 or fp16 weights, are then rounded stochastically,
    so that small changes add up with no master copy of the weights. The noise follows from
    counters in the state and not from PyTorch's generator: replicas agree, and a resumed run
    repeats exactly. Parameters under 4,096 elements, and vectors under 65,536, keep fp32 moments.

    `load_state_dict` also takes the state of a `torch.optim.AdamW`.

    Args:
        params: The fp32, bf16 or fp16 parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: What is added to the square root of the second moment.
        weight_decay: The decoupled weight decay, which is multiplied by `lr`.
        maximize: Whether to ascend the gradient.
        foreach: Ignored, so that a call written for torch's AdamW works.
        fused: Ignored too. On a GPU the update is always one fused kernel.
        step_in_backward: Whether to apply and free each gradient as the backward pass completes
            it, so that they never all exist at once. Call `step()` and `zero_grad()` as usual.
            Gradient accumulation, clipping, loss scaling and DDP then raise an error.

    Raises:
        TypeError: If a parameter is packed, complex or fp64, or a gradient is sparse.
        ValueError: If an option is out of range, or a state doesn't fit its parameter.

    Example:
        >>> import torch
        >>> import mxtensor as mx
        >>> layer = torch.nn.Linear(256, 128, bias=False, dtype=torch.bfloat16)
        >>> optimizer = mx.optim.AdamW(layer.parameters(), lr=1e-5)
        >>> layer(torch.randn(4, 256, dtype=torch.bfloat16)).sum().backward()
        >>> optimizer.step()
        >>> state = optimizer.state[layer.weight].values()
        >>> sum(value.nbytes for value in state if torch.is_tensor(value)) / layer.weight.numel()
        2.0625
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        step_in_backward: bool = False,
    ) -> None:
        self._steps_in_backward = step_in_backward
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "state_version": loading.STATE_VERSION,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, with the optimizer's options for those that it lacks."""
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        # The group is taken out while it is checked, so that a refused one leaves no trace.
        parameters = self.param_groups.pop()["params"]
        if len(set(parameters)) != len(parameters):
            raise ValueError("a parameter is in its group twice; pass a tied weight only once")
        for parameter in parameters:
            check_parameter(parameter)
        self.param_groups.append(param_group)
        self._take_over_hooks(len(self.param_groups) - 1)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_steps_in_backward": self._steps_in_backward}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A parameter's hooks are not copied or pickled. `load_state_dict` calls this too, but
        # without this key.
        if state.get("_steps_in_backward"):
            for index in range(len(self.param_groups)):
                self._take_over_hooks(index)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return the result of `closure`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._forget_applied()
        self._update(
            (parameter, index)
            for index, group in enumerate(self.param_groups)
            for parameter in group["params"]
            if parameter.grad is not None
        )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients. Those that `step_in_backward` has applied always become None."""
        self._forget_applied()
        super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this optimizer or of `torch.optim.AdamW`. An error changes nothing."""
        states: dict[Tensor, State] = {}

        # The base class would cast each tensor to its parameter's dtype, so the states go around
        # it: out after the user's hooks have run, and back in before the user's next ones.
        def take_states(_: object, stored: dict[str, Any]) -> dict[str, Any]:
            groups = [loading.loaded_group(g, self.defaults) for g in stored["param_groups"]]
            states.update(loading.loaded_states(stored, self.param_groups, self.state))
            return {"state": {}, "param_groups": groups}

        def put_states(_: object) -> None:
            self.state.update(states)

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def _take_over_hooks(self, group_index: int) -> None:
        """Remove an earlier optimizer's hooks from a group's parameters, and add any of ours."""
        for parameter in self.param_groups[group_index]["params"]:
            in_backward.release(parameter)
            if self._steps_in_backward and parameter.requires_grad:
                in_backward.apply_on_arrival(parameter, self._step_one, group_index)

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _forget_applied(self) -> None:
        if self._steps_in_backward:
            for parameter in self._parameters():
                in_backward.forget_applied(parameter)

    @torch.compiler.disable
    def _step_one(self, parameter: Tensor, group_index: int) -> None:
        self._update([(parameter, group_index)])

    @torch.no_grad()
    def _update(self, parameters: Iterable[tuple[Tensor, int]]) -> None:
        """Update parameters, each given with its group's index. All are checked before any is."""
        batches: dict[tuple[int, int, torch.device], list[Operands]] = {}
        states: dict[Tensor, State] = {}
        positions: dict[Tensor, int] = {}
        for parameter, group_index in parameters:
            check_parameter(parameter)
            weight = shards.local(parameter)
            grad = shards.local_like(parameter.grad, parameter)  # type: ignore[arg-type]
            check_gradient(weight, grad)
            state = self.state.get(parameter)
            if not state:
                positions = positions or {p: at for at, p in enumerate(self._parameters())}
                state = new_state(parameter, seed=positions[parameter])
            states[parameter] = state
            if weight.numel():
                operands = Operands(weight, grad, local_moments(state, weight), state["seed"])
                key = group_index, int(state["step"]) + 1, weight.device
                batches.setdefault(key, []).append(operands)

        if any(device.type == "cuda" for _, _, device in batches):
            _refuse_capture()
        for (group_index, step, _), batch in batches.items():
            _run(batch, self.param_groups[group_index], step)
        for state in states.values():
            state["step"] += 1
        self.state.update(states)
        # The kernel writes through raw pointers, which autograd would not notice.
        torch.autograd.graph.increment_version(list(states))


def _run(batch: list[Operands], group: Group, step: int) -> None:
    """Update parameters of one group and one device, which are all at the same step."""
    coefficients = Coefficients.for_step(
        step,
        lr=group["lr"],
        betas=group["betas"],
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        maximize=group["maximize"],
    )
    contiguous = []
    for operands in batch:
        weight, grad = operands.weight, operands.grad
        if weight.is_contiguous() and grad.is_contiguous():
            contiguous.append(operands)
        else:
            # One at a time, so that the copies never add up.
            copied = operands._replace(weight=weight.contiguous(), grad=grad.contiguous())
            operators.adamw([copied], coefficients, step)
            weight.copy_(copied.weight)
    if contiguous:
        operators.adamw(contiguous, coefficients, step)


def _refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "mx.optim.AdamW counts its steps on the host, so a CUDA graph would repeat one step's "
            "learning rate and noise; call step() outside the graph"
        )


def _check_options(group: Group) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name} must be 0 or more, but it is {group[name]}")
    betas = group["betas"]
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 up to but not 1, but they are {betas}")
    if group.get("amsgrad"):
        raise ValueError("mx.optim.AdamW has no amsgrad; give this group to torch.optim.AdamW")
