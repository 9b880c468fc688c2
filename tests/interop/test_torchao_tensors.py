import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchao
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

import mxtensor as mx
from tests.support.helpers import assert_same, matmuls, varied
from tests.tensor.test_casts import CASTS

ELEMENTS = [torch.float8_e4m3fn, torch.float8_e5m2, "fp6_e2m3", "fp6_e3m2", torch.float4_e2m1fn_x2]
THEIRS = {
    f"{element} swizzled={swizzled}": lambda x, element=element, swizzled=swizzled: MXTensor.to_mx(
        x, element, is_swizzled_scales=swizzled
    )
    for element in ELEMENTS
    for swizzled in (True, False)
}
THEIRS["nvfp4"] = NVFP4Tensor.to_nvfp4
THEIRS["nvfp4 two-level"] = lambda x: NVFP4Tensor.to_nvfp4(
    x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()), is_swizzled_scales=True
)
for granularity in (PerTensor(), PerRow(), PerBlock([1, 128]), PerBlock([128, 128])):
    THEIRS[str(granularity)] = lambda x, g=granularity: Float8Tensor.from_hp(x, granularity=g)


def assert_same_values(ours, theirs):
    """torchao multiplies NVFP4's two scales first, which can move the last bit."""
    tolerance = 2e-7 if ours.format == "nvfp4" else 0
    torch.testing.assert_close(ours.dequantize(), theirs.dequantize(), rtol=tolerance, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", THEIRS)
def test_from_torchao_and_back(name, transposed):
    theirs = THEIRS[name](varied(256, 384))
    theirs = theirs.t() if transposed else theirs
    ours = mx.from_torchao(theirs)
    assert_same_values(ours, theirs)
    assert_same(mx.to_torchao(ours).qdata.view(torch.uint8), theirs.qdata.view(torch.uint8))


@pytest.mark.parametrize("shape", [(130, 256), (2, 3, 128)])
@pytest.mark.parametrize("name", sorted(CASTS.keys() - {"mxint8"}))
def test_to_torchao_and_back(name, shape):
    ours = CASTS[name](varied(*shape))
    theirs = mx.to_torchao(ours)
    assert_same_values(ours, theirs)
    assert_same(mx.from_torchao(theirs).dequantize(), ours.dequantize())


def test_experts_with_a_tensor_scale_each():
    stack = varied(3, 8, 32) * torch.tensor([1.0, 40.0, 0.03]).view(3, 1, 1)
    scales = per_tensor_amax_to_scale(stack.abs().amax((1, 2), keepdim=True))
    theirs = NVFP4Tensor.to_nvfp4(stack, per_tensor_scale=scales)
    ours = mx.from_torchao(theirs)
    assert_same_values(ours, theirs)
    with pytest.raises(ValueError, match="no tensor scale for each row"):
        mx.to_torchao(ours)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.to_torchao(mx.to_mx(varied(4, 32), "mxint8")), "torchao has no mxint8"),
        (lambda: mx.to_torchao(mx.to_mx(varied(4, 40))), "whole blocks"),
        (lambda: mx.to_torchao(mx.to_mx(varied(32, 2, 2), axis=0)), "move the axis last"),
        (lambda: mx.from_torchao(MXTensor.to_mx(varied(4, 32), ELEMENTS[0], 16)), "blocks of 32"),
        (lambda: mx.from_torchao(torch.ones(2)), "expected torchao's"),
        (lambda: mx.TorchAOConfig(recipe="fp3"), "unknown recipe"),
    ],
)
def test_what_the_other_side_cannot_hold_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_quantize_converts_in_place():
    model = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval()
    weight = model.linear1.weight
    torchao.quantize_(model, mx.TorchAOConfig(recipe="mxfp4"))
    with mx.trace() as log, torch.no_grad():
        model(varied(2, 5, 64))
    assert model.linear1.weight is weight
    assert [event.formats for event in matmuls(log)] == [("mxfp4", "mxfp4")] * 2


def test_importing_mxtensor_does_not_import_torchao():
    code = "import sys, mxtensor; print({'torchao', 'transformers'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert output.strip() == b"set()"


def test_dimensions_of_size_one_keep_their_axis():
    row = varied(1, 128)
    for tensor in (mx.to_mx(row).t(), mx.to_float8(row, granularity="row", axis=0)):
        assert_same(mx.from_torchao(mx.to_torchao(tensor)).dequantize(), tensor.dequantize())
    with pytest.raises(ValueError, match="single FP4 column"):
        mx.to_torchao(mx.to_mx(row, "mxfp4").t())
