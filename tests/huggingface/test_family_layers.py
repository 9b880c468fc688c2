"""The layers that a single family of transformers defines: Falcon's, and three kinds of experts."""

import copy
import pickle

import pytest
import torch

import mxtensor as mx
from benchmarks.families.tiny import tiny_model
from mxtensor.training.linear.state import TrainingState
from tests.support.helpers import assert_same, relative_error

# Each family's layer, and the other arguments of a call with 12 rows.
LAYERS = {
    "falcon": ("transformer.h.0.mlp.dense_h_to_4h", ()),
    "llama4_text": ("model.layers.0.feed_forward.experts", ()),
    "jetmoe": ("model.layers.0.mlp.input_linear", ([5, 0, 6, 1],)),
    "inkling_text": ("model.layers.0.mlp.shared_experts", (torch.linspace(0, 1, 24).view(12, 2),)),
}
each_family = pytest.mark.parametrize("family", LAYERS)


def layer_and_inputs(family, device="cpu", dtype=torch.float32):
    name, others = LAYERS[family]
    layer = tiny_model(family).get_submodule(name).to(device, dtype)
    x = torch.randn(12, 64)
    x[[1, 3, 4, 5, 9]] = 0  # For Llama 4: tokens that chose another expert, and an idle expert.
    inputs = [each.to(device, dtype) if torch.is_tensor(each) else each for each in (x, *others)]
    return layer, inputs


def step(layer, inputs):
    x = inputs[0].clone().requires_grad_()
    y = layer(x, *inputs[1:])
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *trained])]


def with_dequantized_weights(stock, packed):
    twin = copy.deepcopy(stock).requires_grad_(False)
    for name, weight in packed.named_parameters():
        assert isinstance(weight, mx.MXTensor | mx.Float8Tensor)
        twin.get_parameter(name).copy_(weight.dequantize())
    return twin


@each_family
def test_without_quantization_it_is_the_stock_layer(family):
    layer, inputs = layer_and_inputs(family)
    want = step(layer, inputs)
    mx.convert_to_mx(layer, mx.Recipe(high_precision=("forward", "dgrad", "wgrad")))
    assert "recipe=" in repr(layer)
    torch.testing.assert_close(step(layer, inputs), want)


@each_family
def test_it_trains_and_packs_in_bfloat16(family, device):
    stock, inputs = layer_and_inputs(family, device, torch.bfloat16)
    layer = mx.convert_to_mx(copy.deepcopy(stock))
    for got, want in zip(step(layer, inputs), step(stock, inputs), strict=True):
        assert 0.01 < relative_error(got, want) < 0.15
    mx.quantize_weights(layer, "mxfp4")
    wanted = step(with_dequantized_weights(stock, layer), inputs)
    for got, want in zip(step(layer, inputs), wanted, strict=True):
        assert relative_error(got, want) < 0.02


@each_family
def test_it_pickles_and_reverts(family):
    layer, inputs = layer_and_inputs(family)
    stock_class, plain = type(layer), step(layer, inputs)
    want = step(mx.convert_to_mx(layer), inputs)
    assert_same(step(pickle.loads(pickle.dumps(layer)), inputs), want)
    assert type(mx.convert_from_mx(layer)) is stock_class
    assert_same(step(layer, inputs), plain)


@pytest.mark.parametrize("family", ["llama4_text", "jetmoe", "inkling_text"])
def test_calibration_beats_rounding_to_nearest(family):
    stock, tokens = tiny_model(family).eval(), torch.randint(128, (4, 32))
    only_it = {"filter_fn": lambda _, name: name == LAYERS[family][0]}
    nearest = mx.quantize_weights(copy.deepcopy(stock), "nvfp4", **only_it)
    calibrated = mx.quantize_weights(copy.deepcopy(stock), "nvfp4", calibration=[tokens], **only_it)
    # The median, since a router's near tie changes a token's logits wholly.
    errors = [
        (model(tokens).logits - stock(tokens).logits).norm(dim=-1).median()
        for model in (calibrated, nearest)
    ]
    assert 0 < errors[0] < 0.9 * errors[1]


def test_llama4_multiplies_only_the_chosen_tokens(monkeypatch):
    layer, inputs = layer_and_inputs("llama4_text")
    grouped, sizes = TrainingState.grouped, []

    def spy(state, x, weight, bias, groups, module):
        sizes.append(groups.bounds.diff().tolist())
        return grouped(state, x, weight, bias, groups, module)

    monkeypatch.setattr(TrainingState, "grouped", spy)
    mx.convert_to_mx(layer)(*inputs)
    assert sizes == [[2, 0, 3, 2]] * 2


def test_llama4_compiles_to_one_graph():
    layer, inputs = layer_and_inputs("llama4_text")
    want = step(mx.convert_to_mx(layer), inputs)
    layer.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(layer, inputs), want)
