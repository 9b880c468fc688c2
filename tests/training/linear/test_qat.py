"""`Recipe.qat`: training sees what packing will give."""

import copy
import dataclasses
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxtensor as mx
from mxtensor import ops
from tests.support import oracle
from tests.support.helpers import assert_same, relative_error, varied
from tests.support.language_models import TOKENS, assert_same_model, logits, small

TARGETS = [("mxfp4", None), ("nvfp4", None), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]


class Attention(nn.Module):
    """Layers of one shape, of which two share a tensor scale once they are packed."""

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.o_proj = (nn.Linear(64, 64) for _ in range(3))
        for layer, size in zip(self.children(), (0.1, 0.33, 0.1), strict=True):
            nn.init.normal_(layer.weight, std=size)

    def forward(self, x):
        return self.o_proj(self.q_proj(x) * self.k_proj(x))


def gradients(model, x, call=None):
    x = x.clone().requires_grad_()
    y = (model if call is None else call)(x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp6_e2m3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weights_are_bitwise_those_that_packing_gives(format, dtype, device):
    model = Attention().to(device, dtype)
    for layer in model.children():
        layer.bias = None
    packed = mx.quantize_weights(copy.deepcopy(model), format)
    mx.convert_to_mx(model, mx.Recipe.qat(format))
    identity = torch.eye(64, device=device, dtype=dtype)
    # The first layer shares no scale. A plan of its call would be wrong for the others.
    for name in ["o_proj", "q_proj", "k_proj"] * 3:
        assert_same(getattr(model, name)(identity).T, getattr(packed, name).weight.dequantize())


@pytest.mark.parametrize(("activations", "mode"), [("mxfp4", "even"), ("mxfp8", "rceil")])
def test_gradients_pass_straight_through_the_rounding(activations, mode, device):
    layer, x = nn.Linear(96, 40), varied(23, 96)
    plain = copy.deepcopy(layer)
    plain.weight.data = oracle.mx_values(layer.weight.data, "mxfp4", "floor").float()
    want = gradients(plain, oracle.mx_values(x, activations, mode).float())
    recipe = mx.Recipe.qat("mxfp4", activations, scale_mode="floor")
    mx.convert_to_mx(layer.to(device), recipe)
    for ours, theirs in zip(gradients(layer, x.to(device)), want, strict=True):
        assert relative_error(ours, theirs) < 1e-6


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize(("format", "activations"), [("mxfp4", None), ("nvfp4", "nvfp4")])
def test_packing_a_trained_model_keeps_its_logits(family, format, activations):
    model = small(family)
    mx.convert_to_mx(model, mx.Recipe.qat(format, activations))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for _ in range(3):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    trained = model(TOKENS).logits
    reports = [layer for layer in mx.explain(model).layers if layer.converted]
    assert all(report.recipe.startswith(f"qat {format}") for report in reports)
    assert any(report.fused for report in reports)

    plain = mx.convert_from_mx(copy.deepcopy(model))
    assert relative_error(logits(plain), trained) > 1e-2
    assert relative_error(logits(mx.quantize_weights(model, format, activations)), trained) < 1e-5
    if activations is None:
        assert_same_model(mx.quantize_weights(plain, format), model)


def test_fused_blocks_give_the_gradients_of_lone_layers():
    fused = small("llama")
    alone = copy.deepcopy(fused)
    for model, fuse in (fused, True), (alone, False):
        mx.convert_to_mx(model, mx.Recipe.qat("nvfp4", "mxfp4"), fuse=fuse)
        model(TOKENS, labels=TOKENS).loss.backward()
    for ours, theirs in zip(fused.parameters(), alone.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-5


def test_cross_attention_rounds_its_thirds_under_one_scale():
    attention = mx.convert_to_mx(nn.MultiheadAttention(64, 2), mx.Recipe.qat("nvfp4"))
    query, memory = torch.randn(5, 64), torch.randn(7, 64)
    trained = attention(query, memory, memory)[0]
    mx.quantize_weights(attention, "nvfp4")
    assert relative_error(attention(query, memory, memory)[0], trained) < 1e-6


def test_the_fusers_own_layer_rounds_too():
    layer, x = ops.Linear(64, 32, recipe=mx.Recipe.qat("mxfp4", scale_mode="rceil")), varied(9, 64)
    want = F.linear(x, oracle.mx_values(layer.weight.data, "mxfp4").float(), layer.bias)
    assert relative_error(ops.Sequential(layer)(x), want) < 1e-6


def test_compiled_layers_give_the_same_numbers_and_input_scales(device):
    eager = mx.convert_to_mx(Attention().to(device), mx.Recipe.qat("nvfp4", "nvfp4"))
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, size in (9, 1), (12, 50), (7, 0.1):
        x = size * torch.randn(tokens, 64, device=device)
        assert_same(gradients(model, x, compiled), gradients(eager, x))
    for each in eager, model:
        mx.quantize_weights(each, "nvfp4", "nvfp4")
    assert model.o_proj._mx_state.packing == eager.o_proj._mx_state.packing
    assert_same(compiled(100 * x), eager(100 * x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(("format", "activations"), TARGETS)
def test_inductor_trains_whole_models_through_the_same_rounding(family, format, activations):
    model = mx.convert_to_mx(small(family), mx.Recipe.qat(format, activations))
    output = torch.compile(model.train(), fullgraph=True)(TOKENS, labels=TOKENS, use_cache=False)
    output.loss.backward()
    packed = mx.quantize_weights(model.eval(), format, activations)
    assert relative_error(logits(packed), output.logits) < 1e-5


@pytest.mark.exhaustive
def test_a_compiled_checkpoint_notes_the_input_scales():
    eager = mx.convert_to_mx(Attention(), mx.Recipe.qat("nvfp4", "nvfp4"))
    model, x = copy.deepcopy(eager), torch.randn(9, 64)
    compiled = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True)
    torch.testing.assert_close(gradients(model, x, compiled), gradients(eager, x))
    assert_same(*(each.o_proj._mx_state.rounding.input_scale for each in (model, eager)))


def test_checkpointing_and_reused_casts_change_nothing():
    model, x = mx.convert_to_mx(Attention(), mx.Recipe.qat("nvfp4", "nvfp4")), torch.randn(9, 64)
    want = gradients(model, x)
    assert_same(gradients(model, x, lambda x: checkpoint(model, x, use_reentrant=False)), want)
    with mx.reuse_weight_casts():
        with mx.trace() as log:
            assert_same([gradients(model, x) for _ in range(2)], [want] * 2)
        assert sum(event.op == "cast" and event.shapes[0][0] > 10 for event in log.events) == 3
        # This moves the tensor scale of q_proj too.
        with torch.no_grad():
            model.k_proj.weight *= 1.3
        got = gradients(model, x)
    assert_same(got, gradients(model, x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_its_input_scales_and_follows_its_own_weights(duplicate):
    model, x = mx.convert_to_mx(Attention(), mx.Recipe.qat("nvfp4", "nvfp4")), torch.randn(9, 64)
    model(x.sign() * 2688 * 4)
    other = duplicate(model)
    other.k_proj.weight.data *= 1.3
    trained = other(x)
    assert_same(mx.quantize_weights(other, "nvfp4", "nvfp4")(x), trained)
    assert other.q_proj._mx_state.packing.input_scale == 4


def test_an_overflow_shows_in_its_token_and_leaves_the_input_scale():
    layer, x = mx.convert_to_mx(nn.Linear(64, 32), mx.Recipe.qat("nvfp4", "nvfp4")), varied(3, 64)
    x[1, 5] = 0
    want = layer(x)
    x[1, 5] = torch.inf
    want[1] = torch.nan
    assert_same(layer(x), want)
    assert layer(x[:0]).shape == (0, 32)


@pytest.mark.parametrize(
    "recipe",
    [
        mx.Recipe.named("mxfp4"),
        mx.Recipe.named("nvfp4"),
        mx.Recipe(weight=mx.Cast(format="mxfp4", block=(32, 32), scale_mode="floor")),
        mx.Recipe.qat("mxfp4", scale_mode="ceil"),
    ],
)
def test_packing_keeps_the_scales_of_any_recipe_unless_told_otherwise(recipe):
    format = (recipe.packing or recipe.weight).format
    model = mx.convert_to_mx(Attention(), recipe)
    searched = mx.quantize_weights(copy.deepcopy(model), format, scale_mode="search")
    trained = [(layer(torch.eye(64)) - layer.bias).T for layer in model.children()]
    mx.quantize_weights(model, format)
    for want, layer, other in zip(trained, model.children(), searched.children(), strict=True):
        assert relative_error(layer.weight.dequantize(), want) < 1e-6
        assert relative_error(other.weight.dequantize(), want) > 1e-2


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({"format": "mxfp4"}, "as mxfp4"),
        ({"calibration": torch.eye(64)}, "with calibration"),
        ({"activations": "mxfp4"}, "with activations='mxfp4'"),
        ({"scale_mode": "exact"}, "with scale_mode='exact'"),
        ({"skip": "q_proj"}, "with other layers under their tensor scale"),
    ],
)
def test_packing_otherwise_than_trained_warns(options, how, recwarn):
    model = mx.convert_to_mx(Attention(), mx.Recipe.qat("nvfp4"))
    mx.quantize_weights(copy.deepcopy(model), "nvfp4", scale_mode="search")
    assert not recwarn
    with pytest.warns(UserWarning, match=f"trained layers for nvfp4, and packing them {how}"):
        mx.quantize_weights(model, **{"format": "nvfp4"} | options)


def test_the_recipe_round_trips_and_refuses_what_cannot_work():
    recipe = mx.Recipe.qat("nvfp4", "nvfp4")
    assert mx.Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe
    assert "packing" not in mx.Recipe().to_dict()
    with pytest.raises(ValueError, match="unknown format 'float8_e4m3'"):
        mx.Recipe.qat("float8_e4m3")
    with pytest.raises(ValueError, match="unknown activations 'int4'"):
        mx.Recipe.qat("mxfp4", "int4")
    with pytest.raises(ValueError, match="all three GEMMs"):
        dataclasses.replace(recipe, high_precision=["dgrad"])
    with pytest.raises(TypeError, match="expected a dict of PackingTarget fields"):
        dataclasses.replace(recipe, packing="mxfp4")
    with pytest.raises(ValueError, match=r"Recipe\.qat has none"):
        mx.audit(mx.convert_to_mx(nn.Linear(32, 32), recipe), lambda: None)
    with pytest.raises(ValueError, match=r"takes no Recipe\.qat"):
        mx.linear_cross_entropy(varied(2, 32), varied(9, 32), torch.arange(2), recipe=recipe)
