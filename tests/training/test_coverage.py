"""The warning that much of a model was left in high precision."""

import warnings

import peft
import pytest
import torch
import transformers
from torch import nn

import mxtensor as mx

CALLS = {
    "convert_to_mx": lambda model, **options: mx.convert_to_mx(model, "mxfp8", **options),
    "quantize_weights": lambda model, **options: mx.quantize_weights(model, "mxfp8", **options),
}
each_call = pytest.mark.parametrize("caller", CALLS)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Stacked(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(shape))


def model_with(**others):
    """A layer of 9 * 1024 weights that is taken, and others."""
    return nn.ModuleDict({"taken": nn.Linear(32, 288), **others})


def warnings_of(caller, model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        CALLS[caller](model, **options)
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


@each_call
def test_it_gives_the_share_and_the_largest_causes_first(caller):
    model = model_with(own=Doubled(32, 32), a=Stacked(2, 32, 48), b=Stacked(2, 32, 48))
    assert warnings_of(caller, model) == [
        f"{caller} left 44% of the model's matmul weights in high precision: 'a' and 1 more "
        "(Stacked is not a linear layer), 'own' (it has a forward of its own). explain(model) "
        "lists them; name them in skip= to silence this"
    ]
    assert not warnings_of(caller, model, skip=["a", "b"])


@each_call
def test_it_takes_more_than_a_tenth(caller):
    assert not warnings_of(caller, model_with(own=Doubled(32, 32)))
    assert warnings_of(caller, model_with(own=Doubled(32, 33)))


@each_call
def test_each_default_counts_and_no_wish_of_the_user(caller):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    for left in nn.Linear(8, 512), normed, nn.LSTM(32, 32), nn.ModuleDict({"router": normed}):
        (message,) = warnings_of(caller, model_with(left=left))
        assert "'left" in message
        assert not warnings_of(caller, model_with(left=left), skip="left")
    for options in {"skip": "big"}, {"filter_fn": lambda _, name: name != "big"}:
        assert not warnings_of(caller, model_with(big=nn.Linear(128, 128)), **options)


@each_call
def test_neither_a_short_dimension_nor_a_chance_syllable_hides_a_weight(caller):
    class Ensemble(Stacked):
        pass

    for left in Stacked(64, 2, 32), Stacked(64, 32, 2), Ensemble(2, 64, 32):
        (message,) = warnings_of(caller, model_with(left=left))
        assert "left 31% " in message


@each_call
def test_xlnet_with_fewer_heads_than_a_block_gets_one(caller):
    config = transformers.XLNetConfig(vocab_size=32, d_model=64, d_inner=256, n_head=2, n_layer=1)
    (message,) = warnings_of(caller, transformers.XLNetLMHeadModel(config))
    assert "left 38% " in message
    assert "XLNetRelativeAttention" in message


@each_call
def test_tables_and_convolutions_are_not_matmul_weights(caller):
    model = model_with(
        table=nn.Embedding(512, 64),
        bag=nn.EmbeddingBag(512, 64),
        conv=nn.Conv2d(3, 64, 16),
        lazy=nn.LazyLinear(512),
    )
    model.positions = nn.Parameter(torch.zeros(1, 512, 64))
    assert not warnings_of(caller, model)


def test_a_layer_that_an_earlier_call_converted_is_left_only_by_packing():
    model = model_with(narrow=nn.Linear(16, 512))
    mx.convert_to_mx(model, "nvfp4")
    assert not warnings_of("convert_to_mx", model)
    assert warnings_of("quantize_weights", model)


@each_call
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_small_language_model_with_a_large_head_and_adapters_gets_none(caller, is_tied):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=512, num_hidden_layers=1, tie_word_embeddings=is_tied, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))
    assert not warnings_of(caller, model)
