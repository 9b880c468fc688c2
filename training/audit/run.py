"""`audit`."""

import collections
import glob
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mxtensor.quant_kernels.groups import Groups
from mxtensor.tensor import QuantizedTensor
from mxtensor.training import layers
from mxtensor.training.audit import measure
from mxtensor.training.audit.measure import Tensors, Totals
from mxtensor.training.audit.report import Audit, GemmAudit
from mxtensor.training.audit.undo import undone
from mxtensor.training.choice import FilterFn, checked_globs, choose_layers
from mxtensor.training.convert import check_model, make_parent_call_its_layers
from mxtensor.training.experts.linear import grouped_linear
from mxtensor.training.recipes import GEMMS, Recipe, as_recipe, name_of
from mxtensor.training.state import UNQUANTIZED, LayerState, state_of, unwrapped

_TIMED_DEVICES = ("cuda",)
_WORST_USUAL_MULTIPLE = 2


def audit(
    model: nn.Module,
    step: Callable[..., object],
    recipes: str | Recipe | Iterable[str | Recipe] | Mapping[str, str | Recipe] | None = None,
    *,
    filter_fn: FilterFn | None = None,
) -> Audit:
    """Measure what each recipe would do to each GEMM, on the tensors of one high-precision step.

    `step` runs a forward and a backward. It takes the model, or no argument. `recipes` default to
    the model's own, or to "mxfp8"; a dict gives them labels. Layers are chosen as by
    `convert_to_mx`. Weights, buffers, gradients and random state are left as they were.
    """
    check_model(model)
    checked_globs({}, filter_fn, ())
    if not callable(step):
        raise TypeError(
            f"step must be a function that runs forward and backward, got {type(step).__name__}"
        )
    if any(
        isinstance(p, DTensor) or p.is_meta or nn.parameter.is_lazy(p) for p in model.parameters()
    ):
        raise ValueError(
            "audit needs a whole model with real weights: not sharded, lazy or on meta"
        )
    labelled, left, probes = _labelled(_own_recipes(model) if recipes is None else recipes), {}, {}
    timings: dict[object, float] = {}
    with undone(model), torch.compiler.set_stance("force_eager"):
        for module, name, taken in _layers(model, labelled, filter_fn):
            if isinstance(taken, str):
                left[name] = taken
                if type(state_of(module)) is LayerState:
                    layers.give_state(module, UNQUANTIZED)
            else:
                probes[name] = _Probe(taken, timings)
                layers.give_state(module, probes[name])
        for module in model.modules():
            make_parent_call_its_layers(module)
        step(*[model] * _takes_an_argument(step))

    gemms = [row for name, probe in probes.items() for row in probe.rows(name)]
    if not gemms:
        raise ValueError(
            "the step ran no layer that could be converted, so there is nothing to audit"
        )
    if all(row.gemm == "forward" for row in gemms) and not any(
        p.saw_backward for p in probes.values()
    ):
        warnings.warn("the step ran no backward, so only forward GEMMs were audited", stacklevel=2)
    left |= {
        name: "the step did not call it" for name, probe in probes.items() if not probe.has_run
    }
    skip, slower = (
        {
            label: [glob.escape(n) for n, probe in probes.items() if test(probe, label)]
            for label in labelled
        }
        for test in (_Probe.stands_out, _Probe.is_slower)
    )
    return Audit(gemms=tuple(gemms), skip=skip, slower=slower, left=left)


def _own_recipes(model: nn.Module) -> dict[str, Recipe] | str:
    states = map(state_of, model.modules())
    own = dict.fromkeys(state.recipe for state in states if type(state) is LayerState)
    labels = [name_of(recipe).replace("custom", f"custom {n + 1}") for n, recipe in enumerate(own)]
    return dict(zip(labels, own, strict=True)) or "mxfp8"


def _labelled(recipes: Any) -> dict[str, Recipe]:
    if isinstance(recipes, Mapping):
        labelled = {str(label): as_recipe(recipe) for label, recipe in recipes.items()}
    else:
        is_one = isinstance(recipes, str) or not isinstance(recipes, Iterable)
        distinct = dict.fromkeys(map(as_recipe, [recipes] if is_one else recipes))
        labelled = {name_of(recipe): recipe for recipe in distinct}
        if len(labelled) < len(distinct):
            raise ValueError("several custom recipes need labels; pass them in a dict")
    if not labelled:
        raise ValueError("audit needs at least one recipe")
    return labelled


