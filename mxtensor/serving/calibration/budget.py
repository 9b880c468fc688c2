"""Spending a budget of bits: which layers get MXFP8, in place of the narrower format asked for.

A layer's damage is how far its rounding moves the model's output. One backward pass estimates it
for all layers at once: a gradient in a random direction at the output, times the change that
rounding makes in a layer's output, is a random projection of that move. For a language model, the
direction is drawn so that the mean square is twice the divergence.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.formats.table import MX_FORMATS
from mxtensor.serving.calibration.blocks import Block, call, intercepted, tensors_in
from mxtensor.serving.calibration.calibrator import Calibrator, isolated
from mxtensor.serving.calibration.progress import shown
from mxtensor.serving.calibration.samples import Sample, real_rows
from mxtensor.serving.calibration.twin import Gemm, Listener, Site, grouped_product
from mxtensor.serving.calibration.weights import Weight
from mxtensor.serving.state import Batch, Packing
from mxtensor.training import layers

WIDE_FORMAT = "mxfp8"
"""The only other format that serving engines and the fast kernels take beside four bits."""

# Damage is a mean over tokens, and this many settle the order of the layers.
_ENOUGH_TOKENS = 4096


def bits_of(format: str) -> float:
    """The bits that a format takes for each weight, with its blocks' scales."""
    row = MX_FORMATS[format]
    return row.element.bits + 8 / row.blocks[0][1]


def mean_bits(batches: Sequence[Batch]) -> float:
    return sum(_size(batch) * bits_of(batch.packing.format) for batch in batches) / _total(batches)


def check_budget(bits: float, batches: Sequence[Batch]) -> None:
    if isinstance(bits, bool) or not isinstance(bits, int | float):
        raise TypeError(f"bits must be a number, got {bits!r}")
    if not math.isfinite(bits):
        raise ValueError(f"bits must be finite, got {bits}")
    if batches and bits < mean_bits(batches):
        raise ValueError(
            f"bits={bits} is impossible: with their scales, the weights take "
            f"{mean_bits(batches):.4g} bits each in the format asked for"
        )


def spend(bits: float, batches: Sequence[Batch], calibrator: Calibrator) -> list[Batch]:
    """The batches, with those widened that lose most for each bit, as far as `bits` allows."""
    damage = _damage(calibrator, calibrator.weights(batches))
    costs = {
        index: _size(batch) * (bits_of(WIDE_FORMAT) - bits_of(batch.packing.format))
        for index, batch in enumerate(batches)
        if bits_of(batch.packing.format) < bits_of(WIDE_FORMAT)
    }

    def gain_per_bit(index: int) -> float:
        twins = (calibrator.twins[module] for module in batches[index].modules)
        return sum(damage.get(twin, 0.0) for twin in twins) / costs[index]

    left = (bits - mean_bits(batches)) * _total(batches)
    result = list(batches)
    for index in sorted(costs, key=gain_per_bit, reverse=True):
        if costs[index] <= left and gain_per_bit(index) > 0:
            left -= costs[index]
            modules, packing = batches[index]
            result[index] = Batch(modules, _widened(packing))
    return result


def _widened(packing: Packing) -> Packing:
    """The packing in the wide format. So are its inputs, if any: no engine multiplies W8A4."""
    activations = WIDE_FORMAT if packing.activations else None
    return Packing(format=WIDE_FORMAT, activations=activations)


def _size(batch: Batch) -> int:
    weights = (weight for module in batch.modules for weight in layers.weights_of(module).values())
    return sum({id(weight): weight.numel() for weight in weights}.values())


def _total(batches: Sequence[Batch]) -> int:
    return sum(map(_size, batches))


class _Nudge(Listener):
    """Adds to each token's output its rounding error times zero, to get that zero's gradient."""

    def __init__(self, masks: list[Tensor], weights: Mapping[Site, Weight]) -> None:
        super().__init__(masks)
        self.weights = weights
        self.zeros: list[tuple[Site, Tensor]] = []

    def hear_output(self, gemm: Gemm, y: Tensor) -> Tensor:
        site, x, matrix, sizes = gemm
        if site not in self.weights:
            return y
        with torch.no_grad():
            packed = self.weights[site].nearest(matrix.flatten(0, -2))
            error = operators.dequantize(packed, matrix.dtype).view(matrix.shape) - matrix
            change = F.linear(x, error) if sizes is None else grouped_product(x, error, sizes)
        zeros = y.new_zeros(*y.shape[:-1], 1, requires_grad=True)
        self.zeros.append((site, zeros))
        return y + zeros * change


def _damage(calibrator: Calibrator, weights: Mapping[Site, Weight]) -> dict[nn.Module, float]:
    """The damage of each of the twin's layers, up to a common factor."""
    twin, blocks = calibrator.twins[calibrator.model], calibrator.blocks

    def visit(block: Block, sample: Sample) -> object:
        # Backward loads the block and runs it again, so that only one is held at a time.
        return checkpoint(lambda: block.run(block.load(), sample), use_reentrant=False)

    sums: dict[nn.Module, list[Tensor]] = defaultdict(list)
    tokens = 0
    with isolated(), torch.enable_grad(), intercepted(blocks, visit):
        for number, sample in enumerate(shown(calibrator.samples, "finding the most damage")):
            nudge = _Nudge(calibrator.masks[number], weights)
            with calibrator.tap.heard_by(nudge):
                output = _first_output(call(twin, sample, number))
                if not nudge.zeros:
                    continue
                sites, zeros = zip(*nudge.zeros, strict=True)
                direction = _random_direction(output.detach(), nudge.masks, twin)
                grads = torch.autograd.grad(output, zeros, direction, materialize_grads=True)
            for site, grad in zip(sites, grads, strict=True):
                sums[site.module].append(grad.double().square().sum())
            tokens += max(zero.numel() for zero in zeros)
            if tokens >= _ENOUGH_TOKENS:
                break
    damage = {module: torch.stack(parts).sum().item() for module, parts in sums.items()}
    if not all(map(math.isfinite, damage.values())):
        raise ValueError("bits= needs the model's gradients, which hold NaN or infinity")
    return damage


def _first_output(output: object) -> Tensor:
    """The model's first floating-point result that is not a loss."""
    for tensor in tensors_in(output):
        if tensor.is_floating_point() and tensor.ndim:
            return tensor
    raise ValueError("bits= needs a model that returns a floating-point tensor, not just a loss")


def _random_direction(output: Tensor, masks: list[Tensor], model: nn.Module) -> Tensor:
    """Random signs. For a language model's logits, with the Fisher information as covariance."""
    direction = torch.randint_like(output, 2, dtype=torch.float32) * 2 - 1
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is not None:
        probabilities = output.float().softmax(-1)
        direction *= probabilities.sqrt()
        direction -= probabilities * direction.sum(-1, keepdim=True)
    real = real_rows(output, masks)
    if real is not None:
        direction *= real.view(*output.shape[:-1], 1)
    return direction.to(output.dtype)
