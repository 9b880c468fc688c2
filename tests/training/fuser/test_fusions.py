"""Every built-in fusion against its operations run one by one."""

import copy
import dataclasses
import gc
import itertools
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint

import mxtensor as mx
from mxtensor import ops
from mxtensor.quant_kernels.cast import operators
from tests.support.helpers import RECIPES, assert_same, matmuls, varied
from tests.training.fuser.steps import (
    fused_against_unfused,
    held_bytes,
    in_bf16,
    mlp,
    randomized,
    step,
    worst_error,
)

# On a GPU, sums in another order can move an element across a rounding boundary.
TOLERANCE = {"cpu": 0.0, "cuda": 1e-3}
ACTIVATIONS = [ops.GELU, ops.ReLU, ops.SiLU, ops.GEGLU, ops.ReGLU, ops.SwiGLU, ops.ClampedSwiGLU]


def inputs(count=2, features=72, **options):
    return [varied(3, 45, features, spread=0.5, **options) for _ in range(count)]


@pytest.mark.parametrize("recipe", [*RECIPES, None])
def test_a_block_for_each_recipe(recipe, device):
    xs = inputs(device=device, dtype=torch.bfloat16)
    assert fused_against_unfused(in_bf16(mlp(recipe), device), xs) <= TOLERANCE[device]
    assert fused_against_unfused(mlp(recipe), inputs()) == 0


def test_a_bias_in_the_gemm_spares_one_rounding(device):
    model = randomized(ops.Sequential(ops.Linear(72, 40, bias=False), ops.Bias(40)))
    xs = inputs(1, device=device, dtype=torch.bfloat16)
    assert 0 < fused_against_unfused(model.to(device, torch.bfloat16), xs) < 2**-8


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_in_a_chain(activation, device):
    width = 96 if "GLU" in activation.__name__ else 48
    model = ops.Sequential(ops.RMSNorm(48))
    for _ in range(2):
        model += ops.Sequential(ops.Linear(48, width, recipe="mxfp8_folded"), activation())
    model = randomized(model.append(ops.Linear(48, 48, recipe="mxfp8_folded")))
    xs = inputs(1, 48, device=device, dtype=torch.bfloat16)
    assert fused_against_unfused(model.to(device, torch.bfloat16), xs) <= TOLERANCE[device]


@pytest.mark.parametrize("base", ["mxfp8_folded", "float8_delayed"])
@pytest.mark.parametrize("kept", [("forward",), ("dgrad",), ("wgrad",), ("dgrad", "wgrad")])
def test_gemms_in_high_precision(base, kept, device):
    recipe = dataclasses.replace(mx.Recipe.named(base), high_precision=kept)
    xs = inputs(device=device, dtype=torch.bfloat16)
    assert fused_against_unfused(in_bf16(mlp(recipe), device), xs) <= TOLERANCE[device]


@pytest.mark.parametrize("recipe", ["mxfp8_folded", "mxfp4"])
def test_any_set_of_frozen_operations(recipe):
    for trainable in itertools.product([False, True], repeat=4):
        model = mlp(recipe)
        for index, trains in zip((2, 3, 4, 6), trainable, strict=True):
            model[index].requires_grad_(trains)
        assert fused_against_unfused(model, inputs(), input_grads=not any(trainable)) == 0


@pytest.mark.parametrize("first", [lambda: ops.LayerNorm(72), ops.SwiGLU], ids=["norm", "GLU"])
def test_a_fused_quantize_feeds_gemms_and_other_modules(first, device):
    for last in [], [nn.Tanh()], [ops.LayerNorm(72 if first is not ops.SwiGLU else 36)]:
        model = randomized(ops.Sequential(first(), ops.Quantize(), *last)).to(device)
        assert model.plan().forward[0].fusion.endswith("+ cast")
        assert fused_against_unfused(model, inputs(1, device=device)) <= TOLERANCE[device]


def test_under_autocast(device):
    xs = [*inputs(1, device=device, dtype=torch.bfloat16), *inputs(1, device=device)]
    model, wrap = in_bf16(mlp(), device).float(), torch.autocast(device, torch.bfloat16)
    error = fused_against_unfused(model, xs, lambda run: wrap(lambda *xs: run(*xs)))
    assert error <= TOLERANCE[device]


def test_on_blackwell_every_gemm_is_native(pretend):
    model, xs = mlp(hidden=128).bfloat16(), inputs(dtype=torch.bfloat16)
    want = step(model, xs)
    pretend((10, 0))
    with mx.trace() as log:
        assert worst_error(step(model, xs), want) < 2e-2
    assert [event.backend for event in matmuls(log)] == ["cublas"] * 6


