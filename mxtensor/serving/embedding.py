"""An embedding whose table is the packed weight of the head that it is tied to.

The module keeps its class and its `forward`, so one that scales its rows, as Gemma's does, needs no
code here. Only `F.embedding` changes: on a packed weight, it dequantizes just the rows asked for.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mxtensor import private_api
from mxtensor.dispatch.tensor_ops.views import stored_as
from mxtensor.quant_kernels.cast import operators
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import Scheme
from mxtensor.quant_kernels.runtime.plans.cache import planned
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers

AXIS = 1
"""Where a table's blocks lie: along each row, as those of a head's weight do."""


def takes_packed_table(module: nn.Module) -> bool:
    """Whether this is an embedding that can hold a packed weight. `max_norm` would write to it."""
    return (
        isinstance(module, nn.Embedding)
        and module.max_norm is None
        and isinstance(table := private_api.own_parameters(module).get("weight"), nn.Parameter)
        and not isinstance(table, DTensor)
    )


def packable_axes(module: nn.Module) -> dict[str, int]:
    """`layers.axes_of`, for embeddings too."""
    return {"weight": AXIS} if takes_packed_table(module) else layers.axes_of(module)


def unpack_untied(model: nn.Module) -> None:
    """Dequantize each packed table that no packed layer shares, as in a model without its head."""
    packed = filter(layers.is_packed, model.modules())
    tied = {id(weight) for module in packed for weight in layers.weights_of(module).values()}
    for module in filter(takes_packed_table, model.modules()):
        table = module.weight
        # An offloaded table's bytes lie elsewhere, and only its packed placeholder can read them.
        if isinstance(table, QuantizedTensor) and id(table) not in tied and not table.is_meta:
            torch.utils.swap_tensors(table, nn.Parameter(table.detach().dequantize()))


def _embedding(
    func: Callable[..., Tensor], input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`F.embedding`, which gives plain rows if the table is a frozen, packed parameter."""
    max_norm = args[1] if len(args) > 1 else kwargs.get("max_norm")
    if (
        isinstance(weight, QuantizedTensor)
        and isinstance(weight, nn.Parameter)
        and (weight.ndim, weight.axis) == (2, AXIS)
        and not weight.requires_grad
        and max_norm is None
    ):
        return _look_up(input, weight)
    return func(input, weight, *args, **kwargs)


QuantizedTensor._functions[F.embedding] = _embedding


@torch.compiler.allow_in_graph
def _look_up(ids: Tensor, table: QuantizedTensor) -> Tensor:
    with private_api.disable_subclass_torch_function():
        codes, scales, tensor_scale, scheme, length = stored_as(table, range(2))
        form = scheme, length, table.dtype
    return planned(form, _dequantize_rows, form, [ids, codes, scales, tensor_scale])


def _dequantize_rows(form: tuple[Scheme, int, torch.dtype], tensors: list[Any]) -> Tensor:
    scheme, length, dtype = form
    ids, codes, scales, tensor_scale = tensors
    table = Packed(codes, scales, tensor_scale, scheme, length).with_layout(scheme.unswizzled)
    # PyTorch's own lookup, so that a bad id fails as it does in any embedding.
    rows = table.map_rows(lambda part: F.embedding(ids.flatten(), part))
    return operators.dequantize(rows, dtype).view(*ids.shape, length)
