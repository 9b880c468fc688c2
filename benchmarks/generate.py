"""transformers' `generate` on whole models with random weights, eager and from CUDA graphs.

The baselines are the stock bf16 model: its eager `generate`, and its step on a `StaticCache`,
replayed from a graph. A call of `generate` is timed whole, with its prompt and its capture.
"""

import copy
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import mxtensor as mx
from benchmarks.measure import Row, Work, captured, checked_error, milliseconds, timed
from benchmarks.model_cells import LLAMA_8B, QWEN3_4B
from mxtensor.hf import MXCache, capture_decoding
from mxtensor.huggingface.capture.graphs import Graphs
from mxtensor.huggingface.capture.steps import Steps
from mxtensor.quant_kernels.formats.table import MX_FORMATS

PROMPT_TOKENS, NEW_TOKENS = 128, 256
EAGER_TOKENS = 48
"""Eager rows generate fewer tokens, since each takes up to ten times as long."""
_EAGER_ROUNDS = 3

GEMMA3_1B = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "vocab_size": 262144,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": LLAMA_8B,
    "Qwen3-4B": QWEN3_4B,
    "Gemma-3-1B": GEMMA3_1B,
}
# For each model, the formats and batch sizes that it is captured in.
CASES = {
    "Llama-3-8B": {"mxfp4": (1, 32), "nvfp4": (1, 32), "mxfp8": (1,)},
    "Qwen3-4B": {"mxfp4": (1,)},
    "Gemma-3-1B": {"mxfp4": (1,)},
}
EAGER_CASE = "Llama-3-8B", "mxfp4"
_ERROR_LIMIT = 0.1
"""Between a fused step's logits and the layers' own. 32 random layers amplify rounding to 0.05."""


def stock_model(config: Any, device: torch.device) -> Any:
    """Return a bf16 model with random weights."""
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def packed_copy(model: nn.Module, format: str) -> Any:
    """Return the model with its blocks packed. The head stays in bf16, as by default."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    # The scales' mode changes no kernel, and the default's search takes longer than the rest.
    scale_mode = MX_FORMATS[format].scale_modes[0]
    return mx.quantize_weights(copy.deepcopy(model, shared), format, scale_mode=scale_mode)


def prompts(model: Any, batch: int, tokens: int) -> Tensor:
    """Return random prompts of one length."""
    return torch.randint(3, model.config.vocab_size, (batch, tokens), device=model.device)


def generate(model: Any, ids: Tensor, new_tokens: int, **options: Any) -> Tensor:
    """Decode exactly this many tokens greedily."""
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    output: Tensor = model.generate(ids, max_new_tokens=new_tokens, eos_token_id=None, **options)
    if output.shape[1] != ids.shape[1] + new_tokens:
        raise RuntimeError(f"generate gave {output.shape[1] - ids.shape[1]} of {new_tokens} tokens")
    return output


def tokens_a_second(work: Work, tokens: int, device: torch.device, repeats: int = 2) -> float:
    """Return the median rate of calls that each generate this many tokens."""
    return 1000 * tokens / statistics.median(timed(work, device).wall for _ in range(repeats))


def _step_inputs(ids: Tensor, cache: Any) -> dict[str, Any]:
    position = torch.full_like(ids[:, :1], ids.shape[1])
    return {"input_ids": ids[:, -1:], "position_ids": position, _cache_name(): cache}


def _cache_name() -> str:
    """The keyword of a model's cache, which transformers has renamed."""
    fields = transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
    return "cache" if "cache" in fields else "past_key_values"


@torch.no_grad()
def stock_step(model: Any, ids: Tensor, room: int) -> Work:
    """Return a replay of the stock model's step after a prompt. Each takes one of `room` slots."""
    cache = transformers.StaticCache(model.config, max_cache_len=ids.shape[1] + room)
    model(ids, logits_to_keep=1, **{_cache_name(): cache})
    inputs = _step_inputs(ids, cache)
    # The inputs are returned too, since they must live as long as the graph.
    return captured(lambda: (model(**inputs), inputs))


