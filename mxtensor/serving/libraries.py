"""The libraries, such as transformers, whose models need more than their tensors saved and loaded.

Serving knows none of them. Each adds its row to `MODEL_LIBRARIES` when `mxtensor` is imported.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

QUANT_METHOD = "mxtensor"
"""The name under which a library knows our quantizer."""


class ModelLibrary(Protocol):
    """What packing, `save` and `load` ask of a library of models.

    A tensor's original name is the one under which the model's family is published and serving
    engines read it. There, each expert may be a tensor of its own where the model stacks them.
    """

    weights_name: str
    """What the names of the library's safetensors files begin with."""

    def owns(self, module: nn.Module) -> bool:
        """Whether the module is one of the library's models. This must not import the library."""

    def to_original_names(self, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors that are named as in the model's state dict, under their original names."""

    def from_original_names(self, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `to_original_names`."""

    def config_files(
        self, model: Any, quantization: dict[str, Any] | None
    ) -> dict[str, dict[str, Any]]:
        """The JSON files that go beside the tensors, by name. `config.json` is one of them.

        `quantization` describes the packed weights to other readers, and is None without any.
        """

    def compute_buffer(
        self, model: Any, module: nn.Module, name: str, device: torch.device
    ) -> bool:
        """Try to fill a meta buffer that no checkpoint holds, and return whether that worked.

        `module` has the buffer, and `model` is the innermost of the library's models around it.
        """

    def disable_cache(self, model: Any) -> None:
        """Make the model keep no keys and values between calls. Only a copy is given to this."""

    def sample_text(self, model: Any, tokens: int) -> list[dict[str, Tensor]]:
        """Batches of about that many tokens of its own, or none if it is no language model."""

    def attach_quantizer(self, model: Any) -> None:
        """Make the library's own way of saving the model write its packed weights."""


MODEL_LIBRARIES: list[ModelLibrary] = []


ADAPTERS: list[Callable[[], None]] = []
"""Each makes some library, such as accelerate, handle packed weights. They may be called again."""


def install_adapters() -> None:
    """Call this before any weight is packed. A program that packs nothing is left as it is."""
    for install in ADAPTERS:
        install()


def library_of(module: nn.Module) -> ModelLibrary | None:
    """The library that this module is a model of, or None for any other module."""
    return next((library for library in MODEL_LIBRARIES if library.owns(module)), None)
