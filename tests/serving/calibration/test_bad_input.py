"""Calibration on bad input: it works, or names the cause and leaves the model as it was."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor.serving import packing
from mxtensor.serving.calibration import hessian
from tests.serving.calibration.models import correlated, error, language_model, mlp, packed
from tests.support.helpers import assert_same
from tests.support.language_models import dequantized

GOOD = torch.ones(40, 72)


def assert_untouched(model, original):
    assert [type(module) for module in model] == [type(module) for module in original]
    assert_same(model.state_dict(), original.state_dict())
    assert torch.equal(model(GOOD), original(GOOD))


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"calibration": []}, ValueError, "no batches"),
        ({"calibration": [GOOD, GOOD[:0]]}, ValueError, "batch 1 is empty"),
        (
            {"calibration": [{"input": GOOD / 0}]},
            ValueError,
            "'input' of calibration batch 0 holds",
        ),
        ({"calibration": [GOOD * 1e30]}, ValueError, "inputs of '0' hold NaN or infinity, or over"),
        ({"calibration": [{"input": [1, 2]}]}, ValueError, "holds no tensor"),
        ({"calibration": ["some text"]}, TypeError, "batch 0 is a str.*tokenize"),
        ({"calibration": [["some", "text"]]}, TypeError, "batch 0 is a list.*tokenize"),
        ({"calibration": [GOOD.numpy()]}, TypeError, "batch 0 is a ndarray.*torch.as_tensor"),
        ({"calibration": [(GOOD, GOOD)]}, TypeError, "batch 0 is a tuple.*inputs and labels"),
        ({"calibration": "notes.txt"}, ValueError, "tokenize"),
        ({"calibration": Path("notes.txt")}, ValueError, "'notes.txt'; tokenize"),
        ({"calibration": True}, TypeError, "iterable of batches"),
        ({"calibration": "generated"}, ValueError, "needs a causal language model"),
        ({"calibration": [GOOD, GOOD[:, :9]]}, ValueError, r"batch 1, .*\(40, 9\).*shapes"),
        ({"calibration": {"x": GOOD}}, ValueError, r"batch 0, which holds x \(40, 72\).*keyword"),
        ({"calibration": GOOD, "scale_mode": "floor"}, ValueError, "leave out scale_mode"),
        ({"calibration": GOOD, "bits": 4}, ValueError, r"bits=4 is impossible.* 4\.25 bits"),
        ({"calibration": GOOD, "bits": float("nan")}, ValueError, "finite"),
        ({"calibration": GOOD, "bits": "5"}, TypeError, "a number"),
        ({"bits": 5}, ValueError, "pass calibration="),
        ({"device": "cpu"}, ValueError, "pass calibration="),
    ],
)
def test_an_error_names_the_cause(options, kind, cause):
    original = mlp()
    model = copy.deepcopy(original)
    with pytest.raises(kind, match=cause):
        mx.quantize_weights(model, "mxfp4", **options)
    assert_untouched(model, original)


def test_a_sequence_without_its_batch_dimension_is_named():
    batches = [{"input_ids": torch.ones(shape, dtype=torch.int64)} for shape in [(2, 32), (64,)]]
    with pytest.raises(ValueError, match=r"batch 1, which holds input_ids \(64,\).*batch dim"):
        packed(language_model(), calibration=batches)


def test_weights_that_cannot_be_calibrated():
    with pytest.raises(ValueError, match="'0' is on the meta device"):
        mx.quantize_weights(mlp().to("meta"), "mxfp4", calibration=GOOD)
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="weight of '2' holds NaN"):
        mx.quantize_weights(model, "mxfp4", calibration=GOOD)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("case", ["rank one", "dead", "all dead", "outliers", "tiny", "zero rows"])
def test_degenerate_inputs_work(case, format, device):
    layer, x = nn.Linear(72, 40, bias=False), correlated(256, 72)
    match case:
        case "rank one":
            x = x[:1].expand(256, -1)
        case "dead":
            x[:, 10:60] = 0
        case "all dead":
            x = x * 0
        case "outliers":
            x[:, :3] = 1e6
        case "tiny":
            x = x * 1e-15
        case "zero rows":
            layer.weight.data[:20] = 0
    layer, x = layer.to(device), x.to(device)
    result = packed(layer, format, calibration=x)
    # The weights of channels that were never seen must still be right.
    assert case == "outliers" or error(result, layer, torch.randn_like(x)) < 0.05
    assert not result.weight.dequantize()[layer.weight == 0].any()
    if x.any():
        assert error(result, layer, x) < error(packed(layer, format), layer, x)


def interrupt_second_call(monkeypatch, module, name):
    calls, function = [], getattr(module, name)

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return function(*args)

    monkeypatch.setattr(module, name, interrupted)


def test_ctrl_c_leaves_the_model_as_it_was_or_finished(monkeypatch):
    original, x = mlp(), correlated(64, 72)
    model, want = copy.deepcopy(original), packed(original, calibration=x)
    interrupt_second_call(monkeypatch, hessian, "factor")
    with pytest.raises(KeyboardInterrupt):
        mx.quantize_weights(model, "mxfp4", calibration=x)
    assert_untouched(model, original)
    interrupt_second_call(monkeypatch, packing, "adopt")
    with pytest.warns(UserWarning, match="fully packed"), pytest.raises(KeyboardInterrupt):
        mx.quantize_weights(model, "mxfp4", calibration=x)
    assert_same(dequantized(model), dequantized(want))
    assert torch.equal(model(x), want(x))


def test_a_forward_that_is_tied_to_the_model_itself_is_refused():
    model = mlp()
    forward = model.forward
    model.forward = lambda x: forward(x)
    with pytest.raises(ValueError, match="none of the layers to pack ran"):
        mx.quantize_weights(model, "mxfp4", calibration=GOOD)


def test_a_batch_of_only_padding_counts_for_nothing():
    ids = torch.randint(64, (2, 32))
    model, batch = language_model(), {"input_ids": ids, "attention_mask": torch.zeros_like(ids)}
    with pytest.warns(
        UserWarning, match=r"rounded to nearest: model\.layers\.0\.self_attn\.q_proj"
    ):
        result = packed(model, "nvfp4", calibration=batch)
    assert_same(dequantized(result), dequantized(packed(model, "nvfp4")))


def test_progress_is_shown_on_a_terminal_only(monkeypatch, capsys):
    packed(mlp(), calibration=GOOD)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    packed(mlp(), calibration=GOOD)
    assert "calibrating" in capsys.readouterr().err