def test_the_plan_and_the_kernels_that_run():
    model = mlp("mxfp8_folded", 64, 32)
    assert_expected_inline(
        str(model.plan()),
        """\
forward
  0 (AddExtraInput), 1 (MakeExtraOutput), 2 (LayerNorm), 3 (Linear), 4 (Bias): add + norm + cast + GEMM + bias
  5 (SwiGLU), 6 (Linear): activation + cast + GEMM
backward
  3 (Linear), 4 (Bias), 5 (SwiGLU), 6 (Linear): activation backward + bias gradient + casts + GEMMs
  1 (MakeExtraOutput), 2 (LayerNorm): norm backward + add
  0 (AddExtraInput): alone""",
    )
    with mx.trace() as log:
        step(model, inputs(features=64))
    kernels = [f"{event.op} {event.role}" for event in log.events if event.op != "decode"]
    assert_expected_inline(
        "\n".join(kernels),
        """\
normalize add + layer_norm
cast rowwise
matmul forward
cast rowwise of silu
cast rowwise
matmul forward
cast both
cast columnwise
matmul dgrad
activation_backward silu
matmul wgrad
cast columnwise
matmul dgrad
cast columnwise of layer_norm
matmul wgrad
norm_backward layer_norm + add""",
    )


@pytest.mark.parametrize(
    "recipe",
    [
        "mxfp8_folded",
        "mxfp8_exact",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("mxfp4", "float8_delayed")),
    ],
)
def test_compiled_equals_eager_for_any_token_count(recipe, device):
    model = in_bf16(mlp(recipe), device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (45, 64):
            xs = [x[:, :tokens].clone() for x in varied(2, 3, 64, 72, device=device).bfloat16()]
            assert worst_error(step(twin, xs, compiled), step(model, xs)) < 4e-3


def test_the_other_operations_compile():
    first = ops.MakeExtraOutput(), ops.Linear(72, 72), ops.Dropout(), ops.ConstantScale(2.0)
    second = ops.AddExtraInput(), ops.Reshape((-1, 36)), ops.GEGLU(save_quantized=True)
    model = ops.Sequential(*first, *second, nn.Tanh(), ops.RMSNorm(18), ops.Quantize())

    def run(x):
        return model(x, x)

    xs, compiled = inputs(1), torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_same(step(model, xs, compiled), step(model, xs, run))


@pytest.mark.parametrize("last", [[], [ops.MakeExtraOutput()], [ops.Reshape([-1])]], ids=str)
def test_compiled_outputs_that_alias_each_other_keep_their_gradients(last):
    model, xs = ops.Sequential(ops.Linear(72, 72), ops.MakeExtraOutput(), *last), inputs(1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(step(model, xs, compiled), step(model, xs))


def test_export():
    model = ops.Sequential(ops.RMSNorm(72), ops.Quantize(), ops.Linear(72, 64), ops.SwiGLU())
    xs = tuple(inputs(1))
    assert_same(torch.export.export(model, xs).module()(*xs), model(*xs))


def test_a_pending_collective_is_never_handed_to_a_kernel(monkeypatch):
    x = torch.ones(4)
    pending = AsyncCollectiveTensor(x)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    assert operators.runs_directly(x, "silu", None, [x])
    assert not operators.runs_directly(x, "silu", pending)
    assert not operators.runs_directly(x, [x, pending])


@pytest.mark.parametrize("recipe", ["mxfp4", "float8_delayed"])
def test_checkpointing_and_a_second_backward(recipe):
    model, xs = mlp(recipe), inputs()
    twin = copy.deepcopy(model)
    assert_same(
        step(twin, xs, lambda *xs: checkpoint(twin, *xs, use_reentrant=False)), step(model, xs)
    )
    loss = model(*xs)[0].sum()
    first = torch.autograd.grad(loss, model[3].weight, retain_graph=True)
    assert_same(torch.autograd.grad(loss, model[3].weight), first)


@pytest.mark.parametrize("recipe", ["mxfp8_folded", "mxfp8_exact"])
def test_saving_quantized_keeps_the_forward_and_halves_what_is_held(recipe, device):
    model, xs = mlp(recipe, 64, 512).to(device, torch.bfloat16), inputs(2, 64, device=device)
    xs, lean = [x.bfloat16() for x in xs], copy.deepcopy(model)
    lean[5].save_quantized = True
    got, want = step(lean, xs), step(model, xs)
    assert_same(got[:2], want[:2])
    assert 0 < worst_error(got, want) < 0.07
    activation_input = 135 * 1024 * 2
    assert activation_input < held_bytes(model, *xs) < 1.15 * activation_input
    assert held_bytes(lean, *xs) < 0.65 * activation_input


def test_a_dropped_graph_is_freed_without_the_collector():
    model, xs = mlp(), [x.requires_grad_() for x in inputs()]
    gc.disable()
    try:
        residual = weakref.ref(model(*xs)[1].untyped_storage())
        assert residual() is None
    finally:
        gc.enable()


def test_changing_a_saved_output_in_place_is_noticed():
    y, residual = mlp()(*inputs())
    residual += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.gpu
def test_a_cuda_graph_replays_fused_operations_and_casts_weights_anew():
    model, graph = mlp().cuda().bfloat16(), torch.cuda.CUDAGraph()
    xs, stream = inputs(device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()

    def gradients():
        return torch.autograd.grad(model(*xs)[0].sum(), list(model.parameters()))

    stream.wait_stream(torch.cuda.current_stream())
    with mx.reuse_weight_casts(), torch.cuda.stream(stream):
        gradients()
        with torch.cuda.graph(graph, stream=stream):
            captured = gradients()
    model[3].weight.data.mul_(1.5)
    graph.replay()
    assert_same(captured, gradients())
