"""`quantize`: pack a transformers language model, and show what that costs and saves."""

import functools
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import nn

from mxtensor.tensor import QuantizedTensor
from mxtensor.training import layers
from mxtensor.training.serving import perplexity
from mxtensor.training.serving.checkpoint import save
from mxtensor.training.serving.packing import pack_layers
from mxtensor.training.serving.state import Packing

_CHARACTERS_PER_TOKEN = 32
"""More than any text needs, so that a large file is not read whole."""


def run(
    console: Console,
    device: torch.device,
    source: str,
    out: Path,
    packing: Packing,
    skip: list[str],
    text_file: Path | None,
    tokens: int,
) -> None:
    if out.resolve() == Path(source).resolve():
        raise ValueError("OUT is MODEL's own folder, whose weights would be lost; choose another")
    if out.exists() and not out.is_dir():
        raise ValueError(f"{str(out)!r} is not a folder")
    text = _text(text_file, tokens * _CHARACTERS_PER_TOKEN)
    model, tokenizer = _pretrained(source)
    windows = perplexity.windows(model.to(device), tokenizer, text, tokens)

    def measure(label: str) -> list[str]:
        with console.status(f"measuring perplexity {label}"):
            value = perplexity.perplexity(perplexity.predictions(model, windows), windows)
        return [label, f"{resident_bytes(model) / 2**20:,.1f}", f"{value:.3f}"]

    before = measure("before")
    progress = functools.partial(track, description=f"packing as {packing.format}", console=console)
    pack_layers(model, packing, None, skip, progress)
    table = Table(
        "", "MiB", f"perplexity on {sum(map(len, windows)):,} tokens", box=box.SIMPLE_HEAD
    )
    table.add_row(*before)
    table.add_row(*measure("after"))
    save(model, out)
    tokenizer.save_pretrained(out)
    console.print(table)
    console.print(f"{sum(map(layers.is_packed, model.modules()))} packed layers saved in {out}")


def resident_bytes(model: nn.Module) -> int:
    return sum(
        part.nbytes
        for weight in model.parameters()
        for part in (weight._packed.tensors() if isinstance(weight, QuantizedTensor) else [weight])
    )


def _text(path: Path | None, characters: int) -> str:
    if path is None:
        return perplexity.default_text()[:characters]
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except UnicodeDecodeError:
        raise ValueError(f"{str(path)!r} is not UTF-8 text; save it as UTF-8") from None


def _pretrained(source: str) -> tuple[Any, Any]:
    try:
        from safetensors import SafetensorError
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        raise ValueError(
            "quantize needs transformers: pip install 'mxtensor[transformers]'"
        ) from None
    options = {"trust_remote_code": False}
    if getattr(AutoConfig.from_pretrained(source, **options), "quantization_config", None):
        raise ValueError(f"{source!r} is already quantized; start from its high-precision weights")
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, use_safetensors=True, output_loading_info=True, **options
        )
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"can't load {source!r}: {error}") from None
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"{source!r} lacks the tensor {min(report['missing_keys'])!r}")
    return model, AutoTokenizer.from_pretrained(source, **options)
