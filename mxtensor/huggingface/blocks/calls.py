"""One call of a fused block: which chains can run now, and the stand-ins that run them.

This is decided on each call, so a hook or a module that is added later is never bypassed. Dynamo
traces the same code.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.huggingface.blocks.deferred import (
    ACTIVATION,
    LINEAR,
    NORM,
    Deferred,
    as_hidden_layer,
    computed,
    is_pending,
)
from mxtensor.huggingface.blocks.layout import Chain, Layout, Member, Verified
from mxtensor.huggingface.blocks.overlay import Overlay, Replacement
from mxtensor.huggingface.blocks.rotation import NormOfHeads
from mxtensor.quant_kernels.formats.table import FLOAT_DTYPES
from mxtensor.training.fuser import stock
from mxtensor.training.fuser.operation import Operation
from mxtensor.training.linear.export import is_exporting

IN_NO_CHAIN = "no norm, activation or other layer can be fused with it"


class BlockCall:
    """The stand-ins for a block's modules as they are now.

    Attributes:
        containers: The modules whose `forward` can run on an overlay, by their names in the block.
        closed: Why that of each other container can't.
        stand_ins: For each container, what takes the place of its children.
        obstacles: For each chain, what keeps its linear layers from running fused, or None.
    """

    def __init__(self, block: nn.Module, layout: Layout, *, low_memory: bool) -> None:
        self.layout = layout
        self.low_memory = low_memory
        self.containers: dict[str, nn.Module] = {"": block}
        self.closed: dict[str, str] = {}
        self.stand_ins: dict[str, dict[str, object]] = {"": {}}
        for container in layout.containers[1:]:
            path, parent = container.path, container.parent
            if parent in self.closed:
                self.closed[path] = self.closed[parent]
                continue
            module: Any = getattr(self.containers[parent], container.name, None)
            cls = type(module)
            if not (cls is container.cls and container.cls.forward is container.forward):
                self.closed[path] = f"{path} has been replaced or patched"
            elif not private_api.only_captures(module):
                self.closed[path] = f"{path} has hooks"
            else:
                self.containers[path] = module
                self.stand_ins[path] = {}
        self.obstacles = [self._add_chain(chain) for chain in layout.chains]

    def overlay(self) -> Overlay:
        """What the block's own `forward` is to be given as its `self`."""
        # The compiler fuses the stock rotary embedding itself.
        is_compiling = torch.compiler.is_compiling()
        for container in self.layout.containers[::-1]:
            path = container.path
            if path in self.containers:
                forward = container.forward if is_compiling else container.eager_forward
                module = self.containers[path]
                overlay = Overlay(module, forward, container.methods, self.stand_ins[path])
                if path:
                    self.stand_ins[container.parent][container.name] = overlay
        return overlay

    def _add_chain(self, chain: Chain) -> str | None:
        """Add the stand-ins for as much of a chain as can run fused. Returns any obstacle."""
        norm = None
        if chain.norm is not None:
            module = self._find_verified(chain.norm)
            if not isinstance(module, str):
                norm = _Norm(chain.norm, module)
        obstacle = self._add_linears(chain, norm) if chain.linears else None
        if norm is not None:
            member = norm.member
            if chain.linears and obstacle is None:
                self.stand_ins[member.parent][member.name] = Replacement(norm.module, norm.defer)
            elif not member.formula.is_one_kernel:
                stand_in = Replacement(norm.module, norm.run, chain.is_rotated)
                self.stand_ins[member.parent][member.name] = stand_in
        return obstacle

    def _add_linears(self, chain: Chain, norm: "_Norm | None") -> str | None:
        modules, names = [], []
        for member in chain.linears:
            module = self._find(member)
            if isinstance(module, str):
                return module
            modules.append(module)
            names.append(member.name)
        is_lone = norm is None and chain.tail is None and len(modules) == 1
        # A lone layer gains only if it is wrapped, as by LoRA.
        if is_lone and "_mx_state" in modules[0].__dict__:
            return IN_NO_CHAIN
        obstacle = stock.obstacle(modules, names)
        if obstacle is not None:
            return obstacle
        linears = _Linears(chain, norm, modules)
        project: Any = linears.project
        if chain.tail is not None:
            activation = self._find_verified(chain.tail.activation)
            down = self._find(chain.tail.down)
            for module in activation, down:
                if isinstance(module, str):
                    return module
            obstacle = stock.obstacle([down], [chain.tail.down.name])
            if obstacle is not None:
                return obstacle
            first, second = chain.tail
            mlp = _Mlp(linears, first, activation, second, down, low_memory=self.low_memory)
            self.stand_ins[first.parent][first.name] = Replacement(activation, mlp.defer_activation)
            self.stand_ins[second.parent][second.name] = Replacement(down, mlp.run)
            project = linears.defer
        for index, member in enumerate(chain.linears):
            self.stand_ins[member.parent][member.name] = Replacement(modules[index], project, index)
        return None

    def _find(self, member: Member | Verified) -> Any:
        """The module if a stand-in can take its place, or else a string that says why not."""
        if member.parent in self.closed:
            return self.closed[member.parent]
        module = getattr(self.containers[member.parent], member.name, None)
        return module if isinstance(module, nn.Module) else f"{member.name} has been removed"

    def _find_verified(self, member: Verified) -> Any:
        module = self._find(member)
        if isinstance(module, str):
            return module
        if not member.formula.describes(module):
            return f"{member.name} has been replaced or changed"
        return f"{member.name} has hooks" if private_api.is_intercepted(module) else module


