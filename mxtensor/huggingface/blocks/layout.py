"""A block's `Layout`: the chains of modules in it that can run as one autograd node."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.huggingface.blocks import formulas, probe, rotary
from mxtensor.huggingface.blocks.deferred import LINEAR, NORM, ROTATION, TRANSPOSED
from mxtensor.huggingface.blocks.formulas import Formula
from mxtensor.huggingface.blocks.probe import Recording, Step
from mxtensor.training.fuser import stock

_MOST_SIBLINGS = 3


class Member(NamedTuple):
    """A linear layer of a chain: its name in the block, its parent's, and its name in that."""

    path: str
    parent: str
    name: str


class Verified(NamedTuple):
    """A norm or an activation of a chain: named as a `Member` is, and with what it computes."""

    path: str
    parent: str
    name: str
    formula: Formula


class Tail(NamedTuple):
    """What follows the first layers of an MLP."""

    activation: Verified
    down: Member


class Container(NamedTuple):
    """A module that holds members of chains, such as the attention or the block itself.

    Attributes:
        path: Its name in the block.
        parent: Its parent's name in the block.
        name: Its name in that parent.
        cls: Its class.
        forward: The class's `forward`, as it was probed.
        eager_forward: The same, with the rotary embedding in one kernel if it has one.
        methods: The other methods that it calls on itself.
    """

    path: str
    parent: str
    name: str
    cls: type[nn.Module]
    forward: Callable[..., Any]
    eager_forward: Callable[..., Any]
    methods: tuple[str, ...]


class Chain(NamedTuple):
    """`[norm ->] linears [-> activation -> down]`, or a norm by itself.

    Attributes:
        norm: The norm whose result only `linears` read.
        linears: Layers that read one input.
        tail: The rest of an MLP.
        copies_last: Whether the last layer's output alone is held for backward, as v's is.
        follows_attention: Whether it is the one layer that reads the attention's output.
        is_rotated: Whether it is a norm whose result only the rotary embedding reads.
    """

    norm: Verified | None = None
    linears: tuple[Member, ...] = ()
    tail: Tail | None = None
    copies_last: bool = False
    follows_attention: bool = False
    is_rotated: bool = False

    @property
    def members(self) -> list[Member | Verified]:
        norms = [] if self.norm is None else [self.norm]
        return [*norms, *self.linears, *(self.tail or ())]


class Layout(NamedTuple):
    """A block's chains, and the modules around them: the block first, and parents before children.

    Blocks of one kind share it, so it refers to no module.
    """

    containers: tuple[Container, ...]
    chains: tuple[Chain, ...]


_layouts: dict[Hashable, Layout | str] = {}


def layout_of(block: nn.Module, cls: Any) -> Layout | str:
    """The layout of a block whose own class is `cls`, or why it has none."""
    kind = cls, cls.forward, _kind_of(block, {})
    if kind not in _layouts:
        recording = probe.record(block, cls.forward)
        _layouts[kind] = recording if isinstance(recording, str) else _layout(block, cls, recording)
    return _layouts[kind]


def _kind_of(module: nn.Module, configs: dict[int, Hashable]) -> Hashable:
    """All that the probe of a module could depend on, in a form that layers built alike share."""
    parts: list[object] = [_settings_of(module)]
    if config := vars(module).get("config"):
        if id(config) not in configs:
            configs[id(config)] = _settings_of(config)
        parts.append(configs[id(config)])
    for name, parameter in private_api.own_parameters(module).items():
        parts.append((name, None if parameter is None else parameter.shape))
    for name, child in private_api.children_of(module).items():
        if child is not None:
            features = stock.linear_features(child)
            parts.append((name, features or (type(child), type(child).forward)))
            parts.append(None if features else _kind_of(child, configs))
    return tuple(parts)


def _settings_of(owner: object) -> Hashable:
    return tuple(
        (name, setting)
        for name, value in getattr(owner, "__dict__", {}).items()
        if name != "layer_idx"
        and not name.startswith("_")
        and formulas.is_constant(setting := formulas.comparable(value))
    )


