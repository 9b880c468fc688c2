"""Argument parsing, and errors as one line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
from rich.console import Console

from mxtensor.quant_kernels.formats import MX_FORMATS
from mxtensor.training.cli import demo, info, quantize
from mxtensor.training.recipes import RECIPES
from mxtensor.training.serving.state import Packing


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"mxtensor: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a positive whole number, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m mxtensor", description="Train and serve in microscaling formats."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("demo", help="train a small language model in bf16 and in MX")
    train.add_argument(
        "--text", type=Path, metavar="FILE", help="default: the Python standard library's sources"
    )
    train.add_argument("--recipe", choices=RECIPES, default="mxfp8", help="default: mxfp8")
    train.add_argument("--steps", type=_positive, default=100, help="default: 100")
    show = commands.add_parser("info", help="print the device and its usable backends")
    pack = commands.add_parser("quantize", help="pack a transformers language model's weights")
    pack.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    pack.add_argument("out", metavar="OUT", type=Path, help="the folder to save it in")
    pack.add_argument("--format", choices=MX_FORMATS, default="mxfp8", help="default: mxfp8")
    pack.add_argument("--activations", choices=["mxfp8"], help="default: high precision")
    pack.add_argument("--skip", action="append", default=[], metavar="GLOB", help="layers to leave")
    pack.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="for perplexity; default: Python's language reference",
    )
    pack.add_argument("--tokens", type=_positive, default=4096, help="of the text; default: 4096")
    for command in (train, show, pack):
        command.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if present")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; use --device cpu")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    # File names are shown as they are.
    console = Console(markup=False, emoji=False, highlight=False)
    try:
        if options.command == "info":
            info.run(console, device)
        elif options.command == "quantize":
            packing = Packing(format=options.format, activations=options.activations)
            choices = packing, options.skip, options.text, options.tokens
            quantize.run(console, device, options.model, options.out, *choices)
        else:
            demo.run(console, device, options.text, options.recipe, options.steps)
    except (ValueError, OSError) as error:
        sys.exit(f"mxtensor: {error}")
    except torch.OutOfMemoryError:
        sys.exit("mxtensor: the GPU ran out of memory; free some, or use --device cpu")
    except KeyboardInterrupt:
        sys.exit(130)
