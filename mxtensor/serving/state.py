"""What a packed module carries, and how it multiplies."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mxtensor import private_api
from mxtensor.dispatch import selection
from mxtensor.quant_kernels.cast.frozen_inputs import check_tensor_scale
from mxtensor.quant_kernels.cast.frozen_weight import cast_weight, storable
from mxtensor.quant_kernels.formats.layouts import as_matrix
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS, Scheme, packed_name
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.serving import libraries, state_dicts
from mxtensor.serving.frozen import EIGHT_BIT_INPUTS, FrozenForm, form_and_parts, frozen_linear
from mxtensor.tensor.classes import wrap
from mxtensor.tensor.quantized import QuantizedTensor, axis_last
from mxtensor.training import layers
from mxtensor.training.linear.checks import check_input
from mxtensor.training.linear.grouped import with_bias
from mxtensor.training.linear.state import UNQUANTIZED
from mxtensor.training.recipes import FLOAT8_INPUTS, PackingTarget


def packed_format(weight: Tensor | None) -> str | None:
    """The name by which `Packing` knows a weight's format. None if it is plain, or E5M2 Float8."""
    return packed_name(weight._packed.scheme) if isinstance(weight, QuantizedTensor) else None


@dataclass(frozen=True, kw_only=True)
class Packing(PackingTarget):
    """How a layer is packed: the arguments of `quantize_weights`, checked and by their names.

    Attributes:
        input_scale: The fixed tensor scale of NVFP4 inputs, a power of two. With None, each call
            finds its own.
    """

    input_scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input_scale is not None:
            check_tensor_scale(self.input_scale)

    @property
    def label(self) -> str:
        return f"packed {self.formats}"

    @property
    def casts_input(self) -> bool:
        """Whether inputs have 8 bits, to which the product itself casts them."""
        return self.activations in EIGHT_BIT_INPUTS

    def with_format(self, format: str) -> "Packing":
        """This packing, or if it has another format, one in `format` with the same activations.

        Between MX and Float8 weights, any activations become the 8-bit ones of the new weights.
        """
        if format == self.format:
            return self
        activations, is_float8 = self.activations, PACKED_FORMATS[format].format.is_float8
        if activations and is_float8 != self.scheme.format.is_float8:
            return Packing(format=format, activations=FLOAT8_INPUTS if is_float8 else "mxfp8")
        return replace(self, format=format, scale_mode=None)

    def holds(self, weight: Tensor, axis: int) -> bool:
        """Whether the weight is packed in this format already."""
        is_along_axis = isinstance(weight, QuantizedTensor) and weight.axis == axis
        return is_along_axis and packed_format(weight) == self.format

    def pack(
        self, weight: Tensor, axis: int, amax: Tensor | None = None, scheme: Scheme | None = None
    ) -> nn.Parameter:
        """The weight as a frozen, packed parameter.

        Args:
            weight: A plain tensor, or a quantized one to quantize again.
            axis: The dimension along which the blocks lie: the one that the forward contracts.
            amax: The amax that sets a scale over the whole tensor. By default, the weight's own.
            scheme: The scheme to round by, if its blocks are to be square. Each row then stores
                its square's scale.
        """
        order = axis_last(weight.ndim, axis)
        with torch.inference_mode(False), torch.no_grad():
            values = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
            matrix = as_matrix(values, order)
            height = weight.shape[order[-2]]
            if self.scheme.block[0] > 1 and height % self.scheme.block[0] and len(matrix) > height:
                # Each expert of a stack starts its own squares, as in a checkpoint.
                experts = [self._cast(expert, amax, scheme) for expert in matrix.split(height)]
                packed = Packed.joined(experts, 0)
            else:
                packed = self._cast(matrix, amax, scheme)
            return nn.Parameter(
                wrap(packed, weight.shape, order, weight.dtype), requires_grad=False
            )

    def _cast(self, matrix: Tensor, amax: Tensor | None, scheme: Scheme | None) -> Packed:
        packed = cast_weight(matrix, scheme or self.scheme, str(self.scale_mode), amax)
        if packed.scheme is self.scheme:
            return packed
        return storable(packed._replace(scheme=self.scheme))


class Batch(NamedTuple):
    """Modules that are packed together, since they share a weight or a tensor scale."""

    modules: list[nn.Module]
    packing: Packing


