"""Pickles and saved settings of version 1, which every later release must open."""

from pathlib import Path

import torch

import mxtensor as mx
from tests.helpers import assert_same, relative_error


def stored():
    return torch.load(Path(__file__).with_name("stored_v1.pt"), weights_only=False)


def test_pickled_models_give_the_results_that_they_gave():
    saved = stored()
    recipes = {}
    for name, (model, want) in saved["models"].items():
        y = model(saved["x"].requires_grad_())
        y.sum().backward()
        assert relative_error(y, want) < 1e-4, name
        recipes[name] = {layer.recipe for layer in mx.explain(model).layers}
    assert recipes == {
        "delayed": {"float8_delayed"},
        "encoder": {"custom"},
        "packed": {"packed nvfp4 x mxfp8"},
        "fused": {"mxfp8"},
    }


def test_recipes_and_scaling_states_open():
    saved, weight = stored(), mx.Cast(format="mxfp4", block=(32, 32))
    want = mx.Recipe(weight=weight, high_precision=("wgrad",), fold=False)
    assert saved["recipe"] == mx.Recipe.from_dict(saved["recipe dict"]) == want
    layer = mx.convert_to_mx(torch.nn.Linear(32, 32), "float8_delayed")
    mx.load_scaling_state(layer, saved["scaling"])
    assert_same(mx.scaling_state(layer), mx.scaling_state(saved["models"]["delayed"][0]))
