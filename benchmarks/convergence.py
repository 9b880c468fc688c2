"""Pre-train one byte-level Llama-style model in each recipe, and compare held-out loss."""

import argparse
import gc
import json
import math
import statistics
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

import mxtensor as mx
from benchmarks import results
from benchmarks.measure import Row, device_name, print_table
from mxtensor.tools.cli import text
from mxtensor.tools.cli.byte_llama import ByteLlama

# NVIDIA's report, arXiv 2509.25149, keeps about these shares of a four-bit run in bf16.
_LAST_BLOCKS_SHARE, _LAST_STEPS_SHARE = 0.15, 0.18


class Variant(NamedTuple):
    """One way to train the model.

    Attributes:
        recipe: What its layers are converted to, if anything.
        skips_last_blocks: Whether the model's last blocks stay in bf16.
        ends_with_bf16_forward: Whether the last steps quantize only the backward pass.
        has_our_optimizer: Whether weights are bf16 with our AdamW, or else fp32 with torch's.
    """

    recipe: mx.Recipe | None
    skips_last_blocks: bool = False
    ends_with_bf16_forward: bool = False
    has_our_optimizer: bool = False


def _with_bf16_forward(recipe: mx.Recipe) -> mx.Recipe:
    return replace(recipe, high_precision=("forward",))


def _variants() -> dict[str, Variant]:
    named = mx.Recipe.named
    variants = {"bf16": Variant(None)}
    variants |= {name: Variant(named(name)) for name in ("mxfp8", "mxfp8_exact", "float8_rowwise")}
    for name in ("mxfp4", "nvfp4"):
        variants[name] = Variant(named(name))
        # The runs with one pass in bf16 show where FP4's gap comes from.
        variants[f"{name}, forward in bf16"] = Variant(_with_bf16_forward(named(name)))
        bf16_backward = replace(named(name), high_precision=("dgrad", "wgrad"), hadamard=False)
        variants[f"{name}, backward in bf16"] = Variant(bf16_backward)
    variants |= {name: Variant(named(name)) for name in ("nvfp4_1x16", "nvfp4_four_or_six")}
    even = mx.Cast(format="mxfp4", scale_mode="even")
    variants["mxfp4, even scales"] = Variant(replace(named("mxfp4"), input=even, weight=even))
    for name in ("mxfp4", "nvfp4_four_or_six"):
        variants[f"{name}, last blocks in bf16"] = Variant(named(name), skips_last_blocks=True)
    variants["nvfp4_four_or_six, last blocks and forwards in bf16"] = Variant(
        named("nvfp4_four_or_six"), skips_last_blocks=True, ends_with_bf16_forward=True
    )
    return variants


VARIANTS = _variants()
# What `--optimizer` compares with bf16.
WITH_OUR_OPTIMIZER = "mxfp8, mx.optim.AdamW"
_CURVE_POINTS, _HELD_OUT_BATCHES = 20, 16
_WARM_UP_SHARE = 0.05


class Run(NamedTuple):
    """One training run's held-out loss: by step, at the end, and at the end evaluated in bf16."""

    curve: dict[int, float]
    loss: float
    loss_in_bf16: float


def standard_library() -> tuple[Tensor, Tensor]:
    """Return the bytes of Python's own sources: those to train on, and every twentieth file."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in root.rglob("*.py") if "site-packages" not in path.parts)
    held_out = files[::20]
    trained_on = [path for index, path in enumerate(files) if index % 20]
    return _bytes_of(trained_on), _bytes_of(held_out)


def _bytes_of(files: list[Path]) -> Tensor:
    joined = b"".join(path.read_bytes() for path in files)
    return torch.frombuffer(bytearray(joined), dtype=torch.uint8)


def _learning_rate_factor(step: int, steps: int) -> float:
    """Return the schedule's value: a linear warm-up, then a cosine down to zero."""
    warm_up = (step + 1) / (_WARM_UP_SHARE * steps)
    return min(warm_up, 0.5 + 0.5 * math.cos(math.pi * step / steps))


def _convert(model: ByteLlama, recipe: mx.Recipe, *, skips_last_blocks: bool) -> None:
    names = [f"blocks.{index}" for index in range(len(model.blocks))]
    count = round(_LAST_BLOCKS_SHARE * len(names)) if skips_last_blocks else 0
    mx.convert_to_mx(model, recipe, skip=names[len(names) - count :])


def _capture(model: ByteLlama, batch: Tensor, autocast: torch.autocast) -> None:
    """On a GPU, replay the model from graphs. It is so small that it would wait for the host."""
    if not batch.is_cuda:
        return
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    vars(model).pop("forward", None)  # An earlier capture's.
    gc.collect()  # Earlier graphs must not be freed during this capture.
    with autocast:
        torch.cuda.make_graphed_callables(model, (batch,))


