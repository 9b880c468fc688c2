"""A weight on its way from plain to packed."""

from dataclasses import dataclass, field
from operator import methodcaller

import torch
from torch import Tensor, nn

from mxtensor.quant_kernels.cast.frozen_weight import cast_weight
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.serving.calibration import hessian, rounding
from mxtensor.serving.calibration.grid import Grid
from mxtensor.serving.calibration.moments import Moments
from mxtensor.serving.calibration.twin import Site
from mxtensor.serving.state import Packing
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.quantized import QuantizedTensor, axis_last

FEWEST_TOKENS = 32
"""A layer or an expert that saw fewer is rounded to nearest."""

_ELEMENTS_AT_ONCE = 2**27


@dataclass(eq=False)
class Weight:
    """One of the model's weights that is to be packed.

    Attributes:
        name: What a message calls it.
        tensor: The model's own parameter.
        axis: The dimension that the forward sums over.
        packing: How it is to be packed.
        amax: The amax that sets NVFP4's tensor scale, which joined layers share.
        site: One place where the twin holds it.
        parts: The rows that have been rounded. A stack of experts may take several parts.
        starved: The experts that saw too few tokens. An ordinary layer is expert 0.
        input_amax: The largest magnitude among the inputs that it saw.
    """

    name: str
    tensor: Tensor
    axis: int
    packing: Packing
    amax: Tensor
    site: Site
    parts: list[Packed] = field(default_factory=list)
    starved: list[int] = field(default_factory=list)
    input_amax: float = 0.0

    @property
    def is_stack(self) -> bool:
        return self.tensor.ndim == 3

    @property
    def experts(self) -> int:
        return len(self.tensor) if self.is_stack else 1

    @property
    def features(self) -> int:
        return self.tensor.shape[self.axis]

    @property
    def is_done(self) -> bool:
        return sum(part.rows for part in self.parts) * self.features == self.tensor.numel()

    def matrices(self, values: Tensor) -> Tensor:
        """A tensor of the weight's shape as `[experts, N, K]`."""
        moved = values.movedim(self.axis, -1)
        return moved if self.is_stack else moved[None]

    def nearest(self, matrix: Tensor) -> Packed:
        """Some of the weight's rows, rounded as without calibration."""
        scale_mode = str(self.packing.scale_mode)
        return cast_weight(matrix, self.packing.scheme, scale_mode, self.amax.to(matrix.device))

    def result(self) -> QuantizedTensor:
        """The packed weight, once it `is_done`."""
        self.parts = [Packed.joined(self.parts, 0)] if len(self.parts) > 1 else self.parts
        order = axis_last(self.tensor.ndim, self.axis)
        return wrap(self.parts[0], self.tensor.shape, order, self.tensor.dtype)

    def parameter(self) -> nn.Parameter:
        """The frozen parameter for the model. A weight that never ran is rounded to nearest."""
        if not self.is_done:
            return self.packing.pack(self.tensor, self.axis, self.amax)
        with torch.inference_mode(False):
            return nn.Parameter(self.result(), requires_grad=False)


def round_together(
    weights: list[Weight], values: list[Tensor], experts: range, moments: Moments
) -> None:
    """Round weights of one format that see the same inputs, and add the result to their `parts`.

    Args:
        weights: Several ordinary ones, or one stack of experts.
        values: Each one's values, on the device that does the work.
        experts: The matrices of a stack to take.
        moments: Of the inputs.
    """
    first = weights[0]
    if not moments.are_finite():
        raise ValueError(
            f"the inputs of {first.name!r} hold NaN or infinity, or overflow when squared, on the "
            "calibration batches; check that the model runs on them, in its dtype"
        )
    stacks = [
        weight.matrices(tensor)[experts.start : experts.stop]
        for weight, tensor in zip(weights, values, strict=True)
    ]
    heights = [stack.shape[1] for stack in stacks]
    # The cast of one row gives the layout and the tensor scale of them all.
    templates = [w.nearest(stack[0, :1]) for w, stack in zip(weights, stacks, strict=True)]
    one = moments.hessian.new_ones(1)
    tensor_scales = torch.cat(
        [
            (one if template.tensor_scale is None else template.tensor_scale[0]).expand(height)
            for template, height in zip(templates, heights, strict=True)
        ]
    )
    try:
        codes, scales = _round_by_slabs(torch.cat(stacks, 1), tensor_scales, moments, first.packing)
    except ValueError as error:
        raise ValueError(f"can't calibrate {first.name!r}: {error}") from None
    starved = (moments.tokens < FEWEST_TOKENS).nonzero().flatten().tolist()
    pieces = zip(codes.split(heights, 1), scales.split(heights, 1), strict=True)
    for weight, stack, template, (codes, scales) in zip(
        weights, stacks, templates, pieces, strict=True
    ):
        parts = [
            Packed.assemble(
                codes[expert].clone(),
                scales[expert].clone(),
                template.tensor_scale,
                template.scheme,
                weight.features,
            )
            for expert in range(len(stack))
        ]
        for expert in starved:
            parts[expert] = weight.nearest(stack[expert])
        weight.input_amax = max(weight.input_amax, moments.amax.item())
        weight.starved += [experts[expert] for expert in starved]
        weight.parts.append(Packed.joined(parts, 0).map(methodcaller("to", weight.tensor.device)))


def _round_by_slabs(
    stack: Tensor, tensor_scales: Tensor, moments: Moments, packing: Packing
) -> tuple[Tensor, Tensor]:
    """`rounding.round_weight` on a slab of rows at a time, to bound the temporary memory."""
    grid = Grid(packing.scheme.format, stack.device)
    factored = hessian.factor(moments, grid.block)
    step = max(_ELEMENTS_AT_ONCE // stack[:, 0].numel(), 1)
    codes, scales = [], []
    for start in range(0, stack.shape[1], step):
        rows = slice(start, start + step)
        slab = stack[:, rows].float()
        lacking = moments.lacking(slab, rows)
        rounded = rounding.round_weight(slab, lacking, tensor_scales[rows], factored, grid)
        codes.append(rounded[0].unflatten(0, slab.shape[:2]))
        scales.append(rounded[1].unflatten(0, slab.shape[:2]))
    return torch.cat(codes, 1), torch.cat(scales, 1)
