"""Which children of a module are called on the same tensor, as its class's source shows.

Packing has no example input, and must not run the model. So the source is only parsed.
"""

import ast
import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable
from types import FunctionType

Values = frozenset[Hashable]
"""Labels for all the values that a variable or an expression may have, whichever branches run."""


@functools.lru_cache(maxsize=256)
def called_on_one_input(cls: type, children: frozenset[str]) -> list[set[str]]:
    """Sets of those `children` that one of the class's methods calls as `self.child(x)` on one `x`.

    The sets may overlap. A method whose source is not on disk, as in a REPL, gives none.
    """
    callers: defaultdict[Hashable, set[str]] = defaultdict(set)
    for method in _methods(cls):
        if len(children.intersection(method.__code__.co_names)) < 2:
            continue
        flow = _DataFlow()
        flow.visit(_parsed(method))
        for child, values in flow.calls:
            if child in children:
                for value in values:
                    callers[method, value].add(child)
    return [names for names in callers.values() if len(names) > 1]


@functools.lru_cache(maxsize=256)
def called_on_its_input(cls: type) -> set[str]:
    """The names that the class's `forward` calls as `self.name(x)` on its own first argument."""
    forward = inspect.unwrap(cls.forward)  # type: ignore[attr-defined]
    if not inspect.isfunction(forward) or forward.__code__.co_argcount < 2:
        return set()
    flow = _DataFlow()
    flow.visit(_parsed(forward))
    return {name for name, values in flow.calls if forward.__code__.co_varnames[1] in values}


def _methods(cls: type) -> list[FunctionType]:
    """The methods of the class and its bases, without their decorators."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    unwrapped = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return list(filter(inspect.isfunction, unwrapped))


def _parsed(method: FunctionType) -> ast.Module:
    """The method's syntax tree, which is empty if its source can't be had."""
    try:
        source = inspect.getsource(method)
        # Unlike `textwrap.dedent`, this copes with a string whose lines start further left.
        return ast.parse(f"class _:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return ast.parse("")


class _DataFlow(ast.NodeVisitor):
    """Follows a method's variables from top to bottom.

    Attributes:
        variables: What each variable that has been assigned may hold by now.
        calls: For each `self.name(x, ...)` so far, the name and what `x` may be.
    """

    def __init__(self) -> None:
        self.variables: dict[str, Values] = {}
        self.calls: list[tuple[str, Values]] = []

    def values_of(self, node: ast.expr) -> Values:
        if isinstance(node, ast.Name):
            return _held(self.variables, node.id)
        if isinstance(node, ast.IfExp):
            return self.values_of(node.body) | self.values_of(node.orelse)
        # An expression that is repeated has the same value, unless its variables have changed.
        operands = (self.values_of(part) for part in ast.walk(node) if isinstance(part, ast.Name))
        return frozenset({(ast.dump(node), tuple(operands))})

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.variables[node.id] = frozenset({node})

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        values = self.values_of(node.value)
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.variables[target.id] = values
            else:
                self.visit(target)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(node.value)
        self.visit(node.target)

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        before, endings = self.variables, []
        for branch in node.body, node.orelse:
            self.variables = dict(before)
            for statement in branch:
                self.visit(statement)
            endings.append(self.variables)
        first, second = endings
        self.variables = {name: _held(first, name) | _held(second, name) for name in first | second}

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), name), [argument, *_]):
                self.calls.append((name, self.values_of(argument)))


def _held(variables: dict[str, Values], name: str) -> Values:
    """What a variable may hold. One that was never assigned is an argument, and its own label."""
    return variables.get(name, frozenset({name}))
