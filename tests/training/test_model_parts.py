import pytest
import torch

import mxtensor as mx
from tests.support.exported_models import build
from tests.support.language_models import packed_weights


def left(model):
    """The reason for each layer that was left, by its name."""
    linear = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    rows = [row for row in mx.explain(model).layers if row.name in linear]
    return {row.name: row.reason for row in rows if not row.recipe}


def test_a_classifier_and_its_pooler_are_left():
    reasons = left(mx.quantize_weights(build("bert"), "mxfp8"))
    assert reasons.keys() == {"classifier", "bert.pooler.dense"}
    assert "classifier" in reasons["classifier"]


def test_a_vision_model_is_packed_but_for_its_classifier():
    assert left(mx.quantize_weights(build("vit"), "mxfp8")).keys() == {"classifier"}


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: mx.quantize_weights(model, "nvfp4"),
        lambda model: mx.convert_to_mx(model, mx.Recipe.qat("nvfp4")),
    ],
    ids=["packing", "training for it"],
)
def test_only_the_language_model_of_a_multimodal_one_is_taken(prepare):
    with pytest.warns(UserWarning, match="vision tower.*projector"):
        model = prepare(build("mistral3"))
    reasons = left(model)
    assert not any("language_model" in name for name in reasons)
    assert sum("vision tower" in reason for reason in reasons.values()) == 7
    assert sum("projector" in reason for reason in reasons.values()) == 3


def test_other_recipes_train_the_tower_too():
    assert left(mx.convert_to_mx(build("mistral3"))).keys() == {"lm_head"}


@pytest.mark.parametrize("name", ["bert", "mistral3"])
def test_filter_fn_takes_them_and_such_a_checkpoint_loads(name, tmp_path):
    model = mx.quantize_weights(build(name), "mxfp4", filter_fn=lambda _, name: name != "lm_head")
    assert left(model).keys() <= {"lm_head"}
    mx.save(model, tmp_path)
    expected = packed_weights(model)
    for loaded in mx.load(build(name), tmp_path), type(model).from_pretrained(tmp_path):
        found = packed_weights(loaded)
        assert found.keys() == expected.keys()
        assert all(torch.equal(found[key], expected[key]) for key in found)
