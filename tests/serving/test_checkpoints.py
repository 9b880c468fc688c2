"""`save` and `load`, whole and damaged."""

import errno
import json
import os
import resource
import shutil
import signal

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import mxtensor as mx
import mxtensor.hf
from mxtensor.serving.packing import stored_bytes
from tests.support.helpers import MX_FORMATS, assert_same
from tests.support.language_models import (
    assert_same_model,
    dequantized,
    on_meta,
    packed_weights,
    small,
)

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("gpt2", format) for format in MX_FORMATS),
        ("llama", "nvfp4"),
        ("mixtral", "float8_tensorwise"),
        ("gpt_oss", "float8_rowwise"),
        ("mixtral", "nvfp4"),
        ("qwen3_moe", "mxfp8"),
        ("deepseek_v3", "mxfp4"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_meta_model_loads_what_was_saved(family, format, tmp_path):
    activations = "float8" if format.startswith("float8") else "mxfp8"
    model = mx.quantize_weights(
        small(family), format, activations, skip="*.o_proj" if family == "llama" else ()
    )
    mx.save(model, tmp_path, max_shard_bytes=20_000)
    loaded = mx.load(on_meta(model), tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    assert_same_model(loaded, model)
    assert stored_bytes(loaded.parameters()) == stored_bytes(model.parameters())


def test_the_checkpoint_decides_what_is_packed(tmp_path):
    model = mx.quantize_weights(small("llama"), "mxfp4", skip=["*.self_attn"])
    mx.quantize_weights(model, "mxfp8", "mxfp8", filter_fn=lambda _, name: "q_proj" in name)
    mx.save(torch.compile(model), tmp_path)
    target = mx.quantize_weights(small("llama"), "nvfp4")
    embedding = target.lm_head.weight
    mx.load(target, str(tmp_path))
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert_same_model(target, model)
    assert target.lm_head.weight is target.model.embed_tokens.weight is embedding


def test_a_buffer_that_no_checkpoint_holds_is_reported(tmp_path):
    mx.save(nn.Linear(4, 4), tmp_path)
    layer = nn.Linear(4, 4, device="meta")
    layer.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="no checkpoint holds 'table'"):
        mx.load(layer, tmp_path)


def rewrite(folder, change, metadata=None):
    with safe_open(folder / SINGLE, "pt") as file:
        metadata = {"mxtensor": file.metadata()["mxtensor"]} if metadata is None else metadata
    tensors = {key: value.clone() for key, value in load_file(folder / SINGLE).items()}
    tensors = {
        key: value for key, value in (tensors | change(tensors)).items() if value is not None
    }
    save_file(tensors, folder / SINGLE, metadata)


def truncate(folder):
    (folder / SINGLE).write_bytes((folder / SINGLE).read_bytes()[:-10])


def zero_the_last_bytes(folder):
    (folder / SINGLE).write_bytes((folder / SINGLE).read_bytes()[:-10] + bytes(10))


def with_manifest(text):
    return lambda folder: rewrite(folder, lambda _: {}, {"mxtensor": text})


def index_to(name):
    def damage(folder):
        (folder / SINGLE).rename(folder.parent / "outside.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": {UP: name}}))

    return damage


def foreign(config):
    def damage(folder):
        rewrite(folder, lambda _: {}, {"format": "pt"})
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))

    return damage


def changed(change):
    return lambda folder: rewrite(folder, change)


