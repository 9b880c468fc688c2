"""The rounding of one weight, against its definition."""

import pytest
import torch

import mxtensor as mx
from mxtensor.quant_kernels.formats import elements, layouts
from mxtensor.quant_kernels.formats.table import MX_FORMATS
from mxtensor.serving.calibration import hessian, rounding
from mxtensor.serving.calibration.grid import Grid
from mxtensor.serving.calibration.moments import Moments
from tests.serving.calibration.models import correlated, mlp, packed


def moments_of(x, original=None):
    moments = Moments(1, x.shape[1], x.device)
    moments.add(x, 0.5, original=original)
    return moments


def rounded(weight, moments, format):
    """The weight's values and each one's scale."""
    grid = Grid(MX_FORMATS[format], weight.device)
    factored = hessian.factor(moments, grid.block)
    lacking, ones = moments.lacking(weight[None], slice(None)), weight.new_ones(len(weight))
    codes, scales = rounding.round_weight(weight[None], lacking, ones, factored, grid)
    scales = grid.scales[scales.long()].repeat_interleave(grid.block, 1)
    values = elements.values_of(layouts.unpack_bits(codes, grid.element.bits), grid.element)
    return values * scales, scales, factored


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_each_column_is_rounded_from_the_optimum_given_those_before_it(format, device):
    x, weight = correlated(500, 224).to(device), torch.randn(24, 224, device=device)
    got, scales, (order, upper, _, unit) = rounded(weight, moments_of(x), format)
    order, x = order[0], x.double()
    damped = (upper[0] @ upper[0].T * unit[0]).double()
    damping = damped - (x.T @ x)[order][:, order]
    assert (damping - damping.diag().diag()).abs().max() < 1e-5 * damped.max()
    weight, got, scales = (matrix[:, order].double() for matrix in (weight, got, scales))
    agreed = 0
    for j in range(224):
        pull = damped[j:, :j] @ (weight - got)[:, :j].T
        best = weight[:, j] + torch.linalg.solve(damped[j:, j:], pull)[0]
        want = elements.round_to((best / scales[:, j]).float(), MX_FORMATS[format].element)
        agreed += (want * scales[:, j] == got[:, j]).sum().item()
    assert agreed > 0.998 * weight.numel()  # fp32 may fall on the other side of a tie.


def test_it_makes_up_for_a_systematic_error_in_its_inputs_but_not_for_noise(device):
    # Drawn on the CPU, so that every device gets the same numbers.
    x, weight, noise = (torch.randn(rows, 64).to(device) for rows in (1024, 48, 1024))
    got = rounded(weight, moments_of(x, original=1.25 * x), "mxint8")[0]
    gain = (got * weight).sum() / weight.square().sum()
    assert gain.item() == pytest.approx(1.25, abs=0.04)
    # Least squares would move the weight by 0.5 * sqrt(64 / 1024), which is 0.125.
    got = rounded(weight, moments_of(x, original=x + 0.5 * noise), "mxint8")[0]
    assert (got - weight).norm() / weight.norm() < 0.04


def test_it_does_not_chase_the_huge_errors_of_a_few_tokens(device):
    x, weight, missing = torch.randn(2048, 64), torch.randn(48, 64), 0.1 * torch.randn(2048, 48)
    # Like the patches in which ViT keeps its huge activations: alike, and all wrong in one way.
    x[::32, :4] += 8
    missing[::32] += 100 * torch.randn(48)
    x, weight, missing = (tensor.to(device) for tensor in (x, weight, missing))
    moments = Moments(1, 64, x.device)
    moments.add(x, 0.5, original=x, missing=missing)
    # Least squares would move the weight by more than half of its size.
    assert (rounded(weight, moments, "mxint8")[0] - weight).norm() / weight.norm() < 0.04


def test_the_halves_do_not_depend_on_how_the_tokens_are_batched():
    model, x = mlp(), correlated(40, 72)
    whole, by_rows = (packed(model, calibration=batches) for batches in ([x], x.split(1)))
    assert (whole[2].weight.dequantize() == by_rows[2].weight.dequantize()).float().mean() > 0.99


def loss_against_nearest(weight, calibration, x, device):
    """The squared error of the calibrated weight on `x`, over that of nearest rounding."""
    got = rounded(weight.to(device), moments_of(calibration.to(device)), "mxfp4")[0].cpu()
    nearest = mx.to_mx(weight, "mxfp4").dequantize()
    return (x @ (got - weight).T).square().sum() / (x @ (nearest - weight).T).square().sum()


def test_a_few_outsized_tokens_do_not_drown_out_the_others(device):
    x, weight = torch.randn(2048, 128), torch.randn(48, 128)
    # Like first tokens: all alike, and huge in two channels that have large weights.
    x[::256] = 3 * torch.randn(128)
    x[::256, [3, 70]] = torch.tensor([500.0, 400.0])
    weight[:, [3, 70]] *= 20
    # If they counted in full, the other tokens' loss would be about 20.
    assert loss_against_nearest(weight, x, torch.randn(512, 128), device) < 3
    assert loss_against_nearest(weight, x, x[:1], device) < 0.8


def test_a_few_narrow_documents_do_no_harm_to_others(device):
    def documents(count):
        """Each one's tokens lie near eight directions of its own."""
        tokens = torch.randn(count, 512, 8) @ torch.randn(count, 8, 128)
        return (tokens + 0.3 * torch.randn_like(tokens)).flatten(0, 1)

    # With the least damping, it would be about 2.
    assert loss_against_nearest(torch.randn(48, 128), documents(8), documents(32), device) < 1.1


@pytest.mark.parametrize("format", MX_FORMATS)
def test_the_tables_round_as_the_reference_does(format, device):
    element = MX_FORMATS[format].element
    values = torch.randn(4000, device=device) * element.max / 2
    got = Grid(MX_FORMATS[format], values.device).nearest(values)
    assert torch.equal(got, elements.round_to(values, element))
