"""How `from_pretrained` packs the weights of a plain checkpoint, as it loads them."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from mxtensor import private_api
from mxtensor.serving import packing
from mxtensor.serving.checkpoint import reading
from mxtensor.serving.checkpoint.stored import Slot
from mxtensor.serving.layout import PLAIN
from mxtensor.serving.selection import choose_batches
from mxtensor.serving.state import Packing
from mxtensor.training import layers
from mxtensor.training.convert import LEFT_BECAUSE


class PackOnArrival(ConversionOps):
    """A loading step that packs a batch of layers once the last of its weights has come.

    Attributes:
        packings: The packing of each chosen layer, by module name.
        batches: The batch that each of them is packed with.
        arrived: The layers that have been given a weight.
        is_on_disk: Says whether the device map offloads a key to disk.
    """

    def __init__(
        self,
        model: nn.Module,
        wanted: Packing,
        skip: Iterable[str],
        is_on_disk: Callable[[str], bool],
    ) -> None:
        batches = choose_batches(model, {"*": wanted}, None, skip)
        self.batches = {module: batch for batch, _ in batches for module in batch}
        self.packings = {name: wanted for name, m in model.named_modules() if m in self.batches}
        self.arrived: set[nn.Module] = set()
        self.is_on_disk = is_on_disk

    def convert(self, input_dict: Any, *args: Any, model: Any = None, **kwargs: Any) -> Any:
        arrived = {key: v[0] if isinstance(v, list) else v for key, v in input_dict.items()}
        slots = {key: slot_at(model, key) for key in arrived}
        for key, slot in slots.items():
            if slot.module in self.batches and slot.axis is not None:
                self._receive(key, slot, arrived[key])
        # transformers places what is returned, so a weight that is already in place stands.
        results = {}
        for key, slot in slots.items():
            held = getattr(slot.module, slot.name)
            results[key] = arrived[key] if held.is_meta else held
        return results

    def _receive(self, key: str, slot: Slot, weight: Tensor) -> None:
        value = reading.checked_value(key, slot, {PLAIN: weight})
        self.arrived.add(slot.module)
        if self.is_on_disk(key):
            return
        setattr(slot.module, slot.name, nn.Parameter(value))
        batch = self.batches[slot.module]
        if not any(weight.is_meta for weight in _weights_of(batch)):
            packing.pack_batch(batch, self.packings[key.rpartition(".")[0]])
            for packed in _weights_of(batch):
                private_api.mark_initialized(packed)

    def finish(self, model: nn.Module) -> None:
        """Pack the layers that are left. Any that the checkpoint lacks is new, and stays plain."""
        for name, wanted in self.packings.items():
            module = model.get_submodule(name)
            batch = [m for m in self.batches[module] if m in self.arrived]
            if module not in batch:
                vars(module)[LEFT_BECAUSE] = "the checkpoint does not hold it"
            elif not layers.is_packed(module):
                packing.pack_batch(batch, wanted)
        packing.finish(model)
        if any(map(self.is_on_disk, self.packings)):
            warnings.warn(
                "the layers on disk stay there in high precision, and are packed again on "
                "every call; to avoid that, save this model and load the packed checkpoint",
                stacklevel=1,
            )


def slot_at(model: nn.Module, key: str) -> Slot:
    path, _, name = key.rpartition(".")
    return Slot.of(model.get_submodule(path), name)


def _weights_of(batch: list[nn.Module]) -> list[Tensor]:
    return [weight for module in batch for weight in layers.weights_of(module).values()]
