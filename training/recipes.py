"""`Cast`, `Recipe` and the table of named recipes.

The 4-bit recipes draw on "Training LLMs with MXFP4" (https://arxiv.org/abs/2502.20586) and
"Pretraining Large Language Models with NVFP4" (https://arxiv.org/abs/2509.25149). The variants of
"nvfp4" follow the forward pass of "Quartet II" (https://arxiv.org/abs/2601.22813).
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from mxtensor.quant_kernels.cast.frozen_inputs import INPUT_FORMATS
from mxtensor.quant_kernels.cast.frozen_weight import SEARCH
from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS, Scheme, checked_scheme
from mxtensor.quant_kernels.formats.table import (
    FOUR_OR_SIX,
    MX_FORMATS,
    PER_TENSOR,
    Block,
    block_label,
    check_choice,
    find_format,
)

OPERANDS = ("input", "weight", "grad")
# A layer's GEMMs, each with its two operands. dgrad gives the input's gradient, wgrad the weight's.
GEMMS = {"forward": ("input", "weight"), "dgrad": ("grad", "weight"), "wgrad": ("grad", "input")}

FLOAT8_INPUTS = "float8"
"""The activations of Float8 weights: E4M3, scaled per token, or per 1x128 beside square blocks."""
ACTIVATIONS = (*INPUT_FORMATS, FLOAT8_INPUTS)


@dataclass(frozen=True, kw_only=True)
class Cast:
    """How one operand of a layer's GEMMs is quantized.

    Args:
        format: An MX format, "nvfp4", "float8_e4m3" or "float8_e5m2".
        scale_mode: How a block's scale follows from its amax, as in `to_mx`. None takes the
            format's default.
        block: What one scale covers: `(1, 32)` or `(32, 32)` for MX, `(1, 16)` or `(16, 16)` for
            NVFP4, and "tensor", "row", `(1, 128)` or `(128, 128)` for Float8. None takes the
            format's default.
        rounding: "nearest" or "stochastic".

    Raises:
        ValueError: If a value is unknown or doesn't suit the format, or if square blocks are
            rounded stochastically.

    Example:
        >>> import mxtensor as mx
        >>> mx.Cast(format="mxfp4", rounding="stochastic")
        Cast(format='mxfp4', scale_mode='rceil', block=(1, 32), rounding='stochastic')
    """

    format: str = "mxfp8"
    scale_mode: str | None = None
    block: Block | None = None
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        scheme = scheme_of(self)
        if scheme.stochastic and scheme.block[0] > 1:
            raise ValueError(
                "square blocks give both directions the same values, which stochastic rounding "
                "would undo; choose one or the other"
            )
        # With the defaults filled in, casts that mean the same compare equal.
        object.__setattr__(self, "format", scheme.format.name)
        object.__setattr__(self, "scale_mode", scheme.scale_mode)
        object.__setattr__(self, "block", block_label(scheme.block))


def scheme_of(cast: Cast) -> Scheme:
    """The kernels' `Scheme` for a user's `Cast`. Raises if its fields don't go together."""
    return checked_scheme(find_format(cast.format), cast.block, cast.scale_mode, cast.rounding)


