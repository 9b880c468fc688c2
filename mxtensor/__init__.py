"""Train and serve PyTorch models in microscaling formats: `mxtensor.convert_to_mx(model)`."""

import importlib
from typing import TYPE_CHECKING, Any

from mxtensor import backends, distributed, ops, optim
from mxtensor import moved as _moved  # noqa: F401 (lets old pickles find their classes)
from mxtensor.dispatch import tensor_ops as _tensor_ops  # noqa: F401 (fills the op table)
from mxtensor.dispatch.selection import use_backend
from mxtensor.huggingface import registered as _registered  # noqa: F401 (adds layer kinds)
from mxtensor.interop import accelerate_adapters as _accelerate  # noqa: F401 (adds an adapter)
from mxtensor.interop import diffusers_models as _diffusers  # noqa: F401 (adds a library)
from mxtensor.interop.torchao_tensors import from_torchao, to_torchao
from mxtensor.quant_kernels.runtime.trace import trace
from mxtensor.serving import sharding as _sharding  # noqa: F401 (adds an adapter)
from mxtensor.serving.attention import sdpa as _sdpa  # noqa: F401 (routes SDPA to `attention`)
from mxtensor.serving.attention.cache import KVCache
from mxtensor.serving.attention.function import attention
from mxtensor.serving.checkpoint.save_load import load, save
from mxtensor.serving.packing import quantize_weights
from mxtensor.tensor import storage as _storage  # noqa: F401 (registers how our tensors are pickled)
from mxtensor.tensor.casts import to_float8, to_mx
from mxtensor.tensor.classes import Float8Tensor, MXTensor
from mxtensor.tools.audit.run import audit
from mxtensor.tools.explain import explain
from mxtensor.training.convert import convert_from_mx, convert_to_mx
from mxtensor.training.experts.function import grouped_mm
from mxtensor.training.experts.routing import Routing
from mxtensor.training.linear.reuse import reuse_weight_casts
from mxtensor.training.loss.head import linear_cross_entropy
from mxtensor.training.recipes import Cast, Recipe
from mxtensor.training.scaling_state import load_scaling_state, scaling_state

if TYPE_CHECKING:
    from mxtensor import hf as hf
    from mxtensor.interop.torchao_config import TorchAOConfig

# A plain string, so that the build reads it from this file without importing the package.
__version__ = "0.2.0"

__all__ = [
    "Cast",
    "Float8Tensor",
    "KVCache",
    "MXTensor",
    "Recipe",
    "Routing",
    "TorchAOConfig",
    "attention",
    "audit",
    "backends",
    "convert_from_mx",
    "convert_to_mx",
    "distributed",
    "explain",
    "from_torchao",
    "grouped_mm",
    "linear_cross_entropy",
    "load",
    "load_scaling_state",
    "ops",
    "optim",
    "quantize_weights",
    "reuse_weight_casts",
    "save",
    "scaling_state",
    "to_float8",
    "to_mx",
    "to_torchao",
    "trace",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `import mxtensor` imports neither torchao nor transformers.
    if name == "hf":
        return importlib.import_module("mxtensor.hf")
    if name == "TorchAOConfig":
        return importlib.import_module("mxtensor.interop.torchao_config").TorchAOConfig
    raise AttributeError(f"module 'mxtensor' has no attribute {name!r}")
