"""The sums over tokens that are all that rounding needs to know about a layer's inputs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mxtensor.quant_kernels.cast.frozen_weight import largest_magnitude
from mxtensor.quant_kernels.formats.scheme import ceil_div

# An input that is further than this from the original's, in squares and relative to its own size,
# is another token's. That happens once a router chooses differently.
_LARGEST_DRIFT = 0.5
# A row counts in full up to this many times the median length.
_LONGEST_ORDINARY = 4
# A token's error is cut to this many times the median length.
_LONGEST_ERROR = 2
_BANDS = 4
_NARROWEST_BAND = 192


class Moments:
    """Sums over the rows `x` that a layer reads in the quantized model, for each of its experts.

    An ordinary layer counts as one expert. Sums with a first dimension of 2 are kept apart for the
    earlier and the later half of the tokens, so that what the halves agree on can be told from
    chance. Neighbouring tokens are much alike, so halves that took turns would agree on too much.
    In every sum, outsized tokens count for less: see `_tempering` and `_clipped`.

    Attributes:
        tokens: `[experts]`, how many rows there were.
        amax: Their largest magnitude.
        hessian: `[2, experts, K, K]`, the sum of `x.T @ x`. Only its upper triangle is filled in.
        drift: `[2, K, K]`, the sum of `(original - x).T @ x`, where `original` is the
            same token's row in the original model. None until there is one.
        residual: `[2, N, K]`, the sum of `missing.T @ x`, where `missing` is what the
            residual stream lacks, against the original model's, when this layer is added to it.
    """

    def __init__(self, experts: int, features: int, device: torch.device) -> None:
        self.tokens = torch.zeros(experts, dtype=torch.int64, device=device)
        self.amax = torch.zeros((), dtype=torch.float32, device=device)
        self.hessian = self.amax.new_zeros(2, experts, features, features)
        self.drift: Tensor | None = None
        self.residual: Tensor | None = None

    def add(
        self,
        x: Tensor,
        early_share: float,
        *,
        real: Tensor | None = None,
        original: Tensor | None = None,
        missing: Tensor | None = None,
    ) -> None:
        """Count one call of an ordinary layer.

        Args:
            x: Its input.
            early_share: The share of these tokens that is in the earlier half.
            real: False at the rows that are padding.
            original: Its input in the original model.
            missing: What the residual stream lacks, if the layer adds to that.
        """
        rows = _rows(x, real)
        if not len(rows):
            return
        self.tokens += len(rows)
        factors = _tempering(rows)
        self._add_rows(0, rows, factors, early_share)
        if original is None or original.shape != x.shape:
            return
        drift = _rows(original, real) - rows
        is_near = drift.square().sum(1) < _LARGEST_DRIFT * rows.square().sum(1)
        counted = rows * (factors.square() * is_near[:, None])
        self.drift = _add_product(self.drift, _clipped(drift), counted, early_share)
        if missing is not None:
            errors = _clipped(_rows(missing, real))
            self.residual = _add_product(self.residual, errors, counted, early_share)

    def add_runs(self, runs: list[Tensor], early_share: float) -> None:
        """Count one call of a stack of experts, given the rows of each."""
        self.tokens += torch.tensor([len(run) for run in runs], device=self.tokens.device)
        for expert, run in enumerate(runs):
            if len(run):
                rows = run.float()
                self._add_rows(expert, rows, _tempering(rows), early_share)

    def _add_rows(self, expert: int, rows: Tensor, factors: Tensor, early_share: float) -> None:
        self.amax = self.amax.maximum(largest_magnitude(rows))
        tempered = rows * factors
        for half, part in _halves(len(rows), early_share):
            _add_square(self.hessian[half, expert], tempered[part])

    def lacking(self, weight: Tensor, rows: slice) -> Tensor | None:
        """The sum of `(wanted - x @ weight.T).T @ x`, for these rows of the weight, by halves.

        The wanted output is the original layer's, plus whatever the residual stream is missing.
        """
        if self.drift is None:
            return None
        product = weight @ self.drift
        return product if self.residual is None else product + self.residual[:, rows]

    def are_finite(self) -> bool:
        sums = [total for total in (self.hessian, self.drift, self.residual) if total is not None]
        return bool(torch.stack([total.isfinite().all() for total in sums]).all())


def _rows(x: Tensor, real: Tensor | None) -> Tensor:
    """The real tokens of a tensor, as an fp32 matrix."""
    rows = x.reshape(-1, x.shape[-1])
    return (rows if real is None else rows[real]).float()


def _tempering(rows: Tensor) -> Tensor:
    """`[tokens, 1]` factors that shorten outsized rows. They are 1 for all the others.

    Many transformers give a few tokens, such as the first, inputs that are hundreds of times the
    usual size. In a sum of squares those would drown out all other tokens, and be rounded for at
    their cost. They do matter more than others, since attention rests on them, so they are brought
    only halfway down: to the geometric mean of their length and the longest ordinary one.
    """
    return _shortening(rows, _LONGEST_ORDINARY).sqrt()


def _clipped(errors: Tensor) -> Tensor:
    """The tokens' errors, with the longest ones cut short, as in Huber's robust regression.

    Where a token's hidden state is huge, so is its error, which the next norm then scales away.
    Least squares would chase those errors, with weights that do harm on other inputs.
    """
    return errors * _shortening(errors, _LONGEST_ERROR)


def _shortening(rows: Tensor, medians: float) -> Tensor:
    """`[tokens, 1]` factors that leave no row longer than this many times the median length."""
    lengths = rows.norm(dim=1, keepdim=True)
    median = lengths.where(lengths > 0, torch.nan).nanmedian()
    return (medians * median / lengths).nan_to_num(1).clamp(max=1)


def _add_square(total: Tensor, rows: Tensor) -> None:
    """Add the upper triangle of `rows.T @ rows`, in bands. That spares a third of the work."""
    step = max(ceil_div(rows.shape[1], _BANDS), _NARROWEST_BAND)
    for start in range(0, rows.shape[1], step):
        band = slice(start, start + step)
        total[band, start:].addmm_(rows[:, band].t(), rows[:, start:])


def _add_product(totals: Tensor | None, left: Tensor, right: Tensor, early_share: float) -> Tensor:
    """Add `left.T @ right` to the totals of the two halves, which start at zero if None."""
    if totals is None:
        totals = left.new_zeros(2, left.shape[1], right.shape[1])
    for half, part in _halves(len(left), early_share):
        totals[half].addmm_(left[part].t(), right[part])
    return totals


def _halves(rows: int, early_share: float) -> Iterator[tuple[int, slice]]:
    """Each half that has some of a call's rows, and those rows."""
    cut = round(rows * early_share)
    if cut > 0:
        yield 0, slice(0, cut)
    if cut < rows:
        yield 1, slice(cut, rows)
