"""Finds the tensors that a piece of code leaves alive."""

import contextlib
import gc

import torch


@contextlib.contextmanager
def new_tensors():
    """A function that lists the live plain tensors which were made inside the context."""

    def alive():
        gc.collect()
        plain = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
        return [tensor for tensor in plain if not tensor.is_meta]

    gc.freeze()  # Hides all earlier objects, which also makes a collection quick.
    try:
        yield alive
    finally:
        gc.unfreeze()


def storage_bytes(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
