"""`planned`: runs a function through the plan for its signature, which the first call records."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.runtime.plans import replay, zeros
from mxtensor.quant_kernels.runtime.plans.graphed import graphed_plan
from mxtensor.quant_kernels.runtime.plans.program import Plan, write_script
from mxtensor.quant_kernels.runtime.plans.recorder import Recorder
from mxtensor.quant_kernels.runtime.plans.sizes import concrete
from mxtensor.quant_kernels.runtime.plans.templates import (
    Family,
    TemplateRecorder,
    kinds_of,
    numbers_of,
)
from mxtensor.quant_kernels.runtime.trace import open_traces

Context = TypeVar("Context")
Result = TypeVar("Result")

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_MOST_PLANS = 4096
"""Token counts can vary without end. Past this many signatures, all plans are made anew."""
CALLS_BEFORE_GRAPHS = 128
"""Graphs need another recording, which takes as long as ten calls, so a plan must earn them."""


@dataclass
class _Settings:
    """Process-wide settings that are part of every signature."""

    backend: str = "auto"


@dataclass(slots=True)
class _Entry:
    """A signature's plan, or None if its calls can't be planned, and how often it has run."""

    plan: Plan | None
    calls: int = 0
    has_tried_graphs: bool = False


# Process-wide, so that a checkpoint recomputed on CUDA's backward thread sees them too. An
# instance, because Dynamo does not guard on a class's attributes.
settings = _Settings()
_plans: dict[tuple[Any, ...], _Entry] = {}
_families: dict[tuple[Any, ...], Family] = {}


def forget_plans() -> None:
    """Drop every plan, template and graph, after a change that no signature shows."""
    _plans.clear()
    _families.clear()
    replay.forget_graphs()
    zeros.settings.has_slabs = True


def planned(
    key: Hashable | None,
    function: Callable[[Context, list[Any]], Result],
    context: Context,
    tensors: list[Any],
    pools_zeros: bool = True,
    has_templates: bool = False,
    has_graphs: bool = False,
    varying: int | None = None,
) -> Result:
    """Return `function(context, tensors)`, by a plan if there has been a call like it.

    While a compiler, a profiler, a trace or a dispatch mode is watching, the function itself runs.

    Args:
        key: Everything that the function's steps depend on, but for the tensors' metadata and
            `settings`. None for a call that must not be planned.
        function: It must have no side effect but on tensors, and not depend on grad mode.
            Its result is tuples and lists of tensors; anything else in it is a constant.
        context: Passed on to the function, when that runs.
        tensors: All the tensors that the function reads, or None for absent ones, and any
            integers; the first is a tensor. The list may be emptied, so that each is freed after
            its last use.
        pools_zeros: Whether a result may be a piece of a larger, lasting allocation.
        has_templates: Whether a plan on a GPU may be derived from one for other shapes. If so,
            the key must hold any size that the function takes from `context`, and the function
            may keep a size only in its result's tuples and lists.
        has_graphs: Whether a plan that runs often on a GPU may replay CUDA graphs.
        varying: How many of the tensors, from the first, make up the signature; by default, all.
            The key must then fix the others' shapes, strides, dtypes, devices and alignments.
    """
    # Dynamo may run this frame eagerly, and still trace the recorder or the plan that it calls.
    # The key comes last, so that compiled code does not guard on it.
    if torch.compiler.is_compiling() or private_api.frame_compiler() or key is None:
        return function(context, tensors)
    if open_traces or private_api.dispatch_mode_count() or private_api.is_profiling():
        return function(context, tensors)
    first = tensors[0]
    if type(first) not in PLAIN_TENSORS or not (first.is_cuda or first.is_cpu):
        return function(context, tensors)

    parts = [key, function, settings.backend]
    autocasts = private_api.is_any_autocast_enabled()
    if autocasts and torch.is_autocast_enabled(first.device.type):
        parts.append(torch.get_autocast_dtype(first.device.type))
    head_length = len(parts)
    for tensor in tensors[:varying]:
        if type(tensor) in PLAIN_TENSORS:
            alignment = tensor.data_ptr() % 16
            parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment
        elif tensor is None or type(tensor) is int:
            parts.append(tensor)
        else:
            return function(context, tensors)
    signature, device_index = tuple(parts), first.get_device()
    del first, tensor

    entry = _plans.get(signature)
    if entry is None:
        head = signature[:head_length] if has_templates and tensors[0].is_cuda else None
        found = _plan_or_recorder(head, tensors, pools_zeros=pools_zeros)
        if isinstance(found, Recorder):
            return _record(signature, found, function, context, tensors)
        entry = _plans[signature] = _Entry(found)
    plan = entry.plan
    if plan is None:
        return function(context, tensors)
    entry.calls += 1
    is_due = has_graphs and entry.calls % CALLS_BEFORE_GRAPHS == 0 and not entry.has_tried_graphs
    if is_due and not replay.capture_obstacle(tensors[0].device):
        return _record_for_graphs(entry, plan, function, context, tensors)
    is_elsewhere = device_index >= 0 and device_index != private_api.current_device_index()
    if is_elsewhere or autocasts:
        # The recorded ops are those that autocast has already chosen.
        with private_api.device_guard(device_index), private_api.disable_autocast():
            return plan(tensors)  # type: ignore[no-any-return]
    return plan(tensors)  # type: ignore[no-any-return]


def _plan_or_recorder(
    head: tuple[Any, ...] | None, tensors: list[Any], *, pools_zeros: bool
) -> Plan | Recorder:
    """For a new signature: a plan from a template, or else the recorder that is to make one.

    `head` is the signature without the tensors' part, or None for a call that has no templates.
    """
    for table in _plans, _families:
        if len(table) >= _MOST_PLANS:
            table.clear()
    device = tensors[0].device
    if head is None:
        return Recorder(device, pools_zeros=pools_zeros)
    numbers = numbers_of(tensors)
    family = _families.setdefault((head, kinds_of(tensors)), Family(numbers))
    return family.plan_for(numbers) or family.new_recorder(numbers, device, pools_zeros=pools_zeros)


def _record(
    signature: tuple[Any, ...],
    recorder: Recorder,
    function: Callable[[Context, list[Any]], Result],
    context: Context,
    tensors: list[Any],
) -> Result:
    """Run the function, and keep its plan."""
    present, result = _run_recorded(recorder, function, context, tensors)
    described = recorder.describe(result)
    if recorder.obstacle:
        _plans[signature] = _Entry(None)
        return recorder.release(result)
    script = write_script(recorder, present, described)
    if isinstance(recorder, TemplateRecorder):
        recorder.keep_template(script)
        script = script._replace(names=concrete(script.names))
    _plans[signature] = _Entry(script.plan({}))
    return recorder.release(result)


def _record_for_graphs(
    entry: _Entry,
    ordinary: Plan,
    function: Callable[[Context, list[Any]], Result],
    context: Context,
    tensors: list[Any],
) -> Result:
    """Run the function, and replace its ordinary plan by one with graphs, if those suit it."""
    entry.has_tried_graphs = True
    recorder = Recorder(tensors[0].device, pools_zeros=True)
    present, result = _run_recorded(recorder, function, context, tensors)
    described = recorder.describe(result)
    if not recorder.obstacle and (graphed := graphed_plan(recorder, present, described)):
        entry.plan = functools.partial(_while_memory_lasts, entry, graphed, ordinary)
        zeros.settings.has_slabs = False
    return recorder.release(result)


def _while_memory_lasts(entry: _Entry, graphed: Plan, ordinary: Plan, tensors: list[Any]) -> Any:
    """Run the plan with graphs. If its buffers don't all fit at once, go back to the other."""
    try:
        return graphed(tensors)
    except torch.OutOfMemoryError:
        if not tensors:
            raise
    entry.plan = ordinary
    return ordinary(tensors)


def _run_recorded(
    recorder: Recorder,
    function: Callable[[Context, list[Any]], Result],
    context: Context,
    tensors: list[Any],
) -> tuple[list[bool], Result]:
    """Whether each input is a tensor, and the function's result."""
    present = [isinstance(value, Tensor) for value in tensors]
    tensors[:] = [recorder.add_input(value) for value in tensors]
    return present, recorder.run(function, context, tensors)
