"""Writes a recording out as a plan whose launches can be replayed from a CUDA graph.

Such a plan allocates first, and leaves all else to `work`, which allocates nothing:

    def plan(tensors):                       def work(t0, t1, t3, t5):
        t3 = empty(*c6)                          stream = current_stream(c0)
        t5 = empty(*c7)                          c1(c2, 1, 1, stream, ..., t5.data_ptr(), ...)
        t0, t1 = tensors                         c3(reinterpret(t5, *c4), t1, out=t3)
        tensors.clear()
        run(work, t0, t1, t3, t5)
        return t3

The buffers that it does not return are parts of one scratch buffer, here `t5`. They can't be freed
one by one, since a replay starts only when all of them have been used. So it needs more memory than
an ordinary plan. If there is none, it raises before it has touched its list.
"""

from typing import Any

import torch

from mxtensor import private_api
from mxtensor.quant_kernels.formats.scheme import round_up
from mxtensor.quant_kernels.runtime.plans import replay
from mxtensor.quant_kernels.runtime.plans.program import Plan, Script, Writer, compiled_function
from mxtensor.quant_kernels.runtime.plans.recorder import Allocation, Call, Recorder, Step, View

aten = torch.ops.aten

# The ops that a graph may hold. Each maps to the function that writes its result to `out`.
_WITH_OUT: dict[Any, Any] = {
    private_api.SCALED_MM_OP: private_api.scaled_mm,
    private_api.TO_COPY_OP: lambda source, out, **_: out.copy_(source),
    aten.addmm.default: torch.addmm,
    aten.cat.default: torch.cat,
    aten.mm.default: torch.mm,
    aten.sum.dim_IntList: torch.sum,
}
_IN_PLACE = {aten.add_.Tensor, aten.addmm_.default, aten.mul_.Tensor}

_FEWEST_LAUNCHES = 3
_MOST_SCRATCH_BYTES = 2**29
"""A plan that needs more keeps the GPU busy for longer than the host takes to launch it."""
_ALIGNMENT = 512
"""That of PyTorch's allocations."""


def graphed_plan(recorder: Recorder, present: list[bool], result: Any) -> Plan | None:
    """Return a plan that does what `write_script`'s does, or None if graphs don't suit it."""
    launches = [step for step in recorder.steps if not isinstance(step, Allocation)]
    has_empty_tensors = any(0 in buffer.shape for buffer in recorder.buffers)
    fills = 1 if recorder.zeros else 0
    if len(launches) + fills < _FEWEST_LAUNCHES or has_empty_tensors:
        return None
    if not all(_can_be_replayed(step, input_count=sum(present)) for step in launches):
        return None
    writer = _GraphedWriter(recorder, sum(present), result)
    return writer.plan(present) if writer.scratch_bytes <= _MOST_SCRATCH_BYTES else None


def _can_be_replayed(step: Step, *, input_count: int) -> bool:
    if not isinstance(step, Call):
        return True
    if step.function in _IN_PLACE:
        # Autograd would not learn of a write to an input.
        return bool(step.args[0].buffer >= input_count)
    return step.function in _WITH_OUT


class _GraphedWriter(Writer):
    """The lines of a plan and of its `work`."""

    def __init__(self, recorder: Recorder, input_count: int, result: Any) -> None:
        super().__init__(recorder, input_count, result)
        self.scratch = len(self.buffers)
        self.scratch_bytes = self._move_into_scratch()
        self.buffers.append(View(self.scratch, 0, (self.scratch_bytes,), (1,), torch.uint8))

    def plan(self, present: list[bool]) -> Plan:
        own = [
            buffer
            for buffer in range(self.input_count, len(self.buffers))
            if buffer not in self.homes and 0 not in self.buffers[buffer].shape
        ]
        buffers = ", ".join(f"t{buffer}" for buffer in [*range(self.input_count), *own])
        work = [self.finding_the_stream()]
        if self.recorder.zeros:
            work.append(f"t{self.pool}.fill_(0)")
        work += [self.statement(s) for s in self.recorder.steps if not isinstance(s, Allocation)]
        lines = [*map(self.allocation, own), *self.opening(present)]
        lines += f"run(work, {buffers})", self.closing()
        self.names["run"] = replay.run
        exec(compiled_function(f"work({buffers})", work), self.names)
        return Script(compiled_function("plan(tensors)", lines), self.names).plan({})

    def call(self, call: Call) -> str:
        if call.function in _WITH_OUT:
            (made,) = call.made
            out = None if made is None else self.recorder.buffers[made]
            # No tensor is made, so the line assigns none.
            call = call._replace(kwargs=call.kwargs | {"out": out}, made=())
            return self.call_of(_WITH_OUT[call.function], call)
        return super().call(call)

    def _move_into_scratch(self) -> int:
        """Give each buffer that is not returned the first gap that it fits. Returns the size."""
        returned = {view.buffer for view in self.result_views}
        in_use: dict[int, range] = {}
        size = 0
        endings = self.finished_after_each_step()
        for step, finished in zip(self.recorder.steps, endings, strict=True):
            made = (step.buffer,) if isinstance(step, Allocation) else getattr(step, "made", ())
            for buffer in made:
                if buffer is not None and buffer not in returned:
                    whole = self.buffers[buffer]
                    needed = round_up(whole.span * whole.dtype.itemsize, _ALIGNMENT)
                    in_use[buffer] = gap = _first_gap(list(in_use.values()), needed)
                    self.homes[buffer] = self.scratch, gap.start
                    size = max(size, gap.stop)
            for buffer in finished:
                in_use.pop(buffer, None)
        return size


def _first_gap(taken: list[range], size: int) -> range:
    start = 0
    for other in sorted(taken, key=lambda other: other.start):
        if start + size <= other.start:
            break
        start = other.stop
    return range(start, start + size)
