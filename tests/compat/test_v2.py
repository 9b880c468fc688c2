"""What release 0.2 could pickle or save still opens. The scripts in `v2/` describe the files."""

import importlib
import json

import pytest
import torch

import mxtensor as mx
import mxtensor.hf
from tests.compat.checks import assert_matches, check_group, check_schemas
from tests.compat.files import load
from tests.compat.v1 import write
from tests.compat.v2 import write_optimizer, write_pickles, write_scales
from tests.compat.v2.write import FOLDER

RESULTS = load("pickle_results", FOLDER, weights_only=True)


@pytest.mark.parametrize("reader", ["from_pretrained", "load"])
@pytest.mark.parametrize("name", ["sharded_checkpoint", "pretrained_checkpoint"])
def test_a_checkpoint_gives_its_packings_and_weights(name, reader):
    if reader == "load":
        model = mx.load(write.language_model(), FOLDER / name)
    else:
        model = write.from_pretrained(FOLDER / name)
    results = torch.load(FOLDER / "results.pt")
    recipes = [(name, recipe) for name, recipe, _ in results["recipes"]]
    assert [(layer.name, layer.recipe) for layer in mx.explain(model).layers] == recipes
    for key, values in results["weights"].items():
        assert torch.equal(model.get_parameter(key).dequantize(), values), key


@pytest.mark.parametrize("reader", ["from_pretrained", "load"])
@pytest.mark.parametrize("name", write_scales.NAMES)
def test_float8_weights_and_the_scales_of_experts_keep_their_values(name, reader):
    folder = FOLDER / f"{name}_checkpoint"
    if reader == "load":
        model = mx.load(write_scales.empty_model(folder), folder)
    else:
        model = write.from_pretrained(folder)
    assert write_scales.summary(model) == json.loads((folder / "summary.json").read_text())


def test_an_optimizer_state_gives_the_same_next_step():
    stored = torch.load(write_optimizer.FILE, weights_only=True)
    optimizer = mx.optim.AdamW(write_optimizer.parameters())
    optimizer.load_state_dict(stored["state"])
    torch.testing.assert_close(write_optimizer.step(optimizer, 4), stored["next weights"])


@pytest.mark.parametrize("name", write_pickles.GROUPS)
def test_stored_objects_work_and_give_their_results(name):
    check_group(write_pickles, name, RESULTS)


def test_recipes_equal_those_made_today():
    dicts = load("states", FOLDER, weights_only=True)["recipe dicts"]["recipes"]
    today = write_pickles.make_recipes()
    assert load("recipes", FOLDER) == today
    assert list(map(mx.Recipe.from_dict, dicts)) == list(today.values())


@pytest.mark.parametrize("reader", ["from_pretrained", "load"])
def test_a_diffusers_folder_loads(reader):
    importlib.import_module("mxtensor.diffusers")
    folder, model = write_pickles.DENOISER, write_pickles.denoiser()
    model = mx.load(model, folder) if reader == "load" else type(model).from_pretrained(folder)
    assert_matches(write_pickles.use_denoiser(model), RESULTS[folder.name], reader)


def test_every_operator_keeps_its_schema():
    check_schemas(write_pickles)
