"""What a block's layers do, found by watching it run: their order, their inputs, their outputs."""

import itertools
from collections import Counter

import torch
from torch import Tensor, nn

from mxtensor.serving.calibration.blocks import tensors_in
from mxtensor.serving.calibration.samples import Sample
from mxtensor.serving.calibration.twin import Gemm, Listener, Site

_EXCERPT_ROWS = 64
# Every set of up to `_MOST_WRITERS` of a block's last `_MOST_CANDIDATES` layers is tried.
_MOST_WRITERS = 3
_MOST_CANDIDATES = 12


class Survey(Listener):
    """Listens to a block on every sample.

    Attributes:
        calls: For each sample, how often each site was called.
        writers: The sites whose outputs, added to the block's input, make its output. They write
            to the residual stream. It is empty for a block that does anything else.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[int, Counter[Site]] = {}
        self.writers: list[Site] = []
        # For each call of a site: the number of its sample, and of the tensor that it read.
        self._inputs: dict[Site, list[tuple[int, int]]] = {}
        self._heard: list[Tensor] = []
        self._outputs: dict[Site, Tensor] = {}
        self._number = self._input_number = 0

    def start(self, number: int, masks: list[Tensor]) -> None:
        """Call this before the block runs on the sample with this number and padding."""
        self._number, self.masks = number, masks
        self.calls[number] = Counter()

    def hear_input(self, gemm: Gemm) -> None:
        site, x = gemm.site, gemm.x
        self.calls[self._number][site] += 1
        # Only neighbours count as sharing an input, so that no more than one input is held.
        if not self._heard or self._heard[0] is not x:
            self._heard, self._input_number = [x], self.calls[self._number].total()
        self._inputs.setdefault(site, []).append((self._number, self._input_number))

    def hear_output(self, gemm: Gemm, y: Tensor) -> Tensor:
        if len(self.calls) == 1 and gemm.sizes is None:
            self._outputs[gemm.site] = _excerpt(y)
        return y

    def end(self, inputs: Sample, output: object) -> None:
        """Call this after it has run, with what it took and gave."""
        if len(self.calls) == 1:
            self.writers = self._find_writers(tensors_in(tuple(inputs)), tensors_in(output))
        self._heard, self._outputs = [], {}

    def readers(self) -> list[list[Site]]:
        """The sites that ran, in order. Those that always read the same tensor are in one list."""
        groups: dict[object, list[Site]] = {}
        for site, inputs in self._inputs.items():
            groups.setdefault(tuple(inputs), []).append(site)
        return list(groups.values())

    def _find_writers(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Site]:
        if not inputs or not outputs or inputs[0].shape != outputs[0].shape:
            return []
        if not (inputs[0].is_floating_point() and outputs[0].is_floating_point()):
            return []
        before, after = _excerpt(inputs[0]), _excerpt(outputs[0])
        tolerance = 4 * torch.finfo(outputs[0].dtype).eps * after.norm()
        candidates = [
            site
            for site, y in self._outputs.items()
            if y.shape == after.shape and all(calls[site] == 1 for calls in self.calls.values())
        ]
        for count in range(1, _MOST_WRITERS + 1):
            for sites in itertools.combinations(candidates[-_MOST_CANDIDATES:], count):
                if (before + sum(self._outputs[site] for site in sites) - after).norm() < tolerance:
                    return list(sites)
        return []


def _excerpt(tensor: Tensor) -> Tensor:
    """Rows from all over the tensor, on the CPU."""
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    return rows[:: max(len(rows) // _EXCERPT_ROWS, 1)].to("cpu", torch.float64, copy=True)


def roles(module: nn.Module, role: str = "") -> dict[nn.Module, str]:
    """Each module's name without its place in any list. All experts of a list have one role."""
    found = {module: role}
    for name, child in module.named_children():
        found |= roles(child, role if isinstance(module, nn.ModuleList) else f"{role}.{name}")
    return found
