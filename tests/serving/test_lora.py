"""peft's LoRA on packed models, and on models converted for training."""

import copy
import warnings

import peft
import pytest
import torch

import mxtensor as mx
from tests.support.helpers import assert_same, matmuls, relative_error
from tests.support.language_models import TOKENS, dequantized, logits, packed_weights, small
from tests.support.live_tensors import new_tensors


def with_lora(model, rank=4):
    torch.manual_seed(1)
    transposed = model.config.model_type == "gpt2"
    config = peft.LoraConfig(r=rank, target_modules="all-linear", fan_in_fan_out=transposed)
    return peft.get_peft_model(model, config)


def train(model, steps):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(steps):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("safe", [False, True], ids=["merge", "safe merge"])
@pytest.mark.parametrize(("family", "format"), [("llama", "mxfp4"), ("gpt2", "mxfp8")])
def test_it_trains_as_on_the_dequantized_model_and_merges(family, format, safe):
    model = mx.quantize_weights(small(family), format)
    twin, before = mx.convert_from_mx(copy.deepcopy(model)), dequantized(model)
    adapted, adapted_twin = with_lora(model), with_lora(twin)
    losses = train(adapted, 8)
    assert losses[-1] < 0.95 * losses[0]
    torch.testing.assert_close(losses, train(adapted_twin, 8), rtol=1e-4, atol=0)
    adapted_twin.load_state_dict(
        {k: v for k, v in adapted.state_dict().items() if "lora" in k}, False
    )
    merged = adapted.merge_and_unload(safe_merge=safe)
    want = mx.quantize_weights(adapted_twin.merge_and_unload(), format)
    assert packed_weights(merged).keys() == packed_weights(want).keys()
    assert_same(dequantized(merged), dequantized(want))
    assert all(
        relative_error(w.dequantize(), before[k]) > 0.1 for k, w in packed_weights(merged).items()
    )


def test_merging_nothing_changes_no_nvfp4_weight():
    model = mx.quantize_weights(small("llama"), "nvfp4")
    before = dequantized(model)
    torch.testing.assert_close(
        dequantized(with_lora(model).merge_and_unload()), before, rtol=1e-6, atol=0
    )


def test_preparing_for_kbit_training_keeps_the_weights_packed():
    model = mx.quantize_weights(small("llama", torch.bfloat16), "nvfp4")
    model = with_lora(peft.prepare_model_for_kbit_training(model))
    assert [w.dtype for w in packed_weights(model).values()] == [torch.float32] * 7
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert train(model, 2).diff() < 0


def test_packing_after_lora_leaves_the_adapters_trainable():
    model = small("llama")
    first = with_lora(mx.quantize_weights(copy.deepcopy(model), "mxfp4"), 32)
    assert_same(train(mx.quantize_weights(with_lora(model, 32), "mxfp4"), 3), train(first, 3))


def on_experts(model, *names):
    """The model with adapters of these names on its experts, all active, and none of them zero."""
    torch.manual_seed(1)
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, **targets), names[0])
    for name in names[1:]:
        model.add_adapter(name, peft.LoraConfig(r=5, **targets))
    model.base_model.set_adapter(list(names))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    return model


def adapter_grads(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.filterwarnings("error:a packed layer was given")
@pytest.mark.parametrize(
    ("family", "format", "names"),
    [("mixtral", "nvfp4", ["one"]), ("gpt_oss", "mxfp4", ["one", "two"])],
)
def test_adapters_on_packed_experts_equal_pefts_own_on_dequantized_ones(family, format, names):
    model = mx.quantize_weights(small(family), format)
    before = logits(model)
    twin = on_experts(mx.convert_from_mx(copy.deepcopy(model)), *names)
    adapted = on_experts(model, *names)
    assert relative_error(logits(adapted), logits(twin)) < 1e-5
    assert relative_error(logits(adapted), before) > 1e-3
    want = adapter_grads(twin)
    assert len(want) == 4 * len(names)
    torch.testing.assert_close(adapter_grads(adapted), want, rtol=1e-3, atol=1e-6)
    with adapted.disable_adapter():
        assert_same(logits(adapted), before)


def test_adapters_on_packed_experts_hold_no_dequantized_copy():
    def held_for_backward(model):
        """How many plain tensors as large as a stack of experts outlive the forward pass."""
        # The hooks give each tensor that autograd saves a Python object.
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
        with new_tensors() as alive, hooks:
            loss = model(TOKENS, labels=TOKENS).loss
            sizes = [tensor.numel() for tensor in alive() if tensor.is_floating_point()]
        loss.backward()
        return sum(size >= 4 * 64 * 96 for size in sizes)

    assert held_for_backward(on_experts(small("mixtral"), "one")) > 0
    packed_first = on_experts(mx.quantize_weights(small("mixtral"), "mxfp4"), "one")
    assert held_for_backward(packed_first) == 0


def test_peft_is_wrapped_even_if_it_is_imported_after_the_packing(monkeypatch):
    model = mx.quantize_weights(small("mixtral"), "mxfp4")
    wrapper = peft.tuners.lora.layer.ParamWrapper
    monkeypatch.setattr(wrapper, "_activate_lora", wrapper._activate_lora.__wrapped__)
    adapted = on_experts(model, "one")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a packed layer was given")
        assert train(adapted, 2).diff() < 0


def test_lora_goes_before_or_after_convert_to_mx():
    model = small("llama")
    orders = with_lora(mx.convert_to_mx(copy.deepcopy(model))), mx.convert_to_mx(with_lora(model))
    assert_same(*(train(adapted, 3) for adapted in orders))
    with mx.trace() as log:
        assert_same(*(logits(adapted.merge_and_unload()) for adapted in orders))
    assert len(matmuls(log)) == 8  # In each model, four GEMMs for seven layers.


@pytest.mark.parametrize("options", [{"init_lora_weights": "pissa"}, {"use_dora": True}], ids=str)
def test_adapters_that_replace_the_weight_leave_it_packed(options):
    model = mx.quantize_weights(small("llama"), "mxfp8")
    before = logits(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
    assert len(packed_weights(adapted)) == 7
    assert relative_error(logits(adapted), before) < 0.02
    assert len(packed_weights(adapted.merge_and_unload())) == 7


def test_a_merge_that_loses_the_fine_tune_warns_and_the_way_it_names_keeps_it():
    adapted = with_lora(mx.quantize_weights(small("llama"), "mxfp4"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=1e-3)
    want = logits(adapted)
    with pytest.warns(UserWarning, match=r"about 100% of an update.*convert_from_mx\(model\)"):
        lost = relative_error(logits(copy.deepcopy(adapted).merge_and_unload()), want)
    kept = relative_error(logits(mx.convert_from_mx(adapted).merge_and_unload()), want)
    assert kept < 1e-5 < 1e-3 < lost
