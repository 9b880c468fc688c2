"""The modules of a stock model as operations of the fuser, which then stands in for their calls."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mxtensor import private_api
from mxtensor.training import layers
from mxtensor.training.fuser import fusions as _fusions  # noqa: F401 (registers the rules)
from mxtensor.training.fuser import rules
from mxtensor.training.fuser.activations import Activation
from mxtensor.training.fuser.adapters import wrapper_kind
from mxtensor.training.fuser.norms import Norm
from mxtensor.training.fuser.operation import Context, Operation, present
from mxtensor.training.fuser.run import run
from mxtensor.training.fuser.stock_linears import AdaptedLinears, StockLinears
from mxtensor.training.linear.dtensor import awaits_gather
from mxtensor.training.linear.state import TrainingState

__all__ = [
    "HeadNorm",
    "StockActivation",
    "StockLinears",
    "StockNorm",
    "linear_features",
    "obstacle",
    "run_stock",
]


class StockNorm(Norm):
    """A norm over the last dimension. `function` is one of the norms in `formats.sources`."""

    def __init__(self, function: str, weight: Tensor, bias: Tensor | None, eps: float) -> None:
        self._function, self.weight, self.bias, self.eps = function, weight, bias, eps
        self.normalized_shape = tuple(weight.shape)

    def _op_parameters(self) -> dict[str, Tensor]:
        return present(weight=self.weight, bias=self.bias)


class HeadNorm(StockNorm):
    """The norm of each head of q or k, which are read and held where their GEMM wrote them.

    Its input is `[batch, tokens, heads, size]`, or a view with heads before tokens.
    """

    def op_forward(self, ctx: Context, x: Tensor) -> Tensor:
        dims = (1, 2) if x.stride(1) < x.stride(2) else (1, 1)
        source, normalized = self._normalize(ctx, x.transpose(*dims).detach())
        ctx.saved = source, dims
        result: Tensor = normalized.transpose(*dims).detach()
        return result

    def op_backward(self, ctx: Context, grad: Any) -> Tensor:
        source, dims = ctx.saved
        return self._gradients(ctx, source, [grad.transpose(*dims)], None).transpose(*dims)

    def _signature(self) -> Hashable:
        return HeadNorm, super()._signature()


class StockActivation(Activation):
    """An activation. A `gated` one takes the two outputs, or the halves of the one, before it."""

    _passes_tuples = True

    def __init__(self, function: str, *, gated: bool, save_quantized: bool) -> None:
        self._function, self._gated, self.save_quantized = function, gated, save_quantized


def linear_features(module: nn.Module) -> tuple[int, int] | None:
    """The input and output features of a linear layer, wrapped or not. None for other modules."""
    if wrapper := wrapper_kind(module):
        module = wrapper.base(module)
    kind = layers.kind_of(module)
    if kind is None or kind.weight is None:
        return None
    in_features, out_features = kind.features(module)
    return in_features, out_features


def obstacle(modules: Sequence[Any], names: Sequence[str]) -> str | None:
    """Why `StockLinears` can't stand in for these modules right now, or None if it can."""
    setups = []
    for linear, name in zip(modules, names, strict=True):
        if wrapper := wrapper_kind(linear):
            adapter = wrapper.adapter(linear)
            if isinstance(adapter, str):
                return f"{name} {adapter}"
            linear = wrapper.base(linear)
        kind = getattr(type(linear), "_mx_kind", None)
        if kind is None or kind.weight is None or type(linear).forward is not kind.forward:
            return f"{name} is wrapped or not converted"
        if private_api.is_intercepted(linear):
            return f"{name} has hooks"
        state = linear._mx_state
        if type(state) is TrainingState:
            weight = private_api.own_parameters(linear).get("weight")
            if isinstance(weight, DTensor) and not awaits_gather(linear, weight):
                return f"{name} has a sharded weight"
            setups.append((state.recipe_json, linear.training))
        elif state is not None and state.is_packed:
            is_sharded = awaits_gather(linear, private_api.own_parameters(linear).get("weight"))
            if torch.compiler.is_compiling() or not (
                is_sharded or state.is_frozen(kind.weight(linear))
            ):
                return f"{name} is packed, and being compiled or given another weight"
            setups.append(("packed", False))
        else:
            return f"{name} is being audited, or is not converted"
        if setups[-1] != setups[0]:
            return f"{name} and {names[0]} have different recipes, or only one is training"
    return None


def run_stock(
    ops: Sequence[Operation], names: Sequence[str], x: Tensor, extras: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """`run` the operations as one autograd node, under the built-in rules alone.

    If the last one is `StockLinears`, the result begins with one output for each of its layers.
    """
    adapted = [
        AdaptedLinears(op) if type(op) is StockLinears and op.has_adapters else op for op in ops
    ]
    outputs = run(adapted, names, x, extras, rules.BUILT_IN)
    last = ops[-1]
    if type(last) is not StockLinears or len(last.members) == 1:
        return outputs
    widths = [member.shape[0] for member in last.members]
    if outputs[0].shape[-1] == widths[0]:
        return outputs
    joined, *extra_outputs = outputs
    # Nothing holds the joined output, so its parts may be changed in place like any layer's output.
    split = Tensor.split if torch.compiler.is_compiling() else Tensor.unsafe_split_with_sizes
    *parts, final = split(joined, widths, -1)
    copies = last.copies_last and joined.requires_grad
    return *parts, final.contiguous() if copies else final, *extra_outputs
