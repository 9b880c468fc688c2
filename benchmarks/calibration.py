"""What calibration gains on pretrained models, against nearest rounding and llm-compressor."""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import mxtensor as mx
from benchmarks import calibration_tasks, results
from benchmarks.calibration_tasks import Task
from benchmarks.measure import Row, device_name, print_table

SUITE = "calibration"
MODELS = [
    "HuggingFaceTB/SmolLM2-135M",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
]
Method = Callable[[nn.Module, str, list[dict[str, Tensor]]], object]


def llm_compressor(model: nn.Module, format: str, batches: list[dict[str, Tensor]]) -> None:
    """GPTQ by llm-compressor, with its preset for the format and its defaults."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    recipe = GPTQModifier(targets="Linear", scheme=f"{format.upper()}A16", ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, dataset=torch.utils.data.DataLoader(batches, None))


METHODS: dict[str, Method] = {
    "nearest": lambda model, format, _: mx.quantize_weights(model, format),
    "calibrated": lambda model, format, data: mx.quantize_weights(model, format, calibration=data),
    "bits=4.8": lambda model, format, data: mx.quantize_weights(
        model, format, calibration=data, bits=4.8
    ),
    "llm-compressor": llm_compressor,
}


def rows(task: Task, formats: list[str], methods: list[str]) -> Iterator[Row]:
    """Yield the errors of each method in each format, and the processor time that it took."""
    for format in formats:
        for method in methods:
            model = copy.deepcopy(task.model)
            start = time.process_time()
            METHODS[method](model, format, task.batches)
            seconds = round(time.process_time() - start)
            row = {"format": format, "method": method, "tokens": task.tokens, "CPU s": seconds}
            yield row | task.judge(model)


def record(path: Path, row: Row, device: torch.device) -> None:
    """Add a row to a file of results, in place of any for the same run."""
    old = results.load(path).get(SUITE) if path.exists() else None
    table = {
        (r["model"], r["tokens"], r["format"], r["method"]): r
        for r in [*(old["rows"] if old else []), row]
    }
    setup = results.describe_setup(device_name(device), ["torch", "llmcompressor"])
    setup = (old["setup"] if old else {}) | setup
    results.update(path, {SUITE: {"setup": setup, "rows": list(table.values())}})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--formats", nargs="+", default=["mxfp4", "nvfp4"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["nearest", "calibrated"])
    parser.add_argument("--tokens", type=int, default=16_384, help="to calibrate on")
    parser.add_argument(
        "--images",
        type=Path,
        nargs="+",
        help="folders of photographs: to calibrate on, and to judge on",
    )
    parser.add_argument(
        "--cache", type=Path, help="keep each model's generated text in this folder"
    )
    parser.add_argument("--json", type=Path, help="record the results in this file")
    options = parser.parse_args(arguments)
    for name in options.models:
        task = calibration_tasks.load(name, options.tokens, options.images, options.cache)
        table = []
        for row in rows(task, options.formats, options.methods):
            table.append(row)
            if options.json:
                record(options.json, {"model": name} | row, task.model.device)
        print_table(name, table)


if __name__ == "__main__":
    main()
