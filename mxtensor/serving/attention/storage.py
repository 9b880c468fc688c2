"""`CacheStorage`: a KV cache's tensors on the device, and the host's record of them.

The kernel that appends raises the lengths on the device. In eager mode the host counts along, so it
never waits. It can't count the replays of a graph, so once a graph appends, the host reads the
lengths back whenever it needs them.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mxtensor import private_api
from mxtensor.quant_kernels.append import operators
from mxtensor.quant_kernels.append.reference import Storage
from mxtensor.quant_kernels.attention.operators import FORMATS
from mxtensor.quant_kernels.attention.reference import before
from mxtensor.quant_kernels.cast.operators import dequantize
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS, Scheme, ceil_div
from mxtensor.quant_kernels.formats.table import MX_FORMATS, Format, find_format
from mxtensor.quant_kernels.runtime.plans.cache import planned
from mxtensor.serving.attention import checks, routes
from mxtensor.serving.attention.pages import Pages
from mxtensor.tensor.classes import wrap

# A cache's two sides: the indices of its storage's first dimension.
KEYS, VALUES = 0, 1
BOTH = slice(None)
Kind = TypeVar("Kind", bound="CacheStorage")


def cache_format(format: str | torch.dtype) -> Format:
    """The format with this name or element dtype. Raises if a cache can't be stored in it."""
    return find_format(format, {name: MX_FORMATS[name] for name in FORMATS})


def cache_scheme(format: str | torch.dtype) -> Scheme:
    """How a cache in this format is quantized."""
    return PACKED_FORMATS[cache_format(format).name]


