"""Layers packed in Float8, against plain PyTorch's FP8 conversion."""

import copy
import io
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from mxtensor.hf import capture_decoding
from tests.huggingface.blocks.decoders import generated, padded_prompts
from tests.huggingface.blocks.models import stock
from tests.support.helpers import assert_same, matmuls, relative_error, varied
from tests.support.language_models import TOKENS, logits, small
from tests.support.replayed_graphs import install_graphs

BLOCKS = {
    "float8_tensorwise": (10**6, 10**6),
    "float8_rowwise": (1, 10**6),
    "float8_blockwise": (128, 128),
}
each_format = pytest.mark.parametrize("format", BLOCKS)


def rounded(matrix, block):
    """The values of E4M3 under a scale of amax / 448 for each block, in fp32."""
    result = matrix.detach().float().cpu().clone()
    for band in result.split(block[0]):
        for tile in band.split(block[1], 1):
            scale = tile.abs().max() / 448
            tile.copy_((tile * scale.reciprocal()).to(torch.float8_e4m3fn).float() * scale)
    return result


def rounded_input(x, format):
    return rounded(x, (1, BLOCKS[format][1]))


def linear(device="cpu", dtype=torch.float32):
    layer = nn.Linear(300, 200)
    layer.weight.data = varied(200, 300, spread=1) * torch.linspace(0.01, 0.1, 200)[:, None]
    return layer.to(device, dtype)


def every_layer(module, name):
    return not name.endswith(("gate", "router"))


@each_format
@pytest.mark.parametrize("activations", [None, "float8"])
def test_a_layer_and_its_gradients(format, activations):
    layer, x = linear(), varied(5, 300).requires_grad_()
    weight = rounded(layer.weight, BLOCKS[format])
    mx.quantize_weights(layer, format, activations)
    assert type(layer.weight) is mx.Float8Tensor
    assert_same(layer.weight.dequantize(), weight)
    y, grad = layer(x), torch.randn(5, 200)
    rows = rounded_input(x, format) if activations else x
    assert relative_error(y, F.linear(rows, weight, layer.bias)) < 1e-6
    y.backward(grad)
    torch.testing.assert_close((x.grad, layer.bias.grad), (grad @ weight, grad.sum(0)))
    (report,) = mx.explain(layer).layers
    assert report.recipe == f"packed {format}" + (" x float8" if activations else "")
    assert_same(mx.convert_from_mx(layer).weight.data, weight)


