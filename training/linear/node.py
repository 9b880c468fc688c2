"""The one autograd node of quantized layers, which runs each of its two passes by a plan.

A `Program` says what the passes compute, in ordinary Python. That code runs when a signature is
new, under a compiler, and while something watches. All other calls only repeat its launches.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.runtime.plans.cache import planned
from mxtensor.quant_kernels.runtime.plans.recorder import active_recorder
from mxtensor.training.linear.export import is_exporting, without_backward
from mxtensor.training.linear.saved import put_tensors, take_sizes, take_tensors


class Forward(NamedTuple):
    """What a program's forward gives.

    Attributes:
        outputs: The node's outputs.
        saved: What the backward gets: tensors and constants, in nested tuples, lists and dicts.
            Calls with one signature share the constants, so none may belong to one module.
        constant_outputs: The indices of the outputs that have no gradient.
        byproducts: Tensors for the program's `keep`, in nested tuples and lists.
    """

    outputs: tuple[Tensor, ...]
    saved: Any
    constant_outputs: tuple[int, ...] = ()
    byproducts: Any = None


class Program(Protocol):
    """One call's two passes. Neither may read a tensor that it was not given."""

    @property
    def key(self) -> Hashable | None:
        """All that the passes depend on but their tensors' metadata. None forbids a plan."""

    def forward(self, tensors: list[Tensor]) -> Forward:
        """Compute the outputs from the node's inputs."""

    def backward(self, saved: Any, grads: list[Tensor]) -> Sequence[Tensor | None]:
        """The gradient of each of the node's inputs, from those of its outputs."""


def run_node(program: Program, tensors: list[Tensor], *, needs_grad: bool) -> tuple[Tensor, ...]:
    """Return the program's outputs. `needs_grad` says whether a backward may follow."""
    outputs: tuple[Tensor, ...]
    if torch.compiler.is_compiling():
        if needs_grad:
            outputs = QuantizedNode.apply(program, *tensors)
        else:
            # Without gradients, Dynamo miscounts the arguments of a node that takes `*tensors`.
            with torch.no_grad():
                outputs = program.forward(tensors).outputs
        return tuple(without_backward(y, tensors) for y in outputs) if is_exporting() else outputs
    # In forward mode it is the node that refuses a tangent, which would otherwise be dropped.
    if needs_grad or private_api.is_forward_mode_active():
        outputs = _apply_eagerly(program, *tensors)
    elif program.key is None:
        # Not in the node, where delayed scaling would take this for a reentrant checkpoint.
        with torch.no_grad():
            outputs = program.forward(tensors).outputs
    else:
        outputs = planned(program.key, _outputs_alone, program, tensors)
    return outputs


def gradient_needs(tensors: list[Tensor]) -> tuple[bool, ...]:
    """Whether each of a node's inputs needs a gradient."""
    if not torch.is_grad_enabled():
        return (False,) * len(tensors)
    return tuple([tensor.requires_grad for tensor in tensors])


def refuse_second_derivative() -> None:
    """Raise if the running backward has `create_graph=True`, which leaves grad mode on."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a converted layer has no second derivative, so create_graph=True would be wrong; "
            "leave the layer out with convert_to_mx(skip=...)"
        )


class _Layout:
    """What a forward leaves beside its tensors. It is the key of the backward's plans.

    It moves the saved tensors to `held`, and after those any sizes that a template follows.
    """

    def __init__(self, forward: Forward, held: list[Any]) -> None:
        self.saved = take_tensors(forward.saved, held)
        self.tensor_count = len(held)
        self.output_count = len(forward.outputs)
        self.constant_outputs = forward.constant_outputs
        self.is_traced = torch.compiler.is_compiling()
        self.is_planned = not self.is_traced and active_recorder() is not None
        if self.is_planned:
            self.saved = take_sizes(self.saved, held)


class QuantizedNode(torch.autograd.Function):
    """The autograd node of a `Program`."""

    @staticmethod
    def forward(ctx: Any, program: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, held, ctx.sizes, layout, byproducts = planned(
            program.key, _forward, program, list(tensors), has_templates=True, has_graphs=True
        )
        if layout.is_traced:
            # torch 2.11 returns every intermediate too. If one of those is the same tensor as an
            # output, as after a `to` that changes nothing, it gets that output's gradient.
            outputs = tuple([y.detach() for y in outputs])
        ctx.save_for_backward(*held)
        ctx.program = program
        ctx.layout = layout
        if layout.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[index] for index in layout.constant_outputs])
        if byproducts is not None:
            program.keep(byproducts)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        layout = ctx.layout
        tensors = [*grads, *ctx.saved_tensors, *ctx.sizes]
        if not torch.compiler.is_compiling():
            # So that each tensor is freed after its last use.
            ctx.maybe_clear_saved_tensors()
        key = layout if layout.is_planned else None
        call = ctx.program, layout
        return planned(key, _backward, call, tensors, has_templates=True, has_graphs=True)


_apply_eagerly = private_api.direct_apply(QuantizedNode)


def _outputs_alone(program: Program, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return program.forward(tensors).outputs


def _forward(
    program: Program, tensors: list[Tensor]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], tuple[int, ...], _Layout, Any]:
    forward = program.forward(tensors)
    held: list[Any] = []
    layout = _Layout(forward, held)
    saved, sizes = tuple(held[: layout.tensor_count]), tuple(held[layout.tensor_count :])
    return forward.outputs, saved, sizes, layout, forward.byproducts


def _backward(call: tuple[Program, _Layout], tensors: list[Tensor]) -> tuple[Tensor | None, ...]:
    program, layout = call
    grads = tensors[: layout.output_count]
    saved = put_tensors(layout.saved, tensors[layout.output_count :])
    tensors.clear()
    return None, *program.backward(saved, grads)
