"""`quantize_weights`, and what a packed model can do."""

import copy
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import mxtensor as mx
from mxtensor.quant_kernels.cast import frozen_weight as weight_cast
from mxtensor.serving.packing import stored_bytes
from tests.support.helpers import MX_FORMATS, assert_same, matmuls, relative_error, varied
from tests.support.language_models import (
    TOKENS,
    assert_same_model,
    dequantized,
    logits,
    packed_weights,
    small,
)

HOPPER, B200 = (9, 0), (10, 0)
BITS = {"mxfp8": 8.25, "mxfp4": 4.25, "nvfp4": 4.5, "mxfp6_e2m3": 6.25}


def packed_layer(format="mxfp4", activations=None, features=72, outputs=40, **options):
    return mx.quantize_weights(nn.Linear(features, outputs, **options), format, activations)


@pytest.mark.parametrize("activations", [None, "mxfp8"])
@pytest.mark.parametrize("format", MX_FORMATS)
def test_a_layer_is_the_product_with_its_dequantized_weight(format, activations, device):
    dtype, limit = (torch.float32, 1e-6) if device == "cpu" else (torch.bfloat16, 6e-3)
    layer = packed_layer(format, activations, device=device, dtype=dtype)
    assert (layer.weight.format, layer.weight.requires_grad) == (format, False)
    for shape in (72,), (0, 72), (2, 8, 72), (130, 72):
        x = varied(*shape, dtype=dtype, device=device, spread=1).requires_grad_()
        y, grad = layer(x), torch.randn(*shape[:-1], 40).to(x)
        rounded = mx.to_mx(x).dequantize() if activations else x
        want = F.linear(
            rounded.double(), layer.weight.dequantize(torch.float64), layer.bias.double()
        )
        results = ([t, *torch.autograd.grad(t, [x, layer.bias], grad.to(t))] for t in (y, want))
        assert all(relative_error(*pair) < limit for pair in zip(*results, strict=True))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_a_model_equals_its_dequantized_twin_and_passes_gradients(family):
    model = small(family)
    twin = copy.deepcopy(model)
    mx.quantize_weights(model, "nvfp4")
    twin.load_state_dict(dequantized(model))
    converted = [
        layer.name
        for layer in mx.explain(mx.convert_to_mx(small(family))).layers
        if layer.converted
    ]
    assert converted == [
        layer.name for layer in mx.explain(model).layers if layer.recipe == "packed nvfp4"
    ]
    losses = [m(TOKENS, labels=TOKENS).loss for m in (model, twin)]
    grads = [
        torch.autograd.grad(loss, m.get_input_embeddings().weight)[0]
        for loss, m in zip(losses, (model, twin), strict=True)
    ]
    assert relative_error(*losses) < 1e-6
    assert relative_error(*grads) < 1e-5
    assert_same(dequantized(mx.convert_from_mx(model)), twin.state_dict())
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())


def test_pytorchs_transformer_layer_runs_packed():
    layer = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True).eval()
    twin, x = copy.deepcopy(layer), torch.randn(2, 5, 64)
    twin.load_state_dict(dequantized(mx.quantize_weights(layer, "mxfp4")))
    with torch.inference_mode(), mx.trace() as log:
        assert relative_error(layer(x), twin(x)) < 1e-6
    assert len(matmuls(log)) == len(packed_weights(layer)) == 4


@pytest.mark.parametrize("format", BITS)
def test_resident_bytes_are_the_formats_own(format):
    layer = packed_layer(format, features=256, outputs=72, bias=False)
    assert stored_bytes(layer.parameters()) == 256 * 72 * BITS[format] / 8 + 4 * (format == "nvfp4")
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in layer.weight._packed.tensors())


