"""A fused step's attention: by the decode kernel where that is what the model would compute."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor import private_api
from mxtensor.huggingface.blocks.decoding.sealed import filled
from mxtensor.huggingface.blocks.decoding.structure import Heads
from mxtensor.huggingface.stock_code import is_stock
from mxtensor.quant_kernels.attention import operators
from mxtensor.quant_kernels.decoding.reference import Slots
from mxtensor.quant_kernels.runtime import implementation
from mxtensor.quant_kernels.runtime.plans.cache import planned
from mxtensor.serving.attention import cached_tokens
from mxtensor.serving.attention.routes import MOST_QUERIES_PER_KV_HEAD

Arguments = Mapping[int | str, Any]

_OUR_FILE = ("mxtensor.huggingface.attention",)
_SDPA_FILE = ("transformers.integrations.sdpa_attention",)
# The mask has the window, and one query sees the same keys whether it is causal or not.
_HARMLESS_OPTIONS = {"scaling", "sliding_window", "is_causal", "position_ids", "use_cache"}


class _Settings(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


class FixedCache:
    """The base of a cache whose slots a fused step writes itself, in place of calling `update`.

    Attributes:
        biases: For one step: each mask's `id`, with the mask and its bias, which layers share.
    """

    biases: dict[int, tuple[Tensor, Tensor]]

    def slots(self, layer_idx: int) -> Slots:
        """Where a layer's next key and value go."""
        raise NotImplementedError

    def window(self, layer_idx: int) -> int | None:
        """How many of its latest tokens a layer attends to at the most."""
        raise NotImplementedError


def fixed_slots(heads: Heads, arguments: Arguments) -> Slots | None:
    """The layer's slots, if the block was given a `FixedCache`."""
    cache = arguments[heads.call.cache]
    return cache.slots(_layer_index(heads)) if isinstance(cache, FixedCache) else None


def attend(heads: Heads, arguments: Arguments, query: Tensor, slots: Slots) -> Tensor:
    """Attention's output, whose numbers are in the order `[batch, heads, head size]`.

    Args:
        heads: How the block attends.
        arguments: Those of the block's call.
        query: `[batch, heads, 1, head size]`.
        slots: The `fixed_slots`, or else the new key and value, which the cache has yet to get.
    """
    call = heads.call
    cache = arguments[call.cache]
    keys, values, lengths = slots
    if lengths is None:
        others, keywords = filled((call.update_args, call.update_kwargs), arguments)
        keys, values = cache.update(keys, values, *others, **keywords)
    function = call.find_function()
    mask, options = filled((call.mask, call.options), arguments)
    out = None
    if _is_plain_attention(function, options):
        scale, softcap = options.get("scaling"), options.get("softcap")
        if type(keys) is cached_tokens.CachedTokens:
            out = cached_tokens.attend(
                query, keys, values, mask, scale=scale, enable_gqa=True, softcap=softcap
            )
        elif _kernel_takes(query, keys, values, mask):
            window, biases = None, {}
            if lengths is not None:
                window, biases = cache.window(_layer_index(heads)), cache.biases
            # A cache that grows needs a new plan at each step, but all layers share it.
            settings = _Settings(heads.size**-0.5 if scale is None else scale, window, softcap)
            tensors = [query, keys, values, lengths, _bias_of(mask, biases)]
            out = planned(settings, _run_kernel, settings, tensors, has_templates=True)
    if out is None:
        out, _ = function(heads.module, query, keys, values, mask, **options)
    return out


def _run_kernel(settings: _Settings, tensors: list[Any]) -> Tensor:
    query, keys, values, lengths, bias = tensors
    scale, window, softcap = settings
    operands = query, [keys, values], None, None, lengths, bias, keys.shape[2], scale
    out, _ = operators.attend(*operands, window=window, softcap=softcap)
    return out


def _layer_index(heads: Heads) -> Any:
    call = heads.call
    return call.update_args[0] if call.update_args else call.update_kwargs["layer_idx"]


def _bias_of(mask: Tensor | None, known: dict[int, tuple[Tensor, Tensor]]) -> Tensor | None:
    """0 where a boolean mask is true, and -inf elsewhere."""
    if mask is None:
        return None
    if id(mask) not in known:
        known[id(mask)] = mask, mask.float().log_()
    return known[id(mask)][1]


def _is_plain_attention(function: Callable[..., Any], options: dict[str, Any]) -> bool:
    """Whether this call would be SDPA with only a mask and a scale, or ours with a soft cap too."""
    is_ours = is_stock(function, _OUR_FILE)
    for name, value in options.items():
        is_off = value is None or (type(value) in (bool, float, int) and not value)
        if not (is_off or name in _HARMLESS_OPTIONS or (is_ours and name == "softcap")):
            return False
    is_patched = F.scaled_dot_product_attention is not private_api.STOCK_SDPA
    return (is_ours or is_stock(function, _SDPA_FILE)) and not is_patched


def _kernel_takes(query: Tensor, keys: Any, values: Any, mask: Any) -> bool:
    if implementation.triton_refusal(query.device) or not type(keys) is type(values) is Tensor:
        return False
    batch, heads, _, size = query.shape
    _, kv_heads, tokens, _ = keys.shape
    if not keys.shape == values.shape == (batch, kv_heads, tokens, size):
        return False
    if not keys.dtype == values.dtype == query.dtype or query.itemsize != 2:
        return False
    if size > operators.LARGEST_HEAD or size % 8 or heads > kv_heads * MOST_QUERIES_PER_KV_HEAD:
        return False
    if mask is None:
        return True
    is_boolean = type(mask) is Tensor and mask.dtype == torch.bool and mask.device == query.device
    return is_boolean and mask.shape[1:] == (1, 1, tokens) and len(mask) in (1, batch)
