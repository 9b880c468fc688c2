"""The benchmarks that need more than a test machine has must still run."""

import argparse
import copy
import json
import re
import subprocess
import sys

import pytest
import torch

import mxtensor as mx
from benchmarks import (
    calibration,
    calibration_tasks,
    calibration_time,
    chunking,
    convergence,
    experts,
    finetuning,
    loss,
    optimizer,
    parallel_shapes,
    recovery,
    results,
    serving,
)
from benchmarks.measure import checked_error
from tests.support.helpers import relative_error
from tests.support.language_models import TOKENS, logits, small


def test_the_chunked_gemms_give_the_whole_ones_product():
    for gathers in (True, False):
        works = chunking.works(
            64, parallel_shapes.ShardedLayer(96, 32, gathers), torch.device("cpu")
        )
        assert relative_error(torch.cat(works["chunked"]()), works["whole"]()) < 1e-3


def test_the_expert_step_agrees_with_bf16():
    tensors, offsets = experts.operands(4, 64, 32, 256), experts.offsets_for(4, 256, skewed=True)
    assert offsets.tolist() == [128, 192, 224, 256]
    got, want = (experts.step(experts.CONTENDERS[n], tensors, offsets) for n in ("mxfp8", "bf16"))
    assert checked_error("mxfp8", got, want, 0.1) > 0.01


def test_each_loss_agrees_with_transformers():
    tensors = loss.operands(40, 64, 300, torch.device("cpu"))
    want, *others = (loss.step(function, *tensors) for function in loss.CONTENDERS.values())
    errors = [checked_error("loss", got, want, 0.1) for got in others]
    assert [error < 0.01 for error in errors] == [True, True, False]


def test_each_serving_contender_agrees_with_its_decoded_weight():
    layers = serving.contenders(128, 256, 2, torch.device("cpu"))
    works = serving.works(layers, torch.randn(3, 256).bfloat16())
    assert list(works) == ["bf16", *serving.CONTENDERS]
    assert all(relative_error(work()[1], works["bf16"]()[1]) < 0.2 for work in works.values())


def test_the_packed_experts_agree_with_the_plain_ones():
    works = serving.expert_works(64, 96, [3, 0, 2], torch.device("cpu"))
    assert 0.01 < relative_error(works["mxfp8"](), works["bf16"]()) < 0.05


def test_distilling_lowers_the_divergence_and_leaves_the_embedding():
    teacher = small("llama")
    student = mx.convert_to_mx(copy.deepcopy(teacher), mx.Recipe.qat("mxfp4"))
    before = relative_error(logits(student), logits(teacher))
    recovery.distil(student, teacher, [TOKENS] * 20, 1e-4)
    assert relative_error(logits(student), logits(teacher)) < 0.9 * before
    assert torch.equal(student.lm_head.weight, teacher.lm_head.weight)


SOME_VARIANTS = ["bf16", "mxfp8", "nvfp4_four_or_six, last blocks and forwards in bf16"]


@pytest.mark.parametrize(
    "names", [SOME_VARIANTS, pytest.param([*convergence.VARIANTS], marks=pytest.mark.exhaustive)]
)
def test_the_convergence_runs_follow_bf16(names, tmp_path):
    sizes = ["--width=64", "--layers=1", "--context=16", "--batch=2", "--steps=2"]
    convergence.main([*sizes, "--device=cpu", f"--out={tmp_path / 'curves'}", "--only", *names])
    finals = [run["2"] for run in json.loads((tmp_path / "curves.json").read_text()).values()]
    assert len(finals) == len(names) + 1
    assert all(0 < abs(final / finals[0] - 1) < 0.02 for final in finals[1:-1])


@pytest.mark.parametrize("ends_in_bf16", [False, True])
def test_a_convergence_run_can_end_with_its_forward_in_bf16(ends_in_bf16, device):
    variant = convergence.VARIANTS["mxfp8_exact"]._replace(ends_with_bf16_forward=ends_in_bf16)
    options = argparse.Namespace(width=64, layers=1, context=16, batch=2, steps=3, device=device)
    text = torch.randint(256, (256,), dtype=torch.uint8)
    run = convergence.train(variant, 0, (text, text), options)
    assert (run.loss == pytest.approx(run.loss_in_bf16, rel=1e-6)) == ends_in_bf16


def test_the_convergence_runs_compare_optimizers(tmp_path):
    sizes = ["--width=64", "--layers=1", "--context=16", "--batch=2", "--steps=2", "--seeds=2"]
    files = [f"--out={tmp_path / 'curves'}", f"--json={tmp_path / 'results.json'}"]
    convergence.main([*sizes, *files, "--optimizer", "--device=cpu"])
    _, ours = json.loads((tmp_path / "results.json").read_text())["optimizer_seeds"]["rows"]
    assert abs(ours["gap"]) < 0.01


def test_fine_tuning_at_a_small_rate_stalls_only_with_torchs_optimizer_in_bf16():
    rows = finetuning.compare(small("llama"), [TOKENS] * 10, [TOKENS], lr=1e-5)
    _, theirs, ours = (row["share of the gain"] for row in rows)
    assert theirs < 0.5
    assert 0.9 < ours < 1.1


def test_the_optimizers_first_steps_agree_with_fp32():
    parameters = optimizer.parameters_with_gradients([(64, 96)], torch.device("cpu"))
    for name in "torch's fused AdamW", "mx.optim.AdamW":
        stepping = optimizer.CONTENDERS[name](parameters, lr=1e-2)
        assert optimizer.update_error(name, stepping, parameters[0]) < 0.05


def test_the_convergence_summary_pairs_the_seeds():
    row = convergence.summary("mxfp8", [1.01, 2.06], [1.0, 2.0])
    assert list(row.values()) == ["mxfp8", 2, 1.535, 1.01, 2.06, 0.02, 0.01]


@pytest.mark.exhaustive
def test_the_collectives_benchmark_reports_each_layer(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--shrink=256", "--repeats=1", f"--trace={tmp_path / 'trace.json'}"]
    command = [*launcher, "--local-addr=127.0.0.1", "-m", "benchmarks.collectives", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^ +([a-z ]+?)(?: +\d+\.\d+){4}", done.stdout) == list(
        parallel_shapes.LAYERS
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(event["name"].startswith("mxtensor.all_gather") for event in events)


def test_calibration_is_timed_on_a_few_blocks():
    config = small("llama").config.to_dict() | {"num_hidden_layers": 6000}
    row = calibration_time.measure(config, torch.Size([2, 32]), "nvfp4", torch.device("cpu"))
    assert row["tokens"] == 64
    assert abs(row["minutes for all blocks"] / 100 - row["s per block"]) < 0.01


def test_calibrations_rows_are_recorded_one_at_a_time(tmp_path):
    model, ids, path = small("llama"), torch.randint(64, (8, 32)), tmp_path / "results.json"
    task = calibration_tasks.Task(
        model,
        [{"input_ids": ids}],
        ids.numel(),
        lambda packed: {"divergence": float(relative_error(packed(ids)[0], model(ids)[0]))},
    )
    with torch.no_grad():
        for row in calibration.rows(task, ["mxfp4"], ["nearest", "calibrated", "nearest"]):
            calibration.record(path, {"model": "small"} | row, model.device)
    nearest, calibrated = results.load(path)["calibration"]["rows"]
    assert 0 < calibrated["divergence"] < nearest["divergence"]
