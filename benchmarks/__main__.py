"""Run the suites, print a table of each and write them all as JSON."""

import argparse
import json
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import (
    attention,
    blocks,
    breakdown,
    casts,
    chunking,
    experts,
    fused,
    layers,
    serving,
)
from benchmarks.measure import print_table

SUITES = {
    "casts": casts.run,
    "block": blocks.main_comparison,
    "recipes": blocks.other_recipes,
    "blockwise": blocks.blockwise,
    "fused": fused.block,
    "llama": fused.stock_llama,
    "shapes": blocks.other_shapes,
    "host": layers.host_time,
    "crossover": layers.crossover,
    "chunking": chunking.run,
    "experts": experts.run,
    "serving": serving.run,
    "packed_experts": serving.experts,
    "attention": attention.run,
    # Last, because the profiler slows every later launch.
    "breakdown": breakdown.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--json", type=Path, default=Path("benchmark-results.json"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("benchmarks: these need an NVIDIA GPU")

    setup = {"card": torch.cuda.get_device_name()}
    setup |= {package: version(package) for package in ("torch", "triton", "torchao")}
    print(", ".join(f"{name} {value}" for name, value in setup.items()))
    results: dict[str, object] = {"setup": setup}
    for name in options.only:
        torch.manual_seed(0)
        results[name] = rows = list(SUITES[name]())
        print_table(name, rows)
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
