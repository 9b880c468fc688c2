"""A packed block's fused step gives what its modules give, and never runs in place of other code."""

import collections
import contextlib
import copy
import gc
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from transformers import DynamicCache, LlamaConfig, LlamaModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

import mxtensor as mx
from mxtensor.huggingface.blocks import fusion
from mxtensor.huggingface.blocks.decoding import entry
from mxtensor.huggingface.blocks.decoding.entry import latest_obstacles
from tests.huggingface.blocks.decoders import CACHE, generated, packed, padded_prompts
from tests.training.fuser.steps import worst_error


def decoded(model, steps=2, **options):
    """The logits of some steps on fixed tokens, after a padded prompt."""
    prompts = padded_prompts([7 + steps, 4 + steps], model.device)
    ids, mask = prompts["input_ids"], prompts["attention_mask"]
    with torch.no_grad():
        cache = model(ids[:, :7], attention_mask=mask[:, :7], use_cache=True)[CACHE]
        return [
            model(ids[:, i : i + 1], attention_mask=mask[:, : i + 1], **{CACHE: cache}, **options)[
                0
            ]
            for i in range(7, 7 + steps)
        ]


def module_by_module(model):
    """A copy whose blocks have their stock `forward`."""
    model = copy.deepcopy(model)
    for module in model.modules():
        fusion.unfuse(module)
    return model


def assert_as_its_modules(model, **options):
    got, want = decoded(model, **options), decoded(module_by_module(model), **options)
    assert worst_error(got, want) < (1e-5 if got[0].dtype == torch.float32 else 3e-2)


FAMILIES = ["Llama", "Qwen3", "Gemma2", "Gemma3", "Olmo2", "Granite", "Phi3", "GPT2", "Qwen3Moe"]
RARER = [pytest.param(f, marks=pytest.mark.exhaustive) for f in ("Mistral", "Qwen2", "Mixtral")]


@pytest.mark.parametrize("family", FAMILIES + RARER)
def test_each_family_is_fused_and_right(family, device):
    options = {"attention_bias": True, "mlp_bias": True} if family == "Llama" else {}
    model = packed(family, device, dtype=torch.bfloat16 if family == "Olmo2" else None, **options)
    assert_as_its_modules(model)
    assert mx.explain(model).decoding == ("the latest decoding step of 2 of 2 blocks was fused",)


def test_grouped_heads_too_large_for_the_kernel_on_an_mx_cache():
    model = packed(num_hidden_layers=1, head_dim=288, num_attention_heads=4, num_key_value_heads=2)
    got, want = (
        generated(one, padded_prompts([4, 2]), 3, **{CACHE: mx.hf.MXCache()}).logits
        for one in (model, module_by_module(model))
    )
    assert worst_error(got, want) < 1e-5
    assert latest_obstacles(model) == [None]


