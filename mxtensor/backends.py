"""The means to add a matmul backend."""

from mxtensor.dispatch.device import DeviceFacts
from mxtensor.dispatch.outside import TensorSpec, register, unregister

__all__ = ["DeviceFacts", "TensorSpec", "register", "unregister"]
