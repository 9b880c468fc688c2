"""Rounding one weight, so that the layer's output comes closest to the original model's.

With `x` the layer's inputs in the quantized model, and `y` the outputs that are wanted, the rounded
weight `Q` should make `|x @ Q.T - y|^2` small. That takes two steps:

1. Least squares gives the best weight that is not rounded. It makes up for earlier layers' errors,
   as far as a linear map can.
2. Its columns are rounded one by one, and each one's error is passed on to those still to come, in
   the proportion in which their inputs can stand in for its own. This is GPTQ's error feedback,
   https://arxiv.org/abs/2210.17323, in a form that needs one Cholesky factor and no inverse.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor.quant_kernels.formats import elements, layouts
from mxtensor.serving.calibration.grid import Grid
from mxtensor.serving.calibration.hessian import Factored

# Columns whose errors are passed on to all later ones in one GEMM.
_PANEL = 128


def round_weight(
    weight: Tensor, lacking: Tensor | None, tensor_scales: Tensor, factored: Factored, grid: Grid
) -> tuple[Tensor, Tensor]:
    """The codes of a weight's elements and of its scales, as `Packed` holds them.

    Args:
        weight: fp32 `[experts, N, K]`.
        lacking: What `Moments.lacking` gives for it.
        tensor_scales: `[N]`, NVFP4's tensor scale for each row, or ones.
        factored: The Hessian of its inputs.
        grid: The format.
    """
    order, upper, least_damped, unit = factored

    def as_columns(matrix: Tensor) -> Tensor:
        """`[experts, width, N]`, so that each column is contiguous, in the order of rounding."""
        padded = F.pad(matrix / tensor_scales[:, None], (0, order.shape[1] - matrix.shape[2]))
        return padded.mT.gather(1, order[..., None].expand_as(padded.mT))

    columns = as_columns(weight)
    if lacking is not None:
        columns += _correction(as_columns(lacking / unit), least_damped)
    values, scales = _with_feedback(columns, upper, grid)

    block_order = order[:, :: grid.block] // grid.block
    values, scales = _as_rows(values, order), _as_rows(scales, block_order)
    codes = layouts.pack_bits(elements.encode(values, grid.element), grid.element.bits)
    return codes, scales.to(torch.uint8)


def _correction(lacking: Tensor, upper: Tensor) -> Tensor:
    """The least-squares change of the weight, less the share of it that fits only chance.

    In each of the inputs' uncorrelated directions, the two halves of the tokens each give an
    estimate. Their difference is all noise, and their sum has just as much of it.
    """
    first, second = (
        torch.linalg.solve_triangular(upper, half[None], upper=True) for half in lacking
    )
    both = first + second
    noise = (first - second).norm(dim=2, keepdim=True) / both.norm(dim=2, keepdim=True)
    trust = (1 - noise.square()).nan_to_num(0).clamp(min=0)
    correction: Tensor = torch.linalg.solve_triangular(upper.mT, both * trust, upper=False)
    return correction


def _as_rows(columns: Tensor, order: Tensor) -> Tensor:
    """The inverse of `as_columns`, with the experts one under another."""
    restored = torch.empty_like(columns).scatter_(1, order[..., None].expand_as(columns), columns)
    return restored.mT.flatten(0, 1).contiguous()


def _with_feedback(columns: Tensor, upper: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Round `[experts, width, N]` columns in turn. Returns their elements and scales' codes.

    The loss is the sum over the columns j of `pivot[j]^2 * (target[j] - rounded[j])^2`, where
    `target[j]` is column j plus each earlier column i's error times `upper[i, j] / pivot[j]`.
    """
    pivots = upper.diagonal(dim1=1, dim2=2)[..., None]
    targets = columns.clone()
    values = torch.empty_like(columns)
    scale_codes = []
    for start in range(0, columns.shape[1], _PANEL):
        panel, later = slice(start, start + _PANEL), slice(start + _PANEL, None)
        feedback = upper[:, panel, start:].mT / pivots[:, start:]
        errors = torch.empty_like(columns[:, panel])
        for first in range(0, errors.shape[1], grid.block):
            within = slice(first, first + grid.block)
            block = slice(start + first, start + first + grid.block)
            targets[:, block].baddbmm_(feedback[:, within, :first], errors[:, :first])
            # Chosen only now, the scale fits the values that the feedback has left.
            scale_codes.append(grid.best_scale(targets[:, block], pivots[:, block].square()))
            scale = grid.scales.take(scale_codes[-1])
            values[:, block] = _round_block(
                columns[:, block] / scale,
                targets[:, block] / scale,
                feedback[:, within, within],
                grid,
            )
            errors[:, within] = columns[:, block] - values[:, block] * scale
        targets[:, later].baddbmm_(feedback[:, _PANEL:], errors)
    return values, torch.cat(scale_codes, 1)


def _round_block(columns: Tensor, targets: Tensor, feedback: Tensor, grid: Grid) -> Tensor:
    """The elements of one block, given in units of its scale. A column takes three launches."""
    feedback = feedback.tril(-1)
    # An error is a column less its rounded value. The columns' part can be passed on at once.
    targets = targets.baddbmm(feedback, columns).transpose(0, 1).contiguous()
    values = []
    for target, shares in zip(targets, feedback.permute(2, 1, 0)[..., None], strict=True):
        values.append(grid.nearest(target))
        targets.addcmul_(shares, values[-1], value=-1)
    return torch.stack(values, 1)
