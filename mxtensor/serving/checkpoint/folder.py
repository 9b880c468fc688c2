"""The files of a checkpoint: `config.json`, and `model.safetensors` or shards and their index.

No single rename can replace all of them. So a save first writes them to a staging folder, and then
puts an interim config in place: the new one, with a mark that makes other readers refuse it. That
rename is the switch. From then on `read` gives the new tensors, wherever each file is by then.
"""

import json
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from mxtensor.serving import layout
from mxtensor.serving.checkpoint import manifest, shard, writers

CONFIG = "config.json"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-[0-9a-f]{8})?\.safetensors")
_STAGING = ".mxtensor-unfinished"
_INTERIM = "interim.json"


def write(
    folder: Path,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str],
    documents: Mapping[str, dict[str, Any]],
    max_shard_bytes: int,
) -> None:
    """Write a checkpoint, so that a reader finds the earlier one or this one, whole, or refuses.

    Args:
        folder: The checkpoint's folder.
        tensors: Contiguous CPU tensors, by their stored names.
        metadata: What goes into the header of the first safetensors file.
        documents: The JSON files, by name. `CONFIG` is one of them.
        max_shard_bytes: The most bytes of tensors in one file.
    """
    staging = folder / _STAGING
    if _is_switching(folder):
        # The staged files of a save that was cut off are part of the present checkpoint.
        _move_staged_files(folder)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        _stage(staging, _shards(tensors, max_shard_bytes), metadata, documents)
        if _needs_interim_config(folder, documents):
            interim = documents[CONFIG] | {"quantization_config": manifest.UNFINISHED}
            _write_json(staging / _INTERIM, interim)
            os.replace(staging / _INTERIM, folder / CONFIG)
        _move_staged_files(folder)
    finally:
        if not _is_switching(folder):
            shutil.rmtree(staging, ignore_errors=True)
    # Remove what earlier checkpoints left.
    in_use = {_SINGLE} if (folder / _SINGLE).exists() else {_INDEX, *indexed(folder / _INDEX)}
    for path in list(folder.iterdir()):
        is_ours = path.name == _INDEX or _SHARD.fullmatch(path.name)
        if is_ours and path.name not in in_use:
            path.unlink()


def _stage(
    staging: Path,
    shards: list[dict[str, Tensor]],
    metadata: dict[str, str],
    documents: Mapping[str, dict[str, Any]],
) -> None:
    """Write all of a checkpoint's files to the staging folder."""
    for name, document in documents.items():
        _write_json(staging / name, document)
    files = {_SINGLE: shards[0]}
    if len(shards) > 1:
        # New names, so that the earlier index keeps its own shards until it is replaced.
        ending = f"of-{len(shards):05}-{secrets.token_hex(4)}.safetensors"
        files = {f"model-{n:05}-{ending}": tensors for n, tensors in enumerate(shards, start=1)}
        weight_map = {key: name for name, tensors in files.items() for key in tensors}
        size = sum(tensor.nbytes for tensors in shards for tensor in tensors.values())
        _write_json(staging / _INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    for number, (name, tensors) in enumerate(files.items()):
        shard.write(staging / name, tensors, metadata if number == 0 else {"format": "pt"})
        # safetensors makes files that only their owner can read.
        shutil.copymode(staging / CONFIG, staging / name)
        _flush(staging / name)


def _needs_interim_config(folder: Path, documents: Iterable[str]) -> bool:
    """Whether the save changes more than the one rename of its tensors' file or index can."""
    staging = folder / _STAGING
    if (staging / _INDEX).exists() and (folder / _SINGLE).exists():
        return True
    return not all(
        (folder / name).is_file() and (folder / name).read_bytes() == (staging / name).read_bytes()
        for name in documents
    )


def _move_staged_files(folder: Path) -> None:
    """Move what is left in the staging folder into place: the index after its shards."""
    staging = folder / _STAGING
    for name in sorted(os.listdir(staging), key=lambda name: (name == CONFIG, name == _INDEX)):
        if name == _INDEX:
            (folder / _SINGLE).unlink(missing_ok=True)
        os.replace(staging / name, folder / name)


def _has_interim_config(folder: Path) -> bool:
    try:
        return read_json(folder / CONFIG).get("quantization_config") == manifest.UNFINISHED
    except ValueError:
        return False


def _is_switching(folder: Path) -> bool:
    """Whether a save has switched to its checkpoint, but not yet moved all the files."""
    return _has_interim_config(folder) and (folder / _STAGING / CONFIG).exists()


def _shards(tensors: Mapping[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    """The tensors in order of name, split into runs of at most `limit` bytes.

    The parts of a packed weight stay in one file, even if they exceed the limit, since some
    programs load a checkpoint a file at a time.
    """
    weights: dict[str, dict[str, Tensor]] = {}
    for key, (name, _) in sorted(layout.split_keys(tensors.keys(), own_keys=()).items()):
        weights.setdefault(name, {})[key] = tensors[key]
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for parts in weights.values():
        size = sum(part.nbytes for part in parts.values())
        if filled + size > limit and shards[-1]:
            shards.append({})
            filled = 0
        shards[-1] |= parts
        filled += size
    return shards


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    _flush(path)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file)


def read(folder: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of the checkpoint in `folder`, and its files' metadata."""
    return read_files(_files(folder))


def quantization_config(folder: Path) -> writers.Config | None:
    """The config that says how the checkpoint in `folder` is quantized, wherever it is kept."""
    config = read_json(folder / CONFIG)
    for holder in config, config.get("text_config"):
        if isinstance(holder, dict) and (found := holder.get("quantization_config")):
            return found  # type: ignore[no-any-return]
    return writers.from_modelopt_file(read_json(folder / writers.MODELOPT_FILE))


def read_files(keys_by_file: Mapping[Path, list[str]]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, mapped from their files rather than copied, and the files' metadata.

    An empty list of keys stands for all that the file has.
    """
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for path, keys in keys_by_file.items():
        its_tensors, its_metadata = shard.read(path, keys)
        tensors |= its_tensors
        metadata |= its_metadata
    return tensors, metadata


def _files(folder: Path) -> dict[Path, list[str]]:
    """Each file of tensors, and those that the index says it has."""
    places = [folder]
    if _is_switching(folder):
        places.insert(0, folder / _STAGING)
    elif _has_interim_config(folder):
        raise ValueError(
            f"a save into {str(folder)!r} was cut off, and its other files, in {_STAGING}, are gone"
        )
    for place in places:
        if (place / _SINGLE).exists():
            if (place / _INDEX).exists():
                message = f"{str(folder)!r} has {_SINGLE} and shards too; the shards are not read"
                warnings.warn(message, stacklevel=4)
            return {place / _SINGLE: []}
        if (place / _INDEX).exists():
            return {
                (place if (place / name).exists() else folder) / name: keys
                for name, keys in indexed(place / _INDEX).items()
            }
    raise FileNotFoundError(f"{str(folder)!r} is not a folder with {_SINGLE} or {_INDEX}")


def indexed(path: Path) -> dict[str, list[str]]:
    """The name of each shard in an index, and the keys of its tensors."""
    weight_map = read_json(path).get("weight_map")
    index = repr(str(path))
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map")
    files: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
            raise ValueError(f"{index} names the shard {name!r}, which is not a file of its folder")
        files.setdefault(name, []).append(key)
    return files


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. A missing file is an empty object."""
    try:
        document = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is not JSON: {error}") from error
    if not isinstance(document, dict):
        raise ValueError(f"{str(path)!r} does not hold a JSON object")
    return document
