import copy
import dataclasses
import io
import json

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor.tools.cli import text
from mxtensor.tools.cli.byte_llama import ByteLlama
from mxtensor.training import recipes
from tests.support.helpers import RECIPES, assert_same, relative_error, varied
from tests.training.linear.test_function import converted, step

FOUR_OR_SIX = {"format": "nvfp4", "scale_mode": "four_or_six"}
NVFP4_VARIANTS = ["nvfp4_1x16", "nvfp4_four_or_six"]


def test_every_named_recipe_round_trips_through_json():
    assert list(recipes.RECIPES) == [*RECIPES, *NVFP4_VARIANTS]
    for recipe in map(mx.Recipe.named, recipes.RECIPES):
        assert mx.Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe
    assert mx.Recipe.from_dict({"weight": "mxfp4"}) == mx.Recipe(weight=mx.Cast(format="mxfp4"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight": "mxint8", "fold": True}, "mxint8 can't be folded"),
        ({"grad": "nvfp4", "fold": True}, "nvfp4 can't be folded"),
        ({"fold": "yes"}, "unknown fold 'yes'"),
        ({"high_precision": ["backward"]}, "'forward', 'dgrad', 'wgrad'"),
        ({"amax_history": 4}, "block='tensor'"),
        ({"amax_history": -1}, "0 or more"),
        ({"hadamard": True, "high_precision": "wgrad"}, "wgrad is in high_precision"),
        ({"input": {"format": "mxfp4", "block": "row"}}, "unknown mxfp4 block 'row'"),
        ({"input": {"block": (32, 32), "rounding": "stochastic"}}, "square blocks"),
        ({"input": {"formats": "mxfp4"}}, "unknown Cast field 'formats'"),
        ({"grad": FOUR_OR_SIX | {"rounding": "stochastic"}}, "or stochastic rounding"),
        ({"weight": FOUR_OR_SIX | {"block": (16, 16)}}, "can't go with square blocks"),
        ({"input": 8}, "input must be a Cast"),
        ({"weights": "mxfp4"}, "unknown Recipe field 'weights'"),
    ],
)
def test_what_cannot_work_is_refused_when_the_recipe_is_made(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mx.Recipe.from_dict(fields)


@pytest.mark.parametrize(
    ("capability", "folds"), [((8, 0), False), ((8, 9), True), ((9, 0), True), ((10, 0), False)]
)
def test_only_hopper_and_ada_fold_by_themselves(pretend, capability, folds):
    pretend(capability)
    names = ["mxfp8", "mxfp6", "mxfp4", "mxfp8_folded", "mxfp8_exact", "nvfp4"]
    reports = [mx.explain(converted(recipe=name)).layers[0] for name in names]
    assert [report.folded for report in reports] == [folds] * 3 + [True, False, False]


def test_the_fp4_weight_gradient_is_unbiased_given_its_input():
    recipe = dataclasses.replace(mx.Recipe.named("mxfp4"), input="mxint8")
    layer, x, grad = converted(recipe=recipe), torch.randn(50, 64), varied(50, 96, spread=1)
    samples = torch.stack([step(layer, x, grad)[2] for _ in range(200)])
    assert relative_error(samples[0], grad.t() @ x) > 0.1
    assert relative_error(samples.mean(0), grad.t() @ x) < 0.025


def test_four_or_six_takes_the_better_peak_for_each_block(device):
    x = varied(40, 96, spread=1)
    blocks = x.double().view(40, 6, 16)
    tensor_scale = x.abs().max().double() / (6 * 448)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    errors = []
    for peak in 4, 6:
        wanted = (blocks.abs().amax(2, keepdim=True) / peak / tensor_scale).clamp(max=448)
        scale = wanted.to(torch.float8_e4m3fn).double() * tensor_scale
        distances = (blocks.abs()[..., None] - grid * scale[..., None]).abs().amin(3)
        errors.append(distances.square().sum(2))
    assert 0.1 < (errors[0] < errors[1]).double().mean() < 0.9
    got = mx.to_mx(x.to(device), "nvfp4", scale_mode="four_or_six").dequantize().cpu()
    got_errors = (got.view_as(blocks) - blocks).square().sum(2)
    torch.testing.assert_close(got_errors, torch.minimum(*errors), rtol=0.02, atol=0)


def test_each_variant_of_nvfp4_lowers_the_forward_error_and_keeps_dgrad_unbiased():
    plain, x, grad = nn.Linear(64, 96, bias=False), torch.randn(50, 64), torch.randn(50, 96)
    nn.init.normal_(plain.weight)
    errors = []
    for name in ["nvfp4", *NVFP4_VARIANTS]:
        layer = mx.convert_to_mx(copy.deepcopy(plain), name)
        errors.append(relative_error(layer(x), plain(x)))
    assert errors[0] > 1.03 * errors[1] > 1.03**2 * errors[2]
    by_columns = mx.to_mx(plain.weight.detach(), "nvfp4", axis=0, scale_mode="four_or_six")
    want, x = grad @ by_columns.dequantize(), x.requires_grad_()
    layer.requires_grad_(False)
    samples = torch.stack([torch.autograd.grad(layer(x), x, grad)[0] for _ in range(100)])
    assert relative_error(samples.mean(0), want) < 0.15 * relative_error(samples[0], want)


def test_delayed_scales_come_from_earlier_steps(device):
    recipe = dataclasses.replace(mx.Recipe.named("float8_delayed"), amax_history=2)
    layer, x = converted(recipe=recipe).to(device), torch.randn(40, 64, device=device)
    current = mx.convert_to_mx(copy.deepcopy(layer), "float8_tensorwise")
    grad, top = torch.randn(40, 96, device=device), x.abs().max()
    assert_same(step(layer, x, grad), step(current, x, grad))
    assert_same(layer(4 * x), current((4 * x).clamp(-top, top)))
    for scale in (2, 3):
        step(layer, scale * x, grad)
    assert_same(mx.scaling_state(layer)[""][0, 0], torch.stack([3 * top, 2 * top]))
    assert layer(x * torch.inf).isnan().all()


def test_scaling_state_stays_out_of_the_state_dict_and_resumes():
    layer, resumed = converted(recipe="float8_delayed"), converted(recipe="float8_delayed")
    x, grad, file = varied(40, 64), varied(40, 96), io.BytesIO()
    step(layer, 3 * x, grad)
    torch.save([layer.state_dict(), mx.scaling_state(layer)], file)
    weights, scaling = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(weights) == ["weight", "bias"]
    resumed.load_state_dict(weights)
    assert not torch.equal(resumed(x), layer(x))
    mx.load_scaling_state(resumed, scaling)
    assert_same(step(resumed, x, grad), step(layer, x, grad))
    with pytest.raises(ValueError, match=r"lacks layers \['0'\]"):
        mx.load_scaling_state(nn.Sequential(layer), scaling)
    with pytest.raises(ValueError, match="needs a history of shape"):
        mx.load_scaling_state(layer, {"": torch.zeros(1, 3, 2)})
    with pytest.raises(TypeError, match=r"expected an nn\.Module"):
        mx.scaling_state(layer.state_dict())


def losses(recipe, device):
    torch.manual_seed(0)
    model, generator = ByteLlama(128, 1, 32).to(device), torch.Generator().manual_seed(0)
    if recipe:
        assert (
            sum(layer.converted for layer in mx.explain(mx.convert_to_mx(model, recipe)).layers)
            == 5
        )
    source, optimizer, curve = (
        text.load(None, 32)[0],
        torch.optim.AdamW(model.parameters(), 3e-3),
        [],
    )
    for _ in range(40):
        with torch.autocast(device, torch.bfloat16):
            loss = model(text.windows(source, 8, 32, generator).to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve).view(4, 10).mean(1)


# One of each kind runs by default, since each takes some seconds.
QUICK = {"mxfp8_exact", "mxfp8_folded", "nvfp4", "float8_delayed", "float8_blockwise"}


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive)
        for name in recipes.RECIPES
    ],
)
def test_loss_falls_in_step_with_bf16(recipe, device):
    got, want = losses(recipe, device), losses(None, device)
    assert got[-1] < got[0] - 1
    torch.testing.assert_close(got, want, atol=0, rtol=0.025 if "fp4" in recipe else 0.01)
