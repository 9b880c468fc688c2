"""Every kernel compiles for each generation of card, with the arguments its launcher gives."""

import re

import pytest
import torch

from tests.quant_kernels.cast.cases import SCHEMES, routes
from tests.quant_kernels.fused import cases as fused_cases
from tests.quant_kernels.grouped import cases as grouped_cases
from tests.quant_kernels.weight_only import cases as packed_cases

pytest.importorskip("triton")


def on_targets(names, common):
    """The common variants cover every kernel. The others take minutes more."""
    return [
        pytest.param(
            target,
            name,
            marks=[] if name in common and target != 80 else pytest.mark.exhaustive,
            id=f"sm_{target}-{name}",
        )
        for name in names
        for target in (80, 90, 100, 120)
    ]


COMMON_SCHEMES = {
    "mxfp8,1x32,rceil,32,swizzled",
    "mxfp4,1x32,rceil,32,swizzled",
    "nvfp4,1x16,exact,32,swizzled",
    "float8_e4m3,1x0,rceil,128",
}
FIRST_OF_EACH_KIND = {case[0]: name for name, case in reversed(fused_cases.CASES.items())}.values()


@pytest.mark.parametrize(
    ("compiled", "key"), on_targets(SCHEMES, COMMON_SCHEMES), indirect=["compiled"]
)
def test_cast_and_dequantize_compile(compiled, key):
    from tests.support import triton_kernels as gpu

    scheme, x = SCHEMES[key], torch.empty(256, 512, dtype=torch.bfloat16)
    for _ in routes(scheme):
        (packed, _), _ = gpu.cast(
            x, scheme, rowwise=True, columnwise=True, seed=torch.zeros(1, dtype=torch.int64)
        )
    gpu.dequantize(packed, torch.bfloat16)
    gpu.dequantize(packed.with_row_tensor_scales(), torch.bfloat16)
    assert {kernel.name for kernel in compiled} >= {"cast_kernel", "dequantize_kernel"}


@pytest.mark.parametrize(
    ("compiled", "name"), on_targets(fused_cases.CASES, FIRST_OF_EACH_KIND), indirect=["compiled"]
)
def test_fused_kernels_compile(compiled, name):
    from tests.support import triton_kernels as gpu

    fused_cases.check(name, gpu, "cpu", torch.bfloat16, compare=False)
    assert compiled


@pytest.mark.parametrize(
    ("compiled", "key"), on_targets(grouped_cases.KEYS, COMMON_SCHEMES), indirect=["compiled"]
)
def test_grouped_kernels_compile(compiled, key):
    from tests.support import triton_kernels as gpu

    groups, seed = grouped_cases.uneven("cpu"), torch.zeros(1, dtype=torch.int64)
    x = torch.empty(256, 512, dtype=torch.bfloat16)
    stacked = grouped_cases.KEYS.index(key) % 2 == 1
    gpu.grouped_cast(
        x,
        groups,
        SCHEMES[key].unswizzled,
        rowwise=True,
        columnwise=True,
        stacked=stacked,
        seed=seed,
    )
    gpu.clear_tail(gpu.grouped_product(x, x.new_empty(3, 128, 512), groups), groups)
    gpu.grouped_product(x, x, groups)
    names = {"grouped_cast", "grouped_product", "clear_tail"}
    names |= {"grouped_amax"} if SCHEMES[key].outer_block else set()
    assert {kernel.name.removesuffix("_kernel") for kernel in compiled} == names


@pytest.mark.parametrize("compiled", [89, 90], indirect=True, ids="sm_{}".format)
def test_fp8_casts_round_once(compiled):
    """Through fp16, 1.0626 would become the tie 1.0625 and then 1.0, not the reference's 1.125."""
    from tests.support import triton_kernels as gpu

    x = torch.empty(256, 512)
    for key in "mxfp8", "mxfp8_e5m2", "nvfp4":
        scheme = next(s for s in SCHEMES.values() if s.format.name == key)
        compiled.clear()
        gpu.cast(x, scheme, rowwise=True, columnwise=False, seed=torch.zeros(1, dtype=torch.int64))
        ptx = "".join(kernel.asm["ptx"] for kernel in compiled)
        element = "e5m2" if "e5m2" in key else "e4m3"
        conversions = set(re.findall(r"cvt\.\S*satfinite\.e\dm\dx2\.\w+", ptx))
        assert conversions == {f"cvt.rn.satfinite.{element}x2.f32"}
        assert not re.search(r"cvt\.r\w\.f16(x2)?\.f32", ptx)


