"""The sweep behind docs/reference/families.md. Run `python -m benchmarks.families` on a CPU.

`tiny.py` builds a model of each causal family in transformers, with the sizes in `fields.py`.
`checks.py` takes it through the library, and `table.py` writes the page.
"""
