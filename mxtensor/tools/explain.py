"""`explain`: for each layer, what will run and why."""

import itertools
from dataclasses import dataclass, replace
from numbers import Integral

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from mxtensor.dispatch import selection
from mxtensor.huggingface.blocks.decoding import entry
from mxtensor.huggingface.capture import marking
from mxtensor.quant_kernels.runtime.device import device_facts
from mxtensor.quant_kernels.runtime.plans.replay import capture_obstacle
from mxtensor.serving.routes import route_for
from mxtensor.serving.state import PackedState
from mxtensor.serving.weight_shard import placeholder_of
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.tools import speed
from mxtensor.training import layers
from mxtensor.training.convert import ASKED_TO_FUSE, IN_NO_BLOCK, LEFT_BECAUSE, fusion_obstacles
from mxtensor.training.coverage import why_not_a_layer
from mxtensor.training.layers import check_model, state_of
from mxtensor.training.linear import dtensor
from mxtensor.training.linear.state import TrainingState
from mxtensor.training.parallel import fsdp
from mxtensor.training.recipes import GEMMS

_FOLDED = "folded: block scales move into the elements, and the GEMMs run as row-scaled FP8"
_NOT_CALLED = (
    "not called so far, unlike other layers: a parent that reads its weight instead of calling it "
    "runs in high precision"
)


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """What one layer runs, and why.

    Attributes:
        name: The layer's name in the model.
        recipe: The name of its recipe or packed format, or None if it was not converted.
        folded: Whether block scales are folded into the elements, for row-scaled FP8 GEMMs.
        backends: The backend of each of its GEMMs: "forward", "dgrad" and "wgrad".
        reason: Why it takes these backends, or why it was not converted.
        fused: Whether it runs fused with its neighbours. None after `fuse=False`, and outside the
            blocks of a transformers model unless `fuse=True` was given.
    """

    name: str
    recipe: str | None
    folded: bool
    backends: dict[str, str]
    reason: str
    fused: bool | None = None

    @property
    def converted(self) -> bool:
        """Whether the layer has a recipe."""
        return self.recipe is not None


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. It prints as a table, with each distinct reason once below it.

    Attributes:
        layers: A `LayerReport` for each layer, in the order of `named_modules()`.
        slower: Globs of the layers and blocks that are likely to train slower than in bf16, for
            `convert_to_mx`'s `skip`. None unless `explain` was given `tokens`.
        decoding: Sentences on how `generate` runs: whether packed blocks fused their latest step,
            and after `hf.capture_decoding`, whether steps are replayed from graphs.
    """

    layers: tuple[LayerReport, ...]
    # Older pickles lack these, and so read the defaults from the class.
    slower: list[str] | None = None
    decoding: tuple[str, ...] = ()
    # These two are only printed: `explain`'s argument, and why training can't use CUDA graphs.
    _tokens: int | None = None
    _graph_obstacle: str | None = None

    def __str__(self) -> str:
        notes: dict[str, int] = {}
        shows_fusion = any(layer.fused is not None for layer in self.layers)
        columns = [*GEMMS, "fused"] if shows_fusion else list(GEMMS)
        rows = [["layer", "recipe", *columns, "why"]]
        for layer in self.layers:
            why = layer.reason
            if layer.converted and why:
                why = f"[{notes.setdefault(why, len(notes) + 1)}]"
            backends = [layer.backends.get(gemm, "-") for gemm in GEMMS]
            if shows_fusion:
                backends.append({True: "yes", False: "no", None: "-"}[layer.fused])
            rows.append([layer.name or "(model)", layer.recipe or "not converted", *backends, why])
        lines = aligned(rows) + [f"[{number}] {note}" for note, number in notes.items()]
        converted = sum(layer.converted for layer in self.layers)
        lines.append(f"{converted} of {len(self.layers)} layers converted")
        lines += self.decoding
        if self._graph_obstacle:
            lines.append(f"training launches its kernels one by one: {self._graph_obstacle}")
        if self._tokens is not None:
            verdict = f"skip={self.slower}" if self.slower else "no converted layer"
            lines.append(
                f"likely slower than bf16 at {self._tokens:,} tokens on this device, "
                f"by the times of {speed.CARD}: {verdict}"
            )
        return "\n".join(lines)

    __repr__ = __str__


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a table, with each column padded to its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def explain(model: nn.Module, *, tokens: int | None = None) -> Explanation:
    """Report what each layer of a model will run on its current device, and why.

    It covers every module that holds a weight matrix, converted or not, but for embeddings. It does
    not run the model.

    Args:
        model: Any module.
        tokens: How many tokens one forward pass takes on this device: the batch size times the
            sequence length. With it, the result's `slower` names the converted layers and blocks
            that are likely to train slower than in eager bf16. That is an estimate, from times
            measured on an H200.

    Returns:
        An `Explanation`, which prints as a table.

    Raises:
        TypeError: If `model` is not an `nn.Module`, or `tokens` is not an integer.
        ValueError: If `tokens` is below 1, or is given for a model on the meta device.

    Example:
        >>> import torch, mxtensor as mx
        >>> model = mx.convert_to_mx(torch.nn.Sequential(torch.nn.Linear(64, 64)))
        >>> (layer,) = mx.explain(model).layers
        >>> layer.recipe, layer.backends["forward"]
        ('mxfp8', 'emulated')
        >>> mx.explain(model, tokens=2048).slower
        ['0']
    """
    check_model(model)
    _check_tokens(tokens)
    reports = []
    any_ran = any(state and state.has_run for state in map(state_of, model.modules()))
    obstacles = fusion_obstacles(model)
    for name, module in model.named_modules():
        state = state_of(module)
        if state is not None:
            report = _converted(name, module, state, any_ran=any_ran)
            if vars(module).get(ASKED_TO_FUSE, module in obstacles):
                report = _with_fusion(report, obstacles.get(module, IN_NO_BLOCK))
            reports.append(report)
        elif reason := _left_because(model, name, module):
            reports.append(
                LayerReport(name=name, recipe=None, folded=False, backends={}, reason=reason)
            )
    slower = None if tokens is None else speed.slower_parts(model, int(tokens), obstacles)
    decoding = *entry.describe(model), *marking.describe(model)
    return Explanation(tuple(reports), slower, decoding, tokens, _graph_obstacle(model))


def _graph_obstacle(model: nn.Module) -> str | None:
    weights = (
        weight for layer in filter(state_of, model.modules()) for weight in layer.parameters()
    )
    on_gpu = next((weight for weight in weights if weight.device.type == "cuda"), None)
    return None if on_gpu is None else capture_obstacle(on_gpu.device)


def _check_tokens(tokens: object) -> None:
    if tokens is None:
        return
    if isinstance(tokens, bool) or not isinstance(tokens, Integral):
        raise TypeError(
            "tokens must be an integer, the batch size times the sequence length; "
            f"got {type(tokens).__name__}"
        )
    if int(tokens) < 1:
        raise ValueError(f"tokens must be at least 1, got {tokens}")


def _with_fusion(report: LayerReport, obstacle: str | None) -> LayerReport:
    """The report with `fused` filled in. `obstacle` is what keeps the layer from fusing."""
    if obstacle is None:
        return replace(report, fused=True)
    return replace(report, fused=False, reason=f"layer by layer: {obstacle}; {report.reason}")


def _left_because(model: nn.Module, name: str, module: nn.Module) -> str | None:
    """Why a module is not converted, or None for one that `explain` does not list."""
    if layers.kind_of(module):
        return str(vars(module).get(LEFT_BECAUSE, "convert_to_mx has not seen it"))
    weights = module.parameters(recurse=False)
    if isinstance(module, (nn.Embedding, ParametrizationList)) or not any(
        weight.ndim > 1 for weight in weights
    ):
        return None
    return why_not_a_layer(model, name, module)


def _converted(
    name: str, module: nn.Module, state: layers.LayerState, *, any_ran: bool
) -> LayerReport:
    """The report of a layer that has a state. `any_ran` is whether any layer has been called."""
    weight = next(module.parameters())
    recipe = state.label
    if weight.is_meta:
        reason = "on the meta device: the backend is chosen once the weights are on a real one"
        return LayerReport(name=name, recipe=recipe, folded=False, backends={}, reason=reason)
    grouped = getattr(layers.kind_of(module), "grouped", False)
    reasons = [_NOT_CALLED] if any_ran and not state.has_run else []
    if isinstance(state, PackedState):
        return _packed(name, module, state, reasons, grouped=grouped)
    if not isinstance(state, TrainingState):
        return LayerReport(name=name, recipe=None, folded=False, backends={}, reason=state.label)
    schemes = state.schemes_on(weight.device)
    if schemes.folded:
        reasons.append(_FOLDED)
    if state.rounding:
        reasons.append("it multiplies the values that packing will round to")
    backends = {}
    for gemm in GEMMS:
        backend, reason = schemes.backend(
            gemm, weight.device, weight.dtype, selection.request.backend, grouped
        )
        backends[gemm] = backend.name
        reasons.append(
            reason or f"{backend.name} is the first choice on {device_facts(weight.device)}"
        )
    reasons += dtensor.describe(module, bool(state.histories)), fsdp.describe(module)
    reason = "; ".join(dict.fromkeys(filter(None, reasons)))
    return LayerReport(
        name=name, recipe=recipe, folded=schemes.folded, backends=backends, reason=reason
    )


def _packed(
    name: str, module: nn.Module, state: PackedState, reasons: list[str], *, grouped: bool
) -> LayerReport:
    """The report of a layer with a packed weight. It adds to the `reasons` found so far."""
    weight = next(iter(layers.weights_of(module).values()))
    requested = selection.request.backend
    packed = placeholder_of(weight)
    if not isinstance(packed, QuantizedTensor):
        reason = "its packed weight has been replaced by a plain one"
        return LayerReport(name=name, recipe=None, folded=False, backends={}, reason=reason)
    routes = {
        tokens: route_for(
            packed._packed,
            tokens,
            weight.device,
            weight.dtype,
            experts=1 if grouped else None,
            casts_input=state.packing.casts_input,
            requested=requested,
        )
        # A route changes only after a power of two.
        for tokens in (2**exponent for exponent in range(14))
    }
    if state.packing.activations and not state.packing.casts_input:
        reasons.append("its inputs are rounded to 4 bits, then multiplied as plain values")
    reasons.append(routes[1].reason)
    if packed is not weight:
        reasons.append("FSDP shards and gathers its weight packed")
    unit = "tokens an expert" if grouped else "tokens"
    for (tokens, before), (_, after) in itertools.pairwise(routes.items()):
        if (after.backend, after.folds) != (before.backend, before.folds):
            remark = ", which dequantizes the weight once" if after.backend == "emulated" else ""
            remark = ", folded" if after.folds else remark
            reasons.append(f"past {tokens} {unit}: {after.backend}{remark}")
    folded = any(route.folds for route in routes.values())
    if folded:
        reasons.append(_FOLDED)
    return LayerReport(
        name=name,
        recipe=state.packing.label,
        folded=folded,
        backends={"forward": routes[1].backend, "dgrad": "emulated"},
        reason="; ".join(filter(None, reasons)),
    )