def wide_accesses(kernel):
    """How many of a kernel's loads from global memory take 16 bytes a thread."""
    return len(re.findall(r"ld\.global\S*\.v4|cp\.async\.cg", kernel.asm["ptx"]))


@pytest.mark.parametrize("compiled", [90], indirect=True)
@pytest.mark.parametrize("key", [fused_cases.MXFP8, fused_cases.FOLDED])
def test_a_stack_takes_the_launches_and_wide_loads_of_one_matrix(compiled, key):
    from tests.support import triton_kernels as gpu

    parts = [torch.empty(rows, 4096, dtype=torch.bfloat16) for rows in (256, 64, 64)]
    gpu.cast(torch.cat(parts), SCHEMES[key], rowwise=True, columnwise=True)
    gpu.cast_stacked(parts, SCHEMES[key], rowwise=True, columnwise=True)
    launches = [(kernel.name, wide_accesses(kernel)) for kernel in compiled]
    whole, stacked = launches[: len(launches) // 2], launches[len(launches) // 2 :]
    assert stacked == whole
    assert all(count > 0 for _, count in stacked)


@pytest.mark.parametrize("compiled", [80, 86], indirect=True, ids="sm_{}".format)
def test_ampere_packs_dequantizes_and_multiplies_without_fp8_instructions(compiled):
    from tests.support import triton_kernels as gpu

    x = torch.empty(256, 512, dtype=torch.bfloat16)
    for key in "mxfp4,1x32,rceil,32,swizzled", "nvfp4,1x16,exact,32,swizzled", fused_cases.MXFP8:
        (packed,), _ = gpu.cast(x, SCHEMES[key], rowwise=True, columnwise=False)
        gpu.dequantize(packed, torch.bfloat16)
    gpu.packed_product(*packed_cases.operands("mxfp8, three token tiles", "cpu"))
    assert len(compiled) >= 7
    assert not any(re.search(r"e4m3x2|e5m2x2", kernel.asm["ptx"]) for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= 99 * 1024  # What sm_86 allows.


@pytest.mark.parametrize(
    "compiled",
    [100, *(pytest.param(target, marks=pytest.mark.exhaustive) for target in (80, 90, 120))],
    indirect=True,
    ids="sm_{}".format,
)
def test_the_weight_only_gemm_compiles(compiled):
    from tests.support import triton_kernels as gpu

    for name in packed_cases.CASES:
        gpu.packed_product(*packed_cases.operands(name, "cpu"))
    names = [kernel.name for kernel in compiled]
    assert names.count("packed_product_kernel") == len(packed_cases.CASES)
    assert set(names) == {"packed_product_kernel", "sum_splits_kernel"}


def test_the_other_variants_compile(compiled):
    from tests.support import triton_kernels as gpu

    x = torch.empty(256, 1024, dtype=torch.bfloat16)
    for key in ("mxfp8,1x32,rceil,32,swizzled", "float8_e4m3,1x0,rceil,128"):
        (packed,), _ = gpu.cast(x, SCHEMES[key], rowwise=True, columnwise=False)
        gpu.cast(x.half(), SCHEMES[key], rowwise=False, columnwise=True)
        gpu.dequantize(packed, torch.float32, transpose=True)
    per_tensor = SCHEMES["float8_e4m3,0x0,exact,32"]
    gpu.cast(x, per_tensor, rowwise=True, columnwise=True, prior_amax=torch.ones(1, 1))
    gpu.hadamard(x)
    names = {"amax_kernel", "cast_kernel", "dequantize_kernel", "hadamard_kernel", "rows_kernel"}
    assert {kernel.name for kernel in compiled} == names
