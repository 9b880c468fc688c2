"""The CUDA kernels of the weight-only GEMM give the reference's results, on a GPU."""

import concurrent.futures
import itertools

import pytest
import torch

import mxtensor as mx
from mxtensor.quant_kernels.cast import operators, reference
from mxtensor.quant_kernels.formats.layouts import pack_bits
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import parse_scheme
from mxtensor.quant_kernels.runtime.device import device_facts
from mxtensor.quant_kernels.weight_only.cuda import tiles
from mxtensor.quant_kernels.weight_only.operators import joined_product
from tests.support.helpers import relative_error, varied

pytestmark = pytest.mark.gpu

BF16, FP16 = torch.bfloat16, torch.float16
# Each group's tokens, each weight's outputs, and K.
SHAPES = {
    "one token": ([1], [256], 1024),
    "odd in every size": ([7], [33], 75),
    "joined": ([13], [70, 33, 130], 1112),
    "joined, two token tiles": ([150], [260, 8], 2880),
    "long rows": ([40], [904], 20_000),
    "long rows, sixty tokens": ([60], [904], 5_000),
    "many rows": ([5], [19_000], 288),
    "experts, most idle": ([0, 3, 0, 20, 1] + [0, 0, 2] * 20, [40], 352),
    "experts, many tokens": ([70, 0, 1, 200], [136], 608),
}
MX_FORMATS = "mxfp8", "mxfp4", "nvfp4"
FLOAT8_BLOCKS = {"per tensor": "tensor", "per row": "row", "in squares": (128, 128)}


def packed(values, format, swizzle=False):
    if format in FLOAT8_BLOCKS:
        weight = mx.to_float8(values, granularity=FLOAT8_BLOCKS[format])._packed
    elif format == "nvfp4 by row":
        weight = mx.to_mx(values, "nvfp4", swizzle=swizzle)._packed
        weight = weight._replace(tensor_scale=weight.tensor_scale * torch.rand(len(values), 1))
    else:
        weight = mx.to_mx(values, format, swizzle=swizzle)._packed
    return weight.map(torch.Tensor.cuda)


def exact_product(x, weight, bias, sizes):
    # An fp32 scale that varies along a row is applied before the product, which rounds the weight.
    is_rounded = weight.scheme.format.is_float8 and weight.scheme.block[1] == 128
    values = reference.dequantize(weight, x.dtype if is_rounded else torch.float32)
    weights = values.double().chunk(len(sizes))
    groups = zip(x.double().split(sizes), weights, bias.chunk(len(sizes)), strict=True)
    return torch.cat([rows @ matrix.t() + own for rows, matrix, own in groups])


def needs_hopper():
    if not tiles.has_many_tokens_kernel(device_facts(torch.device("cuda", 0))):
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("format", "dtype", "swizzle"),
    [
        ("mxfp4", BF16, False),
        ("mxfp4", FP16, True),
        ("mxfp8", BF16, True),
        ("mxfp8", FP16, False),
        ("nvfp4", BF16, True),
        ("nvfp4", FP16, False),
        ("nvfp4 by row", BF16, True),
        ("per tensor", FP16, False),
        ("per row", BF16, False),
        ("in squares", BF16, False),
    ],
)
def test_ragged_shapes_match_float64_and_repeat(shape, format, dtype, swizzle):
    sizes, outputs, length = SHAPES[shape]
    rows = [len(sizes) * count for count in outputs]
    weights = [
        packed(varied(n, length, spread=1) * torch.rand(n, 1), format, swizzle) for n in rows
    ]
    biases = [torch.randn(n).to("cuda", dtype) * 20 for n in rows]
    # What lies beside the input must not be read.
    x = torch.full((sum(sizes), length + 8), torch.nan, dtype=dtype, device="cuda")[:, :length]
    x.copy_(torch.randn(x.shape))
    bounds = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device="cuda")
    options = {"dtype": dtype, "bounds": bounds if len(sizes) > 1 else None}

    got = joined_product(x, weights, biases, **options)
    pairs = zip(weights, biases, strict=True)
    want = torch.cat([exact_product(x, weight, bias, sizes) for weight, bias in pairs], 1)
    torch.testing.assert_close(got.double(), want, rtol=torch.finfo(dtype).eps, atol=0.02)

    residual = torch.randn_like(got)
    again = joined_product(x, weights, biases, residual=residual, **options)
    assert torch.equal(again, got + residual)


def every_code_under_every_scale(format):
    """A weight with a row for each scale byte, and its values. Codes that would overflow are 0."""
    scheme = mx.to_mx(torch.ones(1, 32), format, swizzle=False)._packed.scheme
    bits = scheme.format.element.bits
    codes = (torch.arange(256) % 2**bits).to(torch.uint8).repeat(256, 1)
    if bits == 8:
        codes[codes & 0x7F == 0x7F] = 0
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, scheme.blocks_in(256))
    tensor_scale = torch.tensor([[0.25]]) if format == "nvfp4" else None

    def weight():
        return Packed(pack_bits(codes, bits), scales, tensor_scale, scheme, 256)

    codes[reference.dequantize(weight(), torch.float32).abs() > torch.finfo(BF16).max] = 0
    return weight().map(torch.Tensor.cuda), reference.dequantize(weight(), BF16).cuda()


