"""Against compressed-tensors, transformers' gpt-oss decoder, and `from_pretrained`."""

import copy
import json
import os

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    CompressedTensorsConfig,
    modeling_utils,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers import auto

import mxtensor as mx
from mxtensor.hf import MXConfig
from mxtensor.serving.state import packed_format
from tests.support.helpers import assert_same, relative_error
from tests.support.language_models import (
    assert_same_model,
    dequantized,
    logits,
    on_meta,
    packed_weights,
    small,
)

PRESETS = {
    "mxfp8": "MXFP8A16",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
    "float8_tensorwise": "FP8",
    "float8_rowwise": "FP8_DYNAMIC",
}


@pytest.fixture
def read_without_us():
    """`from_pretrained`, asked for transformers' own reader."""

    def read(folder, dequantize=True):
        config = CompressedTensorsConfig(dequantize=dequantize)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)

    return read


def assert_same_weights(ours, theirs, format):
    # They divide by NVFP4's global scale, where we multiply, so a rare tie rounds the other way.
    # Older versions of transformers also round Float8 scales to the model's dtype.
    limit = {"nvfp4": 2**-7, "float8_tensorwise": 2**-6, "float8_rowwise": 2**-6}.get(format, 0)
    # Older versions of transformers keep the scales beside the dequantized weights.
    weights = {key: value for key, value in theirs.state_dict().items() if "_scale" not in key}
    torch.testing.assert_close(dequantized(ours), weights, rtol=limit, atol=0)


@pytest.mark.parametrize(
    ("family", "format"), [*(("llama", format) for format in PRESETS), ("mixtral", "mxfp4")]
)
def test_compressed_tensors_reads_what_we_write(family, format, tmp_path, read_without_us):
    model = mx.quantize_weights(small(family, torch.bfloat16), format, skip="*.o_proj")
    mx.save(model, tmp_path)
    assert_same_weights(model, read_without_us(tmp_path), format)


