"""The Triton kernels, named as their definitions in the `reference` modules."""

from mxtensor.quant_kernels.gpu.activation_kernel import activation_backward
from mxtensor.quant_kernels.gpu.attention_kernel import attend
from mxtensor.quant_kernels.gpu.cast_kernel import cast
from mxtensor.quant_kernels.gpu.decode_kernel import decode
from mxtensor.quant_kernels.gpu.elementwise_kernels import evaluate, rotate
from mxtensor.quant_kernels.gpu.grouped_cast_kernel import grouped_cast
from mxtensor.quant_kernels.gpu.grouped_product_kernel import clear_tail, grouped_product
from mxtensor.quant_kernels.gpu.hadamard_kernel import hadamard
from mxtensor.quant_kernels.gpu.norm_kernels import norm_backward, normalize
from mxtensor.quant_kernels.gpu.packed_product_kernel import packed_product

__all__ = [
    "activation_backward",
    "attend",
    "cast",
    "clear_tail",
    "decode",
    "evaluate",
    "grouped_cast",
    "grouped_product",
    "hadamard",
    "norm_backward",
    "normalize",
    "packed_product",
    "rotate",
]
