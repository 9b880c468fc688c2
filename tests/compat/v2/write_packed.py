"""Writes `packed.pt`: pickled layers in Float8, and in NVFP4 with a tensor scale for each row.

Run it as `python -m tests.compat.v2.write_packed`, and never once this version is released.
"""

from pathlib import Path

import torch
from torch import nn

import mxtensor as mx
from tests.tensor.test_row_tensor_scales import from_codes

if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    formats = {"0": "float8_tensorwise", "1": "float8_rowwise", "2": "float8_blockwise"}
    mx.quantize_weights(model, formats, "float8", filter_fn=lambda *_: True)
    mx.quantize_weights(model[3], "nvfp4").load_state_dict({"weight": from_codes(32, 32)[0]}, False)
    x = torch.randn(2, 32)
    stored = {"model": model, "x": x, "y": model(x).detach()}
    torch.save(stored, Path(__file__).with_name("packed.pt"))
