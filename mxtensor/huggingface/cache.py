"""The MX KV cache as a transformers `Cache`."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, cache_utils
from transformers.cache_utils import Cache

from mxtensor.huggingface.cache_layers import CacheLayer, HybridLayer
from mxtensor.serving.attention.storage import cache_format

_Layer = CacheLayer  # The name by which pickles of earlier releases know it.
_ATTENTION = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
_HYBRID = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class MXCache(Cache):
    """A KV cache for transformers' `generate`, which holds MX blocks.

    With `attn_implementation="sdpa"`, attention reads the packed bytes. So it does with "mxtensor",
    which also takes soft caps and sinks. Any other implementation dequantizes a whole layer of the
    cache at each step, and warns.

    Args:
        format: "mxfp8" or "mxfp4".
        config: The model's config. With it, sliding-window layers keep only their window, and the
            convolutions and recurrences of a hybrid model keep their states, unquantized.
        max_tokens: The most tokens in a sequence. With it, the cache never moves, so a CUDA graph
            or `torch.compile` can capture the steps after the prompt. By default, it grows.

    Raises:
        ValueError: If `format` is another, `max_tokens` is not a positive int, or `config` has a
            kind of attention whose cache holds more than keys and values. On use, if a hybrid model
            gave no `config`, or if one cache serves both the self-attention and the
            cross-attention of an encoder-decoder model.

    Example:
        Pass it as `model.generate(tokens, past_key_values=MXCache())`. Each layer then does this:

        >>> import torch
        >>> from mxtensor.hf import MXCache
        >>> cache = MXCache("mxfp4")
        >>> key, value = torch.randn(2, 1, 4, 10, 64)
        >>> keys, values = cache.update(key, value, layer_idx=0)
        >>> cache.get_seq_length()
        10
    """

    def __init__(
        self,
        format: str | torch.dtype = "mxfp8",
        *,
        config: PreTrainedConfig | None = None,
        max_tokens: int | None = None,
    ) -> None:
        name = cache_format(format).name
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise ValueError(f"max_tokens must be a positive int or None, got {max_tokens!r}")
        if config is None:
            layer: Any = functools.partial(CacheLayer, name, max_tokens=max_tokens)
            super().__init__(layer_class_to_replicate=layer)
        else:
            stock = cache_utils.DynamicCache(config=config).layers
            super().__init__(layers=[_in_place_of(layer, name, max_tokens) for layer in stock])
        # The layers of the last two updates.
        self._latest_two: tuple[int | None, int | None] = None, None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layers: list[Any] = self.layers
        if torch.compiler.is_compiling():
            if layer_idx < len(layers) and getattr(layers[layer_idx], "is_fixed", False):
                return layers[layer_idx].update(key_states, value_states)
            return self._update_eagerly(key_states, value_states, layer_idx)
        earlier, latest = self._latest_two
        if layer_idx >= len(layers) or earlier == latest:
            self._prepare(layer_idx)
        keys, values = layers[layer_idx].update(key_states, value_states)
        self._latest_two = latest, layer_idx
        return keys, values

    _update_eagerly = torch.compiler.disable(update)

    @property
    def nbytes(self) -> int:
        """The memory that all layers take on their devices."""
        states = [
            state
            for layer in self.layers
            if isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin)
            for state in (*layer.conv_states.values(), *layer.recurrent_states.values())
        ]
        return sum(getattr(part, "nbytes", 0) for part in (*self.layers, *states))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        # One wait for the GPU, rather than one in each layer.
        super().reorder_cache(beam_idx.cpu())  # type: ignore[arg-type]

    # A hybrid model's other layers call one of these before they look for their state.

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        self._require_config()
        return super().has_previous_state(*args, **kwargs)

    def get_conv_state(self, *args: Any, **kwargs: Any) -> Tensor | None:
        self._require_config()
        return super().get_conv_state(*args, **kwargs)

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> Tensor | None:
        self._require_config()
        return super().get_recurrent_state(*args, **kwargs)

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Tensor:
        self._require_config()
        return super().update_conv_state(*args, **kwargs)

    def _require_config(self) -> None:
        if self.layer_class_to_replicate is not None:
            raise ValueError(
                "this model has layers other than attention, whose states the cache must know of "
                "in advance: make it with MXCache(config=model.config)"
            )

    def _prepare(self, layer_idx: int) -> None:
        """Check that this layer may come next, and add it if it is new."""
        earlier, latest = self._latest_two
        if latest is not None and earlier == latest and latest < layer_idx:
            raise ValueError(
                f"layer {latest} used the cache twice, as cross-attention does; give an "
                "encoder-decoder model EncoderDecoderCache(MXCache(), MXCache())"
            )
        while len(self.layers) <= layer_idx:
            if self.layer_class_to_replicate is None:
                raise ValueError(
                    f"the cache's config has {len(self.layers)} layers, but layer {layer_idx} "
                    "uses it: give MXCache this model's own config"
                )
            self.layers.append(self.layer_class_to_replicate())


def hold(cache: MXCache, tokens: int) -> None:
    """Make room for this many more tokens, and keep the cache where it is until `release`."""
    for layer in cache.layers:
        if isinstance(layer, CacheLayer) and (storage := layer.storage) is not None:
            layer.reserve(tokens)
            layer.is_held = storage.is_replayed = True


def release(cache: MXCache) -> None:
    """End `hold`, after the last replay. Raises if a replay found no room."""
    for layer in cache.layers:
        if isinstance(layer, CacheLayer) and layer.is_held and layer.storage is not None:
            layer.storage.look()
            layer.is_held = False
            # The user's own graphs may still replay a cache that never moves.
            layer.storage.is_replayed = layer.max_tokens is not None


def _in_place_of(stock: Any, format: str, max_tokens: int | None) -> Any:
    """The layer that stands for one of a `DynamicCache`. One without keys stands for itself."""
    window = getattr(stock, "sliding_window", None)
    if type(stock) in _ATTENTION:
        return CacheLayer(format, window, max_tokens)
    if type(stock) in _HYBRID:
        return HybridLayer(format, window, max_tokens, stock.number_of_states)
    if isinstance(stock, cache_utils.CacheLayerMixin):
        raise ValueError(
            f"this model needs a {type(stock).__name__}, which holds more than keys and values, "
            "so MXCache can't serve it"
        )
    return stock