def _layers(
    model: nn.Module, recipes: Mapping[str, Recipe], filter_fn: FilterFn | None
) -> list[tuple[nn.Module, str, dict[str, Recipe] | str]]:
    """Each layer with the recipes that would take it, or with the reason why none would."""
    found: list[tuple[nn.Module, str, dict[str, Recipe] | str]] = []
    by_recipe = [choose_layers(model, {"*": recipe}, filter_fn, ()) for recipe in recipes.values()]
    for choices in zip(*by_recipe, strict=True):
        module, outcomes = (
            choices[0].module,
            zip(recipes, (c.outcome for c in choices), strict=True),
        )
        taken = {label: outcome for label, outcome in outcomes if isinstance(outcome, Recipe)}
        reason = None if taken else str(choices[0].outcome)
        if getattr(layers.kind_of(module), "forward", None) is None:
            reason = "it runs inside the fuser"
        found.append((module, unwrapped(choices[0].names[0]), reason or taken))
    return found


def _takes_an_argument(step: Callable[..., object]) -> bool:
    try:
        inspect.signature(step).bind()
    except TypeError:
        return True
    return False


class _Probe(LayerState):
    """Runs a layer in high precision, and each recipe's GEMMs beside it."""

    def __init__(self, recipes: dict[str, Recipe], timings: dict[object, float]) -> None:
        super().__init__(UNQUANTIZED.recipe, 1, torch.device("meta"))
        self.recipes, self.timings, self.saw_backward = recipes, timings, False
        self.totals: dict[tuple[str, str], Totals] = collections.defaultdict(Totals)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, module: nn.Module, projection: int = 0
    ) -> Tensor:
        matrix = x.flatten(0, -2) if x.ndim > 1 else x[None]
        y = super().linear(matrix, weight, bias, module, projection)
        self._watch(y, matrix, weight[None], [0, len(matrix)])
        return y.view(*x.shape[:-1], y.shape[1])

    def grouped(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups) -> Tensor:
        y = grouped_linear(self, x, weight, bias, groups)
        self._watch(y, x, weight, groups.bounds.tolist())
        return y

    def _watch(self, y: Tensor, x: Tensor, weights: Tensor, bounds: list[int]) -> None:
        gradients = ["dgrad"] * x.requires_grad + ["wgrad"] * weights.requires_grad
        x, weights, dtype = x.detach(), weights.detach(), y.dtype

        def record(gemms: list[str], grad: Tensor | None) -> None:
            self.saw_backward |= grad is not None
            with torch.no_grad(), torch._C._DisableAutocast():
                for weight, (start, stop) in zip(weights, itertools.pairwise(bounds), strict=True):
                    own = x[start:stop], weight, None if grad is None else grad[start:stop]
                    tensors = Tensors._make(t if t is None else _plain(t, dtype) for t in own)
                    for gemm in gemms if stop > start else ():
                        self._measure(gemm, tensors, is_timed=len(weights) == 1)

        # A checkpoint's recomputation repeats a forward that has been measured.
        if torch._C._current_graph_task_id() == -1:
            record(["forward"], None)
        if y.requires_grad:
            y.register_hook(lambda grad: None if grad is None else record(gradients, grad))

    def _measure(self, gemm: str, tensors: Tensors, is_timed: bool) -> None:
        exact = measure.exact_product(gemm, tensors)
        for label, recipe in self.recipes.items():
            if gemm not in recipe.high_precision:
                totals = self.totals[label, gemm]
                totals.add(recipe, gemm, tensors, exact)
                if is_timed and exact.device.type in _TIMED_DEVICES:
                    totals.plain_seconds += self._seconds(None, gemm, tensors)
                    totals.seconds += self._seconds(recipe, gemm, tensors)

    def _seconds(self, recipe: Recipe | None, gemm: str, tensors: Tensors) -> float:
        key = recipe, gemm, tensors.input.shape, tensors.weight.shape, tensors.input.dtype
        if key not in self.timings:
            self.timings[key] = measure.seconds(recipe, gemm, tensors)
        return self.timings[key]

    def rows(self, layer: str) -> Iterable[GemmAudit]:
        for label, gemm in itertools.product(self.recipes, GEMMS):
            if totals := self.totals.get((label, gemm)):
                yield GemmAudit(
                    layer=layer,
                    recipe=label,
                    gemm=gemm,
                    error=totals.relative(totals.error),
                    flushed=totals.flushed / max(totals.nonzero, 1),
                    saturated=totals.saturated / max(totals.nonzero, 1),
                    folding=None if totals.folding is None else totals.relative(totals.folding),
                    speedup=totals.plain_seconds / totals.seconds if totals.seconds else None,
                )

    def stands_out(self, label: str) -> bool:
        """Whether a GEMM's error is far above the recipe's usual one, or is not a number."""
        return not all(
            totals.relative(totals.error)
            <= _WORST_USUAL_MULTIPLE * measure.usual_error(self.recipes[label], gemm)
            for (name, gemm), totals in self.totals.items()
            if name == label
        )

    def is_slower(self, label: str) -> bool:
        own = (totals for (name, _), totals in self.totals.items() if name == label)
        return sum(totals.seconds - totals.plain_seconds for totals in own) > 0


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.dequantize(dtype) if isinstance(tensor, QuantizedTensor) else tensor.to(dtype)