DAMAGE = {
    r"model\.safetensors' is truncated": truncate,
    r"shard .*gone\.safetensors' is missing": index_to("gone.safetensors"),
    r"'\.\./outside\.safetensors', which is not a file of its folder": index_to(
        "../outside.safetensors"
    ),
    "is not a folder with model.safetensors": lambda f: (f / SINGLE).rename(
        f / "pytorch_model.bin"
    ),
    r"up_proj\.weight_scale' has the shape \(96, 1\)": changed(
        lambda t: {f"{UP}_scale": t[f"{UP}_scale"][:, :1].contiguous()}
    ),
    r"norm\.weight' has the shape \(3,\)": changed(lambda _: {"model.norm.weight": torch.ones(3)}),
    r"norm\.weight' is torch\.int64": changed(
        lambda _: {"model.norm.weight": torch.ones(64).long()}
    ),
    r"up_proj\.weight_packed' without the other parts": changed(lambda _: {f"{UP}_scale": None}),
    r"unknown quantization scheme.*weight_scale' as torch\.float16": changed(
        lambda t: {f"{UP}_scale": t[f"{UP}_scale"].half()}
    ),
    r"lacks 'model\.norm\.weight'$": changed(lambda _: {"model.norm.weight": None}),
    "has 'extra', unknown to the model": changed(lambda _: {"extra": torch.ones(1)}),
    r"ties .* differs": changed(lambda _: {"lm_head.weight": torch.ones(64, 64)}),
    "format version 3.*upgrade": with_manifest('{"version": 3}'),
    "broken manifest: it lacks 'layers'$": with_manifest('{"version": 1}'),
    "broken manifest: it is not JSON": with_manifest('{"versi'),
    "broken manifest: it gives no valid version$": with_manifest('{"version": "one"}'),
    r"is damaged: tensor .* fails its checksum": zero_the_last_bytes,
    "its checksums can't be read": lambda f: rewrite(f, lambda _: {}, {"mxtensor_crc32": "7"}),
    "has an unknown quantization scheme, quant_method 'awq'": foreign({"quant_method": "awq"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(message, tmp_path):
    mx.save(mx.quantize_weights(small("llama"), "mxfp4"), tmp_path / "model")
    DAMAGE[message](tmp_path / "model")
    model = small("llama")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mx.load(model, tmp_path / "model")
    assert not packed_weights(model)
    assert_same(model.state_dict(), before)


def two_layers(format):
    return mx.quantize_weights(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), format)


@pytest.mark.filterwarnings("ignore:.*and shards too")
@pytest.mark.parametrize("new_shard", [10**9, 3000], ids=["to one file", "to shards"])
@pytest.mark.parametrize("old_shard", [10**9, 3000], ids=["one file", "shards"])
def test_a_save_killed_at_any_step_leaves_a_whole_checkpoint(
    old_shard, new_shard, tmp_path, monkeypatch
):
    old, new, outcomes = two_layers("mxfp8"), two_layers("mxfp4"), []
    (tmp_path / "tokenizer.json").write_text("{}")
    mx.save(old, tmp_path, max_shard_bytes=old_shard)

    def looking(call):
        """What a reader finds now is what a kill would leave."""

        def step(*args, **kwargs):
            found = mx.load(two_layers("nvfp4"), tmp_path)
            outcomes.append(found[0].weight.format)
            assert_same(dequantized(found), dequantized(old if outcomes[-1] == "mxfp8" else new))
            return call(*args, **kwargs)

        return step

    for name in "replace", "unlink", "rmdir":
        monkeypatch.setattr(os, name, looking(getattr(os, name)))
    mx.save(new, tmp_path, max_shard_bytes=new_shard)
    monkeypatch.undo()
    assert (outcomes[0], outcomes[-1]) == ("mxfp8", "mxfp4")
    shards = (
        set()
        if new_shard > 3000
        else set(json.loads((tmp_path / INDEX).read_text())["weight_map"].values())
    )
    assert set(os.listdir(tmp_path)) == {
        "tokenizer.json",
        "config.json",
        INDEX if shards else SINGLE,
        *shards,
    }
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("shard_bytes", [10**9, 40_000], ids=["one file", "shards"])
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_killed_save_never_pairs_tensors_with_another_config(
    format, shard_bytes, tmp_path, monkeypatch
):
    old, new = (
        mx.quantize_weights(small("llama"), format) if format else small("llama") for _ in "12"
    )
    new.config.rms_norm_eps = 0.5
    by_eps = {model.config.rms_norm_eps: dequantized(model) for model in (old, new)}
    folder, killed, replace = tmp_path / "model", [], os.replace
    mx.save(old, folder, max_shard_bytes=shard_bytes)

    def copy_and_replace(source, target):
        killed.append(shutil.copytree(folder, tmp_path / str(len(killed))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        mx.save(new, folder, max_shard_bytes=shard_bytes)
    for left in killed:
        want = by_eps[AutoConfig.from_pretrained(left).rms_norm_eps]
        assert_same(dequantized(mx.load(on_meta(old), left)), want)
        if want is by_eps[0.5]:
            with pytest.raises(ValueError, match="was cut off"):
                AutoModelForCausalLM.from_pretrained(left)
    assert_same_model(AutoModelForCausalLM.from_pretrained(killed[0]), old)
    # A save that fails in a folder that was left half switched keeps what that folder held.
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            mx.save(old, killed[1])
    assert_same(dequantized(AutoModelForCausalLM.from_pretrained(killed[1])), by_eps[0.5])
    shutil.rmtree(killed[2] / ".mxtensor-unfinished")
    with pytest.raises(ValueError, match=r"was cut off.*are gone"):
        mx.load(on_meta(old), killed[2])


def header_bytes(folder):
    return [int.from_bytes(p.read_bytes()[:8], "little") for p in folder.glob("*.safetensors")]


def test_headers_grow_no_faster_than_the_model(tmp_path):
    totals = []
    for count in 4, 40:
        model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(count)))
        mx.quantize_weights(model, "mxfp4")
        mx.quantize_weights(model[::2], "mxfp4", "mxfp8")
        mx.save(model, tmp_path, max_shard_bytes=1)
        assert len(header_bytes(tmp_path)) == count
        totals.append(sum(header_bytes(tmp_path)))
    assert totals[1] < 10 * totals[0]
    loaded = mx.load(mx.convert_from_mx(model), tmp_path)
    recipes = [layer.recipe for layer in mx.explain(loaded).layers]
    assert recipes == ["packed mxfp4 x mxfp8", "packed mxfp4"] * 20


def test_save_pretrained_repeats_no_names_in_its_shards(tmp_path):
    mx.quantize_weights(small("llama"), "mxfp4").save_pretrained(tmp_path, max_shard_size=10_000)
    for path in tmp_path.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            assert "proj" not in json.dumps(file.metadata())


def test_save_pretrained_points_to_save_if_only_a_module_was_packed(tmp_path):
    model = small("llama")
    mx.quantize_weights(model.model.layers[0], "mxfp4")
    with pytest.raises(RuntimeError, match=r"only one module of a model, .* mxtensor\.save"):
        model.save_pretrained(tmp_path / "refused")
    mx.save(model, tmp_path / "saved")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), model)


