"""`explain(model, tokens=N)`, against what was measured on an H200."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import mxtensor as mx
from benchmarks.model_cells import LLAMA_1B, LLAMA_8B, QWEN3_4B, QWEN3_MOE, VIT_L
from tests.huggingface.blocks.models import stock


def hollow(build, recipe="mxfp8", **options):
    """A converted model of full size, whose parameters each take the memory of one element."""
    with torch.device("meta"):
        model = build()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(parameter.shape)))
    return mx.convert_to_mx(model, recipe, **options)


def one_block(config, **options):
    config = transformers.AutoConfig.for_model(**config | {"num_hidden_layers": 1})
    return hollow(lambda: transformers.AutoModel.from_config(config), **options)


def square(features, recipe="mxfp8"):
    return hollow(lambda: nn.Sequential(nn.Linear(features, features)), recipe)


def slower(model, tokens):
    return mx.explain(model, tokens=tokens).slower


@pytest.fixture
def hopper(pretend):
    pretend((9, 0))


@pytest.mark.usefixtures("hopper")
class TestOnHopper:
    @pytest.mark.parametrize(
        ("features", "tokens", "loses"),
        [
            pytest.param(2048, 2048, True, id="bound by the host"),
            pytest.param(512, 2**20, True, id="bound by its casts"),
            pytest.param(16384, 128, True, id="bound by its weight's casts"),
            pytest.param(4096, 16384, False, id="wide"),
            pytest.param(2048, 65536, False, id="long"),
        ],
    )
    def test_a_lone_layer(self, features, tokens, loses):
        assert slower(square(features), tokens) == (["0"] if loses else [])

    def test_a_frozen_weight_has_fewer_gemms_to_gain_on(self):
        model = square(4096)
        assert not slower(model, 1000)
        assert slower(model.requires_grad_(False), 1000)

    @pytest.mark.parametrize("config", [LLAMA_1B, QWEN3_4B, LLAMA_8B])
    def test_language_models_gain_when_they_are_fused(self, config):
        model = one_block(config)
        assert slower(model, 2048) == slower(model, 8192) == []
        assert "layers.0.self_attn.k_proj" in slower(mx.convert_to_mx(model, fuse=False), 2048)

    def test_a_vit_needs_a_large_batch(self):
        model = one_block(VIT_L)
        assert slower(model, 12608 // 2) == ["layers.0", "pooler.dense"]
        assert slower(model, 8 * 12608) == []

    def test_a_hook_that_unfuses_half_a_block_counts(self):
        model = one_block(VIT_L)
        assert "layers.0" not in slower(model, 12608)
        model.layers[0].mlp.register_forward_hook(print)
        assert "layers.0" in slower(model, 12608)

    def test_experts_are_not_skipped_with_their_block(self):
        names = slower(one_block(QWEN3_MOE, recipe={"*.experts": "mxfp8", "*": "nvfp4"}), 2048)
        assert names == [f"layers.0.self_attn.{name}_proj" for name in "qkvo"]

    @pytest.mark.parametrize("recipe", ["mxfp8_exact", "nvfp4"])
    def test_an_emulated_recipe_always_loses(self, recipe):
        assert slower(square(8192, recipe), 65536) == ["0"]


def test_on_a_cpu_skip_takes_the_list_and_leaves_only_packed_layers():
    parts = {
        "lm": stock("Qwen3Moe", layers=1),
        "gpt": stock("GPT2", layers=1),
        "attention": nn.MultiheadAttention(64, 2, kdim=32),
        "odd[0]*": nn.Linear(64, 32),
        "packed": mx.quantize_weights(nn.Linear(64, 32), "mxfp8"),
    }
    model = mx.convert_to_mx(nn.ModuleDict(parts))
    report = mx.explain(model, tokens=10**6)
    assert "gpt.transformer.h.0" in report.slower
    assert str(report).endswith(f"by the times of an H200: skip={report.slower}")
    with pytest.warns(UserWarning, match="converted no layer"):
        mx.convert_to_mx(model, skip=report.slower)
    report = mx.explain(model, tokens=10**6)
    assert [layer.name for layer in report.layers if layer.converted] == ["packed"]
    assert str(report).endswith("no converted layer")


def test_an_explanation_that_was_pickled_without_an_estimate_prints():
    report = mx.explain(square(64))
    old = copy.copy(report)
    del vars(old)["_tokens"], vars(old)["slower"]
    opened = pickle.loads(pickle.dumps(old))
    assert (opened, opened.slower) == (report, None)
    assert str(opened).endswith("1 of 1 layers converted")


def test_bad_input_is_named():
    for tokens in 2048.0, True, "2048", torch.zeros(2, 8):
        with pytest.raises(TypeError, match="tokens must be an integer"):
            slower(square(64), tokens)
    with pytest.raises(ValueError, match="at least 1, got 0"):
        slower(square(64), 0)
    with pytest.raises(ValueError, match="meta device"):
        slower(square(64).to("meta"), 2048)
