"""Tensor cores through PyTorch's scaled matmul: block scales on Blackwell, Float8 from Ada on.

This file decides what they can take and brings operands into the shapes they insist on;
`scaled_mm` makes the calls.
"""

import torch
from torch import Tensor

from mxtensor.dispatch.backends import scaled_grouped_mm, scaled_mm
from mxtensor.dispatch.operands import Gemm, OperandSpec
from mxtensor.quant_kernels.formats.layouts import pad_to
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import round_up
from mxtensor.quant_kernels.formats.table import E5M2, WHOLE
from mxtensor.quant_kernels.runtime.device import DeviceFacts, device_facts

_BLOCK_SCALED_CALLS = {
    ("mxfp8", "mxfp8"): scaled_mm.mxfp8,
    ("mxfp8", "mxfp8_e5m2"): scaled_mm.mxfp8,
    ("mxfp8_e5m2", "mxfp8"): scaled_mm.mxfp8,
    ("mxfp4", "mxfp4"): scaled_mm.mxfp4,
    ("nvfp4", "nvfp4"): scaled_mm.nvfp4,
}
_MXFP4_CAPABILITIES = ((10, 0), (10, 3))


def refusal(
    facts: DeviceFacts, a: OperandSpec, b: OperandSpec, out_dtype: torch.dtype
) -> str | None:
    """The reason why cuBLAS can't multiply these operands on this device, or None."""
    if not facts.has_fp8:
        return f"cuBLAS needs an NVIDIA GPU of sm_89 or later, not {facts}"
    if a.format is None or b.format is None:
        return "cuBLAS needs both operands quantized"
    if not (a.blocks_along_k and b.blocks_along_k):
        return "cuBLAS needs blocks that lie along the contracted axis"
    if a.grouped:
        return scaled_grouped_mm.refusal(facts, a, b, out_dtype)
    if out_dtype == torch.float64:
        return "cuBLAS has no float64 output"
    if a.format.element == b.format.element == E5M2:
        return "cuBLAS can't multiply two E5M2 operands"
    if a.format.is_float8 and b.format.is_float8:
        has_blocks = any(spec.block is not None and spec.block[1] != WHOLE for spec in (a, b))
        if has_blocks and not facts.has_vector_scales:
            return f"cuBLAS has 128-element fp32 scales only on Hopper with CUDA 12.9+, not {facts}"
        return None
    if not facts.has_block_scales:
        return f"cuBLAS has block scales only on Blackwell, not {facts}"
    if (a.format.name, b.format.name) not in _BLOCK_SCALED_CALLS:
        return f"cuBLAS can't multiply {a.format.name} by {b.format.name}"
    if a.has_row_tensor_scales or b.has_row_tensor_scales:
        return "cuBLAS takes one NVFP4 tensor scale for each operand, not one for each row"
    if a.format.name == "mxfp4" and facts.capability not in _MXFP4_CAPABILITIES:
        return f"PyTorch has an MXFP4 matmul only for sm_100 and sm_103, not {facts}"
    return None


def run(gemm: Gemm) -> Tensor:
    """The GEMM on cuBLAS. PyTorch's scaled matmul takes no batch, so a batch is a loop."""
    a, b = gemm.a.along_k(), gemm.b.along_k()
    if gemm.batch == 1:
        return _multiply(a, b, gemm)
    pairs = zip(a.split(gemm.batch), b.split(gemm.batch), strict=True)
    return torch.cat([_multiply(*pair, gemm) for pair in pairs])


def _multiply(a: Packed, b: Packed, gemm: Gemm) -> Tensor:
    """One product: pad the operands as cuBLAS needs them, make the call, and crop the result."""
    m, n = a.rows, b.rows
    float8 = a.scheme.format.is_float8

    # Both need the same padded K, and block scales must be swizzled.
    padded_alike = a.scheme is b.scheme or a.width == b.width
    scales_are_ready = float8 or (a.scheme.swizzled and b.scheme.swizzled)
    if not (padded_alike and scales_are_ready):
        align = max(a.scheme.align, b.scheme.align, a.scheme.block[1], b.scheme.block[1])
        a = a.with_layout(a.scheme.replace(align=align, swizzled=not float8))
        b = b.with_layout(b.scheme.replace(align=align, swizzled=not float8))
    if n % 16:
        b = b.padded_to(round_up(n, 16))

    bias = gemm.bias
    if bias is not None:
        if b.rows != n:
            bias = pad_to(bias[None], 1, b.rows)[0]
        # A slice of a packed bias may be strided or misaligned, which PyTorch does not check.
        if not bias.is_contiguous() or bias.storage_offset() % 16:
            bias = bias.clone()

    # A padded product does not fit in the caller's memory.
    out = gemm.out if b.rows == n else None
    if not float8:
        call = _BLOCK_SCALED_CALLS[a.scheme.format.name, b.scheme.format.name]
        product = call(a, b, bias, gemm.out_dtype, out)
    elif a.scheme.block[1] != WHOLE or b.scheme.block[1] != WHOLE:
        if m % 4:
            a = a.padded_to(round_up(m, 4))
            out = None
        product = scaled_mm.float8_blocks(a, b, bias, gemm.out_dtype, out)
    else:
        facts = device_facts(a.codes.device)
        product = scaled_mm.float8(
            a, b, bias, gemm.out_dtype, out, facts, fast_accumulation=gemm.fast_accumulation
        )
    return product if product.shape == (m, n) else product[:m, :n].contiguous()
