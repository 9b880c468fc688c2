"""`save(engine=)`. test_engine_loaders.py checks its verdicts against the engines themselves."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs

import mxtensor as mx
from benchmarks.families import tiny
from mxtensor.serving.checkpoint.engines import ENGINES
from tests.support.exported_models import REFUSED, build
from tests.support.language_models import assert_same_model, on_meta

GUIDE = Path(__file__).parents[2] / "docs/guides/engines.md"
pytestmark = pytest.mark.filterwarnings("ignore:.*(own reader|matmul weights)")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_fix_and_writes_nothing(case, tmp_path):
    make, engines, message = REFUSED[case]
    model = make()
    for engine in engines:
        with pytest.raises(ValueError, match=f"{ENGINES[engine].title} can't serve .*{message}"):
            mx.save(model, tmp_path / "out", engine=engine)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "refused", "message", "fix"),
    [
        ("olmo_hybrid", "*.g_proj", "g_proj', which is unpacked; pack them alike", ()),
        # Its b_proj is too narrow to be packed.
        ("kimi_linear", (), "b_proj', which is unpacked", "*.self_attn"),
        ("glm_moe_dsa", (), r"wk' as a plain layer; skip '\*\.indexer'", "*.indexer"),
    ],
)
def test_what_a_family_joins_or_keeps_plain(family, refused, message, fix, tmp_path):
    """vLLM can't build these on a CPU, so the verdicts are read from its source."""
    if family not in tiny.FAMILIES:
        pytest.skip(f"this transformers has no {family}")
    wrong, right = (
        mx.quantize_weights(tiny.tiny_model(family), "float8_rowwise", "float8", skip=skip)
        for skip in (refused, fix)
    )
    with pytest.raises(ValueError, match=message):
        mx.save(wrong, tmp_path, engine="vllm")
    mx.save(right, tmp_path, engine="vllm")
    assert config_in(tmp_path)["format"] == "float-quantized"


def test_bad_arguments(tmp_path):
    model = mx.quantize_weights(torch.nn.Sequential(torch.nn.Linear(64, 32)), "nvfp4")
    with pytest.raises(ValueError, match="unknown engine 'tgi'; choose from 'vllm', 'sglang'"):
        mx.save(model, tmp_path, engine="tgi")
    with pytest.raises(ValueError, match="Sequential is not a transformers model"):
        mx.save(model, tmp_path, engine="vllm")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_export_has_the_same_tensors_and_loads_again(family, tmp_path):
    model = mx.quantize_weights(build(family), {"*.self_attn": "mxfp4", "*": "nvfp4"})
    mx.save(model, tmp_path / "plain")
    mx.save(model, tmp_path, engine="sglang")
    assert (tmp_path / "model.safetensors").stat().st_size == (
        (tmp_path / "plain/model.safetensors").stat().st_size
    )
    attention, _ = (group["targets"] for group in config_in(tmp_path)["config_groups"].values())
    assert "model.layers.0.self_attn.qkv_proj" in attention
    assert_same_model(mx.load(on_meta(model), tmp_path), model)
    assert_same_model(type(model).from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("engine", "activations", "message"),
    [("vllm", None, "rounds these layers' inputs"), ("sglang", "mxfp8", "on Blackwell only")],
)
def test_what_depends_on_the_card_is_a_warning(engine, activations, message, tmp_path):
    model = mx.quantize_weights(build("llama"), "mxfp8", activations)
    with pytest.warns(UserWarning, match=message) as caught:
        mx.save(model, tmp_path, engine=engine)
    assert caught[0].filename == __file__


def test_a_packed_head_is_named_since_engines_do_not_count_it_as_linear(tmp_path):
    model = mx.quantize_weights(build("untied_llama"), "nvfp4", filter_fn=lambda *_: True)
    mx.save(model, tmp_path)
    assert config_in(tmp_path)["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]


@pytest.mark.parametrize(
    ("family", "format"),
    [("gpt2", "mxfp8"), ("llama", {"*.o_proj": "mxfp6_e2m3", "*": "nvfp4"})],
)
def test_what_only_we_read_fails_the_check_that_engines_make_first(family, format, tmp_path):
    mx.save(mx.quantize_weights(build(family), format), tmp_path)
    for group in config_in(tmp_path)["config_groups"].values():
        with pytest.raises(ValueError, match="mxtensor"):
            QuantizationArgs.model_validate(group["weights"])


@pytest.mark.parametrize("format", ["nvfp4", "float8_rowwise"])
def test_experts_with_a_column_of_scales_are_standard(format, tmp_path):
    mx.save(mx.quantize_weights(build("mixtral"), format), tmp_path)
    assert config_in(tmp_path)["format"] != "mxtensor"


def markdown(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]]) + "\n"


def formats_table():
    columns = [(engine, experts) for engine in ENGINES.values() for experts in (False, True)]
    header = [
        f"{e.title}'s experts" if experts else f"{e.title} {e.version}" for e, experts in columns
    ]
    pairs = dict.fromkeys(pair for engine in ENGINES.values() for pair in engine.formats)
    order = list(dict.fromkeys(weights for weights, _ in pairs))
    rows = [
        [f"`{weights}`", f"`{inputs}`" if inputs else "none"]
        + [engine.support((weights, inputs), experts=experts).value for engine, experts in columns]
        for weights, inputs in sorted(pairs, key=lambda pair: order.index(pair[0]))
    ]
    return markdown(["format", "activations", *header], rows)


def families_table():
    rows = [
        [engine.title, ", ".join(f"`{family}`" for family in families), limit.advice]
        for engine in ENGINES.values()
        for limit, families in engine.limits.items()
    ]
    return markdown(["engine", "`model_type`", "what to do"], rows)


def test_the_guide_shows_the_table():
    """`EXPECTTEST_ACCEPT=1` rewrites the guide's tables."""
    text = built = GUIDE.read_text()
    for start, table in ("format", formats_table()), ("engine", families_table()):
        built, count = re.subn(rf"^\| {start} \|.*\n(\|.*\n)*", table, built, flags=re.MULTILINE)
        assert count == 1
    if os.environ.get("EXPECTTEST_ACCEPT"):
        GUIDE.write_text(text := built)
    assert text == built
