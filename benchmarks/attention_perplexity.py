"""Perplexity and divergence of pretrained models with each KV cache format. Needs no GPU."""

import argparse
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxtensor as mx
from benchmarks.measure import Row, print_table
from mxtensor.quant_kernels.attention_operators import FORMATS
from mxtensor.training.serving import perplexity

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]


@torch.no_grad()
def predictions(model: Any, windows: list[Tensor], format: str, step: int) -> Iterator[Tensor]:
    """Every token sees only quantized keys and values, its own included."""
    parameters = inspect.signature(model.forward).parameters
    keyword = "cache" if "cache" in parameters else "past_key_values"
    for window in windows:
        options = {keyword: mx.hf.MXCache(format), "use_cache": True}
        logits = [model(ids[None], **options).logits[0] for ids in window.split(step)]
        yield torch.cat(logits)[:-1].float().log_softmax(1)


def rows(model: Any, windows: list[Tensor], step: int) -> Iterator[Row]:
    exact = list(perplexity.predictions(model, windows))
    for format in ("fp32", *FORMATS):
        found = exact if format == "fp32" else list(predictions(model, windows, format, step))
        divergences = [
            F.kl_div(ours, theirs, log_target=True, reduction="none").sum(1)
            for ours, theirs in zip(found, exact, strict=True)
        ]
        yield {
            "cache": format,
            "perplexity": round(perplexity.perplexity(iter(found), windows), 2),
            "KL divergence": round(torch.cat(divergences).mean().item(), 4),
        }


def main() -> None:
    prog = "python -m benchmarks.attention_perplexity"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--step", type=int, default=1024, help="tokens a call; 1 is decoding")
    options = parser.parse_args()
    for name in options.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        tokenizer = AutoTokenizer.from_pretrained(name)
        windows = perplexity.windows(model, tokenizer, perplexity.default_text(), options.tokens)
        print_table(name, list(rows(model, windows, options.step)))


if __name__ == "__main__":
    main()
