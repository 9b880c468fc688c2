"""Wrote the checkpoints with Float8 weights, and with a global scale per expert. Never run it again."""

import json
import shutil
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import mxtensor as mx

FOLDER = Path(__file__).parent
WRITTEN = FOLDER.parents[1] / "serving" / "written"
NAMES = "float8", "scale_per_expert", "scale_per_stacked_expert"


def empty_model(folder):
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def summary(model):
    """Each layer's packing, and a checksum of each packed weight's values in fp32."""
    checksums = {
        key: zlib.crc32(weight.dequantize().contiguous().numpy())
        for key, weight in model.state_dict().items()
        if isinstance(weight, mx.MXTensor | mx.Float8Tensor)
    }
    recipes = {layer.name: layer.recipe for layer in mx.explain(model).layers}
    return {"recipes": recipes, "checksums": checksums}


def float8():
    """All three layouts. The up projection begins inside a square, so it is stored by row."""
    config = AutoConfig.from_pretrained(WRITTEN / "modelopt_fp8", dtype=torch.float32)
    del config.quantization_config
    config.update({"hidden_size": 128, "moe_intermediate_size": 144})
    config.update({"num_experts": 1, "num_experts_per_tok": 1})
    model = AutoModelForCausalLM.from_config(config)
    mx.quantize_weights(model, {"*.o_proj": "float8_tensorwise", "*_proj": "float8_rowwise"})
    return mx.quantize_weights(model, {"*.experts": "float8_blockwise"}, "float8")


def scale_per_expert():
    source = WRITTEN / "llmcompressor_nvfp4"
    return mx.load(empty_model(source), source)


def scale_per_stacked_expert():
    """The scales are powers of two, whose reciprocals, which the file holds, are exact."""
    source = WRITTEN / "modelopt_nvfp4_stacked"
    tensors = load_file(source / "model.safetensors")
    for key in [key for key in tensors if key.endswith("weight_scale_2")]:
        tensors[key] = torch.tensor([2**-12, 2**-13] if "experts" in key else 2**-12)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(source / "config.json", folder)
        save_file(tensors, f"{folder}/model.safetensors")
        return mx.load(empty_model(source), folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    for make in float8, scale_per_expert, scale_per_stacked_expert:
        folder, model = FOLDER / f"{make.__name__}_checkpoint", make()
        mx.save(model, folder)
        (folder / "summary.json").write_text(json.dumps(summary(model), indent=2) + "\n")