# Each of the methods below calls the module that it stands for if it gets anything unforeseen.


class _Norm:
    """A norm, which runs by itself or is deferred until the layers after it run."""

    def __init__(self, member: Verified, module: Any) -> None:
        self.member = member
        self.module = module

    def defer(self, x: Any) -> Any:
        x = computed(x)
        return Deferred(NORM, self.module, x) if self._kernel_takes(x) else self.module(x)

    def run(self, x: Any, is_rotated: bool) -> Any:
        """The norm's result. If it `is_rotated`, that is deferred until the rotation."""
        x = computed(x)
        if not self._kernel_takes(x):
            return self.module(x)
        if x.ndim != 4 or torch.compiler.is_compiling():
            return stock.run_stock([self.operation()], [self.member.path], x)[0]
        norm = NormOfHeads(self.operation(of_heads=True), self.member.path)
        return Deferred(NORM, norm, x) if is_rotated else norm(x)

    def operation(self, *, of_heads: bool = False) -> stock.StockNorm:
        formula = self.member.formula
        bias = self.module.bias if formula.has_bias else None
        kind = stock.HeadNorm if of_heads else stock.StockNorm
        return kind(formula.function, self.module.weight, bias, formula.eps)

    def _kernel_takes(self, x: Any) -> bool:
        """Whether the fuser gives what the module would, for this input and today's weight."""
        formula, weight = self.member.formula, self.module.weight
        if not (_is_plain(x) and _is_plain(weight)):
            return False
        fits = weight.ndim == 1 and x.shape[-1] == weight.shape[0] and x.device == weight.device
        return fits and (formula.mixes_dtypes or x.dtype == weight.dtype)


class _Linears:
    """Linear layers that read one input, with the norm before them if there is one."""

    def __init__(self, chain: Chain, norm: _Norm | None, modules: list[nn.Module]) -> None:
        self.chain = chain
        self.norm = norm
        self.modules = modules
        # The outputs that have not been asked for yet, by their layer's index, and their input.
        self.waiting: dict[int, Tensor] = {}
        self.shared_input: object = None

    def defer(self, x: Any, index: int) -> Deferred:
        return Deferred(LINEAR, self.modules[index], x)

    def project(self, x: Any, index: int) -> Any:
        """One layer's output. The first that is asked for runs them all."""
        if not self.waiting:
            self.waiting = dict(enumerate(self.run(x, [], [])))
            self.shared_input = x
        if x is not self.shared_input or index not in self.waiting:
            return self.modules[index](computed(x))
        y = self.waiting.pop(index)
        if not self.waiting:
            self.shared_input = None
        return y

    def run(self, x: Any, later: list[Operation], later_names: list[str]) -> tuple[Tensor, ...]:
        """The norm, the layers and `later` as one node. It gives nothing if it can't take `x`."""
        ops = [stock.StockLinears(self.modules, copies_last=self.chain.copies_last), *later]
        names = [self.chain.linears[0].path, *later_names]
        norm = self.norm
        if norm is not None and is_pending(x, NORM) and x.function is norm.module:
            ops, names = [norm.operation(), *ops], [norm.member.path, *names]
            return stock.run_stock(ops, names, x.operands[0])
        x = computed(x)
        return stock.run_stock(ops, names, x) if _is_plain(x) else ()


class _Mlp:
    """An MLP, all of which is deferred until its last layer is called."""

    def __init__(
        self,
        linears: _Linears,
        activation_member: Verified,
        activation: nn.Module,
        down_member: Member,
        down: nn.Module,
        *,
        low_memory: bool,
    ) -> None:
        self.linears = linears
        self.function = activation_member.formula.function
        self.names = [activation_member.path, down_member.path]
        self.activation = activation
        self.down = down
        self.low_memory = low_memory

    def defer_activation(self, x: Any) -> Deferred:
        return Deferred(ACTIVATION, self.activation, x)

    def run(self, x: Any) -> Any:
        hidden, modules = as_hidden_layer(x), self.linears.modules
        if (
            hidden is not None
            and hidden.activation.function is self.activation
            and len(hidden.linears) == len(modules)
            and hidden.linears[0].function is modules[0]
            and hidden.linears[-1].function is modules[-1]
        ):
            activation = stock.StockActivation(
                self.function, gated=hidden.gated, save_quantized=self.low_memory
            )
            later = [activation, stock.StockLinears([self.down])]
            outputs = self.linears.run(hidden.linears[0].operands[0], later, self.names)
            if outputs:
                return outputs[0]
        return self.down(computed(x))


def _is_plain(x: Any) -> bool:
    """Whether `x` is a dense tensor of floats, and no subclass such as `DTensor`."""
    if type(x) not in (Tensor, nn.Parameter) and not (is_exporting() and isinstance(x, Tensor)):
        return False
    return x.dtype in FLOAT_DTYPES and x.ndim > 0 and not x.is_nested
