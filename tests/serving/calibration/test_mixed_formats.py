"""Formats by glob, and a budget of bits."""

import json

import pytest
import torch
import transformers
from torch import nn

import mxtensor as mx
from mxtensor.serving.packing import stored_bytes
from tests.serving.calibration.models import language_model, on, packed, token_batches
from tests.support.language_models import assert_same_model, on_meta, packed_weights, small


def formats_of(model):
    return {name: weight.format for name, weight in packed_weights(model).items()}


@pytest.mark.parametrize("calibrated", [False, True])
def test_formats_by_glob_save_and_load(calibrated, tmp_path):
    formats = {"*.v_proj": "mxfp8", "*.self_attn": "nvfp4", "*.down_proj": "mxfp4"}
    model = packed(small("llama"), formats, calibration=token_batches() if calibrated else None)
    assert {name.split(".")[-2]: format for name, format in formats_of(model).items()} == {
        "q_proj": "nvfp4",
        "k_proj": "nvfp4",
        "v_proj": "mxfp8",
        "o_proj": "nvfp4",
        "down_proj": "mxfp4",
    }
    mx.save(model, tmp_path)
    assert_same_model(mx.load(on_meta(model), tmp_path), model)
    assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_bad_globs():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with pytest.warns(UserWarning, match="'typo' matches the name of no"):
        packed(model, {"typo": "mxfp8", "*": "mxfp4"})
    with pytest.raises(TypeError, match="glob strings"):
        packed(model, {0: "mxfp8"})
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="shares its weight"):
        packed(model, {"0": "mxfp8", "*": "mxfp4"})


class Branches(nn.Module):
    """Four layers of one size, of which the third matters most."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(64, 32) for _ in range(4))

    def forward(self, x):
        return sum(gain * layer(x) for gain, layer in zip((1, 2, 8, 4), self.branches, strict=True))


@pytest.mark.parametrize(("bits", "wide"), [(4.25, ""), (5.25, "2"), (7, "23"), (16, "0123")])
def test_bits_go_where_the_damage_is(bits, wide, device):
    model = packed(Branches().to(device), calibration=torch.randn(256, 64), bits=bits)
    assert "".join(n[9] for n, format in formats_of(model).items() if format == "mxfp8") == wide


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.filterwarnings("ignore:these saw fewer")
def test_the_budget_holds_and_joined_layers_stay_alike(family, device):
    model = language_model() if family == "llama" else small(family)
    model = packed(model.to(device), "nvfp4", calibration=on(device, token_batches()), bits=6.5)
    weights, formats = packed_weights(model).values(), formats_of(model)
    assert 5 < 8 * stored_bytes(weights) / sum(weight.numel() for weight in weights) <= 6.52
    for name, format in formats.items():
        first = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj")
        assert format == formats[first.replace(".up_proj", ".gate_proj")]


def test_a_model_made_in_inference_mode_gets_the_same_formats():
    model, batches = language_model(), token_batches()
    want = packed(model, calibration=batches, bits=6)
    with torch.inference_mode():
        got = packed(model, calibration=batches, bits=6)
    assert formats_of(got) == formats_of(want)
    assert set(formats_of(got).values()) == {"mxfp4", "mxfp8"}


def test_a_widened_layer_takes_wide_inputs_too(tmp_path):
    options = {"activations": "nvfp4", "calibration": token_batches(), "bits": 6}
    model = packed(language_model(), "nvfp4", **options)
    mx.save(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    groups = config["config_groups"].values()
    bits = {(g["weights"]["num_bits"], g["input_activations"]["num_bits"]) for g in groups}
    assert bits == {(4, 4), (8, 8)}
    assert_same_model(mx.load(on_meta(model), tmp_path), model)
