"""In a plan with graphs, each launch of a real block reads the bytes that its recording read.

No kernel runs. The addresses that the stubbed GPU is given show where each buffer lies, and two
buffers that are needed at the same time must not overlap.
"""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import mxtensor as mx
from mxtensor import private_api
from mxtensor.quant_kernels.runtime.plans import cache, graphed, replay
from mxtensor.quant_kernels.runtime.plans.recorder import Allocation, Launch, View
from tests.huggingface.blocks import models
from tests.quant_kernels.runtime.test_graphs import with_checkpointing, with_lora


def views_in(value):
    leaves = tree_leaves(value, is_leaf=lambda leaf: isinstance(leaf, View))
    return [leaf for leaf in leaves if isinstance(leaf, View)]


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Operands(private_api.TorchDispatchMode):
    """Adds the tensors of each op to the stubbed GPU's list of launches. A result comes last."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.fill_.Scalar:
            self.card.zeroed = range(args[0].data_ptr(), args[0].data_ptr() + args[0].nbytes)
        elif op is torch.ops.aten.copy_.default:
            self.card.arguments.append([args[1], args[0]])
        elif not op.is_view:
            self.card.arguments.append(tensors_in((args, kwargs)))
        return op(*args, **kwargs)


def uses_of(recorder, launches):
    """For each step, the views that it was recorded with, and the tensors or addresses it got."""
    steps = [step for step in recorder.steps if not isinstance(step, Allocation)]
    for step, given in zip(steps, launches, strict=True):
        if isinstance(step, Launch):
            _, _, arguments = given
            pointers = tree_leaves(arguments[: len(step.pointers)])
            views, given = views_in(step.pointers), [at for at in pointers if at is not None]
        else:
            made = [recorder.buffers[buffer] for buffer in step.made if buffer is not None]
            views = views_in((step.args, step.kwargs, made))
        yield list(zip(views, given, strict=True))


def check_memory(recorder, card, inputs, results):
    """`inputs` and `results` pair views with tensors, which are needed from start to end."""
    starts, times = {}, {}
    steps = list(uses_of(recorder, card.arguments))
    for time, uses in enumerate([inputs, *steps, inputs + results]):
        for view, given in uses:
            if isinstance(given, torch.Tensor):
                assert (given.shape, given.stride(), given.dtype) == view[2:]
            start = (given if type(given) is int else given.data_ptr()) - view.offset
            assert starts.setdefault(view.buffer, start) == start
            times.setdefault(view.buffer, {0} if view.buffer in recorder.zeros else set()).add(time)
    ends = {
        buffer: start + recorder.buffers[buffer].span * recorder.buffers[buffer].dtype.itemsize
        for buffer, start in starts.items()
    }
    own = [buffer for buffer in starts if buffer >= len(inputs)]
    for buffer in own:
        assert starts[buffer] % 16 == 0
        if buffer in recorder.zeros:
            assert starts[buffer] in card.zeroed
            assert ends[buffer] - 1 in card.zeroed
    for a, b in itertools.product(own, starts):
        if a != b and min(times[a]) <= max(times[b]) and min(times[b]) <= max(times[a]):
            assert ends[a] <= starts[b] or ends[b] <= starts[a]


@pytest.fixture
def checked_calls(stubbed_gpu, monkeypatch):
    """Check the memory of each call of a plan with graphs, and list those calls."""
    calls = []

    def checked_plan(recorder, present, described):
        plan = graphed.graphed_plan(recorder, present, described)

        def run(tensors):
            inputs = list(zip(recorder.buffers, tensors_in(tensors), strict=False))
            result = plan(tensors)
            results = list(zip(views_in(described), tensors_in(result), strict=True))
            check_memory(recorder, stubbed_gpu, inputs, results)
            calls.append(recorder)
            return result

        return plan and run

    def run_watched(work, *tensors):
        stubbed_gpu.arguments = []
        with Operands(stubbed_gpu):
            work(*tensors)

    monkeypatch.setattr(cache, "CALLS_BEFORE_GRAPHS", 1)
    monkeypatch.setattr(cache, "graphed_plan", checked_plan)
    monkeypatch.setattr(replay, "capture_obstacle", lambda _: None)
    monkeypatch.setattr(replay, "run", run_watched)
    return calls


CONVERSIONS = {
    "fused": mx.convert_to_mx,
    "unfused": lambda model: mx.convert_to_mx(model, fuse=False),
    "low memory": lambda model: mx.convert_to_mx(model, low_memory=True),
    "tensorwise": lambda model: mx.convert_to_mx(model, "float8_tensorwise"),
    "rowwise": lambda model: mx.convert_to_mx(model, "float8_rowwise"),
    "NVFP4": lambda model: mx.convert_to_mx(model, "nvfp4"),
    "fp32, checkpointed": lambda model: with_checkpointing(model.float()),
    "LoRA": lambda model: with_lora(mx.convert_to_mx(model)),
    "QLoRA": lambda model: with_lora(mx.quantize_weights(model, "mxfp4")),
}
QUICK = {("Llama", "LoRA"), ("ViT", "fused")}
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.exhaustive)
    for case in itertools.product(["Llama", "Qwen3", "Gemma3", "ViT"], CONVERSIONS)
]


@pytest.mark.parametrize(("family", "conversion"), CASES)
def test_buffers_that_are_needed_at_once_lie_apart(family, conversion, checked_calls):
    model = models.stock(family, layers=1, attn_implementation="eager").bfloat16().train()
    CONVERSIONS[conversion](model)
    arguments = models.arguments(model)
    # Another batch size first, so that some plans come from templates.
    fewer = {name: value[:2] for name, value in arguments.items() if name != "use_cache"}
    for each in arguments | fewer, *[arguments] * 6:
        model(**each).loss.backward()
    assert checked_calls
