"""Perplexity and divergence of pretrained models, for each weight format and scale mode."""

import argparse
import copy
import json

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxtensor as mx
from mxtensor.quant_kernels.formats import MX_FORMATS
from mxtensor.training.serving import perplexity

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]


def settings() -> list[tuple[str, str, str | None]]:
    modes = [
        (name, mode, None)
        for name, row in MX_FORMATS.items()
        for mode in ("search", *row.scale_modes)
    ]
    return [*modes, ("mxfp8", "search", "mxfp8"), ("mxfp4", "search", "mxfp8")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    for name in options.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        tokenizer = AutoTokenizer.from_pretrained(name)
        windows = perplexity.windows(model, tokenizer, perplexity.default_text(), options.tokens)
        exact = list(perplexity.predictions(model, windows))
        print(json.dumps([name, "fp32", perplexity.perplexity(iter(exact), windows)]))
        for format, mode, activations in settings():
            packed = mx.quantize_weights(copy.deepcopy(model), format, activations, scale_mode=mode)
            found = list(perplexity.predictions(packed, windows))
            divergences = [
                F.kl_div(ours, theirs, log_target=True, reduction="none").sum(1)
                for ours, theirs in zip(found, exact, strict=True)
            ]
            figures = (
                perplexity.perplexity(iter(found), windows),
                torch.cat(divergences).mean().item(),
            )
            print(json.dumps([name, format, mode, activations, *figures]), flush=True)


if __name__ == "__main__":
    main()
