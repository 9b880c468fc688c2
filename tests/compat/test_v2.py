"""Checkpoints in version 2 of the format, and optimizer states, still open. See `v2/`."""

import json

import pytest
import torch

import mxtensor as mx
import mxtensor.hf
from tests.compat.v1 import write
from tests.compat.v2 import write_optimizer, write_scales
from tests.compat.v2.write import FOLDER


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