@pytest.mark.parametrize("tokens", [8, 128])
@pytest.mark.parametrize("format", MX_FORMATS)
def test_every_code_under_every_scale_byte_is_exact(format, tokens):
    weight, values = every_code_under_every_scale(format)
    identity = torch.eye(256, dtype=BF16, device="cuda")
    got = [joined_product(x, [weight], [None], dtype=BF16) for x in identity.split(tokens)]
    assert values.isnan().any()
    torch.testing.assert_close(torch.cat(got).t(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("format", [*MX_FORMATS, "per row", "in squares"])
def test_a_nan_spoils_its_own_row_or_token_and_no_other(format, tokens):
    # Rows of 11 or 22 scales, so that a word of them reaches into the next row.
    weight, x = packed(torch.randn(40, 352), format), torch.randn(tokens, 352).to("cuda", BF16)
    weight.scales[5, 0] = weight.scales[9, -1] = 255 if format in MX_FORMATS else torch.nan
    spoiled_rows = [5, 9]
    if weight.scheme.format.element.bits == 8:
        weight.codes[20, 77], weight.codes[21, 350] = 0x7F, 0xFF
        spoiled_rows += [20, 21]
    x[1, 100] = torch.nan
    want = torch.zeros(tokens, 40, dtype=torch.bool, device="cuda")
    want[1] = want[:, spoiled_rows] = True
    assert torch.equal(joined_product(x, [weight], [None], dtype=BF16).isnan(), want)


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("shape", ["joined", "joined, two token tiles", "long rows"])
def test_fp8_tokens_fold_the_weights(shape, swizzle):
    needs_hopper()
    sizes, outputs, length = SHAPES[shape]
    # Rows far apart in size, so that a neighbour's scale would flush a row to zero.
    magnitudes = [2.0 ** (torch.arange(n) % 2 * 40 - 20)[:, None] for n in outputs]
    weights = [packed(varied(len(m), length, spread=1) * m, "mxfp4", swizzle) for m in magnitudes]
    weights[0].scales.view(-1)[0] = 255
    x = varied(sizes[0], length, spread=1).to("cuda", BF16)
    fp8 = operators.cast_rows(x, parse_scheme("float8_e4m3,1x0,rceil,128"))

    got = joined_product(fp8, weights, [None] * len(weights), dtype=BF16)
    values = torch.cat([reference.dequantize(weight, torch.float32) for weight in weights])
    want = reference.dequantize(fp8, torch.float32).double() @ values.double().t()
    assert got[:, 0].isnan().all()
    assert ((got - want).norm(dim=0) / want.norm(dim=0))[1:].max() < 1e-2


def test_unaligned_and_transposed_operands_are_copied():
    weight = packed(torch.randn(40, 96), "nvfp4")
    shifted = weight.map(
        lambda part: part.new_empty(part.numel() + 1)[1:].view_as(part).copy_(part)
    )
    x = torch.randn(96, 6).to("cuda", BF16).t()
    want = joined_product(x.contiguous(), [weight], [None], dtype=BF16)
    assert torch.equal(joined_product(x, [shifted], [None], dtype=BF16), want)


@pytest.mark.parametrize("tokens", [2, 128])
def test_a_chain_in_a_graph_waits_for_its_inputs_and_weights(tokens):
    """Each kernel may start before the one ahead of it ends."""
    sources = [packed(torch.randn(2048, 2048) / 45, "mxfp4") for _ in range(2)]
    weight = sources[0].map(torch.empty_like)
    x = torch.randn(tokens, 2048).to("cuda", BF16)

    def chain(wait):
        y = x
        for index in range(12):
            if index % 3 == 0:
                for part, source in zip(
                    weight.tensors(), sources[index % 2].tensors(), strict=True
                ):
                    torch.add(source, 0, out=part)
            wait()
            y = joined_product(y, [weight], [None], dtype=BF16)
        return y

    want = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(got, want)


@pytest.mark.parametrize("activations", [None, "mxfp8"])
def test_a_layer_repeats_by_its_plan_on_any_thread(activations):
    layer = torch.nn.Linear(512, 384, device="cuda", dtype=BF16).requires_grad_(False)
    mx.quantize_weights(layer, "mxfp4", activations)
    # 100 tokens reach `many_tokens`. Cards without that kernel dequantize past 64.
    has_many_tokens = tiles.has_many_tokens_kernel(device_facts(torch.device("cuda", 0)))
    for tokens in 1, 20, 100 if has_many_tokens else 64:
        x = torch.randn(tokens, 512).to("cuda", BF16)
        with mx.trace() as log:
            want = layer(x)
        assert [event.backend for event in log.events if event.op == "matmul"] == ["nvrtc"]
        with mx.use_backend("emulated"):
            assert relative_error(want, layer(x)) < 5e-3
        assert all(torch.equal(layer(x), want) for _ in range(3))
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(layer, x).result(), want)
