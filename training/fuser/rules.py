"""The rules that say what fuses, and the plan that they give for a run of operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from mxtensor.training.fuser.operation import Context


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """Stands in for the first `length` operations that a rule was shown.

    `run(contexts, x)` gets their contexts, in forward order. In a forward, `x` is the first one's
    input and the result is the last one's output. In a backward, they are the gradients of these.
    A forward fusion may bring its own `backward`, which then runs whatever the backward rules say.
    """

    name: str
    length: int
    run: Callable[[Sequence[Context], Any], Any]
    backward: Callable[[Sequence[Context], Any], Any] | None = None


Rule = Callable[[Sequence[Any]], Fusion | None]
AnyRule = TypeVar("AnyRule", bound=Rule)


class Rules(NamedTuple):
    """Newest first. `known` keeps the plans, if the operations' names are enough to fix them."""

    forward: list[Rule]
    backward: list[Rule]
    known: dict[Any, Any] | None = None

    def plans(self, ops: Sequence[Any], names: Sequence[str], first: int) -> Any:
        """The forward's spans, and the backward's from operation `first` on."""
        known = {} if torch.compiler.is_compiling() or self.known is None else self.known
        key = first, *names
        if key not in known:
            forward = _plan([Span(0, len(ops), None)], ops, names, self.forward)
            known[key] = forward, _plan(_settled(forward, first), ops, names, self.backward)
        return known[key]


RULES = Rules([], [])


def register_forward_rule(rule: AnyRule) -> AnyRule:
    """Add `rule(ops)`, which gives a `Fusion` that starts at `ops[0]`, or None.

    The newest rule has the first pick. Works as a decorator.
    """
    return _register(rule, RULES.forward)


def register_backward_rule(rule: AnyRule) -> AnyRule:
    """As `register_forward_rule`, for the backward. The operations are still in forward order."""
    return _register(rule, RULES.backward)


def unregister_rule(rule: Rule) -> None:
    """Remove a forward or backward rule."""
    if rule not in RULES.forward + RULES.backward:
        raise ValueError(f"{rule!r} is not a registered rule")
    for rules in RULES.forward, RULES.backward:
        rules[:] = [other for other in rules if other != rule]


def _register(rule: AnyRule, rules: list[Rule]) -> AnyRule:
    if not callable(rule):
        raise TypeError(f"a rule is a function of a sequence of operations, got {rule!r}")
    rules.insert(0, rule)
    return rule


class Span(NamedTuple):
    """The operations from `start` to `stop`: a fusion, or one operation on its own."""

    start: int
    stop: int
    fusion: Fusion | None


def _settled(forward: list[Span], first: int) -> list[Span]:
    """The backward from operation `first` on, as far as forward fusions have fixed it."""
    spans = []
    for start, stop, fusion in forward:
        if fusion is not None and fusion.backward is not None and stop > first:
            own = Fusion(name=f"{fusion.name} backward", length=fusion.length, run=fusion.backward)
            spans += [Span(first, start, None), Span(start, stop, own)]
            first = stop
    return [*spans, Span(first, forward[-1].stop, None)]


def _plan(
    spans: list[Span], ops: Sequence[Any], names: Sequence[str], rules: list[Rule]
) -> list[Span]:
    """Each rule in turn goes from left to right over what is still unfused."""
    for rule in rules:
        spans = [part for span in spans for part in _apply(rule, span, ops, names)]
    return [
        part
        for span in spans
        for part in (
            [span]
            if span.fusion is not None
            else [Span(index, index + 1, None) for index in range(span.start, span.stop)]
        )
    ]


def _apply(rule: Rule, span: Span, ops: Sequence[Any], names: Sequence[str]) -> list[Span]:
    if span.fusion is not None:
        return [span]
    spans, unfused, index = [], span.start, span.start
    while index < span.stop:
        fusion = rule(ops[index : span.stop])
        if fusion is None:
            index += 1
            continue
        _check(fusion, span.stop - index, rule, names[index])
        spans += [Span(unfused, index, None), Span(index, index + fusion.length, fusion)]
        index = unfused = index + fusion.length
    return [*spans, Span(unfused, span.stop, None)]


def _check(fusion: Fusion, available: int, rule: Rule, name: str) -> None:
    if not isinstance(fusion, Fusion):
        problem = f"returned a {type(fusion).__name__}, not a Fusion or None"
    elif type(fusion.length) is not int or not 1 <= fusion.length <= available:
        problem = f"fused {fusion.length!r} operations, but was shown {available}"
    elif not callable(fusion.run):
        problem = "gave a Fusion whose run can't be called"
    elif not (fusion.backward is None or callable(fusion.backward)):
        problem = "gave a Fusion whose backward can't be called"
    else:
        return
    raise ValueError(f"at operation {name}, rule {getattr(rule, '__name__', rule)} {problem}")
