import copy
import io
import itertools
import pickle

import pytest
import safetensors.torch
import torch
import transformers
from expecttest import assert_expected_inline
from torch import nn

import mxtensor as mx
from tests.support.helpers import assert_same, matmuls, relative_error, varied
from tests.training.linear.test_function import step


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Named(nn.Linear):
    pass


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), Named(96, 64))


def zoo():
    linear = nn.Linear(64, 64)
    patched = copy.deepcopy(linear)
    patched.forward = lambda x: x
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(100, 64),
            "mlp": nn.ModuleDict({"gate": linear, "down": Named(64, 64)}),
            "moe": nn.ModuleDict(
                {"gate": nn.Linear(64, 64), "experts": nn.Sequential(nn.Linear(64, 64))}
            ),
            "narrow": nn.Linear(64, 8),
            "doubled": Doubled(64, 64),
            "patched": patched,
            "lazy": nn.LazyLinear(64),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)),
            "conv": nn.Conv1d(64, 64, 3),
            "head": nn.Linear(64, 100),
        }
    )
    model.head.weight = model.embedding.weight
    return model


def converted_names(model):
    return [layer.name for layer in mx.explain(model).layers if layer.converted]


def test_the_default_choice_and_its_explanation():
    model = mx.convert_to_mx(zoo(), {"moe": "mxfp8_folded", "*": "mxfp8"}, skip="*.down")
    assert_expected_inline(
        str(mx.explain(model)),
        """\
layer          recipe         forward   dgrad     wgrad     why
mlp.gate       mxfp8          emulated  emulated  emulated  [1]
mlp.down       not converted  -         -         -         skip has '*.down'
moe.gate       not converted  -         -         -         it is an MoE router
moe.experts.0  mxfp8_folded   emulated  emulated  emulated  [2]
narrow         not converted  -         -         -         its 8 features are narrower than a block of 32
doubled        not converted  -         -         -         it has a forward of its own
patched        not converted  -         -         -         it has a forward of its own
lazy           not converted  -         -         -         it is lazy; run the model once, then convert
normed         not converted  -         -         -         its weight is parametrized
conv           not converted  -         -         -         Conv1d is not a linear layer
head           not converted  -         -         -         it is the output head
[1] cuBLAS needs an NVIDIA GPU of sm_89 or later, not cpu
[2] folded: block scales move into the elements, and the GEMMs run as row-scaled FP8; cuBLAS needs an NVIDIA GPU of sm_89 or later, not cpu
2 of 11 layers converted""",
    )
    assert model.head.weight is model.embedding.weight


def test_filter_fn_replaces_the_default_and_skip_removes_from_it():
    model = mx.convert_to_mx(
        zoo(), filter_fn=lambda module, name: name != "mlp.gate", skip=["moe.e*"]
    )
    assert converted_names(model) == ["mlp.down", "moe.gate", "narrow", "head"]


def test_converting_again_returns_skipped_layers_to_high_precision():
    plain, x = nn.TransformerEncoderLayer(64, 2, 96, 0.0), varied(5, 64)
    for skip in ["self_attn", "linear2"], ["self_attn.out_proj"]:
        once = mx.convert_to_mx(copy.deepcopy(plain), "mxfp6", skip=skip)
        twice = mx.convert_to_mx(mx.convert_to_mx(copy.deepcopy(plain)), "mxfp6", skip=skip)
        assert mx.explain(twice) == mx.explain(once)
        assert_same(twice(x), once(x))


def test_converting_again_can_skip_the_root_by_its_empty_name():
    layer = mx.convert_to_mx(nn.Linear(64, 64))
    with pytest.warns(UserWarning, match="converted no layer"):
        mx.convert_to_mx(layer, skip=[""])
    assert type(layer) is nn.Linear


