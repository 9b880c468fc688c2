"""Runs a block's `forward` on meta tensors, and records what becomes of each module's result.

The block is only read: no hook fires, and what its code assigns or appends goes to stand-ins.
"""

import copy
import inspect
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.huggingface.blocks import deferred, formulas, rotary
from mxtensor.huggingface.blocks.deferred import ACTIVATION, LINEAR, NORM, Deferred, computed
from mxtensor.huggingface.blocks.formulas import Formula
from mxtensor.quant_kernels.formats import sources
from mxtensor.training import layers
from mxtensor.training.fuser import stock

_BATCH, _TOKENS = 2, 8


@dataclass(eq=False)
class Step:
    """One call of a norm, a linear layer or an activation; or one of the steps in between.

    Attributes:
        kind: One of the steps in `deferred`.
        path: The module's name in the block, or "" if no module does it.
        source: The step that gave its input, or the tensor if no step did.
        result: A meta tensor.
        circumstances: What must be the same in steps that are run together: the grad mode, the
            depth of autocast contexts, and the version of the tensor that they start from.
        users: The steps that took the result.
        is_read: Whether anything else used the result or kept it.
        seen_by: The modules that were given the result as an argument.
        hidden_layer: For the last layer of an MLP: the layers before it, then the activation.
    """

    kind: str
    path: str
    source: "Step | Tensor"
    result: Tensor
    circumstances: tuple[bool, int, int]
    users: list["Step"] = field(default_factory=list)
    is_read: bool = False
    seen_by: set[str] = field(default_factory=set)
    hidden_layer: list["Step"] = field(default_factory=list)

    @property
    def is_overwritten(self) -> bool:
        return private_api.version_of(self.result) > 0

    @property
    def keeps_source(self) -> bool:
        """Whether the tensor that it starts from was not written to afterwards."""
        *_, version_then = self.circumstances
        *_, version_now = _circumstances(self.source)
        return version_now == version_then


@dataclass
class Recording:
    """What a block did.

    Attributes:
        steps: In the order of their calls.
        formulas: Those of its norms and activations, by name.
        methods: For each module, the methods that it called on itself.
        failed: The modules that raised an error, and whose results were guessed.
        returned: What the block returned.
    """

    steps: list[Step] = field(default_factory=list)
    formulas: dict[str, Formula] = field(default_factory=dict)
    methods: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    failed: set[str] = field(default_factory=set)
    returned: list[Tensor] = field(default_factory=list)
    alive: "weakref.WeakValueDictionary[Step, _Traced]" = field(
        default_factory=weakref.WeakValueDictionary
    )