@dataclass(frozen=True, kw_only=True)
class PackingTarget:
    """The arguments of `quantize_weights` that decide how a layer rounds, checked.

    A `scale_mode` of None becomes the format's default.
    """

    format: str
    scale_mode: str | None = None
    activations: str | None = None

    def __post_init__(self) -> None:
        given: object = self.format
        name = (
            find_format(given, MX_FORMATS).name if isinstance(given, torch.dtype) else self.format
        )
        check_choice("format", name, PACKED_FORMATS)
        format = PACKED_FORMATS[name].format
        # Only in four bits does the search lower a pretrained model's perplexity.
        default = SEARCH if format.element.bits == 4 else format.scale_modes[0]
        mode = default if self.scale_mode is None else self.scale_mode
        modes = format.scale_modes if format.is_float8 else (SEARCH, *format.scale_modes)
        check_choice(f"{name} scale mode", mode, modes)
        check_choice("activations", self.activations, (None, *ACTIVATIONS))
        suitable = (None, FLOAT8_INPUTS) if format.is_float8 else (None, *INPUT_FORMATS)
        if self.activations not in suitable:
            raise ValueError(
                f"{name} weights can't go with activations={self.activations!r}; "
                f"choose from {', '.join(map(repr, suitable))}"
            )
        vars(self).update(format=name, scale_mode=mode)

    @property
    def formats(self) -> str:
        """The weights' format and any activations', as labels show them."""
        return self.format if self.activations is None else f"{self.format} x {self.activations}"

    @property
    def scheme(self) -> Scheme:
        return PACKED_FORMATS[self.format]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a converted layer quantizes its three GEMMs.

    They are "forward", "dgrad" (the input's gradient) and "wgrad" (the weight's gradient).

    Args:
        input: How the layer's input is quantized: a `Cast` or a format's name.
        weight: The same for the weight.
        grad: The same for the output's gradient.
        high_precision: The GEMMs that stay unquantized.
        fold: When to turn MX operands into row-scaled FP8: always (True), never (False), or on
            Hopper and Ada where the formats allow it ("auto").
        hadamard: Whether to rotate wgrad's operands, to spread their outliers.
        amax_history: If positive, per-tensor Float8 scales come from that many earlier steps.
        packing: The packing whose rounding the layer trains through. Leave it to `Recipe.qat`:
            the class of its value is private.

    Raises:
        TypeError: If an operand is neither a `Cast` nor a format's name.
        ValueError: If a value is unknown, or two settings can't go together.

    Example:
        >>> import torch
        >>> import mxtensor as mx
        >>> recipe = mx.Recipe(weight="mxfp4", high_precision=["wgrad"])
        >>> mx.convert_to_mx(torch.nn.Linear(64, 32), recipe)
        MXLinear(in_features=64, out_features=32, bias=True, recipe=custom)
    """

    input: Cast = Cast()
    weight: Cast = Cast()
    grad: Cast = Cast()
    high_precision: tuple[str, ...] = ()
    fold: bool | Literal["auto"] = "auto"
    hadamard: bool = False
    amax_history: int = 0
    packing: PackingTarget | None = None

    def __post_init__(self) -> None:
        for operand in OPERANDS:
            object.__setattr__(self, operand, as_cast(operand, getattr(self, operand)))
        kept = listed(self.high_precision)
        for gemm in kept:
            check_choice("GEMM", gemm, GEMMS)
        object.__setattr__(self, "high_precision", tuple(gemm for gemm in GEMMS if gemm in kept))
        check_choice("fold", self.fold, ("auto", True, False))
        check_choice("hadamard", self.hadamard, (True, False))
        if type(self.amax_history) is not int or self.amax_history < 0:
            raise ValueError(f"amax_history must be an int of 0 or more, got {self.amax_history!r}")
        if not (self.packing is None or type(self.packing) is PackingTarget):
            fields: Any = self.packing
            _check_keys(PackingTarget, fields)
            object.__setattr__(self, "packing", PackingTarget(**fields))
        self._check_combination()
        # Compiled code can look a string up, and guard on it.
        object.__setattr__(self, "_json", json.dumps(self.to_dict()))

    def _check_combination(self) -> None:
        schemes = quantized_operands(self).values()
        if self.fold is True:
            for scheme in schemes:
                if not scheme.format.is_float8:
                    scheme.row_scaled()  # Raises if the format can't be folded.
        if self.hadamard and "wgrad" in self.high_precision:
            raise ValueError("hadamard rotates wgrad's operands, but wgrad is in high_precision")
        if self.amax_history and any(scheme.block != PER_TENSOR for scheme in schemes):
            raise ValueError("amax_history needs Float8 casts with block='tensor'")
        if self.amax_history and self.hadamard:
            raise ValueError("amax_history can't go with hadamard, which changes each maximum")
        if self.packing:
            check_choice("format", self.packing.format, MX_FORMATS)
        if self.packing and (schemes or self.amax_history):
            raise ValueError(
                "a recipe with packing multiplies rounded values in high precision, so it needs "
                "all three GEMMs in high_precision, and no amax_history; use Recipe.qat"
            )

    @staticmethod
    def qat(
        format: str | torch.dtype, activations: str | None = None, *, scale_mode: str | None = None
    ) -> "Recipe":
        """The recipe that trains through the rounding of `quantize_weights` with these arguments.

        Each forward pass rounds the weights, and any activations, exactly as packing will. The
        GEMMs run in high precision, and gradients pass straight through the rounding.

        Args:
            format: The weights' MX format, such as "mxfp4" or "nvfp4".
            activations: "mxfp8", "mxfp4" or "nvfp4" to round the layers' inputs too.
            scale_mode: As for `quantize_weights`.

        Returns:
            The recipe, for `convert_to_mx`.

        Raises:
            ValueError: If `format`, `activations` or `scale_mode` is unknown.

        Example:
            >>> import torch
            >>> import mxtensor as mx
            >>> layer = mx.convert_to_mx(torch.nn.Linear(64, 32), mx.Recipe.qat("nvfp4"))
            >>> x = torch.randn(8, 64)
            >>> in_training = layer(x)
            >>> torch.allclose(mx.quantize_weights(layer, "nvfp4")(x), in_training)
            True
        """
        name = find_format(format, MX_FORMATS).name
        target = PackingTarget(format=name, scale_mode=scale_mode, activations=activations)
        return Recipe(high_precision=tuple(GEMMS), packing=target)

    @staticmethod
    def named(name: str) -> "Recipe":
        """A built-in recipe, to inspect or to vary with `dataclasses.replace`.

        Args:
            name: The recipe's name, such as "mxfp8" or "nvfp4".

        Returns:
            The recipe, which is immutable.

        Raises:
            ValueError: If no recipe has that name. The message lists those that exist.

        Example:
            >>> import mxtensor as mx
            >>> mx.Recipe.named("nvfp4").weight.block
            (16, 16)
        """
        check_choice("recipe", name, RECIPES)
        return RECIPES[name]

    def to_dict(self) -> dict[str, Any]:
        """The recipe as plain values, which JSON can hold and `from_dict` reads.

        Returns:
            A dict by field name, in which each `Cast` is a dict too. `packing` is there if set.

        Example:
            >>> import mxtensor as mx
            >>> mx.Recipe.named("mxfp6").to_dict()["grad"]["format"]
            'mxfp6_e3m2'
        """
        fields = dataclasses.asdict(self).items()
        return {name: value for name, value in fields if value is not None}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Recipe":
        """A recipe from plain values: the inverse of `to_dict`.

        Args:
            values: The fields by name. Missing ones take their defaults.

        Returns:
            The recipe.

        Raises:
            TypeError: If `values` is not a mapping.
            ValueError: If a key is not a field, or the values make no valid recipe.

        Example:
            >>> import mxtensor as mx
            >>> mx.Recipe.from_dict({"fold": False}) == mx.Recipe.named("mxfp8_exact")
            True
        """
        _check_keys(Recipe, values)
        return Recipe(**values)


def listed(given: Any) -> list[Any]:
    """An argument that may be one value or several, as a list. A string is one value."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _check_keys(kind: type[Cast | PackingTarget | Recipe], values: Mapping[str, Any]) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"expected a dict of {kind.__name__} fields, got {type(values).__name__}")
    for key in values:
        check_choice(
            f"{kind.__name__} field", key, [field.name for field in dataclasses.fields(kind)]
        )


