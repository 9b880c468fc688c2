"""What can be checked of the weight-only GEMM's CUDA kernels without a card."""

import ctypes
import functools
import itertools
import re
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor.dispatch import matmul
from mxtensor.quant_kernels.cast import reference
from mxtensor.quant_kernels.runtime import cuda_compiler, cuda_launch
from mxtensor.quant_kernels.weight_only.cuda import product, tiles
from mxtensor.serving.product import joined_product
from tests.support.helpers import relative_error

pytest.importorskip("cuda.bindings")
from tests.support.stubbed_gpu import H200

BF16, FP16 = torch.bfloat16, torch.float16
HOPPER_SHARED_BYTES = 227 * 1024


def packed(format, rows=64, length=64, swizzle=False):
    if format == "float8_e4m3":
        return mx.to_float8(torch.randn(rows, length), granularity=(128, 128))._packed
    return mx.to_mx(torch.randn(rows, length), format, swizzle=swizzle)._packed


def problems(bits):
    sizes = itertools.product((1, 8, 9, 17, 33, 64, 200, 512), (1, 8), (24, 2048, 6144, 28672))
    for tokens, groups, outputs in sizes:
        for steps, has_fp8_tokens in itertools.product((1, 32, 112), {False, bits == 4}):
            yield tiles.Problem(tokens, groups, (outputs,), steps, bits, 32, has_fp8_tokens)


def compile_for(capability, scheme, dtype, problem):
    tiling = tiles.choose(replace(H200, capability=capability), problem)
    for kernel in product.kernels_for(scheme, dtype, problem, tiling):
        cubin = cuda_compiler.machine_code(kernel.source, dict(kernel.constants), capability)
        assert kernel.source.stem.encode() in cubin


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (9, 0), (10, 0), (12, 0)], ids=str)
def test_each_format_compiles(capability):
    for format, dtype, tokens in ("mxfp4", BF16, 1), ("mxfp8", FP16, 64), ("nvfp4", BF16, 16):
        scheme = packed(format, swizzle=dtype == FP16).scheme
        problem = tiles.Problem(tokens, 1, (14336,), 32, scheme.format.element.bits)
        compile_for(capability, scheme, dtype, problem)


@pytest.mark.parametrize(("block", "capability"), [("row", (8, 0)), ((128, 128), (9, 0))], ids=str)
def test_float8_compiles(block, capability):
    scheme = mx.to_float8(torch.ones(1, 128), granularity=block)._packed.scheme
    compile_for(capability, scheme, BF16, tiles.Problem(32, 1, (14336,), 32, 8))


def test_folding_compiles():
    problem = tiles.Problem(64, 1, (14336,), 32, 4, has_fp8_tokens=True)
    compile_for((9, 0), packed("mxfp4").scheme, BF16, problem)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [(8, 6), (9, 0)], ids=str)
@pytest.mark.parametrize("format", product.FORMATS)
def test_every_tiling_compiles(capability, format):
    scheme = packed(format).scheme
    for problem in problems(scheme.format.element.bits):
        if not problem.has_fp8_tokens or (format, capability) == ("mxfp4", (9, 0)):
            compile_for(capability, scheme, BF16, problem)


@pytest.mark.parametrize("bits", [4, 8])
def test_every_tiling_fits_the_card_and_gives_each_split_a_step(bits):
    for problem in problems(bits):
        tiling = tiles.choose(H200, problem)
        if isinstance(tiling, tiles.ManyTokens):
            assert (
                tiling.resident * (tiling.shared_bytes(problem) + 1280)
                <= HOPPER_SHARED_BYTES + 1024
            )
            assert 1 <= tiling.splits <= min(problem.steps, 8)
        else:
            assert not problem.has_fp8_tokens
            assert tiling.shared_bytes(problem) <= 99 * 1024  # What sm_86 allows.


