"""diffusers' transformers, from tiny configs: converted, packed, saved and loaded."""

import copy
import importlib
import json
import pickle
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch

import mxtensor as mx
from mxtensor.interop.diffusers_models import Diffusers
from mxtensor.serving.state import packed_format
from tests.support.helpers import assert_same, assert_same_bytes, relative_error

diffusers = pytest.importorskip("diffusers")
importlib.import_module("mxtensor.diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
IMAGE = {"in_channels": 4, "out_channels": 4, "sample_size": 8, "patch_size": 2}


def ramp(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


TEXT, STEP = {"encoder_hidden_states": ramp(1, 5, 32)}, {"timestep": torch.tensor([3])}
PICTURE = {"hidden_states": ramp(1, 4, 8, 8), **STEP}
VIDEO = {"hidden_states": ramp(1, 4, 2, 4, 4), **STEP, **TEXT}
# Each family's class, config and inputs.
FAMILIES = {
    "flux": (
        "FluxTransformer2DModel",
        HEADS
        | {"in_channels": 32, "num_single_layers": 1, "axes_dims_rope": (4, 4, 8)}
        | {"joint_attention_dim": 32, "pooled_projection_dim": 32},
        {"hidden_states": ramp(1, 6, 32), "pooled_projections": ramp(1, 32), **TEXT, **STEP}
        | {"img_ids": ramp(6, 3), "txt_ids": ramp(5, 3)},
    ),
    "dit": (
        "DiTTransformer2DModel",
        HEADS | IMAGE,
        PICTURE | {"class_labels": torch.tensor([1])},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        HEADS
        | IMAGE
        | {"joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32},
        PICTURE | TEXT | {"pooled_projections": ramp(1, 32)},
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        HEADS | IMAGE | {"cross_attention_dim": 32, "caption_channels": 32},
        PICTURE | TEXT | {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}},
    ),
    "sana": (
        "SanaTransformer2DModel",
        HEADS
        | IMAGE
        | {"cross_attention_dim": 32, "caption_channels": 32}
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16},
        PICTURE | TEXT,
    ),
    "wan": (
        "WanTransformer3DModel",
        HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 64},
        VIDEO,
    ),
    "qwen_image": (
        "QwenImageTransformer2DModel",
        HEADS | {"in_channels": 32, "joint_attention_dim": 32, "axes_dims_rope": (4, 4, 8)},
        {"hidden_states": ramp(1, 4, 32), "img_shapes": [(1, 2, 2)], **TEXT, **STEP},
    ),
}


def tiny(family):
    name, config, _ = FAMILIES[family]
    return getattr(diffusers, name)(**config).eval()


def run(model, family, device="cpu"):
    def moved(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(device, model.dtype if value.is_floating_point() else None)

    return model(**{k: moved(v) for k, v in FAMILIES[family][2].items()}).sample


def assert_same_model(got, want, family):
    ours, theirs = got.state_dict(), want.state_dict()
    assert {k: packed_format(v) for k, v in ours.items()} == {
        k: packed_format(v) for k, v in theirs.items()
    }
    for key in filter(lambda key: packed_format(theirs[key]), theirs):
        assert_same_bytes(ours[key]._packed, theirs[key]._packed, key)
    assert_same(run(got, family), run(want, family))


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("flux", "nvfp4"),
        ("sd3", "mxfp8"),
        ("dit", "mxfp4"),
        ("pixart", "float8_rowwise"),
        *(
            pytest.param(family, "nvfp4", marks=pytest.mark.exhaustive)
            for family in ("sana", "wan", "qwen_image")
        ),
    ],
)
def test_a_family_converts_packs_saves_and_loads(family, format, tmp_path):
    model = tiny(family)
    plain = run(model, family)
    converted = run(mx.convert_to_mx(model), family)
    assert 1e-4 < relative_error(converted, plain) < 0.2
    converted.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)

    mx.quantize_weights(model, format)
    dequantized = mx.convert_from_mx(copy.deepcopy(model))
    assert relative_error(run(model, family), run(dequantized, family)) < 1e-4
    assert model.get_memory_footprint() < dequantized.get_memory_footprint()

    # Each way of saving is read by each way of loading.
    model.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    mx.save(model, tmp_path / "ours", max_shard_bytes=10**5 if family == "flux" else 10**9)
    for folder in tmp_path / "theirs", tmp_path / "ours":
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert_same_model(loaded, model, family)
        with torch.device("meta"):
            empty = tiny(family)
        # Qwen-Image keeps its rotary table in a plain attribute, which no load can fill.
        empty = tiny(family) if family == "qwen_image" else empty
        assert_same_model(mx.load(empty, folder), model, family)


