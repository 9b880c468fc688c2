"""The libraries whose checkpoints we read, and the layouts that their configs stand for.

Tensors with the same names and dtypes can mean different things, so the config decides, and
whatever it says about the weights must be understood. What it says about activations and the KV
cache is passed over: those stay in high precision.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mxtensor.serving.checkpoint import manifest
from mxtensor.serving.layout import GPT_OSS, OURS, WITHOUT_CONFIG, Layout

Config = Mapping[str, Any]

MODELOPT_FILE = "hf_quant_config.json"
"""Where ModelOpt describes a checkpoint. Its earlier versions put nothing in `config.json`."""


class _UnknownError(Exception):
    """A setting that we don't understand."""

    def __init__(self, field: str, value: object) -> None:
        super().__init__(f"{field} {value!r}")


def layouts_for(config: Config | None, source: str) -> tuple[Layout, ...]:
    """The layouts that a checkpoint with this `quantization_config` may have.

    Raises:
        ValueError: If the config is not understood. `source` says where it was found.
    """
    if config is not None and not isinstance(config, Mapping):
        raise ValueError(f"{source} has a broken quantization config: {config!r} is no JSON object")
    try:
        if config is None or manifest.KEY in config:
            return WITHOUT_CONFIG
        method = config.get("quant_method") or config.get("producer", {}).get("name")
        return tuple(dict.fromkeys(_look_up(_WRITERS, "quant_method", method)(config)))
    except _UnknownError as error:
        raise ValueError(
            f"{source} has an unknown quantization scheme, {error}; mxtensor reads FP8, MXFP8, "
            f"MXFP4 and NVFP4 weights, under the quant_method {', '.join(_WRITERS)}"
        ) from None
    except KeyError as missing:
        raise ValueError(f"{source} has a broken quantization config: it lacks {missing}") from None
    except (AttributeError, TypeError) as error:
        raise ValueError(f"{source} has a broken quantization config: {error}") from error


def from_modelopt_file(document: Config) -> Config | None:
    """The contents of `MODELOPT_FILE` as a `quantization_config`. None if there are none."""
    if not document:
        return None
    settings = document.get("quantization")
    return {"quant_method": "modelopt", **(settings if isinstance(settings, dict) else document)}


def _look_up(table: Mapping[Any, Any], field: str, value: object) -> Any:
    if value not in table:
        raise _UnknownError(field, value)
    return table[value]


def _require(config: Config, field: str, *understood: object) -> None:
    """Refuse any other value of a field. None stands for a field that is left out, too."""
    if config.get(field) not in understood:
        raise _UnknownError(field, config.get(field))


def _linear(format: str, **fields: Any) -> Layout:
    """The layout of a writer that stores `[outputs, inputs]` matrices, as `nn.Linear` has them."""
    return Layout(format, axis=-1, **fields)


# By the weights' type, bits, strategy and block: our format, and their names for its files.
_FLOAT8_FILES = ("float-quantized", "naive-quantized")
_COMPRESSED_TENSORS = {
    ("float", 8, "tensor", None): ("float8_tensorwise", _FLOAT8_FILES),
    ("float", 8, "channel", None): ("float8_rowwise", _FLOAT8_FILES),
    ("float", 8, "block", (128, 128)): ("float8_blockwise", _FLOAT8_FILES),
    ("float", 8, "group", 32): ("mxfp8", ("mxfp8-quantized",)),
    ("float", 4, "group", 32): ("mxfp4", ("mxfp4-pack-quantized",)),
    ("float", 4, "tensor_group", 16): ("nvfp4", ("nvfp4-pack-quantized",)),
}


def _compressed_tensors(config: Config) -> Iterator[Layout]:
    """compressed-tensors, through which llm-compressor writes."""
    for field in "transform_config", "moe_sparsity_config":
        if config.get(field):
            raise _UnknownError("the field", field)
    _require(config.get("sparsity_config") or {}, "format", None, "dense")
    for group in config["config_groups"].values():
        if not (weights := group.get("weights")):
            continue
        strategy = weights["strategy"]
        blocks = {"block": tuple(weights.get("block_structure") or ()), "channel": None}
        block = blocks.get(strategy, weights.get("group_size"))
        described = weights["type"], weights["num_bits"], strategy, block
        format, files = _look_up(_COMPRESSED_TENSORS, "weights", described)
        _require(group if group.get("format") else config, "format", *files)
        _require(weights, "symmetric", True)
        _require(weights, "sub_block_structure", None)
        # The other orders permute the columns.
        _require(weights, "actorder", None, False, "weight", "static")
        yield OURS[format]._replace(axis=-1)


