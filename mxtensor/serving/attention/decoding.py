"""A decoding step's attention on a cache, as one plan.

A step is bound by the host's time. So this route has no work that grows with the cache or depends
on its lengths: it hands whole pools to the kernel, which reads the lengths on the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.attention import operators
from mxtensor.quant_kernels.formats.scheme import Scheme
from mxtensor.quant_kernels.runtime.plans.cache import planned
from mxtensor.serving.attention import checks
from mxtensor.serving.attention.routes import MOST_QUERIES_PER_KV_HEAD, autocast_dtype
from mxtensor.serving.attention.storage import KEYS, VALUES, CacheStorage

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# An eager call bounds the lengths by a multiple of this, so that many steps share a plan.
_STEPS_IN_A_PLAN = 512


class _Settings(NamedTuple):
    scheme: Scheme
    head_dim: int
    tokens: int
    scale: float | None
    is_causal: bool
    window: int | None
    softcap: float | None


def takes(query: Tensor, cache: CacheStorage, *others: Tensor | None) -> bool:
    """Whether `attend` can take these queries, and is the fastest route for them.

    `others` are the mask and the sinks.
    """
    if type(query) is not Tensor or query.ndim != 4 or query.dtype not in _DTYPES:
        return False
    if torch.is_grad_enabled():
        for tensor in query, *others:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return False
    _, heads, queries, size = query.shape
    is_few = queries == 1 or heads * queries <= MOST_QUERIES_PER_KV_HEAD * cache.heads
    return is_few and queries > 0 and size <= operators.LARGEST_HEAD


def attend(
    query: Tensor,
    cache: CacheStorage,
    mask: Tensor | None = None,
    scale: float | None = None,
    *,
    is_causal: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention over a cache's tokens. `operators.attend` describes the options.

    The last dimension of `mask` spans the cache's visible tokens.
    """
    tokens = cache.pages.max_tokens
    if not cache.in_graph():
        longest = max(cache.look())
        tokens = min(longest - longest % _STEPS_IN_A_PLAN + _STEPS_IN_A_PLAN, tokens)
        if mask is not None:
            mask = _as_bias(mask, longest, tokens)
    settings = cache.scheme, cache.head_dim, tokens, scale, is_causal, cache.in_sight, softcap
    codes, scales, table, lengths, _, _ = cache.tensors
    tensors = [query, mask, sinks, codes, scales, table, lengths]
    key = cache.form, settings
    if private_api.is_any_autocast_enabled() and (dtype := autocast_dtype(query)):
        tensors[0] = query.to(dtype)
        with torch.autocast(query.device.type, enabled=False):
            return planned(key, _attend, settings, tensors, varying=3)
    return planned(key, _attend, settings, tensors, varying=3)


def _as_bias(mask: Tensor, length: int, tokens: int) -> Tensor:
    """A mask of a sequence's latest tokens, as a bias over all `tokens`, whose shape stays put."""
    *rows, width = mask.shape
    bias = mask.new_zeros(*rows, tokens, dtype=torch.float32)
    latest = bias.narrow(-1, length - width, width)
    if mask.dtype == torch.bool:
        # The logarithm of True is 0, and that of False is -inf.
        torch.log(mask, out=latest)
    else:
        latest.copy_(mask)
    return bias


def _attend(fields: tuple[Any, ...], tensors: list[Any]) -> Tensor:
    settings = _Settings(*fields)
    query, mask, sinks, codes, scales, table, lengths = tensors
    batch, heads, queries, size = query.shape
    checks.on_device("key", codes, query.device)
    checks.sizes(
        checks.Sizes(batch, heads, size),
        checks.Sizes(len(table), codes.shape[2], settings.head_dim),
        enable_gqa=True,
    )
    checks.softcap(settings.softcap)
    shape = batch, heads, queries, settings.tokens
    bias = checks.broadcasting("attn_mask", mask, shape, query.device, may_be_bool=True)
    if bias is not None:
        bias = bias.log().float() if bias.dtype == torch.bool else bias.float()
    out, _ = operators.attend(
        query,
        [codes[KEYS], scales[KEYS], codes[VALUES], scales[VALUES]],
        settings.scheme,
        table,
        lengths,
        bias,
        settings.tokens,
        size**-0.5 if settings.scale is None else settings.scale,
        window=settings.window,
        softcap=settings.softcap,
        sinks=checks.sinks(sinks, heads, query.device),
        is_causal=settings.is_causal,
    )
    return out
