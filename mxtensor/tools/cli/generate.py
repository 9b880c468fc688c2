"""`generate`: stream text from a packed transformers language model, and show its speed."""

import re
import time
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from mxtensor.serving.checkpoint import manifest
from mxtensor.serving.packing import stored_bytes
from mxtensor.serving.state import packed_format
from mxtensor.tools.cli import language_model

DEFAULT_PROMPT = "Explain how a rainbow forms."
# Enough steps to compile the kernels and to capture a graph, which the speed should not count.
_WARM_UP_TOKENS = 4
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def run(
    console: Console,
    device: torch.device,
    *,
    source: str,
    prompt: str,
    format: str | None,
    tokens: int,
) -> None:
    """Print up to `tokens` tokens that the model at `source` adds to a prompt, as they come.

    A checkpoint in high precision is packed in `format` as it loads.
    """
    from mxtensor.huggingface import quantizer
    from mxtensor.huggingface.capture.marking import capture_decoding

    quantizer.register()
    place, config = language_model.read_config(source)
    options = _loading_options(source, config, format)
    tokenizer = language_model.read_tokenizer(source, place)
    ids = _encoded(tokenizer, prompt)
    tokens = _fitting(tokens, ids.shape[1], config, source)
    if device.type != "cpu":
        options["device_map"] = device
    model = language_model.read_model(source, place, **options)
    capture_decoding(model)

    ids = ids.to(device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": tokens}
    # A streamer follows one sequence, whatever the checkpoint's own settings ask for.
    inputs |= {"num_beams": 1, "num_return_sequences": 1, "max_length": None}
    streamer = _timed_streamer(tokenizer, console)
    with language_model.one_line(f"can't generate with {source!r}"):
        if device.type == "cuda":
            with console.status("warming up"):
                model.generate(
                    **inputs, stopping_criteria=[_stop_at(ids.shape[1] + _WARM_UP_TOKENS)]
                )
            torch.cuda.reset_peak_memory_stats(device)
        model.generate(**inputs, streamer=streamer)
    console.print(f"\n{_speed(streamer.times)}; {_memory(model, device)}", soft_wrap=True)


def _loading_options(source: str, config: Any, format: str | None) -> dict[str, Any]:
    """What `from_pretrained` needs to give a packed model."""
    from mxtensor.huggingface.quantizer import MXConfig

    stored = getattr(config, "quantization_config", None)
    if not stored:
        return {"quantization_config": MXConfig(format or "mxfp8")}
    if manifest.KEY not in stored:
        raise ValueError(
            f"{source!r} was quantized by another library; if it is in an MX format, read it with "
            "mxtensor.load and write it with mxtensor.save"
        )
    if format not in (None, packed_as := MXConfig.from_dict(stored).format):
        raise ValueError(f"{source!r} is already packed as {packed_as}; leave out --format")
    return {}


def _encoded(tokenizer: Any, prompt: str) -> Tensor:
    """The prompt's `[1, tokens]` ids: as a user's message, if the model has a chat template."""
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not UTF-8 text; convert it to UTF-8") from None
    with language_model.one_line("can't encode the prompt"):
        is_chat = bool(tokenizer.chat_template)
        if is_chat:
            message = {"role": "user", "content": prompt}
            prompt = tokenizer.apply_chat_template(
                [message], add_generation_prompt=True, tokenize=False
            )
        # A template brings its own special tokens. Not verbose, since the length is checked next.
        ids = tokenizer(prompt, add_special_tokens=not is_chat, verbose=False)["input_ids"]
    if not ids:
        raise ValueError("the prompt has no tokens; give some text")
    return torch.tensor([ids])


def _fitting(tokens: int, prompt_tokens: int, config: Any, source: str) -> int:
    """How many of `tokens` fit the model's context after the prompt. Raises if none does."""
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if not isinstance(context, int) or context < 1:
        return tokens
    if prompt_tokens >= context:
        raise ValueError(
            f"the prompt has {prompt_tokens:,} tokens, but {source!r} reads at most {context:,}, "
            "its answer included; shorten the prompt"
        )
    return min(tokens, context - prompt_tokens)


def _stop_at(length: int) -> Any:
    """A stopping criterion that `generate` does not size its cache by, unlike `max_new_tokens`."""
    return lambda ids, *_, **__: ids.new_full((1,), ids.shape[1] >= length, dtype=torch.bool)


def _timed_streamer(tokenizer: Any, console: Console) -> Any:
    """A streamer that prints the new text. Its `times` are when the prompt and each token came."""
    from transformers import TextStreamer

    class TimedStreamer(TextStreamer):
        def __init__(self) -> None:
            super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.times: list[float] = []

        def put(self, value: Tensor) -> None:
            self.times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            console.file.write(_printable(text, console.encoding) + "\n" * stream_end)
            console.file.flush()

    return TimedStreamer()


def _printable(text: str, encoding: str) -> str:
    """The text with escapes for what a terminal would obey, or the encoding lacks."""
    text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _speed(times: list[float]) -> str:
    start, first, *later = times
    wait = f"the first after {first - start:.2f} s"
    if not later:
        return f"1 token, {wait}"
    rate = len(later) / (later[-1] - first)
    return f"{1 + len(later):,} tokens, {wait}, then {rate:,.1f} tokens a second"


def _memory(model: torch.nn.Module, device: torch.device) -> str:
    formats = sorted(set(filter(None, map(packed_format, model.parameters()))))
    weights = f"{stored_bytes(model.parameters()) / 2**20:,.1f} MiB of weights"
    weights += f" ({', '.join(formats) or 'none packed'})"
    if device.type != "cuda":
        return weights
    peak = torch.cuda.max_memory_allocated(device)
    return f"{weights}, {peak / 2**20:,.0f} MiB on the GPU at the peak"
