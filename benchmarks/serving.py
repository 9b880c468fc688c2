"""Layers with packed weights, from one token to a prefill, replayed from a CUDA graph."""

import copy
import functools
import importlib.util
import json
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mxtensor as mx
from benchmarks.measure import Row, captured, checked_error, milliseconds

# Each is the weight's format, and the activations' if those are quantized too.
CONTENDERS = {
    "mxfp8": ("mxfp8", None),
    "mxfp4": ("mxfp4", None),
    "nvfp4": ("nvfp4", None),
    "float8_rowwise": ("float8_rowwise", None),
    "float8_blockwise": ("float8_blockwise", None),
    "W8A8": ("mxfp8", "mxfp8"),
    "W4A8": ("mxfp4", "mxfp8"),
}
# Outputs and inputs. The kernels' tiles were chosen on Llama's, Qwen's, Mistral's and OLMo's.
LAYERS = {
    "Llama-3-8B up": (14336, 4096),
    "Llama-3-8B down": (4096, 14336),
    "Llama-3-8B o": (4096, 4096),
    "Qwen2.5-7B up": (18944, 3584),
    "Qwen2.5-7B down": (3584, 18944),
    "Gemma-3-12B up": (15360, 3840),
    "Gemma-3-12B down": (3840, 15360),
    "Phi-4 qkv": (7680, 5120),
    "Phi-4 gate_up": (35840, 5120),
    "Mistral-Small-24B down": (5120, 32768),
    "OLMo-2-1B up": (8192, 2048),
    "gpt-oss-20b q": (4096, 2880),
}
MAIN_LAYER = "Llama-3-8B up"
TOKENS = (1, 8, 16, 32, 64, 256)
_PREFILL = 4096
# Copies of a layer take turns. In MXFP4 they are 250 MB, four times an H200's L2 cache.
_WEIGHTS_IN_ALL_COPIES = 8 * 14336 * 4096
_ERROR_LIMIT = 6e-3

Layer = Callable[[Tensor], Tensor]


@torch.no_grad()
def _call_each(layers: list[Layer], x: Tensor) -> list[Tensor]:
    return [layer(x) for layer in layers]


def contenders(outputs: int, features: int, copies: int, device: torch.device) -> dict[str, list]:
    """Return, for bf16 and each contender, `copies` layers with the same weight."""
    plain = nn.Linear(features, outputs, bias=False, device=device, dtype=torch.bfloat16)
    layers = {"bf16": plain}
    for name, (format, activations) in CONTENDERS.items():
        layers[name] = mx.quantize_weights(copy.deepcopy(plain), format, activations)
    return {name: [copy.deepcopy(layer) for _ in range(copies)] for name, layer in layers.items()}


def works(layers: dict[str, list], x: Tensor) -> dict[str, Callable[[], list[Tensor]]]:
    """Return, for each contender, a call of its layers on `x`.

    Ours are first checked against fp32 on their own dequantized operands, and a peer against bf16.
    """
    for name, (layer, *_) in layers.items():
        if name in CONTENDERS:
            _, activations = CONTENDERS[name]
            rounded = mx.to_mx(x).dequantize() if activations else x
            want = F.linear(rounded.float(), layer.weight.dequantize(torch.float32))
            checked_error(name, _call_each([layer], x), [want], _ERROR_LIMIT)
        else:
            checked_error(name, _call_each([layer], x), _call_each(layers["bf16"][:1], x), 0.2)
    return {name: functools.partial(_call_each, copies, x) for name, copies in layers.items()}


def humming_layer(weight: Tensor) -> Layer:
    """Return vLLM's kernel on the weight in MXFP4, with its own choice of tiles."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    outputs, features = weight.shape
    mxfp4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    layer = HummingLayer(
        shape_n=outputs,
        shape_k=features,
        weight_config=mxfp4,
        input_config=None,
        torch_dtype=weight.dtype,
    ).cuda()
    layer.load_from_unquantized(weight.detach())
    layer.transform()

    @functools.cache
    def tuning(tokens: int) -> str:
        return json.dumps(get_heuristics_config(layer.humming_config, shape_m=tokens))

    return lambda x: layer(x, tuning_config=tuning(len(x)))


def expert_works(
    features: int, outputs: int, sizes: list[int], device: torch.device
) -> dict[str, Callable[[], Tensor]]:
    """Return `torch._grouped_mm` on plain and on packed experts, with `sizes` tokens each."""
    weights = torch.randn(len(sizes), outputs, features, device=device, dtype=torch.bfloat16)
    x = torch.randn(sum(sizes), features, device=device, dtype=torch.bfloat16)
    offsets = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    products = {"bf16": functools.partial(torch._grouped_mm, x, weights.mT, offsets)}
    for format in ("mxfp8", "mxfp4"):
        packed = mx.to_mx(weights, format, swizzle=False)
        products[format] = functools.partial(torch._grouped_mm, x, packed.mT, offsets)
        want = torch._grouped_mm(x, packed.dequantize().mT, offsets)
        checked_error(format, [products[format]()], [want], _ERROR_LIMIT)
    return products


def experts() -> Iterator[Row]:
    """Yield the speed of eight packed experts, for each way to share the tokens among them."""
    for sizes in ([1, 0, 0, 0, 0, 1, 0, 0], [4] * 8, [16] * 8, [64] * 8):
        eager = expert_works(4096, 14336, sizes, torch.device("cuda"))
        times = milliseconds({name: captured(work) for name, work in eager.items()}, repeats=10)
        row: Row = {"tokens per expert": ", ".join(map(str, sizes))}
        row["bf16 us"] = round(times["bf16"] * 1000)
        yield row | {name: round(times["bf16"] / times[name], 2) for name in ("mxfp8", "mxfp4")}


def run() -> Iterator[Row]:
    """Yield each contender's speed, for each layer and token count.

    The main layer also gets a prefill, and Humming if that is installed: it compiles for some
    seconds at each size.
    """
    device = torch.device("cuda")
    for name, (outputs, features) in LAYERS.items():
        copies = max(_WEIGHTS_IN_ALL_COPIES // (outputs * features), 3)
        layers = contenders(outputs, features, copies, device)
        if name == MAIN_LAYER and importlib.util.find_spec("humming"):
            layers["Humming"] = [humming_layer(plain.weight) for plain in layers["bf16"]]
        for tokens in (*TOKENS, _PREFILL) if name == MAIN_LAYER else TOKENS:
            x = torch.randn(tokens, features, device=device, dtype=torch.bfloat16)
            replays = {label: captured(work) for label, work in works(layers, x).items()}
            times = milliseconds(replays, repeats=5)
            plain_time = times.pop("bf16")
            row: Row = {"layer": name, "tokens": tokens}
            row["bf16 us"] = round(plain_time * 1000 / copies, 1)
            yield row | {label: round(plain_time / time, 2) for label, time in times.items()}
