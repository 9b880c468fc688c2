"""Collectives that send quantized bytes, and the GEMMs and parallel styles that use them."""

from mxtensor.training.parallel.all_to_all import all_to_all
from mxtensor.training.parallel.fsdp import quantize_weight_gathers
from mxtensor.training.parallel.functions import (
    all_gather_matmul,
    matmul_all_gather,
    matmul_all_reduce,
    matmul_reduce_scatter,
)
from mxtensor.training.parallel.styles import FusedColwiseParallel, FusedRowwiseParallel
from mxtensor.training.parallel.workspace import FusedConfig, FusedWorkspace

__all__ = [
    "FusedColwiseParallel",
    "FusedConfig",
    "FusedRowwiseParallel",
    "FusedWorkspace",
    "all_gather_matmul",
    "all_to_all",
    "matmul_all_gather",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "quantize_weight_gathers",
]