def test_a_choice_of_nothing_and_a_glob_that_matches_nothing_warn():
    with pytest.warns(UserWarning, match="converted no layer"):
        mx.convert_to_mx(mlp(), filter_fn=lambda module, name: False)
    with pytest.warns(UserWarning, match="'lm_haed' matches the name of no linear layer"):
        mx.convert_to_mx(mlp(), skip=["lm_haed"])


@pytest.mark.parametrize("change", [mx.convert_to_mx, mx.quantize_weights])
def test_a_glob_that_earlier_ones_hide_warns(change, recwarn):
    def model():
        return nn.ModuleDict({"up": nn.Linear(64, 64), "down": nn.Linear(64, 64)})

    change(model(), {"down": "mxfp4", "*": "mxfp8"})
    change(model(), {"down": "mxfp4", "up": "mxfp4", "*": "mxfp8"})
    assert not recwarn
    with pytest.warns(UserWarning, match="'down' has no effect") as caught:
        change(model(), {"*": "mxfp8", "down": "mxfp4"})
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"recipe": "mxfp9"}, ValueError, "unknown recipe 'mxfp9'; choose from 'mxfp8'"),
        ({"recipe": {"0": "mxfp8", "2": 4}}, TypeError, "a recipe is a Recipe or one of"),
        ({"skip": [nn.Linear]}, TypeError, "glob strings"),
        ({"filter_fn": "0"}, TypeError, "filter_fn must be a function"),
        ({"filter_fn": lambda module, name: 1 / (2 - int(name))}, ZeroDivisionError, "zero"),
    ],
)
def test_a_failed_conversion_leaves_the_model_untouched(options, error, message):
    model = mlp()
    before = [(type(module), set(vars(module))) for module in model.modules()]
    with pytest.raises(error, match=message):
        mx.convert_to_mx(model, **options)
    assert [(type(module), set(vars(module))) for module in model.modules()] == before


def test_parameters_hooks_and_an_earlier_optimizer_survive():
    model, calls = mlp(), []
    parameters, optimizer = dict(model.named_parameters()), torch.optim.SGD(model.parameters(), 1)
    model[0].register_forward_hook(lambda *_: calls.append("forward"))
    model[0].weight.register_hook(lambda _: calls.append("grad"))
    before = model[0].weight.clone()
    assert mx.convert_to_mx(model) is model
    model(varied(5, 64)).sum().backward()
    optimizer.step()
    assert all(
        parameters[name] is p and type(p) is nn.Parameter for name, p in model.named_parameters()
    )
    assert calls == ["forward", "grad"]
    assert not torch.equal(model[0].weight, before)
    assert isinstance(model[2], Named)


@pytest.mark.parametrize("file_format", ["torch", "safetensors"])
def test_state_dicts_load_both_ways(file_format):
    def reloaded(model):
        if file_format == "safetensors":
            return safetensors.torch.load(safetensors.torch.save(model.state_dict()))
        torch.save(model.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    first, plain, second = mx.convert_to_mx(mlp()), mlp(), mx.convert_to_mx(mlp())
    plain.load_state_dict(reloaded(first), strict=True)
    second.load_state_dict(reloaded(plain), strict=True)
    x, grad = varied(40, 64), varied(40, 64)
    assert_same(step(second, x, grad), step(first, x, grad))


@pytest.mark.parametrize("recipe", ["mxfp8", "float8_delayed"])
def test_deepcopy_pickle_and_converting_back(recipe):
    model, x, grad = mlp(), varied(40, 64), varied(40, 64)
    plain = step(model, x, grad)
    step(mx.convert_to_mx(model, recipe), 3 * x, grad)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    want = step(model, x, grad)
    assert mx.convert_from_mx(model) is model
    for twin in twins:
        assert_same(step(twin, x, grad), want)
    assert_same(step(model, x, grad), plain)
    assert [(type(m), set(vars(m))) for m in model] == [(type(m), set(vars(m))) for m in mlp()]


def test_a_layer_that_holds_its_bound_forward_pickles():
    layer, x = mx.convert_to_mx(nn.Linear(64, 64)), varied(40, 64)
    layer.forward = layer.forward  # As accelerate leaves it, once its hooks are removed.
    assert_same(pickle.loads(pickle.dumps(layer))(x), layer(x))


@pytest.mark.parametrize("recipe", ["mxfp8", "float8_delayed"])
def test_a_meta_model_converts_and_then_materializes(recipe):
    with torch.device("meta"):
        emptied, assigned = (mx.convert_to_mx(mlp(), recipe) for _ in range(2))
    assert "meta device" in str(mx.explain(emptied))
    assert emptied(varied(5, 64, device="meta")).shape == (5, 64)
    real, x = mx.convert_to_mx(mlp(), recipe), varied(5, 64)
    emptied.to_empty(device="cpu").load_state_dict(real.state_dict())
    assigned.load_state_dict(real.state_dict(), assign=True)
    for model in (emptied, assigned):
        assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(x), real(x))


