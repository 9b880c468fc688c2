"""The generated part of docs/reference/families.md."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
import transformers

from benchmarks.families.checks import FAILS, NOT_RUN, PASSES, WARNS, Result
from benchmarks.tables import formatted, markdown

PAGE = Path(__file__).parents[2] / "docs/reference/families.md"

_PLACE = re.compile(r"(?<=<!-- families -->).*(?=<!-- end -->)", re.DOTALL)
_LONGEST_NOTE = 200


def update(results: Mapping[str, Result], page: Path = PAGE) -> None:
    """Rewrite the page's summary and tables."""
    text = _PLACE.sub(lambda _: f"\n\n{_text(results)}\n\n", page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")


def _text(results: Mapping[str, Result]) -> str:
    counts = Counter(result.outcome for result in results.values())
    ran = len(results) - counts[NOT_RUN]
    summary = (
        f"transformers {transformers.__version__} has {len(results)} causal families, of which "
        f"{ran} ran in bf16 without mxtensor. On torch {torch.__version__.partition('+')[0]}, "
        f"**{counts[PASSES]} of those pass ({counts[PASSES] / ran:.1%})**. "
        f"Warned of: {counts[WARNS]}. Failed: {counts[FAILS]}."
    )
    exceptions = [
        [f"`{family}`", result.outcome, _quoted(result.note)]
        for family, result in results.items()
        if result.outcome != PASSES
    ]
    shares = [
        [f"`{family}`", outcome, formatted(converted, ".1%"), formatted(packed, ".1%")]
        for family, (outcome, converted, packed, _) in results.items()
    ]
    return "\n\n".join(
        [
            summary,
            markdown(["family", "result", "message"], exceptions),
            "## Every family",
            markdown(["family", "result", "converted", "packed"], shares),
        ]
    )


def _quoted(note: str) -> str:
    """A message as code in a table's cell."""
    short = note if len(note) <= _LONGEST_NOTE else f"{note[:_LONGEST_NOTE]}..."
    return "`" + short.replace("`", "'").replace("|", r"\|") + "`"
