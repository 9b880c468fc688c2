"""The memory that a packed model takes, as transformers and diffusers report it."""

import weakref

from torch import nn

from mxtensor.serving.packing import stored_bytes

FOOTPRINT = "get_memory_footprint"
"""The method that a `MemoryFootprint` replaces on a model."""


class MemoryFootprint:
    """A packed model's `get_memory_footprint`. A library's own counts weights as dequantized.

    Its reference to the model is weak, so that dropping the model frees its memory at once.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)

    def __reduce__(self) -> tuple[type, tuple[nn.Module | None]]:
        return MemoryFootprint, (self.model(),)

    def __call__(self, return_buffers: bool = True) -> int:
        model = self.model()
        if model is None:
            raise ReferenceError("the model has been freed; keep it in a variable to measure it")
        buffers = model.buffers() if return_buffers else ()
        return stored_bytes([*model.parameters(), *buffers])
