"""Checkpoints that other libraries wrote, in `written/`, and DeepSeek's block FP8."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    FineGrainedFP8Config,
    Qwen3VLMoeForConditionalGeneration,
)
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import mxtensor as mx
from mxtensor.hf import MXConfig
from mxtensor.huggingface import load_packed
from mxtensor.serving.state import packed_format
from tests.serving.written.write import CHECKPOINTS, FOLDER, TOKENS
from tests.support.helpers import assert_same, relative_error
from tests.support.language_models import dequantized, on_meta, packed_weights

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint's static scales")

FORMATS = {
    "nvfp4": {"nvfp4"},
    "nvfp4_stacked": {"nvfp4"},
    "fp8": {"float8_tensorwise"},
    "fp8_stacked": {"float8_tensorwise"},
    "fp8_channel": {"float8_rowwise"},
    "fp8_block": {"float8_blockwise"},
    "mxfp8": {"mxfp8"},
    "mxfp4": {"mxfp4"},
}
UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.mlp.experts.1.up_proj"


def model_for(folder, device="meta"):
    with torch.device(device):
        config = AutoConfig.from_pretrained(folder)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def load(folder):
    return mx.load(model_for(folder), folder)


def from_pretrained(folder, **options):
    options |= {"quantization_config": MXConfig(), "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


READERS = pytest.mark.parametrize("read", [load, from_pretrained])


@torch.no_grad()
def assert_gives_the_writers_logits(model, name):
    wanted = torch.tensor(json.loads((FOLDER / name / "logits.json").read_text()))
    # Rounding any weight again, even to bf16, would cost a hundred times as much.
    assert relative_error(model(TOKENS).logits, wanted) < 1e-5


def copy_of(name, tmp_path, config=None, tensors=None):
    """A copy of a checkpoint, after functions have changed its quantization config and tensors."""
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    if config:
        document = json.loads((folder / "config.json").read_text())
        config(document["quantization_config"])
        if not document["quantization_config"]:
            del document["quantization_config"]
        (folder / "config.json").write_text(json.dumps(document))
    if tensors:
        stored = load_file(FOLDER / name / "model.safetensors")
        stored = {k: v for k, v in (stored | tensors(stored)).items() if v is not None}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


@READERS
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_loads_packed_with_its_writers_values(name, read):
    model = read(FOLDER / name)
    wanted = FORMATS[name.partition("_")[2]]
    if name == "modelopt_fp8":
        wanted = wanted | {"float8_rowwise"}  # Its experts have a scale each.
    weights = packed_weights(model)
    assert set(map(packed_format, weights.values())) == wanted
    assert len(weights) == (7 if model.config.model_type == "llama" else 6)
    assert_gives_the_writers_logits(model, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llmcompressor_nvfp4", "llmcompressor_fp8_block", "modelopt_fp8"])
@torch.no_grad()
def test_a_checkpoint_loads_onto_a_gpu(name):
    model = mx.load(model_for(FOLDER / name), FOLDER / name, device="cuda")
    assert_same(
        {k: v.cpu() for k, v in dequantized(model).items()}, dequantized(load(FOLDER / name))
    )
    wanted = torch.tensor(json.loads((FOLDER / name / "logits.json").read_text()))
    assert relative_error(model.bfloat16()(TOKENS.cuda()).logits.float().cpu(), wanted) < 0.05


@pytest.mark.filterwarnings("ignore:.*global scale")
@pytest.mark.parametrize(
    "name", ["llmcompressor_nvfp4", "modelopt_nvfp4", "modelopt_fp8", "llmcompressor_fp8_block"]
)
def test_experts_keep_a_scale_each_through_a_save_and_a_state_dict(name, tmp_path):
    model = from_pretrained(FOLDER / name)
    if "nvfp4" in name:
        assert len(model.model.layers[0].mlp.experts.down_proj.tensor_scale.unique()) == 2
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_gives_the_writers_logits(again, name)
    for weight in packed_weights(again).values():
        weight.zero_()
    again.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_gives_the_writers_logits(again, name)


@READERS
@pytest.mark.parametrize("name", ["modelopt_nvfp4", "modelopt_fp8"])
def test_modelopts_own_config_file_is_enough(name, read, tmp_path):
    folder = copy_of(name, tmp_path, config=dict.clear)
    assert_gives_the_writers_logits(read(folder), name)
    awq = {"quantization": {"quant_algo": "NVFP4_AWQ"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(awq))
    with pytest.raises(ValueError, match="quant_algo 'NVFP4_AWQ'"):
        read(folder)


def test_modelopts_file_is_fetched_for_a_model_from_the_hub(tmp_path, monkeypatch):
    commit = "a" * 40
    snapshot = tmp_path / "cache" / "models--someone--tiny" / "snapshots" / commit
    shutil.copytree(copy_of("modelopt_nvfp4", tmp_path, config=dict.clear), snapshot)
    (snapshot / "hf_quant_config.json").unlink()
    requests = []

    def download(repository, name, **options):
        requests.append((repository, options["revision"], options["cache_dir"]))
        shutil.copy(FOLDER / "modelopt_nvfp4" / name, snapshot)

    monkeypatch.setattr(load_packed, "cached_file", download)
    place = {"cache_dir": tmp_path / "cache", "revision": commit, "local_files_only": True}
    assert_gives_the_writers_logits(from_pretrained("someone/tiny", **place), "modelopt_nvfp4")
    assert requests == [("someone/tiny", commit, tmp_path / "cache")]


def test_a_save_removes_the_modelopt_file_of_an_earlier_checkpoint(tmp_path):
    folder = copy_of("modelopt_fp8_block", tmp_path)
    mx.save(load(folder), folder)
    assert not (folder / "hf_quant_config.json").exists()
    assert_gives_the_writers_logits(load(folder), "modelopt_fp8_block")


@READERS
def test_static_scales_are_dropped_with_a_warning(read):
    with pytest.warns(UserWarning, match=r"static scales, '.*input_scale' and \d+ more, are not"):
        read(FOLDER / "modelopt_fp8")


def test_a_config_with_arguments_warns_that_they_are_not_used():
    with pytest.warns(UserWarning, match="quantized already, so it loads as it is"):
        model = AutoModel.from_pretrained(
            FOLDER / "quark_fp8", quantization_config=MXConfig("nvfp4")
        )
    assert model.config.quantization_config.format == "float8_tensorwise"


def deepseek():
    """A DeepSeek-V3 whose experts, of 144 by 160, end in partial squares on both sides."""
    config = AutoConfig.for_model(
        "deepseek_v3",
        vocab_size=8,
        hidden_size=160,
        moe_intermediate_size=144,
        num_hidden_layers=1,
        first_k_dense_replace=0,
        n_routed_experts=2,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        q_lora_rank=256,
        kv_lora_rank=128,
    )
    return AutoModelForCausalLM.from_config(config).eval()


def in_squares(weight, scale_dtype):
    """Random codes and scales for a weight, and the values that they stand for."""
    codes = (torch.randn(weight.shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = [-(-size // 128) for size in weight.shape]
    exponents = torch.randint(-14, -9, grid)
    scales = 2.0**exponents * (1 + torch.rand(grid) if scale_dtype == torch.float32 else 1)
    values = codes.float()
    for row, column in itertools.product(*map(range, grid)):
        square = values[row * 128 : (row + 1) * 128, column * 128 : (column + 1) * 128]
        square *= scales[row, column]
    if scale_dtype != torch.float32:
        scales = (exponents + 127).to(torch.uint8).view(scale_dtype)
    return codes, scales, values


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu, torch.uint8])
def test_deepseeks_squares_may_be_cut_short(scale_dtype, tmp_path):
    model = deepseek()
    model.save_pretrained(tmp_path)
    plain = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    stored = dict(plain)
    for key in [key for key in plain if "_proj" in key]:
        stored[key], stored[f"{key}_scale_inv"], plain[key] = in_squares(plain[key], scale_dtype)
    save_file(plain, tmp_path / "model.safetensors", {"format": "pt"})
    wanted = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()

    # The published files have one more layer, for speculative decoding.
    extra = {k.replace(".0.", ".61.", 1): v.clone() for k, v in stored.items() if "o_proj" in k}
    folder = tmp_path / "fp8"
    model.config.quantization_config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
    } | ({} if scale_dtype == torch.float32 else {"scale_fmt": "ue8m0"})
    model.config.save_pretrained(folder)
    save_file(stored | extra, folder / "model.safetensors", {"format": "pt"})
    for loaded in load(folder), from_pretrained(folder):
        assert set(map(packed_format, packed_weights(loaded).values())) == {"float8_blockwise"}
        assert_same(dequantized(loaded), wanted)
    mx.save(loaded, tmp_path / "again")
    again = mx.load(on_meta(loaded), tmp_path / "again")
    assert_same(dequantized(again), wanted)


def qwen3_vl_in_squares(folder, expert_width):
    """Write block FP8 experts as Qwen3-VL has them, inputs first. Returns the model of their values."""
    text = {"hidden_size": 256, "moe_intermediate_size": expert_width, "num_experts": 2}
    text |= {"vocab_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {"depth": 0, "hidden_size": 16, "num_heads": 1, "deepstack_visual_indexes": []}
    config = AutoConfig.for_model(
        "qwen3_vl_moe", text_config=text | {"num_key_value_heads": 2}, vision_config=vision
    )
    model = Qwen3VLMoeForConditionalGeneration(config)
    stored = model.state_dict()
    for key in [key for key in stored if ".experts." in key]:
        experts = [in_squares(matrix.T, torch.float32) for matrix in stored[key]]
        codes, scales, values = map(torch.stack, zip(*experts, strict=True))
        stored[key].copy_(values.mT)
        stored |= {key: codes, f"{key}_scale_inv": scales}
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return model


def test_squares_are_turned_with_experts_that_are_stored_inputs_first(tmp_path):
    model = qwen3_vl_in_squares(tmp_path, expert_width=384)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=MXConfig())
    assert len(packed_weights(loaded)) == 2
    assert_same(dequantized(loaded), model.state_dict())
    # Nothing tells which way a square stack lies.
    model = qwen3_vl_in_squares(tmp_path / "square", expert_width=256)
    with pytest.raises(ValueError, match="down_proj_scale_inv' has the shape"):
        mx.load(model, tmp_path / "square")


@pytest.mark.parametrize("block", [(128, 128), None])
def test_we_read_what_transformers_quantizes_to_fp8(block, tmp_path):
    config, weight = FineGrainedFP8Config(weight_block_size=block), torch.randn(256, 384)
    weight[:128, 128:256] *= 100
    writer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    save_file(writer.convert({"0.weight": [weight]}), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))
    model = mx.load(torch.nn.Sequential(torch.nn.Linear(384, 256, bias=False)), tmp_path)
    assert packed_format(model[0].weight) == f"float8_{'blockwise' if block else 'tensorwise'}"
    assert relative_error(model[0].weight.dequantize(), weight) < 0.04


def test_squares_that_straddle_gate_and_up_are_stored_by_row(tmp_path):
    model = mx.quantize_weights(deepseek(), "float8_blockwise", "float8")
    mx.save(model, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored[f"{EXPERT}.weight_scale_by_row"].shape == (144, 2)
    assert stored[f"{EXPERT.replace('up', 'down')}.weight_scale"].shape == (2, 2)
    loaded = mx.load(on_meta(model), tmp_path)
    assert_same(dequantized(loaded), dequantized(model))
    assert_same(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_weight_in_squares_takes_the_scales_of_one_whose_squares_begin_elsewhere():
    halves = [torch.nn.Linear(128, 192, bias=False) for _ in range(2)]
    halves[1].weight.data *= 3
    joined = torch.cat([mx.quantize_weights(half, "float8_blockwise").weight for half in halves])
    layer = mx.quantize_weights(torch.nn.Linear(128, 384, bias=False), "float8_blockwise")
    layer.load_state_dict({"weight": joined})
    assert_same(layer.weight.dequantize(), torch.cat([half.weight.dequantize() for half in halves]))


def setting(*path, **fields):
    """A function that sets fields somewhere inside a config."""

    def change(config):
        for name in path:
            config = config[name]
        config.update(fields)

    return change


def instead(**fields):
    return lambda config: (config.clear(), config.update(fields))


THEIR_WEIGHTS = "config_groups", "group_0", "weights"
QUARK_WEIGHTS = "global_quant_config", "weight"
# By the error's words: a checkpoint, and a change to its config.
MISLEADING_CONFIGS = {
    "symmetric False": ("llmcompressor_fp8_channel", setting(*THEIR_WEIGHTS, symmetric=False)),
    "actorder 'group'": ("llmcompressor_nvfp4", setting(*THEIR_WEIGHTS, actorder="group")),
    r"weights \('int', 4": ("llmcompressor_nvfp4", setting(*THEIR_WEIGHTS, type="int")),
    r"\(96, 96\)": ("llmcompressor_fp8_block", setting(*THEIR_WEIGHTS, block_structure=[96, 96])),
    "format 'dense'": ("llmcompressor_nvfp4", setting("config_groups", "group_0", format="dense")),
    "transform_config": ("llmcompressor_nvfp4", setting(transform_config={"config_groups": {}})),
    "'sparse-24-bitmask'": (
        "llmcompressor_fp8_channel",
        setting(sparsity_config={"format": "sparse-24-bitmask"}),
    ),
    "don't fit float8_tensorwise": (
        "llmcompressor_fp8_channel",
        setting(*THEIR_WEIGHTS, strategy="tensor"),
    ),
    "broken quantization config": ("llmcompressor_nvfp4", setting(config_groups=[1])),
    "quant_algo 'NVFP4_SVD'": ("modelopt_nvfp4", setting(quant_algo="NVFP4_SVD")),
    "group_size 32": ("modelopt_nvfp4", setting(group_size=32)),
    "not a whole weight in float8_tensorwise": ("modelopt_nvfp4", setting(quant_algo="FP8")),
    "quant_algo 'W4A16_AWQ'": (
        "modelopt_fp8",
        setting(quant_algo="MIXED_PRECISION", quantized_layers={UP: {"quant_algo": "W4A16_AWQ"}}),
    ),
    "algo_config 'rotation'": ("quark_mxfp4", setting(algo_config=[{"name": "rotation"}])),
    r"weights \('uint4'": ("quark_mxfp4", setting(*QUARK_WEIGHTS, dtype="uint4")),
    "ch_axis 1": ("quark_fp8_channel", setting(*QUARK_WEIGHTS, ch_axis=1)),
    "'fake_quantized'": ("quark_mxfp4", setting("export", weight_format="fake_quantized")),
    r"weight_block_size \[1, 32\]": (
        "modelopt_mxfp8",
        instead(quant_method="fp8", weight_block_size=[1, 32]),
    ),
    "quant_method 'fbgemm_fp8'": ("quark_fp8_channel", instead(quant_method="fbgemm_fp8")),
    r"weight' as torch\.uint8.* not a whole weight in mxfp8": ("quark_mxfp4", dict.clear),
}


def renamed(old, new):
    def change(tensors):
        keys = [key for key in tensors if key.endswith(old)]
        return dict.fromkeys(keys) | {key.removesuffix(old) + new: tensors[key] for key in keys}

    return change


def with_tensors(changes):
    return lambda _: changes


# By the error's words: a checkpoint, and a change to its tensors.
DAMAGED_TENSORS = {
    r"1\.up_proj\.pre_quant_scale', unknown": (
        "modelopt_nvfp4",
        with_tensors({f"{EXPERT}.pre_quant_scale": torch.ones(64)}),
    ),
    r"weight_zero_point', unknown": (
        "quark_fp8",
        with_tensors({f"{UP}.weight_zero_point": torch.ones(1)}),
    ),
    r"1\.up_proj\.weight' without the other parts": (
        "modelopt_fp8",
        with_tensors({f"{EXPERT}.weight_scale": None}),
    ),
    r"up_proj\.weight' is torch\.float8_e4m3fn with no scales": (
        "quark_fp8",
        with_tensors({f"{UP}.weight_scale": None}),
    ),
    r"up_proj\.weight_scale' without the other parts": (
        "quark_fp8",
        with_tensors({f"{UP}.weight": None}),
    ),
    r"1\.up_proj\.weight_scale' as .* not a whole weight in nvfp4": (
        "modelopt_nvfp4",
        with_tensors({f"{EXPERT}.weight_scale_2": None}),
    ),
    r"lacks 'model\.layers\.0\.mlp\.up_proj\.weight'": (
        "quark_fp8",
        lambda tensors: dict.fromkeys(key for key in tensors if key.startswith(UP)),
    ),
    # The two writers' names for the tensor scale stand for reciprocals.
    "not a whole weight in nvfp4$": ("modelopt_nvfp4", renamed("_scale_2", "_global_scale")),
    r"gate_up_proj_scale_2' is not positive": (
        "modelopt_nvfp4",
        with_tensors({f"{EXPERT}.weight_scale_2": torch.tensor(0.0)}),
    ),
    r"don't fit float8_blockwise.* is \(2, 1\)": (
        "llmcompressor_fp8_block",
        with_tensors({f"{EXPERT}.weight_scale": torch.ones(2, 1)}),
    ),
    r"weight' as torch\.float8_e5m2": (
        "quark_fp8",
        lambda tensors: {f"{UP}.weight": tensors[f"{UP}.weight"].view(torch.float8_e5m2)},
    ),
    # One of these stacks is square, so only the layout tells its inputs from its outputs.
    "inputs along dimension 1": (
        "modelopt_fp8_stacked",
        renamed("proj_weight_scale", "proj_scale"),
    ),
}


@pytest.mark.parametrize("message", [*MISLEADING_CONFIGS, *DAMAGED_TENSORS])
def test_what_is_not_understood_is_refused_and_changes_nothing(message, tmp_path):
    if message in MISLEADING_CONFIGS:
        name, change = MISLEADING_CONFIGS[message]
        folder = copy_of(name, tmp_path, config=change)
    else:
        name, change = DAMAGED_TENSORS[message]
        folder = copy_of(name, tmp_path, tensors=change)
    model = model_for(folder, "cpu")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        mx.load(model, folder)
    assert not packed_weights(model)
    assert_same(model.state_dict(), before)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def test_from_pretrained_makes_up_no_block_that_the_files_lack():
    with pytest.raises(ValueError, match=r"lacks 'model\.layers\.1\."):
        from_pretrained(FOLDER / "quark_fp8", num_hidden_layers=2)


def test_a_config_that_is_no_object_is_refused(tmp_path):
    folder = copy_of("quark_fp8", tmp_path)
    (folder / "config.json").write_text(json.dumps({"quantization_config": ["mxtensor"]}))
    with pytest.raises(ValueError, match="is no JSON object"):
        mx.load(model_for(FOLDER / "quark_fp8"), folder)


def test_from_pretrained_follows_no_index_out_of_the_folder_and_unpickles_nothing(tmp_path):
    folder = copy_of("quark_fp8", tmp_path)
    tensors = load_file((folder / "model.safetensors").rename(tmp_path / "outside.safetensors"))
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "../outside.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises((ValueError, OSError), match=r"outside\.safetensors"):
        from_pretrained(folder)
    (folder / "model.safetensors.index.json").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only from safetensors"):
        from_pretrained(folder)
