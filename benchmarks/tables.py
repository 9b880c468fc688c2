"""Markdown tables from rows of results."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.results import Row


def markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def formatted(value: object, spec: str) -> str:
    """Return a value's text. A missing one is blank."""
    return "" if value is None else format(value, spec)


def listing(rows: Iterable[Row], columns: Mapping[str, str]) -> str:
    """Return a table with a line for each row. `columns` maps keys to their format specs."""
    header = [" ".join("µs" if word == "us" else word for word in key.split()) for key in columns]
    body = [[formatted(row.get(key), spec) for key, spec in columns.items()] for row in rows]
    return markdown(header, body)


def pivot(
    rows: Iterable[Row], labels: Mapping[str, str], cells: Callable[[Row], Mapping[str, str]]
) -> str:
    """Return a table in which the rows that agree in `labels` share a line.

    Args:
        rows: The results.
        labels: The keys that identify a line, with their format specs.
        cells: Gives the texts that a row adds to its line, by their columns' headings.
    """
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        label = tuple(formatted(row[key], spec) for key, spec in labels.items())
        lines.setdefault(label, {}).update(cells(row))
    headings = list(dict.fromkeys(heading for line in lines.values() for heading in line))
    body = [
        [*label, *(line.get(heading, "") for heading in headings)] for label, line in lines.items()
    ]
    return markdown([*labels, *headings], body)
