"""Everything that the first release could pickle or save still opens, works and gives its results.

`v1/write.py` wrote the files, and describes them. A failure here means that users' files would
break: mend the library, and never write the files again.
"""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mxtensor as mx
from tests.compat.checks import assert_matches, check_group, check_schemas, reason_to_skip
from tests.compat.files import FOLDER, load
from tests.compat.v1 import write

RESULTS = load("results", weights_only=True)


def run_in_a_fresh_process(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    root = Path(__file__).parents[2]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", write.GROUPS)
def test_stored_objects_work_and_give_their_results(name):
    check_group(write, name, RESULTS)


def test_tensors_decode_to_exactly_their_values():
    for name, tensor in load("tensors").items():
        assert torch.equal(tensor.dequantize(), RESULTS["tensors"][name]["values"]), name


def test_recipes_equal_those_made_today():
    stored = load("recipes")
    dicts = load("states")["recipe dicts"]["recipes"]
    for name, values in zip(write.RECIPES, dicts, strict=True):
        assert stored[name] == mx.Recipe.from_dict(values) == mx.Recipe.named(name)
    assert stored["custom"] == stored["torchao config"].recipe == write.custom_recipe()


@pytest.mark.parametrize("name", ["encoder", "through torchao", "packed attention", "skipped"])
def test_a_stored_model_converts_back_to_a_plain_one(name):
    model = mx.convert_from_mx(load("modules")[name])
    for module in model.modules():
        assert type(module).__module__.startswith("torch.nn.")
        assert not module._forward_pre_hooks
    with mx.trace() as trace:
        write.call(model, write.values(1, 4, write.WIDTH))
    assert not trace.events


@pytest.mark.parametrize("reader", ["from_pretrained", "load"])
def test_a_checkpoint_of_save_pretrained_loads(reader):
    importlib.import_module("mxtensor.hf")
    folder = FOLDER / "pretrained_checkpoint"
    if reader == "load":
        model = mx.load(write.language_model(), folder)
    else:
        model = write.from_pretrained(folder)
    recipes, logits = RESULTS["pretrained_checkpoint"]
    assert_matches(write.recipes_of(model), recipes, reader)
    assert_matches(model(write.tokens()).logits, logits, reader)


def test_every_operator_keeps_its_schema():
    check_schemas(write)


def test_pickles_open_in_a_process_that_has_not_imported_mxtensor():
    code = """
import sys
from tests.compat.files import load

assert "mxtensor" not in sys.modules
opened = {name: load(name) for name in sys.argv[1:]}

from tests.compat.test_v1 import RESULTS, assert_matches, write

for name in "modules", "operations", "caches":
    results = {key: write.GROUPS[name].use(value) for key, value in opened[name].items()}
    assert_matches(results, RESULTS[name], name)
"""
    usable = [
        name for name, group in write.GROUPS.items() if not reason_to_skip(write, group.stock)
    ]
    # The first file is the one that has to import mxtensor, so it is one that names private code.
    usable.sort(key=lambda name: name != "modules")
    run_in_a_fresh_process(code, *usable)


def test_tensors_and_states_open_with_weights_only_after_a_bare_import():
    code = """
import torch
import mxtensor
from tests.compat.files import FOLDER, load

load("states", weights_only=True)
torch.load(FOLDER / "tensors_with_values.pt", weights_only=True)
results = load("results", weights_only=True)["tensors"]
for name, tensor in load("tensors", weights_only=True).items():
    assert torch.equal(tensor.dequantize(), results[name]["values"]), name
for line in (FOLDER / "operator_schemas.txt").read_text().splitlines():
    getattr(torch.ops.mxtensor, line.removeprefix("mxtensor::").partition("(")[0])
"""
    run_in_a_fresh_process(code)
