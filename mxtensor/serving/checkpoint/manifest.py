"""What a checkpoint says about itself: our manifest, inside a compressed-tensors config."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from mxtensor.serving.state import Packing

KEY = "mxtensor"
VERSION = 2
COMPRESSED_TENSORS = "compressed-tensors"


class Manifest(NamedTuple):
    """How a checkpoint's layers are packed, and how its tensors are named.

    Attributes:
        layers: The packing of layers, by module name.
        original_names: Whether the tensors have the names under which the family is published.
        defaults: The packing of the packed layers that `layers` leaves out, one for each format.
    """

    layers: Mapping[str, Packing]
    original_names: bool
    defaults: tuple[Packing, ...] = ()

    def shortened(self) -> "Manifest":
        """The same manifest, naming only the layers that lack their format's usual packing.

        This is for the files' headers, since `save_pretrained` repeats its header in every shard.
        """
        rarest_first = reversed(Counter(self.layers.values()).most_common())
        usual = {packing.format: packing for packing, _ in rarest_first}
        others = {name: p for name, p in self.layers.items() if p != usual[p.format]}
        return Manifest(others, self.original_names, tuple(usual.values()))

    def default_for(self, format: str) -> Packing:
        return next((p for p in self.defaults if p.format == format), Packing(format=format))

    def to_dict(self) -> dict[str, Any]:
        groups = [asdict(p) | {"names": names} for p, names in _by_packing(self.layers).items()]
        return {
            "version": VERSION,
            "original_names": self.original_names,
            "layers": groups,
            "defaults": [asdict(packing) for packing in self.defaults],
        }

    @classmethod
    def from_dict(cls, values: Any, source: str) -> "Manifest":
        """The manifest that `to_dict` wrote. `source` says in errors where it was found."""
        if values == UNFINISHED[KEY]:
            raise ValueError(
                "a save into this checkpoint's folder was cut off; read the folder with "
                "mxtensor.load, and save the model again"
            )
        version = values.get("version") if isinstance(values, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError(f"{source} has a broken manifest: it gives no valid version")
        if version > VERSION:
            raise ValueError(
                f"{source} has format version {version}, and this mxtensor reads up to version "
                f"{VERSION}; upgrade mxtensor"
            )
        try:
            layers: dict[str, Packing] = {}
            for group in map(dict, values["layers"]):
                names = group.pop("names")
                layers |= dict.fromkeys(names, Packing(**group))
            defaults = [Packing(**group) for group in values["defaults"]] if version > 1 else []
            return cls(layers, bool(values["original_names"]), tuple(defaults))
        except KeyError as missing:
            raise ValueError(f"{source} has a broken manifest: it lacks {missing}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source} has a broken manifest: {error}") from error


UNFINISHED: dict[str, Any] = {
    "quant_method": COMPRESSED_TENSORS,
    "format": KEY,
    "config_groups": {"group_0": {"targets": ["Linear"], "format": KEY}},
    KEY: {"version": VERSION, "unfinished": True},
}
"""The `quantization_config` while a save moves its files. Every reader but `load` refuses it."""


def _by_packing(layers: Mapping[str, Packing]) -> dict[Packing, list[str]]:
    names: dict[Packing, list[str]] = {}
    for name, packing in layers.items():
        names.setdefault(packing, []).append(name)
    return names
