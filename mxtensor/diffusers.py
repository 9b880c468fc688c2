"""For diffusers. Importing this lets its `from_pretrained` load packed models."""

from mxtensor.interop import diffusers_quantizer as _quantizer  # noqa: F401 (registers itself)

__all__: list[str] = []