def _fp8(config: Config) -> Iterator[Layout]:
    """DeepSeek, Qwen and transformers. Despite its name, `weight_scale_inv` multiplies."""
    _require(config, "fmt", None, "e4m3")
    _require(config, "scale_fmt", None, "float", "ue8m0")
    _require(config, "expert_dtype", None, "fp8")
    _require(config, "weight_block_size", None, [128, 128], (128, 128))
    if config.get("weight_block_size"):
        takes_exponents = config.get("scale_fmt") == "ue8m0"
        yield _linear("float8_blockwise", scale="_scale_inv", takes_exponents=takes_exponents)
    else:
        yield _linear("float8_tensorwise", scale="_scale_inv")
        yield _linear("float8_tensorwise")


# Unlike compressed-tensors, ModelOpt stores the tensor scale itself.
_MODELOPT_NVFP4 = _linear("nvfp4", tensor_scale="_scale_2")
# By `quant_algo`: the layout, and the `group_size` that may be given.
_MODELOPT = {
    "FP8": (_linear("float8_tensorwise"), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (_linear("float8_rowwise"), None),
    "FP8_PB_WO": (_linear("float8_blockwise"), 128),
    "MXFP8": (_linear("mxfp8"), 32),
    "MXFP4": (_linear("mxfp4"), 32),
    "W4A16_MXFP4": (_linear("mxfp4"), 32),
    "NVFP4": (_MODELOPT_NVFP4, 16),
    "W4A16_NVFP4": (_MODELOPT_NVFP4, 16),
}


def _modelopt(config: Config) -> Iterator[Layout]:
    """NVIDIA's Model Optimizer."""
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    for settings in config["quantized_layers"].values() if is_mixed else [config]:
        layout, group_size = _look_up(_MODELOPT, "quant_algo", settings["quant_algo"])
        if group_size:
            _require(settings, "group_size", None, group_size)
        _require(settings, "pre_quant_scale", None, False)
        _require(settings, "has_zero_point", None, False)
        yield layout
        if layout.format in ("nvfp4", "float8_tensorwise"):
            # The experts of gpt-oss and Llama 4 stay stacked, as `[experts, inputs, outputs]`.
            tensor_scale = layout.tensor_scale and "_weight_scale_2"
            yield layout._replace(scale="_weight_scale", tensor_scale=tensor_scale, axis=-2)


# By the weights' `dtype`, `qscheme` and `group_size`: the layout, and the `ch_axis` it may have.
_QUARK = {
    ("fp4", "per_group", 32): (_linear("mxfp4"), (-1, 1)),
    ("fp8_e4m3", "per_tensor", None): (_linear("float8_tensorwise"), (None,)),
    ("fp8_e4m3", "per_channel", None): (_linear("float8_rowwise"), (0,)),
}
# The algorithms whose whole effect is in the weights. Rotations may also act on activations.
_QUARK_ALGORITHMS = ("autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth")


def _quark(config: Config) -> Iterator[Layout]:
    """AMD's Quark. Its `pack_method` reorders only integers."""
    _require(config["export"], "weight_format", "real_quantized")
    _require(config["export"], "weight_merge_groups", None)
    for algorithm in config.get("algo_config") or ():
        if algorithm["name"] not in _QUARK_ALGORITHMS:
            raise _UnknownError("algo_config", algorithm["name"])
    layers = [config["global_quant_config"]]
    for field in "layer_quant_config", "layer_type_quant_config":
        layers += (config.get(field) or {}).values()
    for layer in layers:
        _require(layer, "bias", None)
        if not (weight := layer.get("weight")):
            continue
        if isinstance(weight, list):
            raise _UnknownError("weights in stages", [stage["dtype"] for stage in weight])
        described = weight["dtype"], weight["qscheme"], weight.get("group_size")
        layout, axes = _look_up(_QUARK, "weights", described)
        _require(weight, "ch_axis", *axes)
        _require(weight, "symmetric", None, True)
        if layout.format == "mxfp4":
            _require(weight, "scale_format", "e8m0")
        yield layout


def _gpt_oss(config: Config) -> Iterator[Layout]:
    """gpt-oss, as it is published for transformers."""
    yield GPT_OSS


_WRITERS: dict[str, Callable[[Config], Iterator[Layout]]] = {
    manifest.COMPRESSED_TENSORS: _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "quark": _quark,
    "mxfp4": _gpt_oss,
}
