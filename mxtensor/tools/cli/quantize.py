"""`quantize`: pack a transformers language model, and show what that costs and saves."""

import itertools
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn

from mxtensor.serving.calibration.budget import WIDE_FORMAT
from mxtensor.serving.calibration.samples import GENERATED, Calibration, enough_tokens
from mxtensor.serving.checkpoint import export
from mxtensor.serving.checkpoint.save_load import save
from mxtensor.serving.packing import pack_calibrated, pack_layers, stored_bytes
from mxtensor.serving.selection import choose_batches
from mxtensor.serving.state import Batch, Packing
from mxtensor.tools import perplexity
from mxtensor.tools.cli import calibration_text, language_model, placement
from mxtensor.training import layers
from mxtensor.training.convert import LEFT_BECAUSE

# The original predictions must be kept for the divergence, and take half a GiB for each window.
_COMPARED_WINDOWS = 4


def run(
    console: Console,
    device: torch.device,
    *,
    source: str,
    out: Path,
    packing: Packing,
    skip: list[str],
    text_file: Path | None,
    tokens: int,
    calibrate: Path | bool,
    bits: float | None,
    engine: str | None,
) -> None:
    """Pack the model at `source` into `out`, and print its size and perplexity before and after.

    `calibrate` is a text file, or True for text that the model samples itself.
    """
    if bits is not None and not calibrate:
        raise ValueError("--bits needs --calibrate, which finds where to spend them")
    if calibrate and packing.scheme.format.is_float8:
        raise ValueError(f"--calibrate takes only MX formats, not {packing.format}")
    if isinstance(calibrate, Path) and not calibrate.exists():
        raise ValueError(f"there is no file {str(calibrate)!r} to calibrate on")
    if out.resolve() == Path(source).resolve():
        raise ValueError("OUT is MODEL's own folder, whose weights would be lost; choose another")
    if out.exists() and not out.is_dir():
        raise ValueError(f"{str(out)!r} is not a folder")
    model, tokenizer, windows = language_model.load(source, torch.device("cpu"), text_file, tokens)

    batches = choose_batches(model, {"*": packing}, None, skip)
    if engine is not None:
        _check_export(model, batches, engine, calibrates=bool(calibrate), mixes=bits is not None)
    # Sampling runs the whole model for each token, which is too slow a block at a time.
    is_whole = calibrate is True or placement.fits(model, device)
    if is_whole:
        model.to(device)
    else:
        console.print(f"the model is large for {device}, so it goes there a block at a time")
    windows = [window.to(device) for window in windows]
    calibration: Calibration | None = GENERATED if calibrate else None
    if isinstance(calibrate, Path):
        wanted = enough_tokens(module for modules, _ in batches for module in modules)
        calibration = calibration_text.batches(calibrate, model, tokenizer, wanted, windows)
        count = sum(batch.numel() for batch in calibration)
        console.print(f"calibrating on {count:,} tokens of {calibrate}")
    compared = windows[:_COMPARED_WINDOWS]
    exact: list[Tensor] = []

    def measure(label: str) -> list[str]:
        placed = nullcontext() if is_whole else placement.block_by_block(model, device)
        with placed, console.status(f"measuring perplexity {label}"):
            found = [prediction.cpu() for prediction in perplexity.predictions(model, compared)]
            later = perplexity.predictions(model, windows[len(compared) :])
            again = (prediction.to(device) for prediction in found)
            value = perplexity.perplexity(itertools.chain(again, later), windows)
        divergence = f"{perplexity.divergence(found, exact):.4f}" if exact else ""
        exact[:] = found
        return [
            label,
            f"{stored_bytes(model.parameters()) / 2**20:,.1f}",
            f"{value:.3f}",
            divergence,
        ]

    before = measure("before")
    if calibration is None:
        shown = track(batches, f"packing as {packing.format}", console=console)
        pack_layers(model, shown if is_whole else placement.batch_by_batch(shown, device))
    else:
        pack_calibrated(model, batches, calibration, bits, None if is_whole else device)
    heading = f"perplexity on {sum(map(len, windows)):,} tokens"
    table = Table("", "MiB", heading, "divergence", box=box.SIMPLE_HEAD)
    table.add_row(*before)
    table.add_row(*measure("after"))
    save(model, out, engine=engine)
    tokenizer.save_pretrained(out)
    console.print(table)
    console.print(f"{sum(map(layers.is_packed, model.modules()))} packed layers saved in {out}")
    left = Counter(vars(module).get(LEFT_BECAUSE) for module in model.modules())
    for reason in filter(None, left):
        console.print(f"{left[reason]} left in high precision: {reason}")


def _check_export(
    model: nn.Module, batches: list[Batch], engine: str, *, calibrates: bool, mixes: bool
) -> None:
    """Refuse now what `save` would refuse after the slow work. `mixes` is for a budget of bits."""
    packings = {module: packing for modules, packing in batches for module in modules}
    reader = export.engine_named(engine)
    export.check_plan(model, packings, reader)
    if not calibrates and any(packing.activations == "nvfp4" for packing in packings.values()):
        raise ValueError(f"{reader.title} needs fixed scales for NVFP4 inputs; add --calibrate")
    if not mixes:
        return
    # The budget may widen any of the batches. One, and then all, stand for the other cases.
    for chosen in batches[:1], batches:
        widened = {
            module: packing.with_format(WIDE_FORMAT)
            for modules, packing in chosen
            for module in modules
        }
        try:
            export.check_plan(model, packings | widened, reader)
        except ValueError as error:
            raise ValueError(f"{error}; or drop --bits, which adds {WIDE_FORMAT}") from None
