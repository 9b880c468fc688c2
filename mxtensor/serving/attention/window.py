"""The cache of a sliding-window layer: a ring, in which each token overwrites an old one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mxtensor.quant_kernels.formats.scheme import round_up
from mxtensor.serving.attention.pages import Copies, Pages
from mxtensor.serving.attention.storage import BOTH, CacheStorage

# The slots beyond the window, so that a few tokens can be appended at once, or taken back.
_SLACK = 64


class Rings(Pages):
    """A table in which sequence `i` has page `i` alone, whatever its length."""

    def __init__(self, batch: int, slots: int, max_tokens: int) -> None:
        super().__init__(batch, batch, slots, slots)
        self.max_tokens = max_tokens

    def deal(self, lengths: Sequence[int], *, copies_ahead: bool) -> Copies:
        self.check_lengths(lengths)
        self.count = len(lengths)
        self.table = np.arange(self.count, dtype=np.int32)[:, None]
        self.limits = [self.max_tokens] * self.count
        return []


class WindowStorage(CacheStorage):
    """A cache that holds only its latest tokens. All its sequences have the same length.

    Attributes:
        window: How many tokens a query sees, itself included.
        keeps_all: Whether the ring grows with the sequences, so that any token can be taken back.
        oldest: No token before this one is left, even if it would fit the ring.
    """

    window: int
    in_sight: int
    keeps_all = False
    oldest = 0

    @classmethod
    def of_window(cls, window: int, format: str, like: Tensor, max_tokens: int) -> "WindowStorage":
        """An empty cache for keys like this `[batch, heads, tokens, head size]` one."""
        batch, heads, _, head_dim = like.shape
        rings = Rings(batch, min(_ring_slots(window), max_tokens), max_tokens)
        cache = cls.empty(format, heads, head_dim, rings, like.device)
        cache.window = cache.in_sight = window
        return cache

    def slide(self, key: Tensor, value: Tensor) -> "WindowStorage":
        """Append tokens, and return a cache that holds all that their queries see.

        That is this one, unless there are too many for the ring, as in a prompt. Then it is a
        larger copy, which lives only as long as the layer's attention needs it.
        """
        tokens, slots = key.shape[2], self.pages.size
        self.in_sight = self.window - 1 + tokens
        if self.in_sight <= slots or self.pages.max_tokens <= slots:
            self.append(key, value, None)
            return self
        if self.in_graph():
            raise RuntimeError(
                f"in a graph, a sliding-window layer of the KV cache takes at most "
                f"{slots - self.window + 1} tokens at a time, not {tokens}: read the prompt eagerly"
            )
        needed = min(self.in_sight, self.look()[0] + tokens)
        larger = self._resized(max(round_up(needed, _SLACK), slots))
        larger.append(key, value, None)
        self._take_tokens(larger)
        self.in_sight = self.window
        return larger

    def truncate(self, lengths: Sequence[int]) -> None:
        first, length = self._first_held(), lengths[0]
        if length and max(length - self.window + 1, 0) < first:
            raise RuntimeError(
                f"a sliding-window layer of the KV cache can't go back to {length} tokens, as it "
                f"has dropped its first {first}: call activate_past_recording() on the cache first"
            )
        self.oldest = first if length else 0
        self.in_sight = max(self.window - 1, 1)
        super().truncate(lengths)

    def select(self, sources: Sequence[int]) -> None:
        if len(sources) == len(self.look()):
            self.copy_pages([(source, target) for target, source in enumerate(sources)])
        else:
            self.pages.select(sources)
            self.adopt(self.tensors.codes[:, list(sources)], self.tensors.scales[:, list(sources)])
        self.pages.changes += 1

    def reserve(self, max_tokens: int) -> None:
        pages, lengths = self.pages, self.look()
        pages.max_tokens = max(max_tokens, pages.max_tokens)
        slots = pages.max_tokens
        if not self.keeps_all:
            slots = min(slots, _ring_slots(self.window))
        if slots > pages.size:
            larger = self._resized(slots)
            pages.size, self.oldest = slots, larger.oldest
            self.set_tensors(larger.tensors)
        self.deal(lengths)

    def visible_tokens(self) -> int:
        return self.pages.max_tokens if self.in_graph() else min(self.look()[0], self.in_sight)

    def dequantized(self, dtype: torch.dtype, sides: slice = BOTH) -> Tensor:
        """The tokens in sight. In a graph it is all, and a mask must hide those overwritten."""
        tokens = self.visible_tokens()
        first = 0 if self.in_graph() else self.pages.lengths[0] - tokens
        ring = self._dequantized_pages(dtype, sides, 1)
        return self._within_lengths(ring[:, :, :, self._slots(first, first + tokens)])

    def _first_held(self) -> int:
        return max(self.pages.lengths[0] - self.pages.size, self.oldest)

    def _slots(self, first: int, stop: int) -> Tensor:
        """Where the tokens from `first` to `stop` lie in the ring."""
        return torch.arange(first, stop, device=self.device) % self.pages.size

    def _resized(self, slots: int) -> "WindowStorage":
        """A copy whose rings have this many slots."""
        rings = Rings(len(self.pages.lengths), slots, self.pages.max_tokens)
        copy = self.empty(self.scheme.format.name, self.heads, self.head_dim, rings, self.device)
        copy.window, copy.in_sight = self.window, self.in_sight
        copy._take_tokens(self)
        return copy

    def _take_tokens(self, other: "WindowStorage") -> None:
        """Become a copy of as many of another cache's latest tokens as fit, in place."""
        length = other.pages.lengths[0]
        self.oldest = max(other._first_held(), length - self.pages.size)
        source, target = other._slots(self.oldest, length), self._slots(self.oldest, length)
        self.tensors.codes[:, :, :, target] = other.tensors.codes[:, :, :, source]
        self.tensors.scales[:, :, :, target] = other.tensors.scales[:, :, :, source]
        self.pages.lengths = other.pages.lengths
        self.pages.changes += 1
        self.publish()


def _ring_slots(window: int) -> int:
    return round_up(window, _SLACK) + _SLACK
