"""Which pages each sequence owns. Kept on the host, so that a full cache raises without a sync."""

from collections import Counter
from collections.abc import Sequence

from mxtensor.quant_kernels.scheme import ceil_div


class Pages:
    """Sequences may share pages. One that appends to a shared page first takes a copy of it."""

    def __init__(self, batch: int, count: int, size: int, max_tokens: int) -> None:
        self.count, self.size, self.max_tokens = count, size, max_tokens
        self.changes = 0
        self.assign([[] for _ in range(batch)], [0] * batch)

    def assign(self, owned: Sequence[Sequence[int]], lengths: Sequence[int]) -> None:
        """Replace the sequences. Pages that none of them reaches become free."""
        self.lengths, self.changes = list(lengths), self.changes + 1
        self.owned = [
            list(pages[: ceil_div(length, self.size)])
            for pages, length in zip(owned, lengths, strict=True)
        ]
        self._users = Counter(page for pages in self.owned for page in pages)
        self._free = [page for page in reversed(range(self.count)) if page not in self._users]

    def extend(self, counts: Sequence[int]) -> tuple[list[tuple[int, int]], bool]:
        """Lengthen the sequences, or raise and change nothing.

        Returns the (source, target) pages to copy first, and whether any page changed hands.
        """
        lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        if max(lengths) > self.max_tokens:
            sequence = lengths.index(max(lengths))
            raise RuntimeError(
                f"the KV cache is full: sequence {sequence} holds {self.lengths[sequence]} of "
                f"{self.max_tokens} tokens and can't take {counts[sequence]} more"
            )
        leaving = self._leaving_shared_pages(counts)
        missing = [
            ceil_div(length, self.size) - len(pages)
            for pages, length in zip(self.owned, lengths, strict=True)
        ]
        needed = len(leaving) + sum(missing)
        if needed > len(self._free):
            raise RuntimeError(
                f"the KV cache is full: these tokens need {needed} more pages, "
                f"and {len(self._free)} of its {self.count} are free"
            )
        copies = []
        for pages in leaving:
            copies.append((pages[-1], self._take()))
            self._users[pages[-1]] -= 1
            pages[-1] = copies[-1][1]
        for pages, count in zip(self.owned, missing, strict=True):
            pages += [self._take() for _ in range(count)]
        self.lengths, self.changes = lengths, self.changes + 1
        return copies, needed > 0

    def table(self) -> list[list[int]]:
        width = ceil_div(self.max_tokens, self.size)
        return [pages + [-1] * (width - len(pages)) for pages in self.owned]

    def _leaving_shared_pages(self, counts: Sequence[int]) -> list[list[int]]:
        """The sequences that would write to a shared page. Its last user keeps it."""
        leaving, left = [], Counter[int]()
        for pages, length, count in zip(self.owned, self.lengths, counts, strict=True):
            if count and length % self.size and self._users[pages[-1]] - left[pages[-1]] > 1:
                left[pages[-1]] += 1
                leaving.append(pages)
        return leaving

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page