def test_there_are_tiles_for_any_division_of_the_tokens():
    tiling = tiles.FewTokens(32, 8, warps=4)
    for sizes in itertools.product((0, 1, 8, 9, 17), repeat=3):
        problem = tiles.Problem(sum(sizes), 3, (32,), 1, 4)
        assert sum(-(-size // 8) for size in sizes) <= problem.token_tiles(tiling)


def test_a_compilation_is_cached_on_disk_until_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    source, header = tmp_path / "fill.cu", tmp_path / "value.cuh"
    source.write_text(
        '#include "value.cuh"\nextern "C" __global__ void fill(int* p) { *p = A + B; }'
    )
    header.write_text("#define B 1")
    first = cuda_compiler.machine_code(source, {"A": 1}, (9, 0))
    with monkeypatch.context() as patch:
        patch.setattr(cuda_compiler, "_compile", None)
        assert cuda_compiler.machine_code(source, {"A": 1}, (9, 0)) == first
    header.write_text("#define B missing")
    with pytest.raises(
        RuntimeError, match=r'fill\.cu did not compile(.|\n)*"missing" is undefined'
    ):
        cuda_compiler.machine_code(source, {"A": 1}, (9, 0))


def test_the_driver_gets_the_struct_and_the_tensor_maps_as_c_lays_them_out(monkeypatch):
    from cuda.bindings import driver

    seen = {}

    def encode(**fields):
        seen.update(fields)
        encoded = driver.CUtensorMap()
        ctypes.memmove(encoded.getPtr(), bytes(range(128)), 128)
        return 0, encoded

    def launch(config, function, parameters, extra):
        first, second = (ctypes.c_void_p * 2).from_address(parameters)
        seen["bytes"] = ctypes.string_at(first, 24), ctypes.string_at(second, 128)
        return (0,)

    for name in "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuFuncGetAttribute":
        monkeypatch.setattr(driver, name, lambda *_: (0, 0))
    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(driver, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(cuda_launch, "_function", lambda *_: None)
    monkeypatch.setattr(cuda_launch, "_encoded", cuda_launch._encoded.__wrapped__)
    maps = (cuda_launch.TensorMap(1, shape=(40, 96), box=(8, 64), line=128),)
    kernel = cuda_launch.CudaKernel(None, (), threads=32, tensor_maps=maps)
    loaded = cuda_launch._LoadedKernel(kernel, torch.device("cpu"), ("8x", "P", "i", "f"))
    loaded.run(1, 1, 1, 0, *[None] * 5, 512, -1, 2.0)

    assert seen["bytes"][0].hex(" ", 8) == "0000000000000000 0002000000000000 ffffffff00000040"
    assert seen["bytes"][1] == bytes(range(128))
    assert [int(size) for size in (*seen["globalDim"], *seen["boxDim"])] == [96, 40, 64, 8]
    assert (seen["globalAddress"], seen["l2Promotion"].name[-4:]) == (512, "128B")


@pytest.fixture
def without_nvrtc(monkeypatch):
    def forget():
        cuda_compiler.compiler_refusal.cache_clear()
        matmul.forget_choices()

    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    forget()
    yield
    forget()


def test_without_nvrtc_triton_runs_and_explain_says_why(pretend, without_nvrtc):
    pretend((9, 0))
    layer = mx.quantize_weights(nn.Linear(64, 32, dtype=BF16), "mxfp4")
    with mx.trace() as log:
        layer(torch.ones(2, 64, dtype=BF16))
    assert [event.backend for event in log.events] == ["triton"]
    assert "cuda-bindings" in mx.explain(layer).layers[0].reason


def fields_of_problem():
    """The pointers and the ints of the kernels' struct, counted from its source."""
    source = (product._FOLDER / "problem.cuh").read_text()
    weight, problem = (
        re.search(rf"struct {name} {{(.*?)}};", source, re.S)[1] for name in ("Weight", "Problem")
    )
    pointers = problem.count("* ") + product.MOST_WEIGHTS * weight.count("* ")
    return pointers, len(re.findall(r"^  int \w+;", problem, re.M)) + product.MOST_WEIGHTS


@pytest.mark.parametrize(
    ("tokens", "launches"), [(1, ["few_tokens"]), (128, ["arrange_tokens", "many_tokens"])]
)
def test_joined_weights_take_the_launches_of_one(stubbed_gpu, monkeypatch, tokens, launches):
    weights = [packed("mxfp4", rows, 2048) for rows in (512, 128, 128)]
    x, residual = torch.ones(tokens, 2048, dtype=BF16), torch.ones(tokens, 768, dtype=BF16)
    layouts, load = set(), cuda_launch._load
    monkeypatch.setattr(cuda_launch, "_load", lambda *key: layouts.add(key[-1]) or load(*key))
    step = functools.partial(joined_product, casts_input=False, backend="auto")
    assert stubbed_gpu.count(lambda: step(x, weights, [None] * 3, residual))[0] == launches
    pointers, ints = fields_of_problem()
    assert {(len(layout), layout.count("i")) for layout in layouts} == {(pointers + ints, ints)}


@pytest.mark.parametrize(("granularity", "stride"), [("row", 1), ("tensor", 0)])
def test_a_weight_of_one_row_leaves_the_others_their_row_scales(stubbed_gpu, granularity, stride):
    weights = [mx.to_float8(torch.ones(n, 64), granularity=granularity)._packed for n in (8, 1)]
    product.joined_product(torch.ones(1, 64, dtype=BF16), weights, [None] * 2, BF16, None, None)
    *_, row_scale_stride = stubbed_gpu.arguments[-1][-1]
    assert row_scale_stride == stride


@pytest.mark.parametrize(("rows", "size"), [(130, 4552), (132, 4620)])
def test_the_scales_end_with_a_whole_word(rows, size, monkeypatch, stubbed_gpu):
    weight, given = packed("mxfp4", rows, 35 * 32), []
    monkeypatch.setattr(product, "launch_cuda", lambda *args: given.append(args[2]))
    x = torch.ones(128, 35 * 32, dtype=BF16)
    product.joined_product(x, [weight], [None], BF16, None, None)
    *_, scales = (tensor for tensor in given[-1] if tensor is not None)
    assert scales.nbytes == size
    assert torch.equal(scales.flatten()[: rows * 35], weight.scales.flatten())
    assert (scales is weight.scales) == (rows == 132)


def test_weights_of_different_formats_are_joined_too():
    weights = [packed("mxfp4", 24), packed("mxfp6_e2m3", 8)]
    x, bias, residual = torch.randn(5, 64), torch.randn(8), torch.randn(5, 32)
    got = joined_product(x, weights, [None, bias], residual, casts_input=False, backend="auto")
    values = torch.cat([reference.dequantize(weight, torch.float32) for weight in weights])
    assert relative_error(got, x @ values.t() + nn.functional.pad(bias, (24, 0)) + residual) < 1e-6