def test_a_pipeline_saves_and_loads_its_packed_transformer(tmp_path):
    def image(pipeline):
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(
            [1], num_inference_steps=2, generator=torch.manual_seed(0), output_type="np"
        )

    vae = diffusers.AutoencoderKL(block_out_channels=(32,)).eval()
    transformer = mx.quantize_weights(tiny("dit"), "nvfp4", "mxfp8")
    pipeline = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler())
    pipeline.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert_same_model(loaded.transformer, transformer, "dit")
    assert_same(image(loaded).images, image(pipeline).images)
    assert_same_model(loaded.to(torch.bfloat16).transformer, transformer.bfloat16(), "dit")


def test_loading_keeps_weights_packed_in_any_dtype_and_modules_in_fp32(tmp_path):
    model = mx.quantize_weights(tiny("wan"), "nvfp4")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16, device_map="cpu")
    for name, dtype in (
        ("blocks.0.attn1.to_q", torch.bfloat16),
        ("condition_embedder.time_embedder.linear_1", torch.float32),
    ):
        weight = loaded.get_submodule(name).weight
        assert weight.dtype == dtype
        assert_same_bytes(weight._packed, model.get_submodule(name).weight._packed)
    assert relative_error(run(loaded, "wan"), run(model, "wan")) < 0.05


def test_copies_save_themselves_and_an_unpacked_model_saves_plain_files(tmp_path):
    model = mx.quantize_weights(tiny("dit"), "mxfp4")
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    mx.convert_from_mx(model).save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_same_model(type(model).from_pretrained(tmp_path), model, "dit")
    for twin in twins:
        twin.save_pretrained(tmp_path)
        assert_same_model(type(model).from_pretrained(tmp_path), twin, "dit")


def test_a_folder_with_the_first_releases_file_name_loads(tmp_path):
    model = mx.quantize_weights(tiny("dit"), "mxfp4")
    mx.save(model, tmp_path)
    (tmp_path / "diffusion_pytorch_model.safetensors").rename(tmp_path / "model.safetensors")
    assert_same_model(mx.load(tiny("dit"), tmp_path), model, "dit")


def test_the_first_releases_files_win_over_those_that_it_left_beside_them(tmp_path):
    tiny("dit").save_pretrained(tmp_path)
    model = mx.quantize_weights(tiny("dit"), "mxfp4")
    # To the first release, a diffusers model was a module like any other.
    with mock.patch.object(Diffusers, "owns", return_value=False):
        mx.save(model, tmp_path)
    assert_same_model(mx.load(tiny("dit"), tmp_path), model, "dit")
    later = mx.quantize_weights(tiny("dit"), "mxfp8")
    mx.save(later, tmp_path)
    assert_same_model(mx.load(tiny("dit"), tmp_path), later, "dit")


def test_offloading_by_groups_and_adapters_keep_the_weights_packed(tmp_path):
    model = mx.quantize_weights(tiny("flux"), "nvfp4")
    offloaded, cpu = copy.deepcopy(model), torch.device("cpu")
    offloaded.enable_group_offload(cpu, cpu, offload_type="leaf_level")
    assert_same(run(offloaded, "flux"), run(model, "flux"))
    assert_same_model(offloaded, model, "flux")

    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"]))
    run(model, "flux").square().sum().backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
    with pytest.raises(ValueError, match="has adapters; save them with save_lora_adapter"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.gpu
@torch.no_grad()
def test_a_packed_model_loads_onto_a_gpu_and_is_offloaded_from_it(tmp_path):
    model = mx.quantize_weights(tiny("dit").bfloat16(), "mxfp4")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16, device_map="cuda")
    want = run(loaded, "dit", "cuda")
    assert relative_error(want, run(model, "dit")) < 0.03
    for use_stream in False, True:
        twin = copy.deepcopy(model)
        twin.enable_group_offload(
            torch.device("cuda"), offload_type="leaf_level", use_stream=use_stream
        )
        for _ in range(2):
            assert_same(run(twin, "dit", "cuda"), want)
        assert packed_format(twin.proj_out_1.weight) == "mxfp4"


def test_what_cannot_load_is_refused_by_name(tmp_path, monkeypatch):
    model = mx.quantize_weights(tiny("dit"), "mxfp4")
    load = type(model).from_pretrained
    with pytest.raises(ValueError, match="only as safetensors"):
        model.save_pretrained(tmp_path, safe_serialization=False)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="can't offload packed weights to disk"):
        load(tmp_path, device_map={"": "disk"}, offload_folder=tmp_path / "offload")
    with monkeypatch.context() as patch:  # As if `mxtensor.diffusers` had not been imported.
        patch.delitem(diffusers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "mxtensor")
        with pytest.raises(ValueError, match="Unknown quantization type, got mxtensor"):
            load(tmp_path)

    path = tmp_path / "diffusion_pytorch_model.safetensors"
    tensors = {k: v.clone() for k, v in safetensors.torch.load_file(path).items()}
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    del tensors["proj_out_1.weight_scale"]
    safetensors.torch.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=r"proj_out_1\.weight"):
        load(tmp_path)

    tiny("dit").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="can't pack a model as it loads"):
        load(tmp_path, quantization_config=model.hf_quantizer.quantization_config)