class CacheStorage:
    """One attention layer's keys and values, in pages of MX blocks.

    Attributes:
        scheme: How they are quantized.
        heads: The number of KV heads.
        head_dim: The size of each head.
        device: Where its tensors are.
        pages: The host's record. Call `look` before reading its lengths.
        tensors: What the device holds.
        form: The part of a plan's key that stands for `tensors`, so that no step inspects them.
        is_replayed: Whether a graph may have appended since the host last looked.
        in_sight: How many of the latest tokens attention reads, or None for all.
        is_rehearsed: Whether calls are to run as in a graph, though none is being captured.
    """

    in_sight: int | None = None
    is_rehearsed = False

    def __init__(
        self, scheme: Scheme, head_dim: int, pages: Pages, codes: Tensor, scales: Tensor
    ) -> None:
        self.scheme, self.pages = scheme, pages
        self.heads, self.head_dim = codes.shape[2], head_dim
        self.is_replayed = False
        self.adopt(codes, scales)

    @classmethod
    def empty(
        cls: type[Kind],
        format: str | torch.dtype,
        heads: int,
        head_dim: int,
        pages: Pages,
        device: torch.device | str | None,
    ) -> Kind:
        """A new cache with these pages."""
        scheme = cache_scheme(format)
        with torch.inference_mode(False):
            codes, scales = (
                torch.zeros(2, pages.count, heads, pages.size, n, dtype=torch.uint8, device=device)
                for n in (scheme.bytes_in(scheme.width(head_dim)), scheme.blocks_in(head_dim))
            )
        return cls(scheme, head_dim, pages, codes, scales)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def in_graph(self) -> bool:
        """Whether this call is being compiled or captured, so that it can't know the lengths."""
        if torch.compiler.is_compiling() or self.is_rehearsed:
            return True
        return self.tensors.codes.is_cuda and torch.cuda.is_current_stream_capturing()

    def look(self) -> list[int]:
        """The present lengths. Raises if a sequence has lost tokens."""
        if self.is_replayed and (lost := self.read_lengths()):
            raise RuntimeError(
                f"the KV cache was full inside a graph, so sequences {lost} lost tokens and gave "
                f"NaN. The sequences still hold their first {self.pages.lengths} tokens: "
                "truncate or reset the cache to use it again"
            )
        return self.pages.lengths

    @torch.compiler.disable
    def read_lengths(self) -> list[int]:
        """Bring the host's lengths up to date, and return the sequences that have lost tokens."""
        if not self.is_replayed:
            return []
        if self.in_graph():
            raise RuntimeError(
                "a CUDA graph can't capture a call that reads a KV cache's lengths on the host"
            )
        marked = self.tensors.lengths.tolist()
        lengths = [max(length, -1 - length) for length in marked]
        if lengths != self.pages.lengths:
            self.pages.lengths = lengths
            self.pages.changes += 1
        return [sequence for sequence, length in enumerate(marked) if length < 0]

    def append(self, key: Tensor, value: Tensor, counts: Sequence[int] | Tensor | None) -> None:
        """Add the first `counts` of each sequence's new tokens, or all of them.

        In a graph, `counts` is a tensor on the device. Otherwise it is checked integers, and a
        call that raises adds nothing.
        """
        are_plain = type(key) is Tensor and type(value) is Tensor and key.dtype == value.dtype
        if not are_plain or key.ndim != 4 or key.requires_grad or value.requires_grad:
            self.check_tokens(key, value)
            dtype = torch.promote_types(key.dtype, value.dtype)
            key, value = (routes.dequantized(t.detach(), dtype) for t in (key, value))
        if self.in_graph():
            planned(self.form, _append, self, [key, value, counts, *self.tensors], varying=3)
            self.is_replayed = True
            return

        pages = self.pages
        held = self.look() if self.is_replayed else pages.lengths
        if counts is None:
            tokens = key.shape[2]
            lengths = [length + tokens for length in held]
        else:
            lengths = list(map(operator.add, held, counts))
        if any(map(operator.gt, lengths, pages.limits)):
            self.check_tokens(key, value)
            self.deal(lengths)
        on_device = None if counts is None else self.upload(counts)
        planned(self.form, _append, self, [key, value, on_device, *self.tensors], varying=3)
        pages.lengths = lengths
        pages.changes += 1

    def truncate(self, lengths: Sequence[int]) -> None:
        """Shorten the sequences. It also clears the marks of lost tokens."""
        self.pages.lengths = list(lengths)
        self.pages.changes += 1
        self.deal(lengths)

    def select(self, sources: Sequence[int]) -> None:
        """Replace the sequences by those at `sources`. Only a new batch size moves any tensor."""
        batch = len(self.look())
        self.pages.select(sources)
        self.pages.changes += 1
        if len(sources) == batch:
            self.deal(self.pages.lengths)
        else:
            self.adopt(self.tensors.codes, self.tensors.scales)

    def reserve(self, max_tokens: int) -> None:
        """Grow until every sequence can hold `max_tokens` tokens. Growing moves all tensors."""
        pages = self.pages
        max_tokens = max(max_tokens, pages.max_tokens)
        count = max(len(self.look()) * ceil_div(max_tokens, pages.size), pages.count)
        if (count, max_tokens) != (pages.count, pages.max_tokens):
            larger = _padded(self.tensors.codes, count), _padded(self.tensors.scales, count)
            pages.enlarge(count, max_tokens)
            self.adopt(*larger)

    def pool(self, side: int) -> Tensor:
        """The pages of the keys or the values, as a `[pages, heads, page size, size]` MX tensor."""
        codes, scales = self.tensors.codes[side], self.tensors.scales[side]
        packed = Packed(codes.flatten(0, 2), scales.flatten(0, 2), None, self.scheme, self.head_dim)
        return wrap(packed, (*codes.shape[:3], self.head_dim), range(4), torch.float32)

    def visible_tokens(self) -> int:
        """How many keys a mask spans: the longest sequence's, or in a graph `max_tokens`."""
        return self.pages.max_tokens if self.in_graph() else max(self.look())

    def dequantized(self, dtype: torch.dtype, sides: slice = BOTH) -> Tensor:
        """The visible tokens, `[sides, batch, heads, tokens, head size]`.

        Sequences are padded with zeros, and one that has lost tokens is NaN.
        """
        tokens = self.visible_tokens()
        values = self._dequantized_pages(dtype, sides, ceil_div(tokens, self.pages.size))
        return self._within_lengths(values[:, :, :, :tokens])

    def in_sight_mask(self) -> Tensor:
        """Which of the visible tokens attention may read in a graph, `[batch, 1, 1, tokens]`."""
        lengths, tokens = self.tensors.lengths, self.pages.max_tokens
        mask = before(lengths, tokens, self.device)
        if self.in_sight is not None:
            mask &= ~before(lengths - self.in_sight, tokens, self.device)
        return mask[:, None, None]

    def _dequantized_pages(self, dtype: torch.dtype, sides: slice, count: int) -> Tensor:
        """All the slots of each sequence's first `count` pages."""
        codes, scales, table, *_ = self.tensors
        form = self.scheme, self.head_dim, dtype
        tensors = [codes[sides], scales[sides], table[:, :count]]
        return planned(form, _dequantize_pages, form, tensors)

    def _within_lengths(self, values: Tensor) -> Tensor:
        if not self.in_graph() and min(self.pages.lengths) >= values.shape[3]:
            return values
        lengths = self.tensors.lengths
        values = values.where(before(lengths, values.shape[3], self.device)[:, None, :, None], 0)
        return values.masked_fill((lengths < 0).view(-1, 1, 1, 1), torch.nan)

    @torch.compiler.disable
    def adopt(self, codes: Tensor, scales: Tensor) -> None:
        """Take these pools, and make the other tensors anew from the host's record."""
        pages, self.device = self.pages, codes.device
        copies = pages.deal(pages.lengths, copies_ahead=self.is_replayed)
        finished = [0] * len(pages.lengths)
        record: list[ArrayLike] = [pages.table, pages.lengths, pages.limits, finished]
        # Outside inference mode, whose tensors would refuse a later write from outside it.
        with torch.inference_mode(False):
            self.set_tensors(Storage(_usable(codes), _usable(scales), *map(self.upload, record)))
        self.copy_pages(copies)

    def set_tensors(self, tensors: Storage) -> None:
        """Make these the cache's tensors. They are contiguous, and start their allocations."""
        self.tensors = tensors
        # A string caches its hash, whereas a tuple would be hashed again on every step.
        shapes = f"{tensors.codes.shape} {tensors.table.shape}"
        self.form = f"{self.scheme.key} {self.head_dim} {shapes} {self.device}"
        for tensor in tensors:
            private_api.mark_static_address(tensor)

    @torch.compiler.disable
    def deal(self, lengths: Sequence[int]) -> None:
        """Find pages for sequences of these lengths, and tell the device of the host's record."""
        self.copy_pages(self.pages.deal(lengths, copies_ahead=self.is_replayed))
        self.publish()

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each source page to its target."""
        if copies:
            source, target = self.upload(copies).long().t()
            for pool in self.tensors.codes, self.tensors.scales:
                pool[:, target] = pool[:, source]

    def publish(self) -> None:
        """Copy the host's record to the device, in place, so that graphs see it."""
        for name in "table", "lengths", "limits":
            on_host = torch.tensor(getattr(self.pages, name), dtype=torch.int32, device="cpu")
            getattr(self.tensors, name).copy_(on_host, non_blocking=True)

    def upload(self, numbers: ArrayLike) -> Tensor:
        """Integers as an int32 tensor on the cache's device, without waiting for it."""
        on_host = torch.tensor(numbers, dtype=torch.int32, device="cpu")
        return on_host.to(self.device, non_blocking=True)

    def __repr__(self) -> str:
        self.read_lengths()
        pages = self.pages
        return (
            f"KVCache({self.scheme.format.name}, heads={self.heads}, "
            f"head_dim={self.head_dim}, lengths={tuple(pages.lengths)} of {pages.max_tokens}, "
            f"{pages.count} pages of {pages.size})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """The state without what `adopt` makes anew, and with the scheme by name."""
        self.look()
        pools = self.tensors.codes, self.tensors.scales
        state = vars(self) | {"tensors": pools, "scheme": self.scheme.format.name}
        del state["form"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, scheme=cache_scheme(state["scheme"]), is_replayed=False)
        self.adopt(*state["tensors"])

    def check_tokens(self, key: Tensor, value: Tensor) -> None:
        """Raise unless this cache can take these keys and values."""
        sizes = checks.Sizes(self.tensors.lengths.shape[0], self.heads, self.head_dim)
        checks.new_tokens(key, value, sizes, self.device)


def _append(cache: CacheStorage, tensors: list[Any]) -> None:
    """The part of appending that a plan repeats. The checks depend only on its signature."""
    key, value, counts, *storage = tensors
    cache.check_tokens(key, value)
    operators.append(key, value, counts, Storage(*storage), cache.scheme)


def _dequantize_pages(form: tuple[Scheme, int, torch.dtype], tensors: list[Tensor]) -> Tensor:
    scheme, head_dim, dtype = form
    codes, scales, table = tensors
    sides, _, heads, page_size, _ = codes.shape
    page, head = table.clamp(min=0)[:, None], torch.arange(heads, device=table.device)[:, None]
    # [sides, batch, heads, pages, page size, bytes]. Codes move as words, which is faster.
    codes, scales = codes.view(torch.int64)[:, page, head].view(torch.uint8), scales[:, page, head]
    packed = Packed(codes.flatten(0, 4), scales.flatten(0, 4), None, scheme, head_dim)
    shape = sides, table.shape[0], heads, table.shape[1] * page_size, head_dim
    return dequantize(packed, dtype).view(shape)


def _usable(pool: Tensor) -> Tensor:
    """The pool, or a copy if it is not contiguous, aligned and writable in every mode."""
    if pool.is_inference() or pool.storage_offset() or not pool.is_contiguous():
        return pool.clone(memory_format=torch.contiguous_format)
    return pool


def _padded(pool: Tensor, pages: int) -> Tensor:
    """A copy of a `[2, pages, ...]` pool, with empty pages added up to `pages`."""
    with torch.inference_mode(False):
        larger = pool.new_zeros(2, pages, *pool.shape[2:])
    larger[:, : pool.shape[1]] = pool
    return larger
