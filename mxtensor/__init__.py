"""Train PyTorch models in microscaling formats: `mxtensor.convert_to_mx(model)`."""

from typing import TYPE_CHECKING, Any

from mxtensor import distributed, ops
from mxtensor import storage as _storage  # noqa: F401 (lets `weights_only=True` load our tensors)
from mxtensor.casts import to_float8, to_mx
from mxtensor.classes import Float8Tensor, MXTensor
from mxtensor.dispatch import tensor_ops as _tensor_ops  # noqa: F401 (fills the op table)
from mxtensor.dispatch.selection import use_backend
from mxtensor.interchange import from_torchao, to_torchao
from mxtensor.quant_kernels.trace import trace
from mxtensor.training.attention import sdpa as _sdpa  # noqa: F401 (routes SDPA to `attention`)
from mxtensor.training.attention.cache import KVCache
from mxtensor.training.attention.function import attention
from mxtensor.training.convert import convert_from_mx, convert_to_mx
from mxtensor.training.experts.function import grouped_mm
from mxtensor.training.experts.routing import Routing
from mxtensor.training.explain import explain
from mxtensor.training.recipes import Cast, Recipe
from mxtensor.training.reuse import reuse_weight_casts
from mxtensor.training.state import load_scaling_state, scaling_state

if TYPE_CHECKING:
    from mxtensor.training.attention.transformers_cache import TransformersCache  # noqa: F401
    from mxtensor.training.torchao_config import TorchAOConfig

__all__ = [
    "Cast",
    "Float8Tensor",
    "KVCache",
    "MXTensor",
    "Recipe",
    "Routing",
    "TorchAOConfig",
    "attention",
    "convert_from_mx",
    "convert_to_mx",
    "distributed",
    "explain",
    "from_torchao",
    "grouped_mm",
    "load_scaling_state",
    "ops",
    "reuse_weight_casts",
    "scaling_state",
    "to_float8",
    "to_mx",
    "to_torchao",
    "trace",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `import mxtensor` does not import torchao.
    if name == "TorchAOConfig":
        from mxtensor.training.torchao_config import TorchAOConfig

        return TorchAOConfig
    # Not in `__all__`, so that `import *` works without transformers.
    if name == "TransformersCache":
        from mxtensor.training.attention.transformers_cache import TransformersCache

        return TransformersCache
    raise AttributeError(f"module 'mxtensor' has no attribute {name!r}")
