"""The files of a checkpoint: `config.json`, and `model.safetensors` or shards and their index.

No single rename can replace all of them. So a save first writes them to a staging folder, and then
puts an interim config in place: the new one, with a mark that makes other readers refuse it. That
rename is the switch. From then on `read` gives the new tensors, wherever each file is by then.
"""

import itertools
import json
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from mxtensor.serving import layout
from mxtensor.serving.checkpoint import manifest, shard, writers

CONFIG = "config.json"
WEIGHTS_NAME = "model"
_STAGING = ".mxtensor-unfinished"
_INTERIM = "interim.json"


@dataclass(frozen=True)
class FileNames:
    """The names of a checkpoint's tensor files, which all begin with `stem`."""

    stem: str

    @property
    def single(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    def is_shard(self, name: str) -> bool:
        ending = r"-\d{5}-of-\d{5}(-[0-9a-f]{8})?\.safetensors"
        return re.fullmatch(re.escape(self.stem) + ending, name) is not None


USUAL_NAMES = FileNames(WEIGHTS_NAME)


def with_quantization(config: Mapping[str, Any], quantization: object) -> dict[str, Any]:
    """A model's config with this `quantization_config`, or with none for None."""
    others = {key: value for key, value in config.items() if key != "quantization_config"}
    return others | {"quantization_config": quantization} if quantization else others


def write(
    folder: Path,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str],
    documents: Mapping[str, dict[str, Any]],
    max_shard_bytes: int,
    names: FileNames,
) -> None:
    """Write a checkpoint, so that a reader finds the earlier one or this one, whole, or refuses.

    Args:
        folder: The checkpoint's folder.
        tensors: Contiguous CPU tensors, by their stored names.
        metadata: What goes into the header of the first safetensors file.
        documents: The JSON files, by name. `CONFIG` is one of them.
        max_shard_bytes: The most bytes of tensors in one file.
        names: What to call the files of tensors.
    """
    staging = folder / _STAGING
    if _is_switching(folder):
        # The staged files of a save that was cut off are part of the present checkpoint.
        _move_staged_files(folder, names)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        _stage(staging, _shards(tensors, max_shard_bytes), metadata, documents, names)
        if _needs_interim_config(folder, documents, names):
            interim = documents[CONFIG] | {"quantization_config": manifest.UNFINISHED}
            _write_json(staging / _INTERIM, interim)
            os.replace(staging / _INTERIM, folder / CONFIG)
        _move_staged_files(folder, names)
    finally:
        if not _is_switching(folder):
            shutil.rmtree(staging, ignore_errors=True)
    # Remove what earlier checkpoints left.
    in_use = (
        {names.single}
        if (folder / names.single).exists()
        else {names.index, *indexed(folder / names.index)}
    )
    for path in list(folder.iterdir()):
        is_earlier = path.name in (names.index, writers.MODELOPT_FILE) or names.is_shard(path.name)
        if is_earlier and path.name not in in_use:
            path.unlink()


def _stage(
    staging: Path,
    shards: list[dict[str, Tensor]],
    metadata: dict[str, str],
    documents: Mapping[str, dict[str, Any]],
    names: FileNames,
) -> None:
    """Write all of a checkpoint's files to the staging folder."""
    for name, document in documents.items():
        _write_json(staging / name, document)
    files = {names.single: shards[0]}
    if len(shards) > 1:
        # New names, so that the earlier index keeps its own shards until it is replaced.
        ending = f"of-{len(shards):05}-{secrets.token_hex(4)}.safetensors"
        files = {
            f"{names.stem}-{n:05}-{ending}": tensors for n, tensors in enumerate(shards, start=1)
        }
        weight_map = {key: name for name, tensors in files.items() for key in tensors}
        size = sum(tensor.nbytes for tensors in shards for tensor in tensors.values())
        _write_json(
            staging / names.index, {"metadata": {"total_size": size}, "weight_map": weight_map}
        )
    for number, (name, tensors) in enumerate(files.items()):
        shard.write(staging / name, tensors, metadata if number == 0 else {"format": "pt"})
        # safetensors makes files that only their owner can read.
        shutil.copymode(staging / CONFIG, staging / name)
        _flush(staging / name)


def _needs_interim_config(folder: Path, documents: Iterable[str], names: FileNames) -> bool:
    """Whether the save changes more than the one rename of its tensors' file or index can."""
    staging = folder / _STAGING
    if (staging / names.index).exists() and (folder / names.single).exists():
        return True
    return not all(
        (folder / name).is_file() and (folder / name).read_bytes() == (staging / name).read_bytes()
        for name in documents
    )


def _move_staged_files(folder: Path, names: FileNames) -> None:
    """Move what is left in the staging folder into place: the index after its shards."""
    staging = folder / _STAGING
    for name in sorted(os.listdir(staging), key=lambda name: (name == CONFIG, name == names.index)):
        if name == names.index:
            (folder / names.single).unlink(missing_ok=True)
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


def read(folder: Path, names: FileNames = USUAL_NAMES) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of the checkpoint in `folder`, and its files' metadata."""
    return read_files(_files(folder, names))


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


def _files(folder: Path, wanted: FileNames) -> dict[Path, list[str]]:
    """Each file of tensors, and those that the index says it has."""
    places = [folder]
    if _is_switching(folder):
        places.insert(0, folder / _STAGING)
    elif _has_interim_config(folder):
        raise ValueError(
            f"a save into {str(folder)!r} was cut off, and its other files, in {_STAGING}, are gone"
        )
    for place, names in itertools.product(places, _names_to_try(folder, wanted)):
        if (place / names.single).exists():
            if (place / names.index).exists():
                message = (
                    f"{str(folder)!r} has {names.single} and shards too; the shards are not read"
                )
                warnings.warn(message, stacklevel=4)
            return {place / names.single: []}
        if (place / names.index).exists():
            return {
                (place if (place / name).exists() else folder) / name: keys
                for name, keys in indexed(place / names.index).items()
            }
    raise FileNotFoundError(
        f"{str(folder)!r} is not a folder with {wanted.single} or {wanted.index}"
    )


def _names_to_try(folder: Path, wanted: FileNames) -> list[FileNames]:
    """The names that a folder's files may have, in the order in which to look for them.

    The first release saved every model under the usual names, and left any files with a library's
    own names beside them. If its config is still in the folder, the usual files are the newer ones.
    """
    if wanted == USUAL_NAMES:
        return [wanted]
    config = read_json(folder / CONFIG).get("quantization_config")
    has_manifest = isinstance(config, dict) and manifest.KEY in config
    is_first_release = has_manifest and config != manifest.UNFINISHED
    return [USUAL_NAMES, wanted] if is_first_release else [wanted, USUAL_NAMES]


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
