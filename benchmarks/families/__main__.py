"""Take every causal family in transformers through the library, and rewrite the table."""

import argparse
import sys

import transformers

from benchmarks.families import table
from benchmarks.families.checks import FAILS, check
from benchmarks.families.tiny import FAMILIES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument(
        "families",
        nargs="*",
        metavar="FAMILY",
        help="check only these, raise the first failure, and leave the table as it is",
    )
    chosen = parser.parse_args().families
    if unknown := [family for family in chosen if family not in FAMILIES]:
        parser.error(f"transformers has no causal family {unknown[0]!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    for family in chosen or FAMILIES:
        result = results[family] = check(family, raises=bool(chosen))
        print(f"{family}: {result.outcome}", result.note, flush=True)
    if not chosen:
        table.update(results)
    sys.exit(any(result.outcome == FAILS for result in results.values()))


if __name__ == "__main__":
    main()
