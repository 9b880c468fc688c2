"""Run the kernels in Triton's interpreter, which must be chosen before they are imported.

This checks indexing and arithmetic on a CPU. FP8 is converted in software, as on Ampere. The
interpreter's NaN handling and fused multiply-add are replaced by what the hardware does, so the
bytes are proved only on a GPU.
"""

import itertools
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from mxtensor.quant_kernels.adamw import kernels as adamw_kernels
from mxtensor.quant_kernels.append import kernels as append_kernels
from mxtensor.quant_kernels.cast import reference
from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS
from mxtensor.quant_kernels.loss import kernels as loss_kernels
from mxtensor.quant_kernels.runtime import device
from tests.quant_kernels.adamw import cases as adamw_cases
from tests.quant_kernels.append import cases as append_cases
from tests.quant_kernels.cast.cases import (
    DIRECTIONS,
    SCHEMES,
    check_cast,
    check_dequantize,
    check_stacked,
)
from tests.quant_kernels.decoding import cases as decoding_cases
from tests.quant_kernels.fused import cases as fused_cases
from tests.quant_kernels.grouped import cases as grouped_cases
from tests.quant_kernels.loss import cases as loss_cases
from tests.quant_kernels.weight_only import cases as packed_cases
from tests.support import triton_kernels as gpu
from tests.support.helpers import assert_same, varied


def reduce_with_numpy(self, inputs):
    (values,) = inputs
    return self.to_tensor(np.max(values.handle.data, axis=self.axis), values.dtype)


def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """NumPy 2.4 no longer turns a one-element array into a loop bound."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def binary_op(self, a, b, op, run=interpreter.InterpreterBuilder.binary_op):
    """A comparison gets its operands' type, which Triton 3.9 then refuses as a mask."""
    result = run(self, a, b, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def patch_interpreter():
    interpreter._patch_lang_tensor = patch_tensor
    builder = interpreter.InterpreterBuilder
    builder.binary_op = binary_op
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    interpreter.ReduceOps.generic_reduce = reduce_with_numpy
    device._probe = gpu.small_processor(2)
    np.seterr(all="ignore")


def patch_bf16():
    """The interpreter holds bf16 as bits, and would multiply those."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def narrowed(x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(None, x, dtype)
        return handle(x.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    cast, dot, multiply = builder.cast_impl, builder.create_dot, builder.create_fmul
    builder.cast_impl = lambda self, x, dtype: narrowed(widened(x), dtype)
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    builder.create_fmul = lambda self, a, b: narrowed(
        multiply(self, widened(a), widened(b)), a.dtype
    )
    builder.get_bf16 = lambda self, value: narrowed(
        handle(np.array([value], np.float32), tl.float32), tl.bfloat16
    )


def casts():
    x = varied(135, 170, spread=4)
    x[5], x[:, 7], x[9] = 0, 0, x[9] * 2**-125
    overflowed = x.clone()
    overflowed[3, 40] = torch.inf
    # The interpreter is slow, so the schemes take turns. A GPU runs every pair.
    turns = itertools.cycle(
        [*((x, direction) for direction in DIRECTIONS), (overflowed, "both"), (x, "both")]
    )
    for index, (scheme, (matrix, direction)) in enumerate(
        zip(SCHEMES.values(), turns, strict=False)
    ):
        packed = check_cast(gpu, matrix, scheme, direction)[-1]
        check_dequantize(gpu, packed, torch.float32, transpose=index % 2 == 1)
    nvfp4 = reference.quantize(x, PACKED_FORMATS["nvfp4"])
    by_row = nvfp4._replace(tensor_scale=torch.rand(len(x), 1))
    check_dequantize(gpu, by_row, torch.float32, transpose=True)
    for matrix in x, overflowed:
        check_cast(gpu, matrix[:40], SCHEMES["nvfp4,1x16,four_or_six,128,swizzled"], "both")
    for prior in (0.0, 3.0):
        check_cast(gpu, x, SCHEMES["float8_e4m3,0x0,exact,32"], "both", torch.full((1, 1), prior))
    assert_same(gpu.hadamard(x), reference.hadamard(x))
    three = [varied(rows, 70) for rows in (64, 37, 32)]
    check_stacked(gpu, three, SCHEMES[fused_cases.FOLDED])
    check_stacked(gpu, three, SCHEMES["mxfp8,32x32,rceil,32,swizzled"])
    check_stacked(gpu, list(varied(32, 96).chunk(2, 1)), SCHEMES["nvfp4,1x16,exact,32,swizzled"])
    check_stacked(gpu, [varied(32, 64), varied(64, 32).t()], SCHEMES[fused_cases.MXFP8])
    for name in append_cases.CASES:
        print(name)
        append_cases.check(name, append_kernels, "cpu", torch.float32)


def fused():
    for name in fused_cases.CASES:
        print(name)
        fused_cases.check(name, gpu, "cpu", torch.float32)


def decoding():
    patch_bf16()
    for case in decoding_cases.CASES:
        print(case)
        decoding_cases.check_kernel(case, "cpu")


def grouped():
    for key in grouped_cases.KEYS:
        print(key)
        grouped_cases.check_cast(gpu, key, "cpu", torch.float32)
    grouped_cases.check_product(gpu, "cpu", torch.float32)


def packed():
    patch_bf16()
    device._probe = gpu.small_processor(4)
    for name in packed_cases.CASES:
        print(name)
        packed_cases.check(name, gpu, "cpu")


def loss():
    patch_bf16()
    for name, case in loss_cases.CASES.items():
        print(name)
        loss_cases.check(case, loss_kernels, "cpu", torch.float32)
    loss_cases.check(loss_cases.CASES["odd"], loss_kernels, "cpu", torch.bfloat16)
    loss_cases.check_non_finite(loss_kernels, "cpu", torch.float32)
    loss_cases.check_rescale(loss_kernels, "cpu", torch.bfloat16)


def adamw():
    patch_bf16()
    for dtype in adamw_cases.DTYPES:
        print(dtype)
        adamw_cases.check(adamw_kernels, adamw_cases.mixed(dtype), "cpu")
        adamw_cases.check_non_finite(adamw_kernels, "cpu", dtype)
    adamw_cases.check(adamw_kernels, adamw_cases.mixed(torch.bfloat16)[:1], "cpu", offset=1)


if __name__ == "__main__":
    patch_interpreter()
    torch.manual_seed(0)
    checks = adamw, casts, decoding, fused, grouped, loss, packed
    {check.__name__: check for check in checks}[sys.argv[1]]()
    print("all match")
