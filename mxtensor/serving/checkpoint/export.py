"""Refusing a model that a serving engine would refuse or misread, and naming the fix."""

import fnmatch
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from mxtensor.quant_kernels.formats.table import check_choice
from mxtensor.serving.checkpoint import description, standard
from mxtensor.serving.checkpoint.engine_names import EXPERT, with_engine_names
from mxtensor.serving.checkpoint.engines import (
    BLACKWELL,
    ENGINES,
    NO,
    PLAIN_LAYERS,
    ROUNDS,
    Engine,
    Limit,
)
from mxtensor.serving.checkpoint.folder import CONFIG
from mxtensor.serving.checkpoint.manifest import KEY
from mxtensor.serving.checkpoint.standard import Packings
from mxtensor.serving.libraries import library_of
from mxtensor.serving.state import Packing
from mxtensor.training import layers
from mxtensor.training.choice import ROUTER, is_router, output_heads
from mxtensor.training.model_parts import parts_to_leave
from mxtensor.training.scale_sharing import JOINED_NAMES


class StoredLayer(NamedTuple):
    """A layer as an engine finds it in the files, where each expert's matrices are layers."""

    name: str
    rows: int
    packing: Packing | None

    @property
    def label(self) -> str:
        return self.packing.formats if self.packing else "unpacked"


def engine_named(name: str) -> Engine:
    check_choice("engine", name, ENGINES)
    return ENGINES[name]


def check_plan(model: nn.Module, packings: Packings, engine: Engine) -> None:
    """Refuse to pack these layers so for the engine. No values are read, so this is quick."""
    _refuse(engine, _problems(model, packings, engine))


def check_packed(model: nn.Module, packings: Packings, engine: Engine) -> None:
    """`check_plan` for layers that are packed already, whose scales are checked too."""
    check_plan(model, packings, engine)
    _refuse(engine, [standard.missing_input_scale(model, packings)])
    _refuse(engine, [standard.unshared_scale(model, packings)])
    supports = {
        engine.support((packing.format, packing.activations), experts=standard.has_experts(module))
        for module, packing in packings.items()
    }
    if ROUNDS in supports:
        warnings.warn(
            f"on Blackwell, {engine.title} rounds these layers' inputs to their weights' format, "
            "though they were packed without activations; nvfp4 is served as it is packed",
            stacklevel=3,
        )
    if BLACKWELL in supports:
        warnings.warn(f"{engine.title} serves this format on Blackwell only", stacklevel=3)