class _Traced(Deferred):
    """A deferred value that notes its uses in its `Step`."""

    def __init__(
        self, recording: Recording, kind: str, path: str, result: Tensor, *operands: Any
    ) -> None:
        super().__init__(kind, lambda *_: result, *operands)
        source = operands[0].record if type(operands[0]) is _Traced else operands[0]
        self.recording = recording
        self.record: Step = Step(kind, path, source, result, _circumstances(source))
        for operand in operands:
            if type(operand) is _Traced:
                operand.record.users.append(self.record)
        recording.steps.append(self.record)
        recording.alive[self.record] = self

    def compute(self) -> Tensor:
        self.record.is_read = True
        self.result = self.record.result
        return self.result

    def then(self, step: str, function: Callable[..., Tensor], *others: Deferred) -> Deferred:
        result = function(*[_meta(value) for value in (self, *others)])
        return _Traced(self.recording, step, "", result, self, *others)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance(x, Tensor)` asks this. Code that cares must be given a real tensor.
        self.record.is_read = True
        return _Traced


def _meta(value: Any) -> Tensor:
    tensor: Tensor = value.record.result if type(value) is _Traced else value
    return tensor


def _circumstances(source: Step | Tensor) -> tuple[bool, int, int]:
    while isinstance(source, Step) and not source.is_read:
        source = source.source
    start = source.result if isinstance(source, Step) else source
    torch.autocast_increment_nesting()
    autocast_depth = torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), autocast_depth, private_api.version_of(start)


class _Double:
    """Stands in for a module, with meta tensors for its own and doubles for its children."""

    def __init__(self, recording: Recording, path: str, module: nn.Module) -> None:
        self._mx_recording, self._mx_path, self._mx_module = recording, path, module
        # Training takes the more branches, such as dropout.
        self.training, self.gradient_checkpointing = True, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._mx_module)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._mx_module, name)
        if isinstance(value, nn.Module):
            value = _Double(self._mx_recording, join(self._mx_path, name), value)
        elif isinstance(value, Tensor):
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            value = torch.empty(value.shape, dtype=dtype, device="meta")
        elif isinstance(value, MethodType) and value.__self__ is self._mx_module:
            self._mx_recording.methods[self._mx_path].add(name)
            return MethodType(value.__func__, self)
        elif name == "config":
            value = private_api.with_eager_attention(value)
        elif isinstance(value, (list, dict, set)):
            value = copy.copy(value)
        setattr(self, name, value)
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording, path, module = self._mx_recording, self._mx_path, self._mx_module
        inputs = [x for x in (*args, *kwargs.values()) if issubclass(type(x), (Tensor, _Traced))]
        if len(args) == len(inputs) == 1 and not kwargs:
            traced = _step_of(recording, path, module, inputs[0])
            if traced is not None:
                return traced
        for value in inputs:
            if type(value) is _Traced:
                value.record.seen_by.add(path)
        # Experts are not run, since they may fetch kernels. They can't be fused with anything.
        if layers.kind_of(module) is None:
            forward = type(module).forward
            try:
                return (rotary.with_fused_rotary(forward) or forward)(self, *args, **kwargs)
            except Exception:  # Such as a shape that depends on values, which meta tensors lack.
                recording.failed.add(path)
        first, *_ = [computed(value) for value in inputs]
        return torch.empty_like(first)

    forward = __call__


def _step_of(recording: Recording, path: str, module: nn.Module, x: Any) -> _Traced | None:
    """A module's deferred result, if it is a linear layer, a norm or an activation."""
    shape = _meta(x).shape
    if features := stock.linear_features(module):
        in_features, out_features = features
        if shape[-1] != in_features:
            raise ValueError(f"{path} takes {in_features} features, not {shape[-1]}")
        hidden = deferred.as_hidden_layer(x)
        y = _Traced(recording, LINEAR, path, _meta(x).new_empty(*shape[:-1], out_features), x)
        if hidden is not None:
            y.record.hidden_layer = [part.record for part in (*hidden.linears, hidden.activation)]
        return y
    formula = formulas.recognize(module)
    if formula is None:
        return None
    recording.formulas[path] = formula
    if sources.parse_function(formula.function).is_norm:
        return _Traced(recording, NORM, path, torch.empty_like(_meta(x)), computed(x))
    return _Traced(recording, ACTIVATION, path, torch.empty_like(_meta(x)), x)


def join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def record(block: nn.Module, forward: Callable[..., Any]) -> Recording | str:
    """What `forward` does with the block's modules, or why that can't be told.

    Nothing says what arguments a block takes, so this tries a few, and keeps the best run.
    """
    best: Recording | str = "it has no linear layer"
    with formulas.laboratory(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for width, kwargs in _guesses(block, forward):
            try:
                recording = _run(block, forward, width, kwargs)
            except Exception as error:  # It is someone else's code, on arguments that we guessed.
                if isinstance(best, str):
                    best = f"its forward fails on meta tensors ({type(error).__name__})"
                continue
            if isinstance(best, str) or len(recording.failed) < len(best.failed):
                best = recording
            if not recording.failed:
                break
    return best


def _run(
    block: nn.Module, forward: Callable[..., Any], width: int, kwargs: dict[str, Any]
) -> Recording:
    recording = Recording()
    double = _Double(recording, "", block)
    with torch.device("meta"):
        output = forward(double, torch.empty(_BATCH, _TOKENS, width, dtype=torch.float32), **kwargs)
    # A value that outlives the call was returned or stored, and so has to be a real tensor.
    for step in list(recording.alive):
        step.is_read = True
    outputs = output if type(output) is tuple else (output,)
    recording.returned = [_meta(value) for value in outputs]
    return recording


def _guesses(block: nn.Module, forward: Callable[..., Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Widths for the block's input, each with the block's other arguments."""
    _, _, *others = inspect.signature(forward).parameters.values()
    kwargs: dict[str, Any] = {
        parameter.name: None
        for parameter in others
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    modules = list(block.modules())
    all_features = filter(None, map(stock.linear_features, modules))
    widths = list(dict.fromkeys(in_features for in_features, _ in all_features))
    heads = [size for module in modules if type(size := vars(module).get("head_dim")) is int]
    takes_tables = any(parameter.name == "position_embeddings" for parameter in others)
    for width in widths[:3]:
        if not takes_tables:
            yield width, kwargs
            continue
        # Tables of width 1 fit most rotary embeddings, by broadcasting.
        for size in 1, *heads[:1], 2:
            table = torch.empty(_BATCH, _TOKENS, size, dtype=torch.float32, device="meta")
            yield width, kwargs | {"position_embeddings": (table, table)}