def test_the_config_lists_layers_by_their_stored_names_and_their_modules(tmp_path):
    model = mx.quantize_weights(small("mixtral"), "mxfp4", skip="*.self_attn.*")
    mx.quantize_weights(model, "mxfp8", filter_fn=lambda _, name: name.endswith("q_proj"))
    mx.save(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    q_proj, experts = (set(group["targets"]) for group in config["config_groups"].values())
    layer = "model.layers.0"
    assert q_proj == {f"{layer}.self_attn.q_proj"}
    assert experts == {f"{layer}.mlp.experts"} | {
        f"{layer}.block_sparse_moe.experts.{expert}.w{n}" for expert in range(4) for n in (1, 2, 3)
    }
    assert {f"{layer}.mlp.gate", f"{layer}.block_sparse_moe.gate"} < set(config["ignore"])


@pytest.mark.parametrize("family", ["gpt2", "granitemoe", "llama"])
def test_other_readers_refuse_what_they_cannot_read(family, tmp_path, read_without_us):
    with_tied_head = (lambda *_: True) if family == "llama" else None
    mx.save(mx.quantize_weights(small(family), "mxfp8", filter_fn=with_tied_head), tmp_path)
    with pytest.raises(ValueError, match="input_value='mxtensor'"):
        read_without_us(tmp_path)


def wide_llama(width, dtype):
    config = small("llama").config
    config.update({"hidden_size": width, "intermediate_size": 128, "head_dim": 64})
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def write_with_compressed_tensors(model, preset, folder):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for layer in (m for m in model.modules() if hasattr(m, "weight_scale")):
        blocks = layer.weight.detach().reshape(*layer.weight_scale.shape, -1)
        whole = generate_gparam(*blocks.aminmax()) if preset.startswith("NVFP4") else None
        scales, _ = calculate_qparams(*blocks.aminmax(dim=-1), scheme.weights, whole)
        layer.weight_scale.data = scales
        if whole is not None:
            layer.weight_global_scale.data = whole
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize("format", PRESETS)
def test_we_read_what_compressed_tensors_writes(format, tmp_path, read_without_us):
    model = small("llama", torch.bfloat16)
    target = on_meta(model)
    write_with_compressed_tensors(model, PRESETS[format], tmp_path)
    mx.load(target, tmp_path)
    assert list(map(packed_format, packed_weights(target).values())) == [format] * 7
    assert_same_weights(target, read_without_us(tmp_path), format)


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC"])
def test_the_checkpoints_of_others_load_as_if_we_were_not_there(preset, tmp_path, monkeypatch):
    write_with_compressed_tensors(wide_llama(128, torch.bfloat16), preset, tmp_path)
    assert auto.AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"] is CompressedTensorsConfig
    beside_us = AutoModelForCausalLM.from_pretrained(tmp_path)
    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", auto.get_hf_quantizer)
    alone = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(beside_us.hf_quantizer) is type(alone.hf_quantizer)
    assert type(beside_us.config.quantization_config) is CompressedTensorsConfig
    assert beside_us.config.to_dict() == alone.config.to_dict()
    assert not packed_weights(beside_us)
    assert_same(logits(beside_us), logits(alone))


def test_compressed_tensors_reads_our_squares(tmp_path, read_without_us):
    model = mx.quantize_weights(wide_llama(256, torch.float32), "float8_blockwise")
    mx.save(model, tmp_path)
    assert len(packed_weights(model)) == 7
    assert_same_weights(model, read_without_us(tmp_path), "float8_blockwise")


def test_experts_that_do_not_fit_together_are_refused(tmp_path):
    model, name = (
        mx.quantize_weights(small("mixtral"), "nvfp4"),
        "model.layers.0.block_sparse_moe.experts",
    )
    with pytest.warns(UserWarning, match="ignores the global scales of NVFP4 experts"):
        mx.save(model, tmp_path)
    whole = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    damaged = {
        "not positive and finite": {
            k: v * 0 if k.endswith("global_scale") else v for k, v in whole.items()
        },
        r"3\.w2\.weight_packed' as .* not a whole weight": {
            k: v for k, v in whole.items() if k != f"{name}.3.w2.weight_global_scale"
        },
        "but not number 1": {k.replace(f"{name}.1.", f"{name}.7."): v for k, v in whole.items()},
    }
    for message, tensors in damaged.items():
        save_file(tensors, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            mx.load(on_meta(model), tmp_path)


def test_saving_warns_if_joined_layers_differ_in_global_scale(tmp_path):
    model = mx.quantize_weights(small("llama"), "nvfp4")
    model.load_state_dict(small("llama").state_dict())
    with pytest.warns(UserWarning, match="serving engines join"):
        mx.save(model, tmp_path)


@pytest.mark.parametrize("formats", [(None, "mxfp8"), ("mxfp8", None)])
def test_no_reader_misreads_a_save_that_was_cut_off(
    formats, tmp_path, monkeypatch, read_without_us
):
    old, new = (mx.quantize_weights(small("llama"), f) if f else small("llama") for f in formats)
    mx.save(old, tmp_path)
    replace = os.replace

    def until_the_config(source, target):
        if source.name == "config.json":
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "replace", until_the_config)
        mx.save(new, tmp_path)
    assert_same_model(mx.load(on_meta(new), tmp_path), new)
    with pytest.raises(ValueError, match="input_value='mxtensor'"):
        read_without_us(tmp_path)


def test_from_pretrained_leaves_a_new_head_trainable_and_refuses_a_lost_layer(tmp_path):
    small("llama").save_pretrained(tmp_path)
    options = {"num_labels": 32, "quantization_config": MXConfig("mxfp4")}
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
    assert (len(packed_weights(model)), model.score.weight.requires_grad) == (7, True)
    mx.save(model, tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        kept = {key: file.get_tensor(key).clone() for key in file.keys() if "up_proj" not in key}  # noqa: SIM118
        save_file(kept, tmp_path / "model.safetensors", file.metadata())
    with pytest.raises(ValueError, match=r"lacks 'model\.layers\.0\.mlp\.up_proj\.weight'"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path)


def test_we_read_gpt_oss_as_transformers_dequantizes_it(tmp_path):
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
    assert_same(dequantized(loaded), model.state_dict())
    assert relative_error(logits(loaded), logits(model)) < 1e-2


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("llama", "nvfp4"),
        ("gpt2", "mxfp6_e2m3"),
        ("mixtral", "nvfp4"),
        ("deepseek_v3", "mxfp8"),
        ("gpt_oss", "mxfp4"),
        ("granitemoe", "mxfp8"),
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