def tiny_gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=100)
    return transformers.GPT2LMHeadModel(config), torch.randint(100, (2, 9)), 8


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
    return nn.TransformerEncoder(layer, 2), varied(2, 9, 64, spread=0), 8


def bare_linear():
    return nn.Linear(64, 96), varied(2, 9, 64), 1


@pytest.mark.parametrize("make", [tiny_gpt2, encoder, bare_linear])
def test_traced_gemms_agree_with_explain(make, device):
    model, x, layers = make()
    model, x = model.to(device).eval(), x.to(device)
    padding = torch.arange(9, device=device).expand(2, -1) > 6
    options = {"src_key_padding_mask": padding} if make is encoder else {}
    want = model(x, **options)[0]
    reports = [layer for layer in mx.explain(mx.convert_to_mx(model)).layers if layer.converted]
    assert len(reports) == layers
    with mx.trace() as log:
        got = model(x.requires_grad_(x.is_floating_point()), **options)[0]
        got.sum().backward()
    promised = [pair for layer in reports for pair in layer.backends.items()]
    assert sorted((event.role, event.backend) for event in matmuls(log)) == sorted(promised)
    assert 0 < relative_error(got, want) < 0.06
    with mx.trace() as log, torch.no_grad():
        model(x, **options)
    assert len(matmuls(log)) == layers
    mx.convert_from_mx(model)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert_same(model(x, **options)[0], want)


def test_a_filter_for_linear_layers_reaches_the_attention_output_projection():
    model, x, _ = encoder()
    mx.convert_to_mx(model, filter_fn=lambda module, name: isinstance(module, nn.Linear))
    with mx.trace() as log:
        torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert len(matmuls(log)) == len(converted_names(model)) == 6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 48, "vdim": 40},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
    ids=str,
)
def test_attention_equals_pytorchs_when_nothing_is_quantized(options):
    plain = nn.MultiheadAttention(64, 4, **options)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.1)
    ours = mx.convert_to_mx(
        copy.deepcopy(plain), mx.Recipe(high_precision=("forward", "dgrad", "wgrad"))
    )
    causal = torch.ones(5, 7, dtype=torch.bool).triu(1)
    for batch, weights in itertools.product([(), (3,)], [True, False]):
        sizes = (5, 64), (7, plain.kdim), (7, plain.vdim)
        inputs = [torch.randn(*batch, *size) for size in sizes]
        inputs = inputs if plain.batch_first else [x.transpose(0, -2) for x in inputs]
        for masks in [
            {},
            {"attn_mask": causal, "key_padding_mask": torch.arange(7).expand(*batch, 7) > 4},
            {
                "attn_mask": torch.randn(4 * max(batch, default=1), 5, 7),
                "average_attn_weights": False,
            },
            {"attn_mask": causal, "is_causal": not plain.add_zero_attn},
        ]:
            got, want = (module(*inputs, need_weights=weights, **masks) for module in (ours, plain))
            torch.testing.assert_close(got, want)
