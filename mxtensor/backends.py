"""The means to add a matmul backend."""

from mxtensor.dispatch.device import DeviceFacts
from mxtensor.dispatch.operands import TensorSpec
from mxtensor.dispatch.outside import register, unregister

__all__ = ["DeviceFacts", "TensorSpec", "register", "unregister"]
