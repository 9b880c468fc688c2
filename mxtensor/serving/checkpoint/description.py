"""A checkpoint's `quantization_config`: its packed layers, as compressed-tensors describes them."""

from collections.abc import Collection, Mapping
from typing import Any

from mxtensor.quant_kernels.formats.table import MX_FORMATS
from mxtensor.serving.checkpoint.manifest import COMPRESSED_TENSORS, KEY, Manifest
from mxtensor.serving.state import Packing

THEIR_FORMATS = {
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "float8_tensorwise": "float-quantized",
    "float8_rowwise": "float-quantized",
    "float8_blockwise": "float-quantized",
}
# What a scale covers in the weights of each Float8 format, and in their inputs.
_FLOAT8_STRATEGIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "float8_tensorwise": ({"strategy": "tensor"}, {"strategy": "token"}),
    "float8_rowwise": ({"strategy": "channel"}, {"strategy": "token"}),
    "float8_blockwise": (
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128},
    ),
}
_MIXED = "mixed-precision"


def quantization_config(
    manifest: Manifest,
    packed: Mapping[Packing, list[str]],
    ignored: Collection[str],
    *,
    heads: Collection[str],
    is_standard: bool,
) -> dict[str, Any]:
    """The `quantization_config` of a checkpoint, in the form of compressed-tensors.

    Args:
        manifest: Our own record, which goes under `KEY`.
        packed: The names of the layers that have each packing.
        ignored: The names of the layers in high precision.
        heads: The names of the output heads, which engines don't count as "Linear".
        is_standard: Whether compressed-tensors can describe the model. If not, the config gets a
            format and a type of weights that other readers refuse.
    """
    groups = {}
    for number, (packing, names) in enumerate(packed.items()):
        weights, activations = _weights_and_inputs(packing)
        every_layer = ["Linear", *(name for name in names if name in heads)]
        groups[f"group_{number}"] = {
            "targets": every_layer if len(packed) == 1 else names,
            "format": THEIR_FORMATS[packing.format] if is_standard else KEY,
            # Engines go by the weights' description, whatever the format says.
            "weights": weights if is_standard else weights | {"type": KEY},
            "input_activations": activations,
        }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": formats.pop() if len(formats) == 1 else _MIXED,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(ignored),
        KEY: manifest.to_dict(),
    }


def is_standard(config: Mapping[str, Any]) -> bool:
    """Whether other readers take a config that `quantization_config` made."""
    return bool(config["format"] != KEY)


def _weights_and_inputs(packing: Packing) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """How a layer's weights and inputs are quantized, as compressed-tensors describes that."""
    if packing.format in _FLOAT8_STRATEGIES:
        weights, inputs = _FLOAT8_STRATEGIES[packing.format]
        e4m3 = {"num_bits": 8, "type": "float", "symmetric": True}
        inputs = e4m3 | inputs | {"dynamic": True}
        return e4m3 | weights | {"dynamic": False}, inputs if packing.activations else None
    weights = _arguments(packing.format, dynamic=False)
    return weights, _arguments(packing.activations, dynamic=True) if packing.activations else None


def _arguments(name: str, *, dynamic: bool) -> dict[str, Any]:
    """The format `name`, as compressed-tensors describes one. Activations are `dynamic`."""
    format = MX_FORMATS[name]
    has_tensor_scale = format.scale == "e4m3"
    return {
        "num_bits": format.element.bits,
        "type": "int" if format.element.is_integer else "float",
        "symmetric": True,
        "group_size": format.blocks[0][1],
        "strategy": "tensor_group" if has_tensor_scale else "group",
        # "local" means that only the block scales are found at run time.
        "dynamic": "local" if dynamic and has_tensor_scale else dynamic,
        "scale_dtype": "torch.float8_e4m3fn" if has_tensor_scale else "torch.uint8",
    }