@each_format
@pytest.mark.parametrize("where", ["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_many_tokens_take_the_fp8_gemm_only_if_inputs_are_quantized(format, where, pretend):
    if where == "pretended":
        pretend((9, 0))
    device = "cuda" if where == "cuda" else "cpu"
    plain = linear(device, torch.bfloat16)
    weight, bias = rounded(plain.weight, BLOCKS[format]), plain.bias.float().cpu()
    for activations, tokens in (None, 1030), ("float8", 1030), ("float8", 3):
        layer = mx.quantize_weights(copy.deepcopy(plain), format, activations)
        x = varied(tokens, 300, dtype=torch.bfloat16, device=device, spread=1)
        with mx.trace() as log:
            y = layer(x)
        rows = rounded_input(x, format) if activations else x.float().cpu()
        assert relative_error(y, F.linear(rows, weight, bias)) < 6e-3
        (report,) = mx.explain(layer).layers
        assert not report.folded
        if where == "pretended":
            assert (matmuls(log)[0].backend == "cublas") == bool(activations and tokens > 64)
            assert ("past 64 tokens: cublas" in report.reason) == bool(activations)


@each_format
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts(format, family):
    model = small(family)
    twin = copy.deepcopy(model)
    mx.quantize_weights(model, {"*.experts": format}, filter_fn=every_layer)
    for name in "gate_up_proj", "down_proj":
        stack = getattr(twin.model.layers[0].mlp.experts, name).data
        stack = stack.mT if family == "gpt_oss" else stack
        if format == "float8_tensorwise":
            stack.copy_(rounded(stack.flatten(0, 1), BLOCKS[format]).view(stack.shape))
        else:
            stack.copy_(torch.stack([rounded(expert, BLOCKS[format]) for expert in stack]))
    assert_same(model.state_dict(), twin.state_dict())
    for each in model, twin:
        each(TOKENS, labels=TOKENS).loss.backward()
    grads = [each.get_input_embeddings().weight.grad for each in (model, twin)]
    assert relative_error(*grads) < 1e-5


@each_format
@pytest.mark.parametrize("where", ["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_experts_with_quantized_inputs(format, where, pretend):
    if where == "pretended":
        pretend((9, 0))
    device = "cuda" if where == "cuda" else "cpu"
    experts = small("mixtral", torch.bfloat16).model.layers[0].mlp.experts.to(device)
    mx.quantize_weights(experts, format, "float8", filter_fn=every_layer)
    x = torch.randn(200, 64).to(device, torch.bfloat16)
    chosen = torch.rand(200, 4).argsort(1)[:, :2]
    with mx.trace() as log:
        got = experts(x, chosen.to(device), x.new_ones(200, 2))
    want = torch.zeros(200, 64)
    for expert in range(4):
        first, second = (w[expert].cpu().dequantize(torch.float32) for w in experts.parameters())
        gate, up = (rounded_input(x, format) @ first.T).chunk(2, 1)
        output = rounded_input(F.silu(gate) * up, format) @ second.T
        want += output * (chosen == expert).any(1, keepdim=True)
    # In bf16, some of the second GEMM's inputs round to the other FP8 neighbour.
    assert relative_error(got, want) < 2.5e-2
    if where == "pretended":
        backends = {event.backend for event in log.events if event.op == "grouped_matmul"}
        assert backends == {"nvrtc" if format == "float8_blockwise" else "cublas"}


@each_format
def test_a_tied_head_and_adapters(format):
    model = mx.quantize_weights(small("llama"), format, filter_fn=every_layer)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(model.lm_head.weight) is mx.Float8Tensor
    twin = mx.convert_from_mx(copy.deepcopy(model))
    results = []
    for each in model, twin:
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(each, config)
        adapted(TOKENS, labels=TOKENS).loss.backward()
        grads = [p.grad.flatten() for p in adapted.parameters() if p.requires_grad]
        results.append(torch.cat(grads))
        adapted.merge_and_unload()
    assert relative_error(*results) < 1e-5
    merged, want = (each.model.layers[0].mlp.down_proj.weight for each in (model, twin))
    assert type(merged) is mx.Float8Tensor
    torch.testing.assert_close(merged.dequantize(), rounded(want, BLOCKS[format]))


def test_siblings_that_engines_join_share_a_scale():
    model = small("llama")
    attention = model.model.layers[0].self_attn
    siblings = attention.q_proj, attention.k_proj, attention.v_proj
    amax = max(layer.weight.abs().max() for layer in siblings)
    mx.quantize_weights(model, "float8_tensorwise")
    assert {layer.weight.scale.item() for layer in siblings} == {(amax / 448).item()}


def test_decoding_is_fused_and_captured(device, monkeypatch):
    graphs = install_graphs(monkeypatch.setattr, device)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = stock("Llama").eval().to(device, dtype)
    formats = {"*.mlp": "float8_blockwise", "*.o_proj": "float8_tensorwise", "*": "float8_rowwise"}
    mx.quantize_weights(model, formats, filter_fn=every_layer)
    prompts = padded_prompts([4, 2], device)
    want = generated(mx.convert_from_mx(copy.deepcopy(model)), prompts, 2)
    fused = generated(model, prompts, 8)
    assert mx.explain(model).decoding == ("the latest decoding step of 2 of 2 blocks was fused",)
    assert relative_error(fused.logits[0], want.logits[0]) < (1e-5 if device == "cpu" else 3e-2)
    if device == "cpu":
        assert relative_error(fused.logits[1], want.logits[1]) < 1e-5
    assert_same(generated(capture_decoding(model), prompts, 8).sequences, fused.sequences)
    assert graphs.replays


def test_compiled_pickled_and_loaded():
    model, x = nn.Sequential(linear()), varied(5, 300)
    mx.quantize_weights(model, "float8_blockwise", "float8")
    want = model(x)
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(x), want)
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    assert_same(torch.load(buffer, weights_only=False)(x), want)
    for format, assign in ("float8_blockwise", False), ("float8_rowwise", True):
        other = mx.quantize_weights(nn.Sequential(linear()), format, "float8")
        other.load_state_dict(model.state_dict(), assign=assign)
        assert_same(other(x), want)
        assert mx.explain(other).layers[0].recipe == "packed float8_blockwise x float8"
    assert type(model.half()[0].weight) is mx.Float8Tensor


def test_the_stored_pickle_opens():
    path = Path(__file__).parents[1] / "compat" / "v2" / "packed.pt"
    stored = torch.load(path, weights_only=False)
    assert stored["model"][3].weight.tensor_scale.shape == (32, 1)
    torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])


def test_powers_of_two_and_a_recipe_s_own_scales():
    layer = mx.quantize_weights(linear(), "float8_blockwise", scale_mode="rceil")
    assert (layer.weight.block_scales().frexp().mantissa == 0.5).all()
    cast = mx.Cast(format="float8_e4m3", block="row", scale_mode="rceil")
    trained = mx.convert_to_mx(linear(), mx.Recipe(input=cast, weight=cast, grad=cast))
    scales = mx.quantize_weights(trained, "float8_rowwise").weight.block_scales()
    assert (scales.frexp().mantissa == 0.5).all()


def test_a_float8_model_is_calibrated_into_four_bits():
    model = mx.quantize_weights(small("llama"), "float8_rowwise")
    before = logits(model)
    mx.quantize_weights(model, "nvfp4", calibration=[TOKENS, TOKENS + 20])
    assert model.model.layers[0].mlp.up_proj.weight.format == "nvfp4"
    assert relative_error(logits(model), before) < 0.2


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("float8_e4m3", {}, "unknown format.*float8_rowwise"),
        ("float8_rowwise", {"activations": "mxfp8"}, "can't go with.*None, 'float8'"),
        ("mxfp8", {"activations": "float8"}, "can't go with.*'mxfp8'"),
        ("float8_rowwise", {"scale_mode": "search"}, "scale mode.*'exact', 'rceil'"),
        ("float8_rowwise", {"calibration": [torch.ones(2, 300)]}, "takes only MX formats"),
    ],
)
def test_bad_arguments_change_nothing(format, options, message):
    layer = linear()
    with pytest.raises(ValueError, match=message):
        mx.quantize_weights(layer, format, **options)
    assert type(layer.weight) is nn.Parameter