def test_each_plain_weight_is_gone_before_the_next_is_packed(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    plain, alive = [weakref.ref(layer.weight) for layer in model], []
    search = weight_cast._searched

    def watched(*args):
        alive.append(sum(ref() is not None for ref in plain))
        return search(*args)

    monkeypatch.setattr(weight_cast, "_searched", watched)
    mx.quantize_weights(model, "mxfp4")
    assert alive == [4, 3, 2, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.copy_(torch.zeros(weight.shape)),
        lambda weight: weight.data.copy_(torch.zeros(weight.shape)),
        lambda weight: weight.detach().add_(torch.ones(weight.shape)),
    ],
)
def test_a_weight_that_changed_since_the_forward_is_refused_in_backward(write):
    layer = packed_layer()
    y = layer(torch.randn(3, 72, requires_grad=True))
    with torch.no_grad():
        write(layer.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("prepare", [mx.convert_to_mx, lambda m: mx.quantize_weights(m, "mxfp4")])
def test_a_tangent_through_a_frozen_layer_is_refused(prepare):
    layer = prepare(nn.Linear(64, 32).requires_grad_(False))
    x = torch.randn(3, 64)
    layer(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode AD"):
        layer(forward_ad.make_dual(x, torch.ones_like(x)))


def test_backward_holds_no_dequantized_weight():
    layer, held = packed_layer(), []
    with torch.autograd.graph.saved_tensors_hooks(held.append, lambda _: None):
        layer(torch.randn(3, 72, requires_grad=True))
    assert [part.data_ptr() for part in held] == [
        part.data_ptr() for part in layer.weight._packed.tensors()
    ]


def test_the_search_finds_the_best_power_of_two():
    weight = varied(64, 32, spread=1)
    layer = nn.Linear(32, 64)
    layer.weight.data = weight.clone()
    found = (mx.quantize_weights(layer, "mxfp4").weight.dequantize() - weight).square().sum(1)
    scaled = weight.numpy()[None] / (scales := 2.0 ** np.arange(-6, 7)[:, None, None])
    rounded = scaled.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales
    best = np.square(rounded - weight.numpy()).sum(2).min(0)
    np.testing.assert_allclose(found, best, rtol=1e-5)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_slabs_change_nothing_and_special_values_survive(format, monkeypatch):
    layer = nn.Linear(64, 40)
    layer.weight.data[3], layer.weight.data[39] = 0, 3
    usual = mx.to_mx(layer.weight.detach(), format).dequantize()
    whole = mx.quantize_weights(copy.deepcopy(layer), format).weight.dequantize()
    monkeypatch.setattr(weight_cast, "_ELEMENTS_AT_ONCE", 500)
    assert_same(mx.quantize_weights(copy.deepcopy(layer), format).weight.dequantize(), whole)
    assert not whole[3].any()
    assert relative_error(whole, layer.weight) < relative_error(usual, layer.weight)
    layer.weight.data[5, 0] = torch.inf
    assert mx.quantize_weights(layer, format).weight.dequantize()[5, :16].isnan().all()


def test_layers_that_engines_join_share_a_tensor_scale():
    model = small("llama")
    model.model.layers[0].self_attn.k_proj.weight.data *= 3
    scales = {
        k.split(".")[-2]: w.tensor_scale.item()
        for k, w in packed_weights(mx.quantize_weights(model, "nvfp4")).items()
    }
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] > scales["o_proj"]
    assert scales["gate_proj"] == scales["up_proj"]


def test_ties_stay_and_a_weight_tied_to_an_unpacked_layer_is_left():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    model[2].weight, model[3].weight = model[1].weight, model[0].weight
    mx.quantize_weights(model, "mxfp8", skip="0")
    assert model[1].weight is model[2].weight
    assert list(packed_weights(model)) == ["1.weight", "2.weight"]
    assert "shares its weight" in mx.explain(model).layers[-1].reason


def test_it_takes_a_model_converted_for_training():
    model = small("llama")
    trained = mx.convert_to_mx(copy.deepcopy(model), fuse=True)
    for each in model, trained:
        mx.quantize_weights(each, "mxfp4")
    assert relative_error(logits(trained), logits(model)) < 1e-6
    with pytest.warns(UserWarning, match="converted no layer"):
        mx.convert_to_mx(model)
    assert len(packed_weights(model)) == 7


def test_it_stays_packed_through_copies_dtypes_and_loads():
    plain = small("llama", torch.bfloat16)
    model = mx.quantize_weights(copy.deepcopy(plain), "nvfp4", "mxfp8")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same_model(twin, model)
    assert len(packed_weights(twin.half().float())) == 7
    again = mx.quantize_weights(copy.deepcopy(model), "nvfp4")
    assert_same(dequantized(again), dequantized(model))
    reloaded = mx.quantize_weights(small("llama", torch.bfloat16), "mxfp4")
    reloaded.load_state_dict(plain.state_dict())
    assert_same_model(reloaded, mx.quantize_weights(plain, "mxfp4"))


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_generate_is_the_same_compiled(family, device):
    model = mx.quantize_weights(small(family).to(device), "mxfp4", "mxfp8")
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "cache_implementation": "static",
        "disable_compile": True,
    }
    want = model.generate(TOKENS.to(device), **options)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_same(model.generate(TOKENS.to(device), **options), want)


