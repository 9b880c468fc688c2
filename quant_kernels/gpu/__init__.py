"""The Triton kernels, named as their definitions in `reference` and `fused_reference`."""

from mxtensor.quant_kernels.gpu.activation_kernel import activation_backward
from mxtensor.quant_kernels.gpu.cast_kernel import cast
from mxtensor.quant_kernels.gpu.decode_kernel import decode
from mxtensor.quant_kernels.gpu.elementwise_kernels import evaluate, rotate
from mxtensor.quant_kernels.gpu.hadamard_kernel import hadamard
from mxtensor.quant_kernels.gpu.norm_kernels import norm_backward, normalize

__all__ = [
    "activation_backward",
    "cast",
    "decode",
    "evaluate",
    "hadamard",
    "norm_backward",
    "normalize",
    "rotate",
]
