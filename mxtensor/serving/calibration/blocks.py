"""A model's blocks, and how to run them one at a time without knowing the code between them.

To get a block's arguments, the whole model is called again, with each earlier block replaced by its
remembered output, and is stopped when it reaches the block. So masks, positions and whatever else
lies between the blocks are the model's own.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from mxtensor import private_api
from mxtensor.serving.calibration.samples import Sample, naming_batch
from mxtensor.tensor.quantized import QuantizedTensor

Tensors = dict[str, Tensor]

# How far a replayed block's output may be from the true one: GPU kernels need not repeat exactly.
_TOLERANCE = 0.02


class Stop(BaseException):
    """Ends a forward pass that has given all that is wanted. No `except Exception` catches it."""


def find_blocks(module: nn.Module, chosen: Collection[nn.Module]) -> list[nn.Module]:
    """The members of the outermost lists of modules, and any chosen layer that is in no list."""
    if module in chosen:
        return [module]
    if not any(inner in chosen for inner in module.modules()):
        return []
    blocks = []
    for child in module.children():
        has_list = any(isinstance(inner, nn.ModuleList) for inner in child.modules())
        is_member = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential) and not has_list
        )
        if is_member and not isinstance(child, nn.ModuleList) and list(child.parameters()):
            blocks.append(child)
        else:
            blocks += find_blocks(child, chosen)
    return list(dict.fromkeys(blocks))


class Block(nn.Module):
    """One of the twin's blocks, which runs on whatever tensors it is given in place of its own."""

    def __init__(
        self, module: nn.Module, tapped: Collection[nn.Module], device: torch.device | None
    ) -> None:
        super().__init__()
        self.module = module
        self.device = device
        self.own_forward = module.forward
        self.tapped = [inner for inner in module.modules() if inner in tapped]

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.own_forward(*args, **kwargs)

    def load(self) -> Tensors:
        """The block's tensors on the device, with the tapped layers' in high precision."""
        plain = {id(tensor) for layer in self.tapped for tensor in layer.parameters(recurse=False)}
        tensors = {}
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            moved = tensor if tensor.is_meta else tensor.to(self.device)
            unpacks = isinstance(moved, QuantizedTensor) and id(tensor) in plain
            tensors[name] = moved.dequantize() if unpacks else moved
        return tensors

    def run(self, tensors: Tensors, sample: Sample) -> object:
        # Copies, since a block may write to its input, and is run on it many times.
        args, kwargs = private_api.tree_map_only(Tensor, Tensor.clone, tuple(sample))
        return torch.func.functional_call(self, tensors, args, kwargs)


class Stream:
    """The samples on their way through the blocks: what each finished block gave for each."""

    def __init__(self, model: nn.Module, blocks: list[Block], samples: list[Sample]) -> None:
        self.model = model
        self.blocks = blocks
        self.samples = samples
        self.outputs: list[dict[Block, object]] = [{} for _ in samples]
        # For each sample that has gone all the way through the model, the blocks that it met.
        self.routes: dict[int, set[Block]] = {}
        self.parents = {child: parent for parent in model.modules() for child in parent.children()}

    def inputs_of(self, wanted: Block) -> dict[int, Sample]:
        """The block's arguments, by the number of each sample that reaches it."""
        if wanted.module is self.model:
            return dict(enumerate(self.samples))
        inputs: dict[int, Sample] = {}

        def visit(block: Block, sample: Sample) -> object:
            if block is wanted:
                inputs[number] = sample
                raise Stop
            met.add(block)
            known = self.outputs[number]
            return known[block] if block in known else block.run(block.load(), sample)

        with intercepted(self.blocks, visit):
            for number, sample in enumerate(self.samples):
                if number in self.routes and wanted not in self.routes[number]:
                    continue
                met: set[Block] = set()
                with contextlib.suppress(Stop):
                    call(self.model, sample, number)
                    self.routes[number] = met
        return inputs

    def finish(self, block: Block, number: int, output: object) -> None:
        """Remember a block's output. It stands in for those of its like before it, to save memory.

        That is wrong for a model that reads those again, which `replay_order` finds out.
        """
        known = self.outputs[number]
        parent, shapes = self.parents.get(block.module), _shapes(output)
        for earlier, old in known.items():
            if self.parents.get(earlier.module) is parent and _shapes(old) == shapes:
                known[earlier] = output
        known[block] = output


def reseed(seed: int) -> None:
    """`torch.manual_seed`, without leaving the seed queued for a GPU that is not in use yet."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def call(model: nn.Module, sample: Sample, number: int) -> object:
    """Run the model on the sample with this number."""
    reseed(number)  # So that a model that draws random numbers does the same each time.
    args, kwargs = private_api.tree_map_only(Tensor, Tensor.clone, tuple(sample))
    with naming_batch(number, sample):
        return model(*args, **kwargs)


@contextlib.contextmanager
def intercepted(blocks: list[Block], visit: Callable[[Block, Sample], object]) -> Iterator[None]:
    """A context in which the model calls `visit` in place of each block."""

    def forward(block: Block, /, *args: object, **kwargs: object) -> object:
        return visit(block, Sample(args, kwargs))

    for block in blocks:
        vars(block.module)["forward"] = functools.partial(forward, block)
    try:
        yield
    finally:
        for block in blocks:
            vars(block.module)["forward"] = block.own_forward


def replay_order(model: nn.Module, blocks: list[Block], sample: Sample) -> list[Block] | None:
    """The blocks in the order in which they run, or None if they can't be run one at a time.

    That is tried on one sample: each block must run once, and give what it gives in a plain call.
    Blocks that this sample does not reach come last.
    """
    calls: list[tuple[Block, list[Tensor]]] = []

    def visit(block: Block, inputs: Sample) -> object:
        output = block.run(block.load(), inputs)
        calls.append((block, _excerpts(output)))
        return output

    with intercepted(blocks, visit):
        call(model, sample, 0)
    expected = dict(calls)
    if len(expected) < len(calls):
        return None
    stream = Stream(model, blocks, [sample])
    for block, excerpts in calls:
        tensors = block.load()
        try:
            inputs = stream.inputs_of(block)[0]
            block.run(tensors, inputs)  # A block that keeps state shows it the second time.
            output = block.run(tensors, inputs)
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            return None
        found = _excerpts(output)
        if len(found) != len(excerpts) or any(map(_differ, found, excerpts)):
            return None
        stream.finish(block, 0, output)
    return [*expected, *(block for block in blocks if block not in expected)]


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in private_api.tree_leaves(value) if isinstance(leaf, Tensor)]


def _shapes(value: object) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(value)]


def _excerpts(value: object) -> list[Tensor]:
    """Some thousands of elements from all over each tensor, without the infinities of masks."""
    picked = (tensor.flatten()[:: tensor.numel() // 4099 | 1] for tensor in tensors_in(value))
    return [values.double().nan_to_num(0, 0, 0) for values in picked]


def _differ(found: Tensor, expected: Tensor) -> bool:
    return found.shape != expected.shape or bool(
        (found - expected).abs().sum() > _TOLERANCE * expected.abs().sum()
    )
