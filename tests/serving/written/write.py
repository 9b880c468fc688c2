"""Has other libraries write the tiny checkpoints in this folder.

Run `python tests/serving/written/write.py WRITER` where that writer is installed. These files are
from nvidia-modelopt 0.49, amd-quark 0.13 and llmcompressor 0.15. Beside each is `logits.json`: the
fp32 logits of a plain model that holds the weights as the writer's own code dequantizes them.
Nothing here uses mxtensor.
"""

import copy
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

FOLDER = Path(__file__).parent
TOKENS = torch.arange(2, 8).view(1, 6)
_EXPERTS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
}


def new_model(family, width):
    """A model with large weights, so that the logits depend on every one of them."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family,
        vocab_size=8,
        hidden_size=width,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=32,
        pad_token_id=0,
        initializer_range=0.15,
        **_EXPERTS[family],
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.architectures = [type(model).__name__]
    return model


def modelopt(model, recipe, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")

    def dequantize(codes, scale, whole):
        shape = (*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1))
        kind, options = {
            "NVFP4": (qtensor.NVFP4QTensor, {"double_scale": whole, "block_sizes": {-1: 16}}),
            "MXFP4": (qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}),
            "MXFP8": (qtensor.MXFP8QTensor, {}),
            "FP8": (qtensor.FP8QTensor, {}),
        }[recipe.partition("_")[0]]
        if "PER_CHANNEL" in recipe:
            scale = scale[:, None]
        elif "BLOCKWISE" in recipe:
            options = {"block_sizes": {-1: 128, -2: 128}}
            scale = scale.reshape(-(-shape[0] // 128), -1)
        elif "MXFP4" in recipe:
            scale = scale.reshape(-1, 1)
        return kind(torch.Size(shape), torch.float32, codes).dequantize(scale=scale, **options)

    for key, codes in tensors.items():
        if key + "_scale" in tensors:
            yield key, dequantize(codes, tensors[key + "_scale"], tensors.get(key + "_scale_2"))
        elif (scale := tensors.get(key + "_weight_scale")) is not None:
            # The exporter quantizes gpt-oss's experts transposed, and transposes the results back.
            scale = scale.mT.contiguous() if scale.ndim else scale
            whole = tensors.get(key + "_weight_scale_2")
            yield key, dequantize(codes.mT.contiguous(), scale, whole).mT


def quark(model, recipe, folder):
    from quark.torch import (
        LLMTemplate,
        ModelQuantizer,
        export_safetensors,
        import_model_from_safetensors,
    )
    from quark.torch.utils.llm import preprocess_for_quantization

    preprocess_for_quantization(model)
    empty = copy.deepcopy(model).float()
    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(recipe))
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(list(TOKENS)))
    export_safetensors(quantizer.freeze(model), folder)
    for name, layer in import_model_from_safetensors(empty, str(folder)).named_modules():
        if (dequantize := getattr(layer, "weight_quantizer", None)) is not None:
            dequantize.float().float_dtype = torch.float32
            yield f"{name}.weight", dequantize(layer.weight)


def llmcompressor(model, recipe, folder):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    ignore = ["lm_head", "re:.*mlp.gate$"]
    with tempfile.TemporaryDirectory() as plain:
        model.save_pretrained(plain)
        modifier = QuantizationModifier(targets="Linear", scheme=recipe, ignore=ignore)
        oneshot(model=plain, recipe=modifier, processor=None, output_dir=str(folder))
    tensors = load_file(folder / "model.safetensors")
    arguments = preset_name_to_scheme(recipe, ["Linear"]).weights
    for key, scale in tensors.items():
        if key.endswith(".weight_scale"):
            name = key.removesuffix("_scale")
            codes = tensors.get(name)
            if codes is None:
                rows, columns = tensors[name + "_packed"].shape
                codes = unpack_fp4_from_uint8(tensors[name + "_packed"], rows, columns * 2)
            whole = tensors.get(name + "_global_scale")
            yield name, dequantize(codes, scale.float(), args=arguments, global_scale=whole)


# By folder: the writer, its recipe, the family, and the model's width.
CHECKPOINTS = {
    "modelopt_nvfp4": (modelopt, "NVFP4_DEFAULT_CFG", "qwen3_moe", 64),
    "modelopt_nvfp4_stacked": (modelopt, "NVFP4_DEFAULT_CFG", "gpt_oss", 64),
    "modelopt_fp8": (modelopt, "FP8_DEFAULT_CFG", "qwen3_moe", 64),
    "modelopt_fp8_stacked": (modelopt, "FP8_DEFAULT_CFG", "gpt_oss", 64),
    "modelopt_fp8_channel": (modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG", "llama", 64),
    "modelopt_fp8_block": (modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "llama", 144),
    "modelopt_mxfp8": (modelopt, "MXFP8_DEFAULT_CFG", "llama", 64),
    "modelopt_mxfp4": (modelopt, "MXFP4_DEFAULT_CFG", "llama", 64),
    "quark_mxfp4": (quark, "mxfp4", "qwen3_moe", 64),
    "quark_fp8": (quark, "fp8", "llama", 64),
    "quark_fp8_channel": (quark, "ptpc_fp8", "llama", 64),
    "llmcompressor_nvfp4": (llmcompressor, "NVFP4A16", "qwen3_moe", 64),
    "llmcompressor_fp8_channel": (llmcompressor, "FP8_DYNAMIC", "qwen3_moe", 64),
    "llmcompressor_fp8_block": (llmcompressor, "FP8_BLOCK", "qwen3_moe", 144),
}


@torch.no_grad()
def write(name, writer, recipe, family, width):
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as plain:
        new_model(family, width).save_pretrained(plain)
        weights = load_file(f"{plain}/model.safetensors")
        weights = {key: weight.float() for key, weight in weights.items()}
        for key, values in writer(new_model(family, width), recipe, folder):
            # This also shows that the code above gave the writer's functions what they expect.
            error = (values - weights[key]).norm() / weights[key].norm()
            assert values.dtype == torch.float32
            assert 0 < error < 0.15, (key, error)
            weights[key] = values.contiguous()
        save_file(weights, f"{plain}/model.safetensors", {"format": "pt"})
        logits = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)(TOKENS).logits
    for path in folder.iterdir():
        if path.name not in ("config.json", "hf_quant_config.json", "model.safetensors"):
            path.unlink()
    (folder / "logits.json").write_text(json.dumps(logits.tolist()) + "\n")


if __name__ == "__main__":
    for name, settings in CHECKPOINTS.items():
        if name.startswith(sys.argv[1]):
            write(name, *settings)
