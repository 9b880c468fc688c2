"""Stand-ins for modules. They last for one call, and leave the modules themselves unchanged."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from mxtensor import private_api
from mxtensor.huggingface.blocks.deferred import ComputedOnAccess, call_on_tensors, computed


class _StandIn:
    """Passes for a module: attributes are read from it and written to it.

    It also does so in `isinstance`, in `super()` and as a key, since attention functions and
    subclasses are given it.
    """

    # These have defaults since Dynamo inspects instances that it has not initialized.
    _mx_module: Any = None
    _mx_methods: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name in self._mx_methods and name not in self._mx_module.__dict__:
            # Not `MethodType`, which Dynamo can't trace.
            return getattr(type(self._mx_module), name).__get__(self)
        return getattr(self._mx_module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._mx_module, name, computed(value))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if self._mx_module is None else type(self._mx_module)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._mx_module

    def __hash__(self) -> int:
        return hash(self._mx_module)


class Overlay(_StandIn):
    """A module in which some children are replaced, and on which its own `forward` can run.

    Args:
        module: The module.
        forward: What a call runs, with the overlay as its `self`.
        methods: The module's other methods that must get the overlay as their `self`.
        children: The replacements, by name.
    """

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        methods: tuple[str, ...],
        children: Mapping[str, object],
    ) -> None:
        object.__setattr__(self, "_mx_module", module)
        object.__setattr__(self, "_mx_forward", forward)
        object.__setattr__(self, "_mx_methods", methods)
        for name, child in children.items():
            object.__setattr__(self, name, child)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self._mx_forward(self, *args, **kwargs)
        # These can only be the hooks that collect `output_attentions` and its like.
        for hook in private_api.forward_hooks(self._mx_module).values():
            hook(self._mx_module, ComputedOnAccess(args), output)
        return output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._mx_forward(self, *args, **kwargs)


class Replacement(_StandIn):
    """A module whose call on one argument `x` is replaced by `function(x, *constants)`."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], *constants: int) -> None:
        object.__setattr__(self, "_mx_module", module)
        object.__setattr__(self, "_mx_function", function)
        object.__setattr__(self, "_mx_constants", constants)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return self._mx_function(args[0], *self._mx_constants)
        return call_on_tensors(self._mx_module, *args, **kwargs)

    forward = __call__
