"""A packed checkpoint's own tensors, given to `load_state_dict`."""

import copy
import pickle

import pytest
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch import nn
from transformers import Trainer, TrainingArguments

import mxtensor as mx
from tests.support.helpers import MX_FORMATS, assert_same
from tests.support.language_models import (
    TOKENS,
    assert_same_model,
    dequantized,
    packed_weights,
    small,
)

pytestmark = pytest.mark.filterwarnings("ignore:transformers' own reader ignores")


def stored(model, folder):
    mx.save(model, folder)
    return load_file(folder / "model.safetensors")


def other(family):
    """A model of the family whose every weight differs from that of `small`."""
    model = small(family)
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


@pytest.mark.parametrize("assign", [False, True], ids=["copy", "assign"])
@pytest.mark.parametrize("format", MX_FORMATS)
def test_a_layer_takes_its_own_file(format, assign, tmp_path):
    saved, layer = (mx.quantize_weights(nn.Linear(72, 40), format) for _ in range(2))
    layer.load_state_dict(stored(saved, tmp_path), assign=assign)
    assert layer.weight.format == format
    assert_same(dequantized(layer), dequantized(saved))


@pytest.mark.parametrize(
    ("family", "format"),
    [("llama", "mxfp8"), ("gpt2", "mxfp6_e2m3"), ("mixtral", "nvfp4"), ("gpt_oss", "mxfp4")],
)
def test_a_model_takes_its_own_file_under_its_published_names(family, format, tmp_path):
    saved = mx.quantize_weights(small(family), format)
    model = pickle.loads(pickle.dumps(copy.deepcopy(mx.quantize_weights(other(family), format))))
    result = model.load_state_dict(stored(saved, tmp_path), strict=False)
    assert not result.unexpected_keys
    assert_same_model(model, saved)


def test_layers_keep_their_own_packing_whatever_the_file_has(tmp_path):
    saved = mx.quantize_weights(small("llama"), "mxfp8")
    model = mx.quantize_weights(other("llama"), "mxfp4", skip="*.mlp")
    with pytest.warns(UserWarning, match="in mxfp8.* is rounded again, .* packed in mxfp4"):
        model.load_state_dict(stored(saved, tmp_path), strict=False)
    assert_same_model(model, mx.quantize_weights(mx.convert_from_mx(saved), "mxfp4", skip="*.mlp"))


def test_each_shard_loads_by_itself(tmp_path):
    saved, model = (mx.quantize_weights(make("llama"), "nvfp4") for make in (small, other))
    mx.save(saved, tmp_path, max_shard_bytes=1)
    for path in tmp_path.glob("*.safetensors"):
        model.load_state_dict(load_file(path), strict=False)
    assert_same_model(model, saved)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_a_weight_that_lacks_a_part_raises_and_changes_nothing(format, tmp_path):
    whole = stored(mx.quantize_weights(small("llama"), format), tmp_path)
    model = mx.quantize_weights(other("llama"), format)
    before = copy.deepcopy(model)
    for lost in (key for key in whole if "up_proj" in key):
        with pytest.raises(RuntimeError, match=r"up_proj\.weight.*codes and scales must come"):
            model.load_state_dict({k: v for k, v in whole.items() if k != lost}, strict=False)
    assert_same_model(model, before)


def test_unpacking_removes_the_hook():
    model = mx.convert_from_mx(mx.quantize_weights(nn.Sequential(nn.Linear(64, 64)), "mxfp8"))
    assert b"mxtensor" not in pickle.dumps(model)


def test_trainer_resumes_and_loads_its_best_model(tmp_path, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    each_step = {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    args = TrainingArguments(
        tmp_path, use_cpu=True, max_steps=2, load_best_model_at_end=True, **each_step
    )
    first, resumed = (mx.quantize_weights(make("llama"), "mxfp8") for make in (small, other))
    weights = {key: weight.dequantize() for key, weight in packed_weights(first).items()}
    Trainer(first, args, train_dataset=rows, eval_dataset=rows).train()
    trainer = Trainer(resumed, args, train_dataset=rows, eval_dataset=rows)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same({key: w.dequantize() for key, w in packed_weights(first).items()}, weights)
    assert_same_model(resumed, first)
