"""For Hugging Face transformers. Importing this lets `from_pretrained` load packed checkpoints."""

from mxtensor.training.attention.transformers_cache import MXCache
from mxtensor.training.serving.quantizer import MXConfig

__all__ = ["MXCache", "MXConfig"]
