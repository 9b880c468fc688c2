"""Writes a recording out as a straight-line Python function, as Inductor writes its wrappers.

For a cast and a GEMM, the function reads like this, where each `c` is a constant:

    def plan(tensors):
        t0, t1 = tensors
        tensors.clear()
        stream = current_stream(c0)
        t2 = empty(*c1)
        c2(c3, 1, 1, stream, *c4, t0.data_ptr(), t2.data_ptr(), *c5)
        del t0
        t3 = c6(t2, t1)
        del t2, t1
        return t3

Sizes are constants too, so a new token count needs new constants but no new code.
"""

import functools
import math
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.runtime.plans import zeros
from mxtensor.quant_kernels.runtime.plans.recorder import (
    Allocation,
    Call,
    Launch,
    Recorder,
    Step,
    View,
)

aten = torch.ops.aten
Plan = Callable[[list[Tensor | None]], Any]

# The same ops, through bindings that parse their arguments faster.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.addmm_.default: Tensor.addmm_,
    aten.cat.default: torch.cat,
    aten.clone.default: torch.clone,
    aten.sum.dim_IntList: torch.sum,
    private_api.SCALED_MM_OP: private_api.scaled_mm,
}


class Script(NamedTuple):
    """The code that defines a plan, and the constants that it names."""

    code: CodeType
    names: dict[str, Any]

    def plan(self, changes: dict[str, Any]) -> Plan:
        """Return the plan, with `changes` in place of the constants of the same names."""
        names = self.names | changes
        exec(self.code, names)
        plan: Plan = names.pop("plan")
        return plan


def write_script(recorder: Recorder, present: list[bool], result: Any) -> Script:
    """Write the function that repeats a recorded call on other tensors of the same signature.

    It empties the list that it is given, and drops each tensor after its last use.

    Args:
        recorder: The finished recording.
        present: For each input, whether it was a tensor.
        result: What the call returned, with views in place of tensors.
    """
    writer = Writer(recorder, sum(present), result)
    return Script(compiled_function("plan(tensors)", writer.body(present)), writer.names)


def compiled_function(heading: str, lines: list[str]) -> CodeType:
    """Return the code that defines a function."""
    return _compiled("\n    ".join([f"def {heading}:", *lines]))


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<mxtensor plan>", "exec")