class PackedState:
    """The `PackedLayerState` of a layer whose weights are packed.

    A plain parameter that is assigned to the layer gets packed. One that only stands in for a
    call, as under `torch.func.functional_call`, is multiplied as it is, with a warning.

    Attributes:
        stay_frozen: The names of the weights that the user has frozen, for when they are unpacked.
    """

    is_packed: ClassVar[bool] = True

    def __init__(self, packing: Packing, frozen: Iterable[str] = ()) -> None:
        self.packing = packing
        self.stay_frozen = set(frozen)
        self.has_run = False
        libraries.install_adapters()

    @property
    def label(self) -> str:
        return self.packing.label

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self.packing) | {"frozen": sorted(self.stay_frozen)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        frozen = fields.pop("frozen", ())  # The first release did not store it.
        PackedState.__init__(self, Packing(**fields), frozen)

    def follow_parameters(self, module: nn.Module) -> None:
        """Tell the weights how to be quantized again after a write, and whom to tell if frozen."""
        for name, weight in private_api.own_parameters(module).items():
            if isinstance(weight, QuantizedTensor) and (format := packed_format(weight)):
                weight._writes.scale_mode = self.packing.with_format(format).scale_mode
                weight._writes.on_freeze = functools.partial(self.stay_frozen.add, name)

    def before_load(self, module: nn.Module, state_dict: dict[str, Tensor], prefix: str) -> None:
        state_dicts.join_parts(module, state_dict, prefix)
        for name, weight in layers.weights_of(module).items():
            state_dicts.make_room_for_scales(weight, state_dict.get(prefix + name))

    def pack_new_weights(self, module: nn.Module) -> None:
        for name, axis in layers.axes_of(module).items():
            weight = private_api.own_parameters(module).get(name)
            format = packed_format(weight)
            if format and isinstance(weight, QuantizedTensor) and weight.axis == axis:
                self.packing = self.packing.with_format(format)
            elif type(weight) is nn.Parameter or isinstance(weight, QuantizedTensor):
                setattr(module, name, self.packing.pack(weight, axis))
        self.follow_parameters(module)

    def unpack(self, module: nn.Module) -> None:
        for name, weight in layers.weights_of(module).items():
            if isinstance(weight, QuantizedTensor):
                values = weight.detach().dequantize()
                torch.utils.swap_tensors(weight, nn.Parameter(values, name not in self.stay_frozen))

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, module: nn.Module, projection: int = 0
    ) -> Tensor:
        if not isinstance(weight, QuantizedTensor) or weight.axis != 1:
            self._warn_about_plain_weight()
            return UNQUANTIZED.linear(x, weight, bias, module, projection)
        return self._multiply(x, weight, bias, ())

    def is_frozen(self, weight: Tensor) -> bool:
        """Whether a layer's `[N, K]` weight is still packed, so that `frozen` can take it."""
        return isinstance(weight, QuantizedTensor) and weight.axis == 1

    def frozen(self, weight: QuantizedTensor) -> tuple[FrozenForm, list[Tensor]]:
        """The weight as a fused block takes it, which then runs the layer's GEMMs itself."""
        self.has_run = True
        packing = self.packing
        return form_and_parts(weight, packing.activations, packing.input_scale)

    def grouped(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, module: nn.Module
    ) -> Tensor:
        if not isinstance(weight, QuantizedTensor) or weight.axis != 2:
            self._warn_about_plain_weight()
            return UNQUANTIZED.grouped(x, weight, bias, groups, module)
        y = self._multiply(x, weight, None, groups)
        return y if bias is None else with_bias(y, bias, groups)

    def _multiply(
        self,
        x: Tensor,
        weight: QuantizedTensor,
        bias: Tensor | None,
        group_fields: Sequence[Tensor],
    ) -> Tensor:
        """The product of `x` and an `[N, K]` weight, or of its groups and `[groups, N, K]` ones."""
        if type(x) is not Tensor:
            if isinstance(x, DTensor):
                raise TypeError("a packed layer can't take a DTensor; pass its local tensor")
            x = x.dequantize() if isinstance(x, QuantizedTensor) else x
        check_input(x, "a packed layer")
        if not torch.compiler.is_compiling():
            self.has_run = True
        return frozen_linear(
            x,
            weight,
            bias,
            *group_fields,
            activations=self.packing.activations,
            input_scale=self.packing.input_scale,
            backend=selection.request.backend,
        )

    def _warn_about_plain_weight(self) -> None:
        if not torch.compiler.is_compiling():
            self.has_run = True
            warnings.warn(
                "a packed layer was given a dequantized weight, as by a parametrization; "
                "it runs in high precision, and backward holds that copy",
                stacklevel=1,
            )


def frozen_weights(module: nn.Module) -> set[str]:
    """The names of the layer's weights that the user has frozen, before packing them or since."""
    state = layers.state_of(module)
    if isinstance(state, PackedState):
        return set(state.stay_frozen)
    return {name for name, weight in layers.weights_of(module).items() if not weight.requires_grad}


def _set_requires_grad(
    func: Callable[..., Any], tensor: QuantizedTensor, requires_grad: bool = True
) -> Any:
    """Tell a packed layer that its weight was frozen. The flag can't: it is False already."""
    on_freeze = tensor._writes.on_freeze
    if on_freeze and not requires_grad and isinstance(tensor, nn.Parameter):
        on_freeze()
        # peft freezes the model that it adapts, and may have been imported since the packing.
        libraries.install_adapters()
    return func(tensor, requires_grad)


QuantizedTensor._functions[Tensor.requires_grad_] = _set_requires_grad
QuantizedTensor._functions[Tensor.requires_grad.__set__] = _set_requires_grad  # type: ignore[attr-defined]