def test_inductor_compiles_one_graph_for_few_and_many_tokens(device):
    layer = packed_layer("nvfp4", "mxfp8", device=device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 3, 200:
            x = torch.randn(tokens, 72, device=device, requires_grad=True)
            results = (
                [y, *torch.autograd.grad(y.square().sum(), x)] for y in (compiled(x), layer(x))
            )
            torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generate_in_cuda_graphs(family):
    model = mx.quantize_weights(small(family, torch.bfloat16).cuda(), "mxfp4")
    options = {
        "max_new_tokens": 4,
        "cache_implementation": "static",
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    eager, graphed = (
        model.generate(TOKENS.cuda(), disable_compile=d, **options) for d in (True, False)
    )
    assert relative_error(graphed.logits[1], eager.logits[1]) < 2e-2


@pytest.mark.parametrize(
    ("capability", "format", "activations", "few", "limit", "many", "calls"),
    [
        (HOPPER, "mxfp4", None, "nvrtc", 512, "emulated", set()),
        (HOPPER, "mxfp6_e2m3", None, "triton", 64, "emulated", set()),
        (HOPPER, "nvfp4", "mxfp8", "nvrtc", 512, "emulated", set()),
        (HOPPER, "mxfp4", "mxfp8", "nvrtc", 512, "cublas", {"rowwise", "grouped rowwise"}),
        ((8, 0), "mxfp8", "mxfp8", "nvrtc", 64, "emulated", set()),
        (B200, "mxfp4", "mxfp8", "nvrtc", 64, "cublas", {"mxfp8", "grouped mxfp8"}),
        (B200, "mxfp8", "mxfp8", "nvrtc", 64, "cublas", {"mxfp8", "grouped mxfp8"}),
    ],
)
def test_few_tokens_take_the_weight_only_gemm_and_many_the_fastest_other(
    pretend, capability, format, activations, few, limit, many, calls
):
    double = pretend(capability)
    model = mx.quantize_weights(small("mixtral", torch.bfloat16), format, activations)
    report, layer = mx.explain(model).layers[0], model.model.layers[0]
    assert report.backends["forward"] == few
    assert f"past {limit} tokens: {many}" in report.reason
    for tokens, backend in (limit, few), (3 * limit, many):
        x = torch.randn(1, tokens, 64, dtype=torch.bfloat16)
        for module in layer.self_attn.q_proj, layer.mlp:
            with torch.no_grad(), mx.trace() as log:
                got = module(x)
            with torch.no_grad(), mx.use_backend("emulated"):
                assert relative_error(got, module(x)) < 2e-2
            assert {event.backend for event in log.events if "matmul" in event.op} == {backend}
    assert set(double.calls) == calls


def test_plain_by_mx_matmuls_take_the_weight_only_gemm(pretend):
    pretend(HOPPER)
    x, w = torch.randn(3, 72, 5, dtype=torch.float16).mT, mx.to_mx(torch.randn(3, 40, 72).half())
    with mx.trace() as log:
        products = [torch.bmm(x, w.mT), F.linear(x[0], w[0])]
        with mx.use_backend("triton"):
            products.append(F.linear(x[0].repeat(20, 1), w[0])[:5])
    want = x.float() @ w.dequantize(torch.float32).mT
    assert [event.backend for event in matmuls(log)] == ["nvrtc", "nvrtc", "triton"]
    assert all(relative_error(y, want if y.ndim == 3 else want[0]) < 1e-3 for y in products)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "int4"}, ValueError, "unknown format 'int4'.*'mxfp4'"),
        ({"activations": "mxfp6_e2m3"}, ValueError, "unknown activations"),
        ({"format": "nvfp4", "scale_mode": "floor"}, ValueError, "'search', 'exact'"),
        ({"skip": [3]}, TypeError, "glob strings"),
    ],
)
def test_bad_input_leaves_the_model_alone(arguments, error, message):
    layer = nn.Linear(64, 64)
    with pytest.raises(error, match=message):
        mx.quantize_weights(layer, **{"format": "mxfp4"} | arguments)
    assert type(layer) is nn.Linear


def test_a_packed_weight_refuses_to_learn():
    with pytest.raises(RuntimeError, match="a packed weight is frozen"):
        packed_layer().requires_grad_()(torch.ones(72))


def test_the_memory_footprint_is_the_packed_size_and_keeps_no_model_alive():
    model = small("llama")
    plain = model.get_memory_footprint()
    mx.quantize_weights(model, "mxfp4")
    elements = sum(weight.numel() for weight in packed_weights(model).values())
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert model.get_memory_footprint() == plain - elements * (32 - 4.25) / 8
    assert mx.convert_from_mx(model).get_memory_footprint() == plain
    assert twin.get_memory_footprint() == plain - elements * (32 - 4.25) / 8
    alive = weakref.ref(twin)
    del twin
    assert alive() is None


def test_a_glob_that_matches_nothing_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="matches the name of no linear layer") as caught:
        mx.quantize_weights(nn.Linear(64, 32), "mxfp8", skip="*.typo")
    assert caught[0].filename == __file__