def test_with_adapters_and_eager_attention(device):
    model = packed(device=device, format="nvfp4", attn_implementation="eager")
    config = peft.LoraConfig(target_modules=["k_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    assert_as_its_modules(model)
    assert latest_obstacles(model) == [None, None]


@pytest.mark.parametrize("family", ["OPT", "Cohere"])
def test_a_block_of_another_structure_is_left_alone(family):
    model = packed(family)
    assert_as_its_modules(model)
    assert None not in latest_obstacles(model)


def test_explain_names_the_hook_on_a_layer_that_narrows():
    model = packed(num_hidden_layers=1)
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: None)
    decoded(model, steps=1)
    assert "hook" in mx.explain(model).decoding[0]


def test_a_block_that_looks_into_its_mask_is_left_alone():
    model = packed("DiffLlama")
    assert_as_its_modules(model)
    assert all("looks into its mask" in obstacle for obstacle in latest_obstacles(model))


class Clamped(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x).clamp(-1, 1)


def hook(path, register="register_forward_hook"):
    def halve(module, args, *output):
        return output[0] / 2 if output else (args[0] / 2,)

    return lambda block, patch: getattr(block.get_submodule(path), register)(halve)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def halving_values(function):
    return lambda *args, **kwargs: function(*args[:3], args[3] / 2, *args[4:], **kwargs)


def unpack_a_layer(block, patch):
    mx.convert_from_mx(block.self_attn.v_proj).weight.data.mul_(2)


# Each change comes after a fused step. With it is whether the block can still fuse.
CHANGES = {
    "a layer's hook": (hook("self_attn.k_proj"), False),
    "a norm's hook": (hook("input_layernorm", "register_forward_pre_hook"), False),
    "a hook in the MLP": (hook("mlp.act_fn"), True),
    "a lookalike": (lambda block, _: setattr(block, "input_layernorm", Clamped(128)), False),
    "a class": (lambda block, _: setattr(block.input_layernorm, "__class__", Clamped), False),
    "an activation": (lambda block, _: setattr(block.mlp, "act_fn", nn.GELU()), True),
    "an unknown activation": (lambda block, _: setattr(block.mlp, "act_fn", nn.Tanh()), True),
    "a setting": (lambda block, _: setattr(block.self_attn, "scaling", 1.0), True),
    "an eps": (lambda block, _: setattr(block.input_layernorm, "variance_epsilon", 2.0), True),
    "a bias": (
        lambda b, _: setattr(b.self_attn.o_proj, "bias", nn.Parameter(torch.ones(128))),
        True,
    ),
    "a weight": (lambda block, _: block.mlp.up_proj.weight.data.mul_(2), True),
    "a format": (lambda block, _: mx.quantize_weights(block.self_attn.q_proj, "mxfp4"), True),
    "an unpacked layer": (unpack_a_layer, False),
    "a class's forward": (
        lambda _, patch: patch.setattr(llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)),
        True,
    ),
    "the rotary embedding": (
        lambda _, patch: patch.setattr(llama, "rotate_half", doubled(llama.rotate_half)),
        False,
    ),
    "the attention function": (
        lambda _, patch: patch.setitem(
            ALL_ATTENTION_FUNCTIONS, "sdpa", halving_values(ALL_ATTENTION_FUNCTIONS["sdpa"])
        ),
        True,
    ),
    "SDPA": (
        lambda _, patch: patch.setattr(
            F, "scaled_dot_product_attention", doubled(F.scaled_dot_product_attention)
        ),
        True,
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_seen(name, monkeypatch):
    change, still_fuses = CHANGES[name]
    model = packed(format="mxfp8", num_hidden_layers=1)
    before = decoded(model, steps=1)
    change(model.model.layers[0], monkeypatch)
    after = decoded(model, steps=1)
    assert worst_error(after, before) > 1e-3
    assert worst_error(after, decoded(module_by_module(model), steps=1)) < 1e-5
    assert (latest_obstacles(model) == [None]) == still_fuses


def test_attentions_gradients_autocast_and_global_hooks_take_the_ordinary_path():
    model = packed(num_hidden_layers=1, attn_implementation="eager")
    token = torch.tensor([[5]])
    with torch.no_grad():
        assert model(token, output_attentions=True).attentions[0].shape == (1, 4, 1, 1)
        assert latest_obstacles(model) == ["attentions or hidden states are being collected"]
        want = model(token).logits
        assert latest_obstacles(model) == [None]
        called = []
        for context in (
            lambda: torch.autocast("cpu"),
            lambda: nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(m)),
        ):
            with context():
                model(token)
            assert latest_obstacles(model) != [None]
        assert model.model.layers[0].mlp.up_proj in called
    logits = model(token).logits
    logits.sum().backward()
    torch.testing.assert_close(logits, want)
    assert model.model.layers[0].input_layernorm.weight.grad.any()


@pytest.mark.parametrize("kind", ["holes", "by head", "additive"])
def test_an_unusual_mask(kind, device):
    model = packed(device=device, num_hidden_layers=1)
    ids = padded_prompts([9, 9], device)["input_ids"]
    mask = torch.rand(2, 4 if kind == "by head" else 1, 1, 9, device=device)
    mask = mask.to(model.dtype) if kind == "additive" else mask > 0.4
    logits = []
    with torch.no_grad():
        for each in model, module_by_module(model):
            cache = each(ids[:, :8])[CACHE]
            logits.append(each(ids[:, 8:], attention_mask=mask, **{CACHE: cache}).logits)
    assert worst_error(logits[:1], logits[1:]) < (1e-5 if device == "cpu" else 3e-2)
    assert latest_obstacles(model) == [None]


def test_a_block_is_traced_once_for_many_calls(monkeypatch):
    model, traces = packed(num_hidden_layers=1), []
    generated(model, padded_prompts([3, 2]), 2)
    monkeypatch.setattr(entry, "_traced", lambda *args: traces.append(args))
    generated(model.train().eval(), padded_prompts([4, 5, 1]), 3)
    assert (traces, latest_obstacles(model)) == ([], [None])


def test_a_model_that_has_decoded_is_freed_without_the_garbage_collector():
    model = packed(num_hidden_layers=1)
    decoded(model)
    gc.collect()
    block = weakref.ref(model.model.layers[0])
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        del model
        assert block() is None


def test_what_a_step_costs_the_host(stubbed_gpu):
    """`EXPECTTEST_ACCEPT=1` rewrites the counts."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 8}
    config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=1, **sizes)
    block = mx.quantize_weights(LlamaModel(config).bfloat16().eval(), "mxfp8").layers[0]
    x, table = torch.zeros(1, 1, 512).bfloat16(), torch.zeros(1, 1, 128).bfloat16()

    @torch.no_grad()
    def step():
        block(x, position_embeddings=(table, table), **{CACHE: DynamicCache()})

    step()
    launches, allocations, frames = stubbed_gpu.count(step)
    counts = [f"{count} {name}" for name, count in sorted(collections.Counter(launches).items())]
    assert_expected_inline(
        "\n".join([*counts, f"{allocations} allocations"]),
        """\
1 attention_split
1 evaluate_kernel
4 few_tokens
2 norm_kernel
1 place_heads_kernel
14 allocations""",
    )
    assert frames["plan"] == 3
    assert frames.total() <= 190
