"""How `from_pretrained` loads a checkpoint that is packed already, ours or another library's."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.utils import cached_file

from mxtensor import private_api
from mxtensor.huggingface.pack_on_load import slot_at
from mxtensor.serving import offloading
from mxtensor.serving.checkpoint import folder, manifest, reading, writers
from mxtensor.serving.checkpoint.manifest import Manifest
from mxtensor.serving.checkpoint.save_load import adopt_packed_layers
from mxtensor.serving.state import Packing, packed_format
from mxtensor.tensor.quantized import QuantizedTensor


class _OnlyConversion(WeightConverter):
    """A conversion that is never copied. transformers would copy it for every stored tensor."""

    def __deepcopy__(self, memo: dict[int, object]) -> "_OnlyConversion":
        return self


class AlreadyRead(ConversionOps):
    """A loading step that reads and checks the files itself, and hands transformers the values.

    It checks them as `load` does, except that the model may have another head.

    Attributes:
        values: The checkpoint's tensors, by the model's keys.
        packings: The packing of each packed layer, by module name.
        is_on_disk: Says whether the device map offloads a key to disk.
    """

    # With this attribute, transformers does not convert the stored tensors' dtypes.
    hf_quantizer = True

    def __init__(
        self,
        model: PreTrainedModel,
        paths: list[Path],
        config: writers.Config | None,
        is_on_disk: Callable[[str], bool],
    ) -> None:
        _check_files(str(model.name_or_path), paths)
        # transformers is still inside `torch.device("meta")`, which slows every call to torch.
        with private_api.disable_torch_function():
            tensors, metadata = folder.read_files({path: [] for path in paths})
            checkpoint = reading.Checkpoint.of(paths[0].parent, tensors, metadata, config)
            self.values = reading.shared_values(model, checkpoint)
        self.is_on_disk = is_on_disk
        self.packings: dict[str, Packing] = {}
        for key, value in self.values.items():
            if format := packed_format(value):
                name = key.rpartition(".")[0]
                self.packings[name] = reading.packing_of(model, name, format, checkpoint.manifest)
        if config and manifest.KEY in config:
            listed = Manifest.from_dict(config[manifest.KEY], "quantization_config")
            self._add_tied_layers(model, checkpoint, listed)

    def _add_tied_layers(
        self, model: PreTrainedModel, checkpoint: reading.Checkpoint, listed: Manifest
    ) -> None:
        """Of the layers that the config lists as packed, only a tied one may lack its tensors."""
        for key in model.state_dict():
            name = key.rpartition(".")[0]
            if key in self.values or not (
                known := reading.packing_named(model, name, listed.layers)
            ):
                continue
            if model.all_tied_weights_keys.get(key) not in self.values:
                raise checkpoint.refusal(f"lacks {key!r}")
            self.packings[name] = known

    def as_conversion(self) -> WeightConverter:
        """The conversion that takes every stored tensor, and gives every value to be placed."""
        return _OnlyConversion("^.+$", next(iter(self.values)), [self], force_cpu=True)

    def convert(self, *args: Any, model: Any = None, **kwargs: Any) -> Any:
        in_fp32 = private_api.float32_patterns(model)

        def dtype_of(key: str) -> torch.dtype:
            is_kept = any(re.search(name.replace("*", ".*"), key) for name in in_fp32)
            like = slot_at(model, key).value
            return torch.float32 if is_kept and like.is_floating_point() else like.dtype

        values = {key: value.to(dtype_of(key)) for key, value in self.values.items()}
        for tied, key in model.all_tied_weights_keys.items():
            # On disk, each module looks for its bytes under its own name.
            if isinstance(values.get(key), QuantizedTensor) and self.is_on_disk(tied):
                values[tied] = values[key]
        for key, value in values.items():
            if isinstance(value, QuantizedTensor) and self.is_on_disk(key):
                # transformers writes the bytes to disk, and leaves the layer's weight as it is.
                slot = slot_at(model, key)
                placeholder = nn.Parameter(value.to("meta"), requires_grad=False)
                private_api.mark_initialized(placeholder)
                setattr(slot.module, slot.name, placeholder)
                values[key] = offloading.as_bytes(value)
        return values

    def finish(self, model: nn.Module) -> None:
        """Make packed layers of those that were given packed weights."""
        self.values = {}
        adopt_packed_layers(model, Manifest(self.packings, original_names=False), frozen={})


def has_weight_scales(model: nn.Module, paths: list[Path]) -> bool:
    """Whether the files hold scaled weights, though `config.json` may not say so."""
    own = {key.rpartition(".")[2] for key in model.state_dict()}
    endings = tuple({"weight_scale", "weight_scale_inv"} - own)
    for path in paths:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                if any(key.endswith(endings) for key in file.keys()):  # noqa: SIM118
                    return True
    return False


def modelopt_config(name_or_path: str, place: Path) -> writers.Config | None:
    """The config in ModelOpt's own file, if the checkpoint whose tensors are in `place` has one."""
    path = place / writers.MODELOPT_FILE
    if not path.exists() and not os.path.isdir(name_or_path) and "snapshots" in place.parts:
        # transformers has not downloaded it. The Hub's cache keeps a model's files in
        # `<cache>/<repository>/snapshots/<commit>/<subfolder>`.
        cached, _, below = place.as_posix().rpartition("/snapshots/")
        commit, _, subfolder = below.partition("/")
        try:
            cached_file(
                name_or_path,
                path.name,
                revision=commit,
                subfolder=subfolder,
                cache_dir=Path(cached).parent,
            )
        except OSError as error:
            raise ValueError(
                f"{name_or_path!r} holds scaled weights, but has no quantization_config, and "
                f"its {path.name} can't be downloaded: {error}"
            ) from error
    return writers.from_modelopt_file(folder.read_json(path))


def _check_files(name_or_path: str, paths: list[Path]) -> None:
    """Refuse what `load` would not open. transformers found these paths by following the index."""
    if not paths or any(path.suffix != ".safetensors" for path in paths):
        raise ValueError("a packed model loads only from safetensors files")
    is_local = os.path.isdir(name_or_path)
    home = os.path.abspath(name_or_path) if is_local else paths[0].parent
    for path in paths:
        if not Path(os.path.abspath(path)).is_relative_to(home):
            raise ValueError(
                f"the index names the shard {str(path)!r}, which is not a file of its folder"
            )