@torch.no_grad()
def our_step(model: Any, ids: Tensor, room: int) -> Work:
    """Return the same of the graph that `generate` replays after `capture_decoding`.

    Its logits are first checked against those of the packed layers, called one by one.
    """
    cache = model(ids, logits_to_keep=1)[_cache_name()]
    with torch.enable_grad():  # Which keeps a step from being fused.
        reference = copy.deepcopy(cache)
        want = [model(**_step_inputs(ids, reference)).logits.detach() for _ in range(2)]
    steps = Steps(model, Graphs(model.device), room)
    got = [steps(**_step_inputs(ids, cache)).logits for _ in range(2)]
    if steps.obstacle is not None:
        raise RuntimeError(f"the step was not captured: {steps.obstacle}")
    checked_error("the captured step", got, want, _ERROR_LIMIT)
    return lambda: steps.graphs.replay()


def eager_rows(name: str, stock: Any, packed: Any, new_tokens: int) -> Iterator[Row]:
    """Yield the speed of plain `generate` at batch 1: packed, and in bf16 with an `MXCache`."""
    ids = prompts(stock, 1, PROMPT_TOKENS)
    works = {
        "bf16": lambda: generate(stock, ids, new_tokens),
        "mxfp4": lambda: generate(packed, ids, new_tokens),
        "bf16 with MXCache": lambda: generate(
            stock, ids, new_tokens, **{_cache_name(): MXCache(config=stock.config)}
        ),
    }
    for work in works.values():
        work()
    # In turns, since these rows measure the host, whose speed drifts.
    rounds = [
        {key: tokens_a_second(work, new_tokens, stock.device, 1) for key, work in works.items()}
        for _ in range(_EAGER_ROUNDS)
    ]
    rates = {key: statistics.median(each[key] for each in rounds) for key in works}
    for label, rate in rates.items():
        row: Row = {"model": name, "weights": label, "generate": "eager", "batch": 1}
        row |= {"new tokens": new_tokens, "tokens a second": round(rate, 1)}
        yield row | {"speed": round(rate / rates["bf16"], 2)}


def captured_row(name: str, stock: Any, packed: Any, format: str, batch: int) -> Row:
    """Return the rate of a captured `generate`, and its step's speed against the stock graph."""
    # The steps are timed from the middle of the call on, in a cache of its final size.
    ids = prompts(stock, batch, PROMPT_TOKENS + NEW_TOKENS // 2)
    room = NEW_TOKENS // 2
    steps = {"bf16": stock_step(stock, ids, room), format: our_step(packed, ids, room)}
    times = milliseconds(steps, repeats=8)
    work = functools.partial(generate, packed, prompts(stock, batch, PROMPT_TOKENS))
    work(4)
    rate = tokens_a_second(lambda: work(NEW_TOKENS), batch * NEW_TOKENS, stock.device)
    row: Row = {"model": name, "weights": format, "generate": "captured", "batch": batch}
    row |= {"new tokens": NEW_TOKENS, "tokens a second": round(rate, 1)}
    row |= {"step ms": round(times[format], 2), "bf16 step ms": round(times["bf16"], 2)}
    return row | {"speed": round(times["bf16"] / times[format], 2)}


def run() -> Iterator[Row]:
    """Yield the eager rows, whose speed is against eager bf16, and then the captured ones."""
    for name, formats in CASES.items():
        config = transformers.AutoConfig.for_model(**CONFIGS[name])
        stock = stock_model(config, torch.device("cuda"))
        for format, batches in formats.items():
            packed = packed_copy(stock, format)
            if (name, format) == EAGER_CASE:
                yield from eager_rows(name, stock, packed, EAGER_TOKENS)
            capture_decoding(packed)
            for batch in batches:
                yield captured_row(name, stock, packed, format, batch)