def _layout(block: nn.Module, cls: Any, recording: Recording) -> Layout | str:
    chains = _Finder(recording).chains()
    if not any(len(chain.members) > 1 for chain in chains):
        return "no two of its modules could be fused"
    paths = {path for chain in chains for m in chain.members for path in _ancestors(m.path)}
    containers = []
    for path in sorted(paths):
        parent, _, name = path.rpartition(".")
        own_class = type(block.get_submodule(path)) if path else cls
        forward = own_class.forward
        eager_forward = (path and rotary.with_fused_rotary(forward)) or forward
        methods = tuple(sorted(recording.methods[path]))
        containers.append(Container(path, parent, name, own_class, forward, eager_forward, methods))
    rotating = {c.path: c.forward for c in containers if c.eager_forward is not c.forward}
    # The norms of q and k hold the joined output anyway, so a copy of v would free nothing.
    normalizing = {chain.norm.parent for chain in chains if chain.norm and not chain.linears}
    always_rotating = {path for path, forward in rotating.items() if rotary.always_rotates(forward)}
    for index, chain in enumerate(chains):
        if chain.is_rotated and chain.members[0].parent not in always_rotating:
            chains[index] = chain._replace(is_rotated=False)
        if len(chain.linears) == 3 and chain.linears[-1].parent in rotating.keys() - normalizing:
            chains[index] = chain._replace(copies_last=True)
    return Layout(tuple(containers), tuple(chains))


def _ancestors(path: str) -> list[str]:
    """The names of the modules that hold this one, from "" for the block."""
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


class _Finder:
    """Gathers a recording's steps into chains. Each step joins one chain at the most."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        calls = Counter(step.path for step in recording.steps)
        self.free = [
            step
            for step in recording.steps
            if step.path
            and calls[step.path] == 1
            and not step.is_overwritten
            and recording.failed.isdisjoint(_ancestors(step.path))
        ]

    def chains(self) -> list[Chain]:
        mlps = [self._mlp(step) for step in list(self.free) if step.hidden_layer]
        by_input: dict[Hashable, list[Step]] = defaultdict(list)
        for step in self.free:
            if step.kind == LINEAR:
                by_input[id(step.source), step.circumstances].append(step)
        chains: list[Chain] = []
        for siblings in by_input.values():
            after_qkv = bool(chains) and len(chains[-1].members) > 1
            chain = self._take(siblings[:_MOST_SIBLINGS])
            chains.append(chain._replace(follows_attention=after_qkv and len(chain.members) == 1))
        norms = [
            Chain(self._verified(step), is_rotated=_is_rotated(step))
            for step in self.free
            if self._is_lone_norm(step)
        ]
        return [*chains, *filter(None, mlps), *norms]

    def _mlp(self, down: Step) -> Chain | None:
        *linears, activation = down.hidden_layer
        named = [*linears, activation, down]
        if not all(step in self.free for step in named):
            return None
        # With the halves and the product, which no module makes.
        steps = [*named, *(user for step in named[:-1] for user in step.users if not user.path)]
        if not all(self._stays_within(step, steps) for step in steps if step is not down):
            return None
        self.free.remove(activation)
        self.free.remove(down)
        chain = self._take(linears, steps)
        return chain._replace(tail=Tail(self._verified(activation), _member(down)))

    def _take(self, linears: list[Step], steps: list[Step] | None = None) -> Chain:
        """The chain of layers that read one input, with the norm before them if it can join."""
        for step in linears:
            self.free.remove(step)
        chain = Chain(linears=tuple(map(_member, linears)))
        norm = linears[0].source
        if isinstance(norm, Tensor) or norm.kind != NORM or norm not in self.free:
            return chain
        if not self._stays_within(norm, steps or linears):
            return chain
        self.free.remove(norm)
        return chain._replace(norm=self._verified(norm))

    def _stays_within(self, step: Step, steps: list[Step]) -> bool:
        """Whether a result can be deferred until the last of `steps`, with no other code aware."""
        around = {path for other in steps for path in _ancestors(other.path)}
        return (
            not step.is_read
            and step.seen_by <= around
            and all(user in steps for user in step.users)
            and all(other.circumstances == step.circumstances for other in steps)
        )

    def _is_lone_norm(self, step: Step) -> bool:
        if step.kind != NORM or any(step.result is y for y in self.recording.returned):
            return False
        return not self.recording.formulas[step.path].is_one_kernel

    def _verified(self, step: Step) -> Verified:
        return Verified(*_member(step), self.recording.formulas[step.path])


def _is_rotated(norm: Step) -> bool:
    """Whether a norm can be deferred until the rotary embedding, with no other code aware."""
    steps = [norm]
    while steps[-1].kind != ROTATION:
        last = steps[-1]
        user_kinds = [user.kind for user in last.users]
        if last.is_read or last.seen_by or user_kinds not in ([TRANSPOSED], [ROTATION]):
            return False
        steps += last.users
    return all(step.circumstances == norm.circumstances for step in steps) and norm.keeps_source


def _member(step: Step) -> Member:
    parent, _, name = step.path.rpartition(".")
    return Member(step.path, parent, name)
