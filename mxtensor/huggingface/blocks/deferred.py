"""`Deferred`: a tensor that is not computed yet, since a fusion may never need to store it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import private_api

# The steps that can be deferred.
NORM, LINEAR, ACTIVATION = "norm", "linear", "activation"
PRODUCT, FIRST_HALF, SECOND_HALF = "product", "first half", "second half"
TRANSPOSED, ROTATION = "transposed", "rotation"


class Deferred:
    """The result of `function(*operands)`, where an operand is a tensor or another `Deferred`.

    A chain's last module reads the whole expression from it, and runs that fused. Any other use
    computes it with the model's own modules, so a `forward` that takes an unforeseen branch only
    loses speed.
    """

    # This has a default since Dynamo inspects instances that it has not initialized.
    function: Any = None

    def __init__(self, step: str, function: Callable[..., Tensor], *operands: Any) -> None:
        self.step = step
        self.function = function
        self.operands = operands
        self.is_grad_enabled = torch.is_grad_enabled()
        self.result: Tensor | None = None

    def compute(self) -> Tensor:
        if self.result is None:
            # The first reader may be a statistic under `no_grad`, and a later one need gradients.
            with torch.set_grad_enabled(self.is_grad_enabled):
                self.result = self.function(*[computed(operand) for operand in self.operands])
        return self.result

    def then(self, step: str, function: Callable[..., Any], *others: "Deferred") -> "Deferred":
        """A further step on this value."""
        return Deferred(step, function, self, *others)

    # Attention asks for these before it projects. A norm's are those of its input.

    @property
    def shape(self) -> torch.Size:
        return self._same_shape().shape

    @property
    def device(self) -> torch.device:
        return self._same_shape().device

    def size(self, *dim: Any, **named_dim: Any) -> Any:
        return self._same_shape().size(*dim, **named_dim)

    def _same_shape(self) -> Tensor:
        return computed(self.operands[0] if self.step == NORM else self)  # type: ignore[no-any-return]

    # The two ways in which an MLP gates.

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Deferred) and ACTIVATION in (self.step, other.step):
            return self.then(PRODUCT, operator.mul, other)
        return self.compute() * computed(other)

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        if self.step == LINEAR and chunks == 2 and dim == -1:
            return self.then(FIRST_HALF, _first_half), self.then(SECOND_HALF, _second_half)
        return self.compute().chunk(chunks, dim)

    # What may come between the norm of q or k and the rotary embedding.

    def transpose(self, dim0: int, dim1: int) -> Any:
        if self.step == NORM and (dim0, dim1) == (1, 2):
            return self.then(TRANSPOSED, _transposed)
        return self.compute().transpose(dim0, dim1)

    # Everything else gets the tensor.

    def __getattr__(self, name: str) -> Any:
        if self.function is None:
            raise AttributeError(name)
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = private_api.tree_map_only(Deferred, computed, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_tensor(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any) -> Any:
        return getattr(self.compute(), name)(*[computed(argument) for argument in args])

    return method


# Python looks operators up on the class, past `__getattr__`.
_OPERATORS = (
    "add radd iadd sub rsub isub rmul imul truediv rtruediv itruediv floordiv rfloordiv mod rmod "
    "pow rpow ipow matmul rmatmul neg pos abs lt le gt ge eq ne getitem setitem len iter bool float"
)
for _name in _OPERATORS.split():
    setattr(Deferred, f"__{_name}__", _on_tensor(f"__{_name}__"))


def _first_half(x: Tensor) -> Tensor:
    return x.chunk(2, -1)[0]


def _second_half(x: Tensor) -> Tensor:
    return x.chunk(2, -1)[1]


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def computed(value: Any) -> Any:
    """The tensor that a `Deferred` stands for. Anything else is returned as it is."""
    return value.compute() if isinstance(value, Deferred) else value


def call_on_tensors(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a model's own function, with every `Deferred` among its arguments computed."""
    keywords = {name: computed(value) for name, value in kwargs.items()}
    return function(*[computed(value) for value in args], **keywords)


def is_pending(value: Any, step: str) -> bool:
    """Whether `value` is this step, and nothing has had its tensor to read or to change."""
    return isinstance(value, Deferred) and value.step == step and value.result is None


class ComputedOnAccess:
    """A call's positional arguments for a hook, which seldom reads them."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.args = args

    def __getitem__(self, index: int) -> Any:
        return computed(self.args[index])


class HiddenLayer(NamedTuple):
    """The first half of an MLP: `activation(linear(x))`, which may be multiplied by a gate.

    Attributes:
        linears: The layer that is activated, then the one that gates it if that is another.
        activation: The activation's step.
        gated: Whether there is a gate. With one layer, that is the second half of its output.
    """

    linears: tuple[Deferred, ...]
    activation: Deferred
    gated: bool


def as_hidden_layer(value: Any) -> HiddenLayer | None:
    """The parts of `value` if it is the first half of an MLP, and none of it is computed yet."""
    activation: Any = value
    gate: Any = None
    if is_pending(value, PRODUCT):
        activation, gate = value.operands
        if gate.step == ACTIVATION:
            activation, gate = gate, activation
    if not is_pending(activation, ACTIVATION):
        return None
    (activated,) = activation.operands
    if is_pending(activated, LINEAR):
        if gate is None:
            return HiddenLayer((activated,), activation, gated=False)
        if is_pending(gate, LINEAR) and gate.operands[0] is activated.operands[0]:
            return HiddenLayer((activated, gate), activation, gated=True)
    elif is_pending(activated, FIRST_HALF) and is_pending(gate, SECOND_HALF):
        (joined,) = activated.operands
        if is_pending(joined, LINEAR) and gate.operands[0] is joined:
            return HiddenLayer((joined,), activation, gated=True)
    return None
