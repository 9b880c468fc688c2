"""Argument parsing, and errors as one line."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
from rich.console import Console

from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS
from mxtensor.serving.checkpoint.engines import ENGINES
from mxtensor.serving.state import Packing
from mxtensor.tools.cli import audit, demo, generate, info, quantize, selftest
from mxtensor.training.recipes import ACTIVATIONS, RECIPES


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"mxtensor: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a positive whole number, got {text!r}")
    return int(text)


def _module(text: str) -> str:
    if text.endswith(".py") or not all(map(str.isidentifier, text.split("."))):
        raise argparse.ArgumentTypeError(f"needs a module's name, as in an import, got {text!r}")
    return text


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

    commands.add_parser("info", help="print the device and its usable backends")
    check = commands.add_parser("selftest", help="check each usable backend against the reference")
    check.add_argument(
        "--import",
        dest="modules",
        type=_module,
        action="append",
        default=[],
        metavar="MODULE",
        help="one that registers a backend",
    )

    examine = commands.add_parser("audit", help="show what recipes do to a language model's GEMMs")
    pack = commands.add_parser("quantize", help="pack a language model's weights")
    for command, tokens in (examine, 1024), (pack, 4096):
        command.add_argument(
            "model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub"
        )
        command.add_argument(
            "--text", type=Path, metavar="FILE", help="default: Python's language reference"
        )
        command.add_argument("--tokens", type=_positive, default=tokens, help=f"default: {tokens}")
    examine.add_argument(
        "--recipe", choices=RECIPES, action="append", help="may be repeated; default: mxfp8"
    )
    examine.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf to draw")
    examine.add_argument("--json", type=Path, metavar="FILE", help="a file for the figures")
    pack.add_argument("out", metavar="OUT", type=Path, help="the folder to save it in")
    pack.add_argument("--format", choices=PACKED_FORMATS, default="mxfp8", help="default: mxfp8")
    pack.add_argument("--activations", choices=ACTIVATIONS, help="default: high precision")
    pack.add_argument("--skip", action="append", default=[], metavar="GLOB", help="layers to leave")
    pack.add_argument(
        "--calibrate",
        nargs="?",
        type=Path,
        const=True,
        default=False,
        metavar="FILE",
        help="round so as to keep the predictions on this text; default: the model's own",
    )
    pack.add_argument("--bits", type=float, help="a mean to stay under, with some layers in mxfp8")
    pack.add_argument("--engine", choices=ENGINES, help="refuse what this engine can't serve")

    write = commands.add_parser("generate", help="stream text from a packed language model")
    write.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    write.add_argument(
        "prompt",
        metavar="PROMPT",
        nargs="?",
        default=generate.DEFAULT_PROMPT,
        help=f"default: {generate.DEFAULT_PROMPT!r}",
    )
    write.add_argument("--format", choices=PACKED_FORMATS, help="if not packed yet; default: mxfp8")
    write.add_argument("--tokens", type=_positive, default=256, help="at most; default: 256")

    for command in commands.choices.values():
        command.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if present")
    return parser


def _run(options: argparse.Namespace, console: Console, device: torch.device) -> None:
    match options.command:
        case "demo":
            demo.run(console, device, options.text, options.recipe, options.steps)
        case "info":
            info.run(console, device)
        case "selftest":
            for module in options.modules:
                importlib.import_module(module)
            if not selftest.run(console, device):
                sys.exit(1)
        case "audit":
            audit.run(
                console,
                device,
                source=options.model,
                recipes=options.recipe or ["mxfp8"],
                text_file=options.text,
                tokens=options.tokens,
                plot=options.plot,
                json=options.json,
            )
        case "generate":
            generate.run(
                console,
                device,
                source=options.model,
                prompt=options.prompt,
                format=options.format,
                tokens=options.tokens,
            )
        case "quantize":
            quantize.run(
                console,
                device,
                source=options.model,
                out=options.out,
                packing=Packing(format=options.format, activations=options.activations),
                skip=options.skip,
                calibrate=options.calibrate,
                bits=options.bits,
                engine=options.engine,
                text_file=options.text,
                tokens=options.tokens,
            )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `python -m mxtensor` with these arguments, by default the process's own."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; use --device cpu")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        # File names are shown as they are.
        _run(options, Console(markup=False, emoji=False, highlight=False), device)
    except BrokenPipeError:
        # The reader has had enough, as `head` has. Python's last flush must not fail as well.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        sys.exit(141)
    except (ValueError, OSError) as error:
        sys.exit(f"mxtensor: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"mxtensor: this needs {error.name!r}, which is not installed")
    except torch.OutOfMemoryError:
        sys.exit("mxtensor: the GPU ran out of memory; free some, or use --device cpu")
    except KeyboardInterrupt:
        sys.exit(130)
