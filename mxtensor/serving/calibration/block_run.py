"""Calibrating one block: its layers in turn, each on what the quantized ones before it give."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from mxtensor.serving.calibration.blocks import Block, Stop, Stream, tensors_in
from mxtensor.serving.calibration.moments import Moments
from mxtensor.serving.calibration.samples import Sample, naming_batch, real_rows
from mxtensor.serving.calibration.survey import Survey, roles
from mxtensor.serving.calibration.twin import Gemm, Listener, Site, Tap
from mxtensor.serving.calibration.weights import Weight, round_together
from mxtensor.serving.state import Packing

# The most entries of Hessians that one pass over the samples collects, unless one alone has more.
_ENTRIES_AT_ONCE = 2**28


class Readers(NamedTuple):
    """Weights that are rounded together, since they see the same inputs.

    Attributes:
        sites: Where those inputs are heard.
        experts: Which of a stack's matrices are meant. `range(1)` for ordinary layers.
    """

    weights: list[Weight]
    sites: list[Site]
    experts: range


class Recorder(Listener):
    """Keeps some sites' inputs and others' outputs, and stops the block once it has them."""

    def __init__(
        self,
        masks: list[Tensor],
        activations: Mapping[nn.Module, str],
        sites: list[Site],
        calls: int,
        writers: list[Site],
    ) -> None:
        super().__init__(masks, activations)
        self.inputs: dict[Site, list[tuple[Tensor, list[int] | None]]] = {s: [] for s in sites}
        self.calls_left = calls
        self.writers = writers
        self.written: list[Tensor] = []

    def hear_input(self, gemm: Gemm) -> None:
        site, x, _, sizes = gemm
        if site in self.inputs:
            self.calls_left -= 1
            # The block may write to the tensor later.
            self.inputs[site].append((x.clone() if self.calls_left else x, sizes))
            if not self.calls_left:
                raise Stop

    def hear_output(self, gemm: Gemm, y: Tensor) -> Tensor:
        if gemm.site in self.writers:
            self.written.append(y.clone())
        return y


class BlockRun:
    """The calibration of one block.

    Args:
        block: The block.
        weights: The weight at each site of the twin that is to be rounded.
        tap: The state of the twin's layers.
        masks: The padding masks of each sample.
        original: The samples' way through the original model, as far as this block.
        quantized: The same through the quantized model.
    """

    def __init__(
        self,
        block: Block,
        weights: Mapping[Site, Weight],
        tap: Tap,
        masks: list[list[Tensor]],
        original: Stream,
        quantized: Stream,
    ) -> None:
        self.block, self.tap, self.masks = block, tap, masks
        self.weights = {site: w for site, w in weights.items() if site.module in block.tapped}
        self.activations = {
            site.module: weight.packing.activations
            for site, weight in self.weights.items()
            if weight.packing.activations
        }
        self.original, self.quantized = original, quantized
        self.original_inputs = original.inputs_of(block)
        self.quantized_inputs = quantized.inputs_of(block)
        self.original_tensors = block.load()
        self.quantized_tensors = dict(self.original_tensors)
        self.names = {id(tensor): name for name, tensor in block.named_parameters()}
        self.survey = Survey()

    def run(self, *, is_last: bool) -> None:
        """Round the block's weights, and move both streams past it."""
        for number, inputs in self.original_inputs.items():
            self.survey.start(number, self.masks[number])
            with (
                self.tap.heard_by(self.survey),
                naming_batch(number, self.original.samples[number]),
            ):
                output = self.block.run(self.original_tensors, inputs)
            self.survey.end(inputs, output)
            if not is_last:
                self.original.finish(self.block, number, output)
        for readers in self._passes():
            for reader, moments in zip(readers, self._collect(readers), strict=True):
                self._round(reader, moments)
        self.original_inputs.clear()
        for number in [] if is_last else list(self.quantized_inputs):
            with self.tap.heard_by(Listener(self.masks[number], self.activations)):
                output = self.block.run(self.quantized_tensors, self.quantized_inputs.pop(number))
            self.quantized.finish(self.block, number, output)

    def _readers(self) -> Iterator[Readers]:
        """The block's weights that ran, in the order in which they did."""
        sites_of: dict[Weight, list[Site]] = {}
        for site, weight in self.weights.items():
            sites_of.setdefault(weight, []).append(site)
        for group in self.survey.readers():
            sites = [site for site in group if self.weights.get(site) in sites_of]
            alike: dict[Packing, list[Site]] = {}
            for site in sites:
                weight = self.weights[site]
                if weight.is_stack:
                    step = max(_ENTRIES_AT_ONCE // weight.features**2, 1)
                    for start in range(0, weight.experts, step):
                        experts = range(weight.experts)[start : start + step]
                        yield Readers([weight], sites_of[weight], experts)
                    del sites_of[weight]
                elif len(sites_of.get(weight, ())) > 1:
                    yield Readers([weight], sites_of.pop(weight), range(1))
                elif weight in sites_of:
                    alike.setdefault(weight.packing, []).append(site)
            for joined in alike.values():
                yield Readers([self.weights[site] for site in joined], joined[:1], range(1))

    def _passes(self) -> list[list[Readers]]:
        """The readers that each pass over the samples serves: those with one role, as experts."""
        role_of = roles(self.block.module)
        passes: list[list[Readers]] = []
        unfilled: dict[tuple[str, str], list[Readers]] = {}
        for reader in self._readers():
            key = role_of[reader.sites[0].module], reader.sites[0].name
            together = [*unfilled.get(key, ()), reader]
            entries = sum(len(r.experts) * r.weights[0].features ** 2 for r in together)
            if key in unfilled and entries <= _ENTRIES_AT_ONCE:
                unfilled[key].append(reader)
            else:
                unfilled[key] = [reader]
                passes.append(unfilled[key])
        return passes

    def _collect(self, readers: list[Readers]) -> list[Moments]:
        """One pass: run both models' block on each sample, as far as these layers' inputs."""
        sites = [site for reader in readers for site in reader.sites]
        moments = [
            Moments(len(r.experts), r.weights[0].features, self._plain(r.sites[0]).device)
            for r in readers
        ]
        # The two models send different tokens to each expert, so those rows can't be compared.
        has_pairs = not any(reader.weights[0].is_stack for reader in readers)
        writes = len(sites) == len(readers[0].weights) == 1 and sites[0] in self.survey.writers
        for number, early_share in _early_shares(self.quantized_inputs).items():
            inputs = self.quantized_inputs[number]
            found = self._record(inputs, number, sites, is_quantized=True)
            before = self.original_inputs.get(number) if has_pairs else None
            expected = before and self._record(before, number, sites, is_quantized=False)
            missing = None
            if writes and before and expected:
                missing = _residual(before, expected) - _residual(inputs, found)
            for reader, total in zip(readers, moments, strict=True):
                for site in reader.sites:
                    originals = [x for x, _ in expected.inputs[site]] if expected else []
                    for call, (x, sizes) in enumerate(found.inputs[site]):
                        if sizes is None:
                            original = originals[call] if call < len(originals) else None
                            real = real_rows(x, found.masks)
                            total.add(x, early_share, real=real, original=original, missing=missing)
                        else:
                            runs = x[: sum(sizes)].split(sizes)
                            total.add_runs([runs[expert] for expert in reader.experts], early_share)
        return moments

    def _record(
        self, inputs: Sample, number: int, sites: list[Site], *, is_quantized: bool
    ) -> Recorder:
        tensors = self.quantized_tensors if is_quantized else self.original_tensors
        activations = self.activations if is_quantized else {}
        calls = sum(self.survey.calls.get(number, Counter())[site] for site in sites)
        recorder = Recorder(self.masks[number], activations, sites, calls, self.survey.writers)
        with self.tap.heard_by(recorder), contextlib.suppress(Stop):
            self.block.run(tensors, inputs)
        return recorder

    def _round(self, reader: Readers, moments: Moments) -> None:
        """Round the weights, and put them in the quantized block."""
        plain = [self._plain(weight.site) for weight in reader.weights]
        round_together(reader.weights, plain, reader.experts, moments)
        for weight, tensor in zip(reader.weights, plain, strict=True):
            if weight.is_done:
                name = self.names[id(getattr(*weight.site))]
                self.quantized_tensors[name] = weight.result().to(tensor.device).dequantize()

    def _plain(self, site: Site) -> Tensor:
        return self.original_tensors[self.names[id(getattr(*site))]]


def _early_shares(samples: Mapping[int, Sample]) -> dict[int, float]:
    """For each sample, the share of it that lies before the middle of them all."""
    left = sum(map(_size, samples.values())) / 2
    shares = {}
    for number, sample in samples.items():
        shares[number] = min(max(left / _size(sample), 0), 1)
        left -= _size(sample)
    return shares


def _size(sample: Sample) -> int:
    """The elements of a block's first tensor, which are in proportion to its tokens."""
    return max((tensor.numel() for tensor in tensors_in(tuple(sample))[:1]), default=0) or 1


def _residual(inputs: Sample, recorder: Recorder) -> Tensor:
    """The residual stream where the recorder stopped the block."""
    return sum(recorder.written, tensors_in(tuple(inputs))[0].float())
