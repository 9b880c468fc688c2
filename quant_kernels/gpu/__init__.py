"""The Triton kernels, under the same names as their definitions in `reference`."""

from mxtensor.quant_kernels.gpu.cast_kernel import cast
from mxtensor.quant_kernels.gpu.decode_kernel import decode
from mxtensor.quant_kernels.gpu.hadamard_kernel import hadamard

__all__ = ["cast", "decode", "hadamard"]
