"""Lets a training step run, and then takes back all that it did to the model."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

_TABLES = ("_parameters", "_buffers", "_forward_pre_hooks")


@contextlib.contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """The weights wait on the CPU meanwhile. Optimizers see no gradients, so they do nothing."""
    tensors = [*model.parameters(), *model.buffers()]
    values = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    grads = {parameter: parameter.grad for parameter in model.parameters()}
    modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
    tables = [
        (getattr(m, name), dict(getattr(m, name))) for m in model.modules() for name in _TABLES
    ]

    def drop_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        optimizer.zero_grad()

    devices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    model.zero_grad()
    try:
        with (
            register_optimizer_step_pre_hook(drop_gradients),
            torch.random.fork_rng(devices),
            _other_generators_forked(),
        ):
            yield
    finally:
        for module, cls, attributes in modules:
            module.__class__ = cls
            _refill(vars(module), attributes)
        for table, entries in tables:
            _refill(table, entries)
        for tensor, value in zip(tensors, values, strict=True):
            _restore(tensor, value)
        for parameter, grad in grads.items():
            parameter.grad = grad


@contextlib.contextmanager
def _other_generators_forked() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _refill(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    table.clear()
    table.update(entries)


def _restore(tensor: Tensor, value: Tensor) -> None:
    """Through `.data`, so that a graph from before the audit still finds the version it saved."""
    if tensor.shape == value.shape:
        tensor.data.copy_(value)
    else:
        tensor.data = value.to(tensor.device)