class Writer:
    """The lines of one plan, and the `names` that they refer to."""

    def __init__(self, recorder: Recorder, input_count: int, result: Any) -> None:
        self.recorder, self.input_count, self.result = recorder, input_count, result
        self.buffers = list(recorder.buffers)
        self.names: dict[str, Any] = {
            "current_stream": private_api.current_raw_stream,
            "empty": private_api.EMPTY_STRIDED[recorder.device.type],
            "leaves": private_api.tree_leaves,
            "reinterpret": private_api.reinterpret_tensor,
            "take_zeros": zeros.take,
            "view_of": _view_of,
        }
        # For a buffer that is part of a larger one: that one, and the offset in it, in bytes.
        self.homes: dict[int, tuple[int, int]] = {}
        # All the zeros are parts of one further buffer.
        self.pool, count = len(self.buffers), 0
        for buffer in recorder.zeros:
            self.homes[buffer] = self.pool, count * torch.float32.itemsize
            count += zeros.padded(self.buffers[buffer].shape[0])
        self.buffers.append(View(self.pool, 0, (count,), (1,), torch.float32))
        self.result_views = self._located_views(result)
        self.uses = [self._located_views(_arguments_of(step)) for step in recorder.steps]
        self._allocate_in_final_form()

    def body(self, present: list[bool]) -> list[str]:
        recorder = self.recorder
        lines = [*self.opening(present), self.finding_the_stream()]
        if recorder.zeros:
            arguments = self.constant((*self.buffers[self.pool].shape, recorder.device))
            lines.append(f"t{self.pool} = take_zeros(*{arguments}, stream)")
        for step, finished in zip(recorder.steps, self.finished_after_each_step(), strict=True):
            lines.append(self.statement(step))
            if finished:
                lines.append("del " + ", ".join(f"t{buffer}" for buffer in finished))
        return [*lines, self.closing()]

    def opening(self, present: list[bool]) -> list[str]:
        """The lines that take the inputs out of their list."""
        inputs = iter(range(self.input_count))
        targets = [f"t{next(inputs)}" if is_present else "_" for is_present in present]
        return [f"{', '.join(targets)}, = tensors", "tensors.clear()"]

    def finding_the_stream(self) -> str:
        if not any(isinstance(step, Launch) for step in self.recorder.steps):
            return "stream = 0"
        return f"stream = current_stream({self.constant(self.recorder.device.index)})"

    def closing(self) -> str:
        return f"return {self.expression(self.result, self._returned_tensor)}"

    def allocation(self, buffer: int) -> str:
        whole = self.buffers[buffer]
        return f"t{buffer} = empty(*{self.constant((whole.shape, whole.strides, whole.dtype))})"

    def statement(self, step: Step) -> str:
        if isinstance(step, Allocation):
            return self.allocation(step.buffer)
        if isinstance(step, Launch):
            run, handles = private_api.launcher_of(step.compiled)
            pointers = ", ".join(map(self._pointer, step.pointers))
            return (
                f"{self.constant(run)}({self.constant(step.programs)}, 1, 1, stream, "
                f"*{self.constant(handles)}, {pointers}, *{self.constant(step.scalars)})"
            )
        return self.call(step)

    def expression(self, value: Any, write_view: Callable[[View], str]) -> str:
        """The code for a value that may hold views, inside tuples and lists too."""
        if isinstance(value, View):
            return write_view(self._located(value))
        if not any(_views_in(value)):
            # A list is built anew, since whoever gets it may change it.
            return f"list({self.constant(value)})" if type(value) is list else self.constant(value)
        items = "".join(f"{self.expression(item, write_view)}, " for item in value)
        if hasattr(value, "_make"):
            return f"{self.constant(type(value))}({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def constant(self, value: object) -> str:
        if value is None:
            return "None"
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def call(self, call: Call) -> str:
        return self.call_of(_BINDINGS.get(call.function, call.function), call)

    def call_of(self, function: Callable[..., Any], call: Call) -> str:
        """The code for a call, with `function` standing in for the one that was recorded."""
        is_op = isinstance(call.function, private_api.OpOverload)
        # A function of ours may look at a tensor's version, which only a true view shares.
        write_view = self._tensor if is_op else self._tracked_tensor
        arguments = [self.expression(value, write_view) for value in call.args]
        for name, value in call.kwargs.items():
            arguments.append(f"{name}={self.expression(value, write_view)}")
        code = f"{self.constant(function)}({', '.join(arguments)})"
        if all(buffer is None for buffer in call.made):
            return code
        if call.gives_one_tensor:
            return f"t{call.made[0]} = {code}"
        targets = ", ".join("_" if buffer is None else f"t{buffer}" for buffer in call.made)
        return f"{targets}, = {code if is_op else f'leaves({code})'}"

    def _pointer(self, value: View | tuple[Any, ...] | None) -> str:
        if value is None:
            return "None"
        if not isinstance(value, View):
            return f"({''.join(f'{self._pointer(item)}, ' for item in value)})"
        view = self._located(value)
        address = f"t{view.buffer}.data_ptr()"
        return f"{address} + {self.constant(view.offset)}" if view.offset else address

    def _located(self, view: View) -> View:
        """The view, moved into the larger buffer that its own is a part of, if there is one."""
        if view.buffer not in self.homes:
            return view
        home, start = self.homes[view.buffer]
        return view._replace(buffer=home, offset=start + view.offset)

    def _located_views(self, value: Any) -> list[View]:
        return [self._located(view) for view in _views_in(value)]

    def _tensor(self, view: View, maker: str = "reinterpret") -> str:
        """The code for a view as a tensor: its buffer, if that has the right form already."""
        whole, code = self.buffers[view.buffer], f"t{view.buffer}"
        if view.dtype != whole.dtype:
            code = f"{code}.view({self.constant(view.dtype)})"
        if (view.offset, view.shape, view.strides) == (0, whole.shape, whole.strides):
            return code
        layout = view.shape, view.strides, view.offset // view.dtype.itemsize
        return f"{maker}({code}, *{self.constant(layout)})"

    def _tracked_tensor(self, view: View) -> str:
        return self._tensor(view, "view_of")

    def _returned_tensor(self, view: View) -> str:
        """Autograd must notice a write to a saved tensor, through an input or another result."""
        starts = [(other.buffer, other.offset) for other in self.result_views]
        is_shared = view.buffer < self.input_count or starts.count((view.buffer, view.offset)) > 1
        return self._tracked_tensor(view) if is_shared else self._tensor(view)

    def _allocate_in_final_form(self) -> None:
        """Give each allocation the dtype, shape and strides that it first needs as a tensor.

        Kernels take only its address, so a cast's codes can be born as the GEMM wants them.
        """
        steps = self.recorder.steps
        undecided = {step.buffer for step in steps if isinstance(step, Allocation)}
        calls = [uses for step, uses in zip(steps, self.uses, strict=True) if type(step) is Call]
        for views in [*calls, self.result_views]:
            for view in views:
                if view.buffer in undecided and _covers(view, self.buffers[view.buffer]):
                    self.buffers[view.buffer] = view
                    undecided.remove(view.buffer)

    def finished_after_each_step(self) -> list[list[int]]:
        """The buffers that each step is the last to need."""
        last_step: dict[int, int] = {}
        for index, (step, views) in enumerate(zip(self.recorder.steps, self.uses, strict=True)):
            made = step.made if isinstance(step, Call) else ()
            for buffer in [*(view.buffer for view in views), *made]:
                if buffer is not None:
                    last_step[buffer] = index
        returned = {view.buffer for view in self.result_views}
        finished: list[list[int]] = [[] for _ in self.recorder.steps]
        for buffer, index in last_step.items():
            if buffer not in returned:
                finished[index].append(buffer)
        return finished


def _arguments_of(step: Step) -> tuple[Any, ...]:
    if isinstance(step, Call):
        return *step.args, *step.kwargs.values()
    return step.pointers if isinstance(step, Launch) else ()


def _views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            if isinstance(item, (tuple, list)):
                yield from _views_in(item)


def _covers(view: View, whole: View) -> bool:
    """Whether a view spans all of a dense buffer, and nothing more."""
    return view.offset == 0 and view.span == math.prod(view.shape) == math.prod(whole.shape)


def _view_of(base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    """A view that shares the version of `base`. Detached, so that autograd lets it be written."""
    return base.as_strided(shape, strides, base.storage_offset() + offset).detach()
