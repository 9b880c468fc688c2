"""Our exports, loaded by vLLM's and SGLang's own code. A test is skipped without its engine.

Each engine takes about half a minute to start, so a test gives it all its checkpoints at once.
"""

import copy
import importlib.util
import itertools
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers

import mxtensor as mx
from benchmarks.families import tiny
from mxtensor.serving.checkpoint import manifest
from mxtensor.serving.checkpoint.description import THEIR_FORMATS
from mxtensor.serving.checkpoint.engines import ENGINES, NO
from mxtensor.training import layers
from tests.support import engine_weights
from tests.support.exported_models import REFUSED, build, packed

pytestmark = pytest.mark.filterwarnings("ignore")
MIXED = {"*s.1.self_attn": "mxfp4", "*s.0.self_attn": "float8_rowwise", "*": "nvfp4"}


@pytest.fixture(params=ENGINES)
def engine(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return request.param


def faults(engine, models):
    """For each folder, the engine's error, or else the layers of its model that the engine lost."""
    script = importlib.util.find_spec("tests.support.engine_loader").origin
    subprocess.run([sys.executable, script, engine, *models], check=True)
    found = {}
    for folder, model in models.items():
        result = torch.load(folder / f"{engine}.pt")
        is_error = isinstance(result, str)
        found[folder.name] = result if is_error else engine_weights.lost_layers(model, result)
    return found


def test_the_table_of_formats_is_what_the_engine_loads(engine, tmp_path):
    models, expected = {}, {}
    for format, experts in itertools.product(THEIR_FORMATS, (False, True)):
        inputs = ("float8",) if "float8" in format else ("mxfp8", "mxfp4", "nvfp4")
        for activations in None, *inputs:
            skip = "*.self_attn" if experts else "*.experts"
            model = packed("wide_moe", format, activations, skip=skip)
            if activations == "nvfp4":
                for state in map(layers.state_of, filter(layers.is_packed, model.modules())):
                    state.packing = replace(state.packing, input_scale=0.25)
            folder = tmp_path / f"{format} {activations} {experts=}"
            is_served = ENGINES[engine].support((format, activations), experts=experts) is not NO
            mx.save(model, folder, engine=engine if is_served else None)
            models[folder], expected[folder.name] = model, is_served
    assert {name: not fault for name, fault in faults(engine, models).items()} == expected


def test_what_we_export_loads_and_what_we_refuse_does_not(engine, tmp_path):
    exported = {
        "mixed": packed("llama", MIXED),
        "head": packed("untied_llama", "nvfp4", only=("proj", "lm_head")),
        "float8 head": packed("untied_llama", "float8_rowwise", only="lm_head"),
        "lfm2": packed("lfm2", "nvfp4"),
        "mixtral": packed("mixtral", "nvfp4", skip="*.self_attn"),
        "mistral3": packed("mistral3", "nvfp4", skip="*.mlp"),
    }
    if engine == "vllm":
        exported |= {name: packed(name, "nvfp4") for name in ("bert", "qwen3_5")}
    refused = {name: make() for name, (make, engines, _) in REFUSED.items() if engine in engines}
    for name, model in (exported | refused).items():
        mx.save(model, tmp_path / name, engine=engine if name in exported else None)
    refused["cut off"] = build("llama")
    mx.save(refused["cut off"], tmp_path / "cut off")
    config = tmp_path / "cut off/config.json"
    interim = json.loads(config.read_text()) | {"quantization_config": manifest.UNFINISHED}
    config.write_text(json.dumps(interim))

    found = faults(engine, {tmp_path / name: m for name, m in (exported | refused).items()})
    assert {name: found[name] for name in exported} == {name: [] for name in exported}
    assert [name for name in refused if not found[name]] == []
    # These have our own type of weights, so the config fails before any tensor is read.
    for name in "no engine has the format", "Conv1D", "a tied head", "stacked experts", "cut off":
        assert "validation error" in found[name]


MULTIMODAL = (
    *("glm4v", "idefics3", "internvl", "lfm2_vl", "mistral3"),
    *("qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl"),
)
WAYS = {
    "nvfp4": lambda model: mx.quantize_weights(model, "nvfp4"),
    "float8": lambda model: mx.quantize_weights(model, "float8_rowwise", "float8"),
    "mxfp4": lambda model: mx.quantize_weights(model, "mxfp4", skip="*.experts"),
    "mixed": lambda model: mx.quantize_weights(model, MIXED),
    "skipped": lambda model: mx.quantize_weights(
        model, "nvfp4", skip=["*layers.0", "*.h.0", "*layer.0", "*.shared_experts"]
    ),
}


def tiny_models():
    """A model of each causal family and of some multimodal ones, by name."""
    for family in tiny.FAMILIES:
        try:
            yield family, tiny.tiny_model(family)
        except Exception as error:
            print(f"{family} can't be built: {error!r}")
    for family in filter(transformers.CONFIG_MAPPING.__contains__, MULTIMODAL):
        config = tiny._shrunk(transformers.CONFIG_MAPPING[family])
        yield f"{family} with images", transformers.AutoModelForImageTextToText.from_config(config)


def as_published(model):
    """The model in bf16, with fields that published configs have and engines need."""
    config = model.config.get_text_config()
    fields = {"full_attention_interval": 2, "position_embedding_type": "absolute"}
    if "lfm2" in config.model_type:
        fields |= dict.fromkeys(["conv_dim", "block_dim"], config.hidden_size)
        fields["block_ff_dim"] = config.intermediate_size
    if hasattr(config, "n_group"):
        has_bias = any("e_score" in key for key in model.state_dict())
        fields["topk_method"] = "noaux_tc" if has_bias else "greedy"
        fields["scoring_func"] = "sigmoid" if has_bias else "softmax"
    config.update({name: value for name, value in fields.items() if not hasattr(config, name)})
    return model.to(torch.bfloat16)


@pytest.mark.exhaustive
def test_every_family_is_loaded_or_refused(engine, tmp_path):
    plain = {tmp_path / name: as_published(model) for name, model in tiny_models()}
    for folder, model in plain.items():
        mx.save(model, folder)
    # The engine has no code for some families, or none that takes these sizes or a CPU.
    baseline = {name: f for name, f in faults(engine, plain).items() if not isinstance(f, str)}
    models, excused = {}, {}
    for name, way in itertools.product(baseline, WAYS):
        model = WAYS[way](copy.deepcopy(plain[tmp_path / name]))
        folder = tmp_path / f"{name}, {way}"
        try:
            mx.save(model, folder, engine=engine)
        except ValueError as error:
            if "can't serve" not in str(error):
                raise
        else:
            models[folder], excused[folder.name] = model, baseline[name]
    print(f"{engine}: {len(baseline)} families, {len(models)} exports")
    failed = {
        name: fault[-300:]
        for name, fault in faults(engine, models).items()
        if isinstance(fault, str) or set(fault) - set(excused[name])
    }
    print(*(f"FAULT {name}: {fault!r}" for name, fault in failed.items()), sep="\n")
    assert not list(failed)
