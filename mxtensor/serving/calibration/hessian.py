"""A layer's Hessian made ready for error feedback: ordered, damped and factored.

Error feedback moves a weight's errors into the directions in which the inputs were small. With few
or alike samples, many of those are small only by chance, and other inputs pay for it. Damping, a
constant added to the diagonal, holds that back. How much is needed is found by cross-validation.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor.quant_kernels.formats.scheme import round_up
from mxtensor.serving.calibration.moments import Moments

# The dampings to try. Each counts as this many more tokens for each feature, of uncorrelated noise.
_NOISE_TOKENS = (1.5, 6.0, 24.0, 96.0)
_LEAST_DAMPING = 0.01
# How many rows of made-up rounding errors judge a damping.
_TRIAL_ROWS = 64
# Shares of each diagonal entry to add, until the Hessian is positive definite in fp32.
_JITTERS = (1e-4, 1e-2, 1.0)


class Factored(NamedTuple):
    """A damped Hessian, with its columns in the order of rounding, as `upper @ upper.T`.

    Attributes:
        order: `[experts, width]`, the columns by turn. A block's columns stay together.
        upper: `[experts, width, width]`, upper triangular.
        least_damped: The same with the least damping, for least squares. More would shrink its
            correction, which has a guard of its own against chance.
        unit: `[experts, 1, 1]`, what the Hessian was divided by.
    """

    order: Tensor
    upper: Tensor
    least_damped: Tensor
    unit: Tensor


def factor(moments: Moments, block: int) -> Factored:
    """Damp and factor the Hessian, after padding it to whole blocks of this size."""
    features = moments.hessian.shape[-1]
    padding = round_up(features, block) - features
    energy = F.pad(moments.hessian.diagonal(dim1=2, dim2=3).sum(0), (0, padding))
    order = _largest_first(energy, block)
    # The median, because a few channels may be thousands of times the size of the others.
    live = energy.where(energy > 0, torch.nan)
    unit = live.nanquantile(0.5, dim=1, interpolation="lower").nan_to_num(1)[:, None, None]
    first, second = (_whole(half, padding, order).div_(unit) for half in moments.hessian)

    noise_tokens = features * energy.new_tensor(_NOISE_TOKENS)[:, None]
    dampings = (noise_tokens / moments.tokens.clamp(min=1)).clamp(min=_LEAST_DAMPING)
    losses = torch.stack([_held_out_loss(first, second, damping) for damping in dampings])
    best = dampings.gather(0, losses.argmin(0, keepdim=True))[0]
    both = first.add_(second)
    del second
    return Factored(order, _upper_factor(both, best), _upper_factor(both, dampings[0]), unit)


def _largest_first(energy: Tensor, block: int) -> Tensor:
    """The order of the columns, given `[experts, width]` sums of their inputs' squares.

    The blocks with the largest inputs go first, when most columns are left to absorb their errors.
    """
    by_block = energy.unflatten(1, (-1, block))
    blocks = by_block.amax(2).argsort(dim=1, descending=True, stable=True)[..., None]
    within = by_block.argsort(dim=2, descending=True, stable=True).take_along_dim(blocks, 1)
    return (blocks * block + within).flatten(1)


def _whole(triangles: Tensor, padding: int, order: Tensor) -> Tensor:
    """The symmetric matrices with these upper triangles, padded and then put in order."""
    matrices = F.pad(triangles.triu().add_(triangles.triu(1).mT), (0, padding, 0, padding))
    experts = torch.arange(len(order), device=order.device)[:, None]
    return matrices[experts, order].gather(2, order[:, None].expand_as(matrices))


def _held_out_loss(seen: Tensor, held_out: Tensor, damping: Tensor) -> Tensor:
    """`[experts]`, the loss on one half of the tokens of error feedback by the other's Hessian."""
    upper = _upper_factor(seen, damping)
    pivots = upper.diagonal(dim1=1, dim2=2)[..., None]
    generator = torch.Generator().manual_seed(0)
    roundings = torch.randn(upper.shape[1], _TRIAL_ROWS, generator=generator, device="cpu")
    # What the weight's errors come to, when feedback has passed these on.
    errors = torch.linalg.solve_triangular(upper.mT, pivots * roundings.to(upper), upper=False)
    loss: Tensor = (errors * (held_out @ errors)).sum((1, 2))
    return loss


def _upper_factor(hessian: Tensor, damping: Tensor) -> Tensor:
    """The upper triangular `U` for which `U @ U.T` is the Hessian with this damping."""
    # PyTorch gives the lower factor. That of the reversed matrix, reversed, is the upper one.
    backwards = hessian.flip(1, 2)
    diagonal = backwards.diagonal(dim1=1, dim2=2).add_(damping[:, None])
    for jitter in _JITTERS:
        diagonal.mul_(1 + jitter)
        lower, failures = torch.linalg.cholesky_ex(backwards)
        if not failures.any():
            upper: Tensor = lower.flip(1, 2)
            return upper
    raise ValueError("its inputs span a wider range than fp32 can factor")
