"""A sample of the sweep over transformers' families, and that the sweep notices faults."""

import pytest
import torch

from benchmarks.families import table
from benchmarks.families.checks import FAILS, NOT_RUN, PASSES, WARNS, Result, check
from mxtensor.serving.state import PackedState
from mxtensor.training import coverage

SAMPLE = {"falcon": PASSES, "llama4_text": PASSES, "bert": PASSES, "dbrx": WARNS}


@pytest.mark.parametrize("family", SAMPLE)
def test_a_sample(family):
    result = check(family, raises=True)
    assert result.outcome == SAMPLE[family], result


def test_a_packed_layer_that_is_a_tenth_off_fails(monkeypatch):
    linear = PackedState.linear
    monkeypatch.setattr(PackedState, "linear", lambda *args: 1.1 * linear(*args))
    outcome, _, _, note = check("openai-gpt")
    assert (outcome, note[:22]) == (FAILS, "pack: Mismatch: logits")


def test_weights_that_are_left_without_a_warning_fail(monkeypatch):
    monkeypatch.setattr(coverage, "MOST_LEFT", 1.0)
    assert check("dbrx").outcome == FAILS


def test_the_table_counts_only_families_that_ran(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- families -->old<!-- end -->\nafter")
    results = {
        "a": Result(PASSES, 1.0, 0.95),
        "b": Result(WARNS, 0.1, 0.1, "left `x` | y"),
        "c": Result(NOT_RUN, note="stock: OSError"),
    }
    table.update(results, page)
    text = page.read_text()
    assert "has 3 causal families, of which 2 ran" in text
    assert f"On torch {torch.__version__[:4]}" in text
    assert "**1 of those pass (50.0%)**" in text
    assert "| `a` | passes | 100.0% | 95.0% |" in text
    assert r"| `b` | warns | `left 'x' \| y` |" in text
    assert (text[:6], text[-5:], "old" in text) == ("before", "after", False)
