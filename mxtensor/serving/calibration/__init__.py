"""Calibration: rounding weights so that the model's outputs, on sample inputs, change least.

From the top down:

- `run.py` is the entry. `samples.py` checks its batches, and `budget.py` spends its `bits`.
- `calibrator.py` loops over the blocks (`blocks.py`) of a copy of the model (`twin.py`).
- `block_run.py` loops over one block's layers, in the order that `survey.py` finds.
- `weights.py` packs one layer: `moments.py` sums its inputs, `hessian.py` factors them, and
  `rounding.py` chooses among the format's values (`grid.py`).
"""
