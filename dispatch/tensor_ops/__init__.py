"""The op table of the quantized tensors. An op that is not in it runs on decoded values."""

from mxtensor.dispatch.tensor_ops import copies, joins, matmuls, parts, views

__all__ = ["copies", "joins", "matmuls", "parts", "views"]
