"""The twin: a copy of a model that shares its weights, and whose layers report what they see.

Calibration runs only the twin, so nothing that goes wrong can leave its mark on the model.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxtensor.quant_kernels.cast.frozen_inputs import round_inputs
from mxtensor.quant_kernels.grouped.groups import Groups
from mxtensor.serving.calibration.samples import real_rows
from mxtensor.serving.libraries import library_of
from mxtensor.tensor.quantized import QuantizedTensor
from mxtensor.training import layers
from mxtensor.training.convert import make_parent_call_its_layers
from mxtensor.training.linear.grouped import with_bias


class Site(NamedTuple):
    """One weight of one of the twin's layers."""

    module: nn.Module
    name: str


class Gemm(NamedTuple):
    """One product that a tapped layer computes.

    Attributes:
        weight: `[N, K]`, or `[experts, N, K]`.
        sizes: For experts, how many rows of `x` each one has.
    """

    site: Site
    x: Tensor
    weight: Tensor
    sizes: list[int] | None


class Listener:
    """Hears the GEMMs of the twin's tapped layers. This one ignores them.

    Attributes:
        masks: The padding masks of the sample that is running.
        activations: The format to which each layer is to round its inputs, for those that do.
    """

    def __init__(
        self, masks: Iterable[Tensor] = (), activations: Mapping[nn.Module, str] | None = None
    ) -> None:
        self.masks = list(masks)
        self.activations = activations or {}

    def hear_input(self, gemm: Gemm) -> None:
        """Called before a GEMM."""

    def hear_output(self, gemm: Gemm, y: Tensor) -> Tensor:
        """Called after it, and returns what the layer is to give."""
        return y


class Tap:
    """The `LayerState` of all the twin's chosen layers: plain GEMMs, told to a listener."""

    is_packed: ClassVar[bool] = False
    has_run = False
    label = "calibrating"

    def __init__(self) -> None:
        self.listener = Listener()

    @contextlib.contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        self.listener = listener
        try:
            yield
        finally:
            self.listener = Listener()

    def attach(self, module: nn.Module) -> None:
        layers.give_state(module, self)
        kind = layers.kind_of(module)
        if kind and kind.grouped:
            module.register_forward_pre_hook(self._unroute_padding, with_kwargs=True)

    def follow_parameters(self, module: nn.Module) -> None:
        """A tap keeps nothing that depends on them."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, module: nn.Module, projection: int = 0
    ) -> Tensor:
        names = list(layers.axes_of(module))
        name = names[projection] if len(names) > 1 else names[0]
        x = self._rounded(x, module)
        gemm = Gemm(Site(module, name), x, weight, None)
        self.listener.hear_input(gemm)
        return self.listener.hear_output(gemm, F.linear(x, weight, bias))

    def grouped(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, module: nn.Module
    ) -> Tensor:
        names = {own.data_ptr(): name for name, own in layers.weights_of(module).items()}
        sizes = groups.bounds.diff().tolist()
        x = self._rounded(x, module)
        gemm = Gemm(Site(module, names[weight.data_ptr()]), x, weight, sizes)
        self.listener.hear_input(gemm)
        y = grouped_product(x, weight, sizes)
        y = y if bias is None else with_bias(y, bias, groups)
        return self.listener.hear_output(gemm, y)

    def _rounded(self, x: Tensor, module: nn.Module) -> Tensor:
        format = self.listener.activations.get(module)
        return round_inputs(x.reshape(-1, x.shape[-1]), format).reshape(x.shape) if format else x

    def _unroute_padding(
        self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """Send padding to no expert, since no mask fits the rows once they are sorted.

        Its expert becomes one that does not exist, and its values become zeros.
        """
        if not all(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return args, kwargs  # These are sorted already, and come with a list of their counts.
        experts = len(next(iter(layers.weights_of(module).values())))
        # Llama 4 gives each expert a copy of all the tokens, with zeros for those of the others.
        masks = [*self.listener.masks, *(mask.repeat(experts, 1) for mask in self.listener.masks)]

        def unrouted(value: Tensor) -> Tensor:
            real = real_rows(value, masks)
            if real is None:
                return value
            is_padding = ~real.view(*value.shape[:-1], 1)
            return value.masked_fill(is_padding, 0 if value.is_floating_point() else experts)

        return tuple(map(unrouted, args)), {key: unrouted(value) for key, value in kwargs.items()}


def grouped_product(x: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
    """Each run of rows times its expert's `[N, K]` weight. Rows after the last run give zeros."""
    *runs, tail = x.split([*sizes, len(x) - sum(sizes)])
    products = [F.linear(run, matrix) for run, matrix in zip(runs, weight, strict=True)]
    return torch.cat([*products, products[0].new_zeros(len(tail), weight.shape[1])])


def tensors_of(module: nn.Module) -> Iterable[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _alias(tensor: Tensor) -> Tensor:
    """Another tensor with the same values, and where possible the same memory."""
    if isinstance(tensor, QuantizedTensor):
        return tensor.clone().detach()  # It knows the layer that holds it, so it can't be shared.
    if type(tensor) in (Tensor, nn.Parameter) and tensor.is_inference():
        # Backward refuses a tensor that was made in inference mode, but not its memory.
        memory = tensor.untyped_storage()
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor.detach()


def make_twin(
    model: nn.Module,
    chosen: list[nn.Module],
    blocks: list[nn.Module],
    tap: Tap,
    device: torch.device | None,
) -> dict[nn.Module, nn.Module]:
    """Copy the model, for inference, and return the twin of each of its modules.

    Args:
        model: It is left as it is.
        chosen: The layers whose twins get the tap.
        blocks: The modules whose tensors stay where they are, to be moved one block at a time.
        tap: The state to give.
        device: Where all other tensors go, or None to leave them too.
    """
    staying = {id(tensor) for block in blocks for tensor in tensors_of(block)}
    for module in set(model.modules()).difference(*(block.modules() for block in blocks)):
        staying -= set(map(id, module.parameters(recurse=False)))  # As an embedding tied to a head.
    shared: dict[int, object] = {}
    for tensor in tensors_of(model):
        alias = _alias(tensor)
        alias = alias if id(tensor) in staying or tensor.is_meta else alias.to(device)
        is_parameter = isinstance(tensor, nn.Parameter)
        shared[id(tensor)] = nn.Parameter(alias, requires_grad=False) if is_parameter else alias
    for module in model.modules():
        # Such as an activation that a module has kept, which `deepcopy` would refuse.
        kept = [value for value in vars(module).values() if isinstance(value, Tensor)]
        shared |= {id(value): value.detach() for value in kept if id(value) not in shared}
    try:
        twin = copy.deepcopy(model, shared).eval()
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"calibration needs a model that copy.deepcopy takes: {error}") from error
    twins = dict(zip(model.modules(), twin.modules(), strict=True))
    for module in twin.modules():
        for fuser in layers.BLOCK_FUSERS:
            fuser.unfuse(module)
        if library := library_of(module):
            library.disable_cache(module)
    for module in chosen:
        tap.attach(twins[module])
    for module in twin.modules():
        make_parent_call_its_layers(module)
    return twins
