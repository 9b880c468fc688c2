"""Against compressed-tensors, transformers' gpt-oss decoder, and `from_pretrained`."""

import copy
import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, CompressedTensorsConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers import auto

import mxtensor as mx
from mxtensor import MXConfig
from tests.helpers import assert_same, relative_error
from tests.training.serving.models import (
    assert_same_model,
    decoded,
    logits,
    on_meta,
    packed_weights,
    small,
)

PRESETS = {"mxfp8": "MXFP8A16", "mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16"}


@pytest.fixture
def read_without_us(monkeypatch):
    """`from_pretrained`, as in a program that has never heard of mxtensor."""

    def read(folder):
        with monkeypatch.context() as patch:
            patch.setitem(
                auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "compressed-tensors", CompressedTensorsConfig
            )
            config = CompressedTensorsConfig(dequantize=True)
            return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)

    return read


def assert_same_weights(ours, theirs, format):
    # They divide by NVFP4's global scale, where we multiply, so a rare tie rounds the other way.
    limit = 2**-7 if format == "nvfp4" else 0
    torch.testing.assert_close(decoded(ours), theirs.state_dict(), rtol=limit, atol=0)


@pytest.mark.parametrize(
    ("family", "format"), [*(("llama", format) for format in PRESETS), ("mixtral", "mxfp4")]
)
def test_compressed_tensors_reads_what_we_write(family, format, tmp_path, read_without_us):
    model = mx.quantize_weights(small(family, torch.bfloat16), format, skip="*.o_proj")
    mx.save(model, tmp_path)
    assert_same_weights(model, read_without_us(tmp_path), format)


def test_other_readers_refuse_what_they_cannot_read(tmp_path, read_without_us):
    mx.save(mx.quantize_weights(small("gpt2"), "mxfp8"), tmp_path)
    with pytest.raises(ValueError, match="input_value='mxtensor'"):
        read_without_us(tmp_path)


@pytest.mark.parametrize("format", PRESETS)
def test_we_read_what_compressed_tensors_writes(format, tmp_path, read_without_us):
    model, scheme = (
        small("llama", torch.bfloat16),
        preset_name_to_scheme(PRESETS[format], ["Linear"]),
    )
    target = on_meta(model)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for layer in (m for m in model.modules() if hasattr(m, "weight_scale")):
        blocks = layer.weight.detach().unflatten(1, (-1, scheme.weights.group_size))
        whole = generate_gparam(*blocks.aminmax()) if format == "nvfp4" else None
        layer.weight_scale.data = calculate_qparams(*blocks.aminmax(dim=2), scheme.weights, whole)[
            0
        ]
        if whole is not None:
            layer.weight_global_scale.data = whole
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    mx.load(target, tmp_path)
    assert [w.format for w in packed_weights(target).values()] == [format] * 7
    assert_same_weights(target, read_without_us(tmp_path), format)


def test_experts_with_global_scales_of_their_own_are_refused(tmp_path):
    model = mx.quantize_weights(small("mixtral"), "nvfp4")
    mx.save(model, tmp_path)
    tensors = {
        key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()
    }
    tensors["model.layers.0.block_sparse_moe.experts.2.w3.weight_global_scale"] *= 2
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="gate_up_proj' needs one NVFP4 global scale"):
        mx.load(on_meta(model), tmp_path)


def test_we_read_gpt_oss_as_transformers_decodes_it(tmp_path):
    model = small("gpt_oss", torch.bfloat16)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 122, blocks.shape[:3], dtype=torch.uint8)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "mxfp4"}})
    )
    loaded = mx.load(on_meta(model), tmp_path)
    assert len(packed_weights(loaded)) == 2
    assert_same(decoded(loaded), model.state_dict())
    assert relative_error(logits(loaded), logits(model)) < 1e-2


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("llama", "nvfp4"),
        ("gpt2", "mxfp6_e2m3"),
        ("mixtral", "nvfp4"),
        ("deepseek_v3", "mxfp8"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_from_pretrained_packs_saves_and_reloads(family, format, tmp_path):
    model, skip = small(family), "*.attn.c_proj" if family == "gpt2" else "*.o_proj"
    model.save_pretrained(tmp_path / "plain")
    config = MXConfig(format, "mxfp8", skip=skip)
    current = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=config)
    mx.quantize_weights(model, format, "mxfp8", skip=skip)
    for name in "first", "second":
        assert_same_model(current, model)
        current.save_pretrained(tmp_path / name, max_shard_size=30_000)
        current = AutoModelForCausalLM.from_pretrained(tmp_path / name)
    assert_same_model(current, model)
    assert_same_model(mx.load(on_meta(model), tmp_path / "second"), model)


def test_save_pretrained_follows_quantize_weights_and_convert_from_mx(tmp_path):
    model = mx.quantize_weights(small("mixtral"), "mxfp4", "mxfp8")
    packed = copy.deepcopy(model)
    model.save_pretrained(tmp_path / "packed")
    mx.convert_from_mx(model).save_pretrained(tmp_path / "plain")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "packed"), packed)
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), model)
    headless = AutoModel.from_pretrained(tmp_path / "packed")
    assert {layer.recipe for layer in mx.explain(headless).layers} == {"packed mxfp4 x mxfp8", None}
