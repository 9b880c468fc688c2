"""The host's record of a cache's pages, by which a full cache raises without a sync."""

from collections.abc import Sequence

import numpy as np

from mxtensor.quant_kernels.formats.scheme import ceil_div

_NO_PAGE = -1
Copies = list[tuple[int, int]]
"""Pairs of a source page and a target page, to be copied all at once."""


class Pages:
    """The page table of a `KVCache`.

    All free pages are dealt to the sequences ahead of need, so that the device can append without
    the host. The host takes them back and deals again when it changes anything else.

    Sequences may share pages. One that appends to a shared page needs a copy of it first.

    Attributes:
        count: The number of pages in the pool.
        size: The number of tokens in a page.
        max_tokens: The most tokens that a sequence can hold.
        lengths: How many tokens each sequence holds.
        limits: The length that each sequence can reach before pages must be dealt again.
        table: `[batch, pages per sequence]`, each sequence's pages in order, then `_NO_PAGE`.
        changes: A counter of changes, by which a view of the cache knows that it is stale.
    """

    def __init__(self, batch: int, count: int, size: int, max_tokens: int) -> None:
        self.count, self.size, self.max_tokens = count, size, max_tokens
        self.changes = 0
        self.lengths = [0] * batch
        self.limits = [0] * batch
        self.table: np.ndarray = np.full((batch, ceil_div(max_tokens, size)), _NO_PAGE, np.int32)

    def enlarge(self, count: int, max_tokens: int) -> None:
        """Grow the pool to `count` pages, and the table to `max_tokens` tokens per sequence."""
        self.count, self.max_tokens = count, max_tokens
        columns = ceil_div(max_tokens, self.size) - self.table.shape[1]
        self.table = np.pad(self.table, ((0, 0), (0, columns)), constant_values=_NO_PAGE)

    def deal(self, lengths: Sequence[int], *, copies_ahead: bool) -> Copies:
        """Give the sequences the pages to grow to `lengths`, and deal out the rest evenly.

        If that can't be done, it raises and changes nothing.

        Args:
            lengths: The least that each sequence's limit must be.
            copies_ahead: Whether to copy shared pages even for sequences that need not grow. It
                is done anyway if the pool is so large that no other sequence could miss the page.
        """
        self.check_lengths(lengths)
        if self.count == self.table.size and not any(self.lengths):
            # A new cache with pages for all: every layer of a model comes here, for each prompt.
            self.table = np.arange(self.count, dtype=np.int32).reshape(self.table.shape)
            self.limits = [self.max_tokens] * len(self.lengths)
            return []
        held, wanted = np.array(self.lengths), np.array(lengths)
        first_tokens = np.arange(self.table.shape[1]) * self.size
        used = first_tokens < held[:, None]
        table = np.where(used, self.table, _NO_PAGE)
        users = np.bincount(table[used], minlength=self.count)
        free = np.flatnonzero(users == 0)

        # The sequences whose next token falls in a page that they already have, and that page.
        mid_page = np.flatnonzero(held % self.size).tolist()
        last_pages = {i: table[i, held[i] // self.size] for i in mid_page}
        growing = {i: page for i, page in last_pages.items() if wanted[i] > held[i]}
        copying = _leave_shared_pages(growing, users, len(growing))
        needed = ~used & (first_tokens < wanted[:, None])
        spare = len(free) - len(copying) - needed.sum()
        if spare < 0:
            raise RuntimeError(
                f"the KV cache is full: these tokens need {len(free) - spare} more pages, "
                f"and {len(free)} of its {self.count} are free"
            )
        resting = {i: page for i, page in last_pages.items() if i not in growing}
        if copies_ahead or self.count >= table.size:
            copying += _leave_shared_pages(resting, users, spare)
        stuck = [i for i, page in resting.items() if i not in copying and users[page] > 1]

        copies = []
        for sequence, page in zip(copying, free, strict=False):
            table[sequence, held[sequence] // self.size] = page
            copies.append((int(last_pages[sequence]), int(page)))
        free = free[len(copying) :]

        # The entries that are needed come first, and then those nearest to their sequence's end.
        empty = ~used
        empty[stuck] = False
        sequences, columns = np.nonzero(empty)
        distance = columns - np.ceil(wanted / self.size)[sequences]
        chosen = np.sort(np.argsort(distance, kind="stable")[: len(free)])
        table[sequences[chosen], columns[chosen]] = free[: len(chosen)]

        limits = np.minimum((table != _NO_PAGE).sum(1) * self.size, self.max_tokens)
        limits[stuck] = held[stuck]
        self.table, self.limits = table, limits.tolist()
        return copies

    def select(self, sources: Sequence[int]) -> None:
        """Replace the sequences by those at `sources`. Pages must then be dealt again."""
        self.table = self.table[list(sources)]
        self.lengths = [self.lengths[source] for source in sources]

    def check_lengths(self, lengths: Sequence[int]) -> None:
        """Raise if a sequence would outgrow `max_tokens`."""
        for sequence, (old, new) in enumerate(zip(self.lengths, lengths, strict=True)):
            if new > self.max_tokens:
                raise RuntimeError(
                    f"the KV cache is full: sequence {sequence} holds {old} of "
                    f"{self.max_tokens} tokens and can't take {new - old} more"
                )


def _leave_shared_pages(last_pages: dict[int, int], users: np.ndarray, most: int) -> list[int]:
    """Up to `most` of the sequences that share their last page, counted out of its `users`.

    The last of a page's users keeps the page.
    """
    leaving: list[int] = []
    for sequence, page in last_pages.items():
        if users[page] > 1 and len(leaving) < most:
            users[page] -= 1
            leaving.append(sequence)
    return leaving
