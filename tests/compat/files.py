"""Reads the compressed files, by default in `v1`. Importing this module imports nothing of mxtensor."""

import gzip
import io
from pathlib import Path

import torch

FOLDER = Path(__file__).parent / "v1"


def load(name, folder=FOLDER, *, weights_only=False):
    """Return the objects of one stored group, by name."""
    data = gzip.decompress((folder / f"{name}.pt.gz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=weights_only)
