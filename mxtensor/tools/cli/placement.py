"""Running and packing a model that stays on the CPU, by moving a part at a time to the card."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from mxtensor.serving.calibration.blocks import find_blocks
from mxtensor.serving.packing import stored_bytes
from mxtensor.serving.state import Batch
from mxtensor.training import layers

# Calibration holds the packed weights beside the plain ones, and needs room to work.
_MOST_OF_FREE_MEMORY = 0.5
_CPU = torch.device("cpu")


def fits(model: nn.Module, device: torch.device) -> bool:
    """Whether the whole model can be packed on the device."""
    if device.type == "cpu":
        return True
    free, _ = torch.cuda.mem_get_info(device)
    return stored_bytes(model.parameters()) <= _MOST_OF_FREE_MEMORY * free


@contextlib.contextmanager
def block_by_block(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A context in which the model runs on the device, each block being there only for its call."""
    found = find_blocks(model, set(filter(layers.kind_of, model.modules())))
    # A lone layer stays with the rest: a head may be tied to the embedding.
    blocks = {block for block in found if not layers.kind_of(block)}

    def fetch(block: nn.Module, *_: object) -> None:
        block.to(device)

    def release(block: nn.Module, *_: object) -> None:
        block.to(_CPU)

    with contextlib.ExitStack() as undo:
        undo.callback(model.to, _CPU)
        _move_all_but(blocks, model, device)
        for block in blocks:
            undo.enter_context(block.register_forward_pre_hook(fetch))
            undo.enter_context(block.register_forward_hook(release))
        yield


def _move_all_but(blocks: set[nn.Module], module: nn.Module, device: torch.device) -> None:
    if blocks.isdisjoint(module.modules()):
        module.to(device)
    elif module not in blocks:
        own = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
        for tensor in own:
            tensor.data = tensor.data.to(device)
        for child in module.children():
            _move_all_but(blocks, child, device)


def batch_by_batch(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Yield the batches, each on the device until the next is asked for."""
    for batch in batches:
        modules = nn.ModuleList(batch.modules)
        modules.to(device)
        yield batch
        modules.to(_CPU)