def as_cast(operand: str, value: object) -> Cast:
    """A `Cast`, from one, its dict, or a format's name or dtype. `operand` names it in errors."""
    if isinstance(value, Cast):
        return value
    if isinstance(value, Mapping):
        _check_keys(Cast, value)
        return Cast(**value)
    if isinstance(value, (str, torch.dtype)):
        return Cast(format=find_format(value).name)
    raise TypeError(f"{operand} must be a Cast or a format's name, got {value!r}")


def quantized_operands(recipe: Recipe) -> dict[str, Scheme]:
    """The operands of the GEMMs that the recipe quantizes."""
    used = {
        name for gemm, pair in GEMMS.items() if gemm not in recipe.high_precision for name in pair
    }
    return {name: scheme_of(getattr(recipe, name)) for name in OPERANDS if name in used}


def as_recipe(recipe: "str | Recipe") -> Recipe:
    """The recipe itself, or the one with this name."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"a recipe is a Recipe or one of {', '.join(RECIPES)}; got {recipe!r}")
    return Recipe.named(recipe)


def name_of(recipe: Recipe) -> str:
    """The name of the built-in recipe that equals this one, or else "custom" or "qat ..."."""
    if recipe.packing:
        return f"qat {recipe.packing.formats}"
    return next((name for name, named in RECIPES.items() if named == recipe), "custom")


def _float8(block: Block, format: str = "float8_e4m3") -> Cast:
    return Cast(format=format, block=block)


_TENSORWISE = Recipe(
    input=_float8("tensor"), weight=_float8("tensor"), grad=_float8("tensor", "float8_e5m2")
)
_NVFP4 = Recipe(
    input=Cast(format="nvfp4"),
    weight=Cast(format="nvfp4", block=(16, 16)),
    grad=Cast(format="nvfp4", rounding="stochastic"),
    hadamard=True,
)
_FOUR_OR_SIX = Cast(format="nvfp4", scale_mode=FOUR_OR_SIX)

RECIPES = {
    "mxfp8": Recipe(),
    "mxfp8_exact": Recipe(fold=False),
    "mxfp8_folded": Recipe(fold=True),
    "mxfp6": Recipe(
        input=Cast(format="mxfp6_e2m3"),
        weight=Cast(format="mxfp6_e2m3"),
        grad=Cast(format="mxfp6_e3m2"),
    ),
    "mxfp4": Recipe(
        input=Cast(format="mxfp4"),
        weight=Cast(format="mxfp4"),
        grad=Cast(format="mxfp4", rounding="stochastic"),
        hadamard=True,
    ),
    "nvfp4": _NVFP4,
    "float8_tensorwise": _TENSORWISE,
    "float8_rowwise": Recipe(input=_float8("row"), weight=_float8("row"), grad=_float8("row")),
    "float8_blockwise": Recipe(
        input=_float8((1, 128)), weight=_float8((128, 128)), grad=_float8((1, 128))
    ),
    "float8_delayed": dataclasses.replace(_TENSORWISE, amax_history=16),
    "nvfp4_1x16": dataclasses.replace(_NVFP4, weight=Cast(format="nvfp4")),
    "nvfp4_four_or_six": dataclasses.replace(_NVFP4, input=_FOUR_OR_SIX, weight=_FOUR_OR_SIX),
}