def test_odd_buffers_are_saved_and_loaded(tmp_path):
    def with_buffers():
        layer, table = nn.Linear(64, 32), torch.randn(8)
        layer.register_buffer("expanded", torch.randn(1, 3).expand(4, 3))
        layer.register_buffer("table", table)
        layer.register_buffer("view", table[2:5])
        layer.register_buffer("empty", torch.ones(0, 2))
        layer.register_buffer("flag", torch.tensor(True))
        layer.register_buffer("logit_scale", torch.randn(()))
        with torch.inference_mode():
            layer.register_buffer("inferred", torch.randn(2))
        return layer

    layer = mx.quantize_weights(with_buffers(), "mxfp4")
    mx.save(layer, tmp_path)
    assert_same(dequantized(mx.load(with_buffers(), tmp_path)), dequantized(layer))


@pytest.mark.parametrize("name", ["weight_scale", "weight_global_scale", "weight_packed"])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_a_buffer_named_like_a_part_is_refused_at_the_save(format, name, tmp_path):
    layer = nn.Linear(64, 32)
    layer.register_buffer(name, torch.ones(1))
    mx.save(layer, tmp_path)
    with pytest.raises(ValueError, match=r"'weight\w*' would be misread"):
        mx.save(mx.quantize_weights(layer, format), tmp_path)
    assert not packed_weights(mx.load(layer, tmp_path))


def test_a_save_that_runs_out_of_room_leaves_the_earlier_one(tmp_path):
    old, new = two_layers("mxfp4"), two_layers("mxfp8")
    mx.save(old, tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            mx.save(new, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_what_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(ValueError, match="'weight' is on the meta device"):
        mx.save(nn.Linear(4, 4, device="meta"), tmp_path)
    layer = nn.Linear(4, 4)
    layer.register_buffer("table", mx.to_float8(torch.ones(4)))
    with pytest.raises(TypeError, match="'table' is quantized, but not as a layer's weight"):
        mx.save(layer, tmp_path)
    assert not os.listdir(tmp_path)
