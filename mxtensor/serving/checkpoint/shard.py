"""One safetensors file of a checkpoint, with a checksum of each tensor in its header."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from zlib_ng import zlib_ng

CHECKSUMS = "mxtensor_crc32"
"""The key, in a file's metadata, of a JSON object with the CRC-32 of each tensor's bytes."""


def write(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write contiguous CPU tensors to a file in a checkpoint's staging folder."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    checksums = {key: _checksum(tensor) for key, tensor in tensors.items()}
    try:
        save_file(tensors, path, {**metadata, CHECKSUMS: json.dumps(checksums)})
    except SafetensorError as error:
        raise OSError(f"can't write {path.name} in {str(path.parents[1])!r}: {error}") from error


def read(path: Path, keys: Iterable[str] = ()) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, mapped rather than copied, and its metadata. No `keys` stands for all."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"shard {str(path)!r} is missing")
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in keys or file.keys()}
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{str(path)!r} is truncated or damaged: {error}") from error
    if CHECKSUMS in metadata:
        _verify(path, tensors, metadata.pop(CHECKSUMS))
    return tensors, metadata


def _verify(path: Path, tensors: Mapping[str, Tensor], stored: str) -> None:
    try:
        checksums = dict(json.loads(stored))
    except (TypeError, ValueError):
        raise ValueError(f"{str(path)!r} is damaged: its checksums can't be read") from None
    for key, tensor in tensors.items():
        if key in checksums and checksums[key] != _checksum(tensor):
            raise ValueError(
                f"{str(path)!r} is damaged: tensor {key!r} fails its checksum. If you changed "
                f"the file on purpose, remove {CHECKSUMS!r} from its metadata"
            )


def _checksum(tensor: Tensor) -> int:
    if not tensor.numel():
        return 0
    # A contiguous tensor of one element may have any stride, which `view` would refuse.
    flat = tensor.as_strided([tensor.numel()], [1])
    # The same number as zlib's, in under half the time.
    return zlib_ng.crc32(flat.view(torch.uint8).numpy().data)