def config_for(engine: Engine, model: nn.Module, config: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `quantization_config` as the engine needs it, after a last check."""
    if not config[KEY]["original_names"] or not description.is_standard(config):
        raise ValueError(
            f"{engine.title} can't serve this model: its packed weights can't be split and named "
            "as its family's published ones; skip its experts, or choose another format"
        )
    return with_engine_names(config, model)


def _refuse(engine: Engine, problems: Iterable[str | None]) -> None:
    if problem := next(filter(None, problems), None):
        raise ValueError(f"{engine.title} can't serve this model: {problem}")


def _problems(model: nn.Module, packings: Packings, engine: Engine) -> Iterator[str | None]:
    library = library_of(model)
    if library is None or "architectures" not in library.config_files(model, None)[CONFIG]:
        yield f"{type(model).__name__} is not a transformers model; leave out the engine"
    stored = _stored_layers(model, packings)
    yield from (_format_problem(layer, engine) for layer in stored)
    yield standard.obstacle(model, packings, original_names=True)
    yield from _plain_layer_problems(model, packings)
    packed_names = [layer.name for layer in stored if layer.packing]
    for glob, skip in PLAIN_LAYERS.items():
        for name in fnmatch.filter(packed_names, glob):
            yield f"it builds {name!r} as a plain layer; skip {skip!r}"
    yield from map(_join_problem, _joined(stored, JOINED_NAMES))
    config: Any = model.config
    families = {config.model_type, config.get_text_config().model_type}
    for limit, limited in engine.limits.items():
        for family in families.intersection(limited):
            if _exceeds(limit, model, packings, stored):
                yield f"its code for {family} can't load layers that are packed so; {limit.advice}"
            if limit.joins:
                yield from map(_join_problem, _joined(stored, [limit.joins]))


def _exceeds(limit: Limit, model: nn.Module, packings: Packings, stored: list[StoredLayer]) -> bool:
    packed = {layer.name: layer.packing for layer in stored if layer.packing}
    formats = {packed[name].format for name in fnmatch.filter(packed, limit.layers)}
    if limit.formats is not None and not formats.issubset(limit.formats):
        return True
    if not limit.mixes and len(set(packed.values())) > 1:
        return True
    if limit.skips or not packed:
        return False
    accounted_for = {*packings, *output_heads(model), *parts_to_leave(model)}
    return any(
        layers.kind_of(module) and module not in accounted_for and not is_router(model, name)
        for name, module in model.named_modules()
    )


def _stored_layers(model: nn.Module, packings: Packings) -> list[StoredLayer]:
    by_packing: dict[Packing | None, list[nn.Module]] = {}
    for module in filter(layers.kind_of, model.modules()):
        packing = standard.described(packings[module]) if module in packings else None
        by_packing.setdefault(packing, []).append(module)
    return [
        StoredLayer(key.removesuffix(".weight"), len(weight), packing)
        for packing, modules in by_packing.items()
        for key, weight in standard.stored_weights(model, modules, original_names=True).items()
    ]


def _format_problem(layer: StoredLayer, engine: Engine) -> str | None:
    if layer.packing is None:
        return None
    format, experts = layer.packing.format, bool(EXPERT.match(layer.name))
    if engine.support((format, layer.packing.activations), experts=experts) is not NO:
        return None
    served = [pair for pair in engine.formats if engine.support(pair, experts=experts) is not NO]
    choices = ", ".join(
        weights + (f" with {inputs} activations" if inputs else " without activations")
        for weights, inputs in [pair for pair in served if pair[0] == format] or served
    )
    kind = "experts" if experts else "linear layers"
    return f"it reads no {kind} in {layer.label}, such as {layer.name!r}; choose from {choices}"


def _plain_layer_problems(model: nn.Module, packings: Packings) -> Iterator[str]:
    """The packed layers that engines build without a thought of the format."""
    parts, heads = parts_to_leave(model), output_heads(model)
    for name, module in model.named_modules():
        if module not in packings:
            continue
        if module in heads:
            reason = "it is the output head" if _block_height(packings[module]) > 1 else None
        else:
            reason = ROUTER if is_router(model, name) else parts.get(module)
        if reason:
            yield f"{name!r} must stay in high precision, since {reason}; skip it"


def _joined(
    stored: list[StoredLayer], siblings: Iterable[tuple[str, ...]]
) -> Iterable[list[StoredLayer]]:
    """The layers that become one in an engine: siblings, and all the experts of a block."""
    first_names = {name: names[0] for names in siblings for name in names}
    groups: dict[tuple[str, str | None], list[StoredLayer]] = {}
    for layer in stored:
        parent, _, leaf = layer.name.rpartition(".")
        if leaf in first_names:
            groups.setdefault((parent, first_names[leaf]), []).append(layer)
        if expert := EXPERT.match(layer.name):
            groups.setdefault((expert[1], None), []).append(layer)
    return [group for group in groups.values() if len(group) > 1]


def _join_problem(group: list[StoredLayer]) -> str | None:
    first = group[0]
    for layer in group:
        if layer.packing != first.packing:
            return (
                f"it joins {first.name!r}, which is {first.label}, with {layer.name!r}, which is "
                f"{layer.label}; pack them alike, or skip them all"
            )
        if layer.packing and layer.rows % (height := _block_height(layer.packing)):
            return (
                f"it joins {layer.name!r} with other layers, so its {layer.rows} outputs must be "
                f"whole blocks of {height}; choose float8_rowwise"
            )
    return None


def _block_height(packing: Packing) -> int:
    """How many rows share each of the stored scales, unless the whole matrix shares one."""
    return max(packing.scheme.block[0], 1)
