"""The layers of an `MXCache`."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from mxtensor.quant_kernels.formats.scheme import ceil_div, round_up
from mxtensor.serving.attention import checks
from mxtensor.serving.attention.cached_tokens import CachedTokens, TracedTokens
from mxtensor.serving.attention.pages import Pages
from mxtensor.serving.attention.storage import KEYS, VALUES, CacheStorage
from mxtensor.serving.attention.window import WindowStorage

# Paged, so that beams share their past, and a reordering copies one page each.
_PAGE_SIZE = 64
# A fixed step: doubling would give back the memory that the format saves.
_GROWTH = 256


class CacheLayer(CacheLayerMixin):
    """One attention layer of an `MXCache`. Its storage is made when the first tokens come.

    Attributes:
        storage: The keys and values, or None before the first.
        sliding_window: How many tokens a query sees, or None for all.
        max_tokens: The most that a sequence can hold, or None if the layer grows.
        is_held: Whether it must not grow for now, since graphs hold its addresses.
        record_past: Whether a sliding window keeps the tokens that leave it.
    """

    is_croppable = True
    is_sliding = False
    sliding_window: int | None = None
    max_tokens: int | None = None
    is_held = False
    record_past = False

    def __init__(
        self, format: str, sliding_window: int | None = None, max_tokens: int | None = None
    ) -> None:
        self._format = format
        self.sliding_window, self.is_sliding = sliding_window, sliding_window is not None
        self.max_tokens = max_tokens
        self.storage: CacheStorage | None = None
        self.is_initialized = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, is_held=False)
        if "_cache" in state:  # From a release in which a layer held a `KVCache`.
            cache = vars(self).pop("_cache")
            self.storage = None if cache is None else cache._storage

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return None if self.storage is None else self._stand_ins(self.storage)[KEYS]

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return None if self.storage is None else self._stand_ins(self.storage)[VALUES]

    @property
    def nbytes(self) -> int:
        return 0 if self.storage is None else self.storage.nbytes

    @property
    def is_fixed(self) -> bool:
        """Whether its tensors stay where they are, as a graph needs."""
        return self.storage is not None and (self.is_held or self.max_tokens is not None)

    def reset(self) -> None:
        if self.storage is not None and self.is_fixed:
            self.storage.truncate([0] * len(self.storage.pages.lengths))
        else:
            self.storage = None
            self.is_initialized = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._allocate(key_states)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        if torch.compiler.is_compiling() and not self.is_fixed:
            return self._update_eagerly(key_states, value_states)
        return self._stand_ins(self._append(key_states, value_states))

    def reserve(self, tokens: int) -> None:
        """Make room for this many more tokens. A layer with `max_tokens` raises if it has none."""
        if self.storage is None:
            return
        lengths = [length + tokens for length in self.storage.look()]
        if self.max_tokens is None:
            self.storage.reserve(round_up(lengths[0], _GROWTH))
        self.storage.pages.check_lengths(lengths)

    def activate_past_recording(self, **options: Any) -> None:
        self.record_past = True

    def get_seq_length(self) -> Any:
        """The number of tokens so far. In a graph, it is a tensor."""
        storage = self.storage
        if storage is None:
            return 0
        if self.is_fixed and storage.in_graph():
            length = storage.tensors.lengths[0].long()
            return length.maximum(-1 - length)
        return storage.look()[0]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys the next `update` returns, and the position of the first."""
        if self.storage is not None and self.is_fixed and self.storage.in_graph():
            return self.storage.pages.max_tokens, 0
        length = self.get_seq_length()
        first = 0 if self.sliding_window is None else max(length - self.sliding_window + 1, 0)
        return length + query_length - first, first

    def get_max_length(self) -> int:
        return self.sliding_window or self.max_tokens or -1

    get_max_cache_shape = get_max_length

    def crop(self, tokens: int) -> None:
        """Remove `-tokens` tokens, or as early releases of transformers 5 ask, keep `tokens`."""
        if self.storage is not None:
            self.storage.read_lengths()
            lengths = self.storage.pages.lengths
            kept = min(tokens, lengths[0]) if tokens > 0 else max(lengths[0] + tokens, 0)
            self.storage.truncate([int(kept)] * len(lengths))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.storage is not None:
            sequences = torch.arange(len(self.storage.pages.lengths), device="cpu")
            self._select(self.storage, sequences[torch.as_tensor(indices).cpu()].tolist())

    reorder_cache = batch_select_indices  # type: ignore[assignment]

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.storage is not None:
            sequences = range(len(self.storage.pages.lengths))
            self._select(self.storage, [sequence for sequence in sequences for _ in range(repeats)])

    def _select(self, storage: CacheStorage, sources: list[int]) -> None:
        batch = len(storage.pages.lengths)
        storage.select(sources)
        if len(sources) > batch:
            storage.reserve(storage.pages.max_tokens)

    @torch.compiler.disable
    def _allocate(self, key: Tensor) -> CacheStorage:
        batch, heads, tokens, size = checks.operand("key", key, "bhsd").shape
        room = self.max_tokens or round_up(tokens + 1, _GROWTH)
        if self.sliding_window is None:
            pages = Pages(batch, batch * ceil_div(room, _PAGE_SIZE), _PAGE_SIZE, room)
            self.storage = CacheStorage.empty(self._format, heads, size, pages, key.device)
        else:
            self.storage = WindowStorage.of_window(self.sliding_window, self._format, key, room)
        self.dtype, self.device = key.dtype, key.device
        self.is_initialized = True
        return self.storage

    def _append(self, key: Tensor, value: Tensor) -> CacheStorage:
        """Add tokens, and return the storage that holds all that their queries see."""
        storage = self.storage
        if storage is None or not self.is_fixed:
            if key.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a CUDA graph needs an MXCache that was made with max_tokens, and that has "
                    "read its prompt"
                )
            storage = storage or self._allocate(key)
            pages = storage.pages
            if storage.is_replayed or pages.lengths[0] + key.shape[2] > min(pages.limits):
                self.reserve(key.shape[2])
        if isinstance(storage, WindowStorage):
            if self.record_past != storage.keeps_all and not storage.is_replayed:
                storage.keeps_all = self.record_past
                storage.reserve(storage.pages.max_tokens)
            return storage.slide(key, value)
        storage.append(key, value, None)
        return storage

    @torch.compiler.disable
    def _update_eagerly(self, key: Tensor, value: Tensor) -> tuple[Any, Any]:
        return self._stand_ins(self._append(key, value))

    def _stand_ins(self, storage: CacheStorage) -> tuple[Any, Any]:
        """The keys and the values, as objects that read the storage."""
        kind = TracedTokens if torch.compiler.is_compiling() else CachedTokens
        batch = len(storage.pages.limits)
        shape = torch.Size((batch, storage.heads, storage.visible_tokens(), storage.head_dim))
        return kind(storage, KEYS, self.dtype, shape), kind(storage, VALUES, self.dtype, shape)


class HybridLayer(CacheLayer, LinearAttentionLayer):  # type: ignore[misc]
    """A layer with both attention and a convolution or a recurrence, whose states stay plain."""

    is_compileable = False  # type: ignore[assignment]

    def __init__(
        self, format: str, sliding_window: int | None, max_tokens: int | None, states: int
    ) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=states)
        CacheLayer.__init__(self, format, sliding_window, max_tokens)

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        return bool(super(CacheLayerMixin, self).is_croppable)  # type: ignore[misc]

    def lazy_initialization(self, *keys_and_values: Tensor, **states: Any) -> None:  # type: ignore[override]
        if keys_and_values:
            CacheLayer.lazy_initialization(self, *keys_and_values)
        else:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def activate_past_recording(self, *args: Any, **options: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, *args, **options)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        CacheLayer.reset(self)

    def crop(self, tokens: int) -> None:
        LinearAttentionLayer.crop(self, tokens)
        CacheLayer.crop(self, tokens)

    def reorder_cache(self, beam_idx: Any) -> None:  # type: ignore[override]
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        CacheLayer.reorder_cache(self, beam_idx)