def train(
    variant: Variant, seed: int, texts: tuple[Tensor, Tensor], options: argparse.Namespace
) -> Run:
    """Train a new model under bf16 autocast."""
    training_text, held_out_text = texts
    torch.manual_seed(seed)
    device, steps = torch.device(options.device), options.steps
    model = ByteLlama(options.width, options.layers, 64).to(device)
    for weight in model.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.02)  # As Llama does.
    if variant.has_our_optimizer:
        model.bfloat16()
    if variant.recipe:
        _convert(model, variant.recipe, skips_last_blocks=variant.skips_last_blocks)
    adamw = mx.optim.AdamW if variant.has_our_optimizer else torch.optim.AdamW
    optimizer = adamw(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: _learning_rate_factor(step, steps)
    )

    autocast = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)

    def draw(source: Tensor, generator: torch.Generator) -> Tensor:
        windows = text.windows(source, options.batch, options.context, generator)
        return windows.to(device, non_blocking=True)

    def loss(source: Tensor, generator: torch.Generator) -> Tensor:
        with autocast:
            return model(draw(source, generator))

    @torch.no_grad()
    def held_out_loss() -> float:
        same = torch.Generator().manual_seed(0)
        return statistics.fmean(loss(held_out_text, same).item() for _ in range(_HELD_OUT_BATCHES))

    example = draw(training_text, torch.Generator())
    _capture(model, example, autocast)
    batches, points = torch.Generator().manual_seed(seed), {}
    for step in range(1, steps + 1):
        if variant.ends_with_bf16_forward and step == round((1 - _LAST_STEPS_SHARE) * steps):
            recipe = _with_bf16_forward(variant.recipe)
            _convert(model, recipe, skips_last_blocks=variant.skips_last_blocks)
            _capture(model, example, autocast)
        loss(training_text, batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % math.ceil(steps / _CURVE_POINTS) == 0 or step == steps:
            points[step] = held_out_loss()
    # The graphs were captured in training mode, so in eval mode the model's own forward runs.
    mx.convert_from_mx(model).eval()
    return Run(curve=points, loss=points[steps], loss_in_bf16=held_out_loss())


def draw_curves(curves: dict[str, dict[int, float]], path: Path) -> None:
    """Save a picture of the held-out losses by step, and of their gaps to the first curve."""
    picture = Figure((10, 4), layout="constrained")
    losses, gaps = picture.subplots(1, 2, subplot_kw={"xlabel": "step"})
    first_label, first = next(iter(curves.items()))
    for label, points in curves.items():
        losses.plot(list(points), list(points.values()), label=label)
        gaps.plot(list(points), [100 * (loss / first[step] - 1) for step, loss in points.items()])
    losses.set_ylabel("held-out loss, nats per byte")
    gaps.set_ylabel(f"% above {first_label}")
    losses.legend()
    picture.savefig(path, dpi=110)


def one_seed_rows(runs: dict[tuple[str, int], Run]) -> list[Row]:
    """Return each run's final loss, and its gap to that of bf16 with seed 0."""
    baseline = runs["bf16", 0].loss
    return [
        {
            "recipe": name,
            "seed": seed,
            "loss": round(run.loss, 4),
            "gap": round(run.loss / baseline - 1, 4),
            "gap in bf16": round(run.loss_in_bf16 / baseline - 1, 4),
        }
        for (name, seed), run in runs.items()
    ]


def summary(name: str, losses: list[float], baseline: list[float]) -> Row:
    """Return a recipe's row over several seeds. Each is compared with bf16 of the same seed."""
    gaps = [loss / base - 1 for loss, base in zip(losses, baseline, strict=True)]
    return {
        "recipe": name,
        "seeds": len(losses),
        "mean loss": round(statistics.fmean(losses), 4),
        "lowest": round(min(losses), 4),
        "highest": round(max(losses), 4),
        "gap": round(statistics.fmean(gaps), 4),
        "standard error": round(statistics.stdev(gaps) / math.sqrt(len(gaps)), 4),
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    sizes = {"width": 768, "layers": 6, "context": 512, "batch": 32, "steps": 1000, "seeds": 1}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument(
        "--optimizer",
        action="store_true",
        help="in place of the recipes, run mxfp8 with bf16 weights and mx.optim.AdamW",
    )
    parser.add_argument("--text", type=Path, help="default: the Python standard library")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("convergence"), help="for .json and .png")
    parser.add_argument("--json", type=Path, help="record the results in this file")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.optimizer and options.seeds < 2:
        parser.error("--optimizer compares means over seeds; pass --seeds 4 or more")
    texts = text.load(options.text, options.context) if options.text else standard_library()
    print(f"{len(texts[0]):,} bytes to train on, {len(texts[1]):,} held out")

    others = [WITH_OUR_OPTIMIZER] if options.optimizer else options.only
    names, seeds = list(dict.fromkeys(["bf16", *others])), range(options.seeds)
    planned = [(name, seed) for seed in seeds for name in names]
    if options.seeds == 1:
        planned.append(("bf16", 1))  # A second seed shows the noise.
    variants = VARIANTS | {WITH_OUR_OPTIMIZER: VARIANTS["mxfp8"]._replace(has_our_optimizer=True)}
    runs, curves = {}, {}
    for name, seed in planned:
        run = train(variants[name], seed, texts, options)
        label = f"{name}, seed {seed}"
        runs[name, seed], curves[label] = run, run.curve
        print(f"{label}: {run.loss:.4f}, and {run.loss_in_bf16:.4f} when evaluated in bf16")
        options.out.with_suffix(".json").write_text(json.dumps(curves, indent=1))
    whole_recipes = {label: curve for label, curve in curves.items() if "in bf16" not in label}
    draw_curves(whole_recipes, options.out.with_suffix(".png"))

    if options.seeds == 1:
        suite, rows = "convergence", one_seed_rows(runs)
    else:
        losses = {name: [runs[name, seed].loss for seed in seeds] for name in names}
        suite = "four_bit_seeds" if any("fp4" in name for name in names) else "seeds"
        rows = [summary(name, losses[name], losses["bf16"]) for name in names]
    if options.optimizer:
        size = f"{options.layers} x {options.width}, {options.steps:,} steps"
        size += f" of {options.batch} x {options.context}"
        suite, rows = "optimizer_seeds", [{"run": size} | row for row in rows]
    print_table(suite, rows)
    if options.json:
        setup = results.describe_setup(device_name(torch.device(options.device)), ["torch"])
        results.update(options.json, {suite: {"setup": setup, "rows": rows}})


if __name__ == "__main__":
    main()
