"""One family's way through the library, with each stage compared to transformers' own model."""

import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    LogitsProcessorList,
    PreTrainedModel,
)

import mxtensor as mx
from benchmarks.families.fields import VOCABULARY
from benchmarks.families.tiny import tiny_model
from mxtensor.hf import MXConfig

FORMAT = "nvfp4"
LEAST_SHARE = 0.9
"""How much of the weights that a step multiplies must run quantized, unless there is a warning."""

PASSES, WARNS, FAILS, NOT_RUN = "passes", "warns", "fails", "not run"

_UNQUANTIZED = mx.Recipe(high_precision=("forward", "dgrad", "wgrad"))
_TOKENS = torch.randint(3, VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(0))
_PROMPT_LENGTH, _NEW_TOKENS = 8, 5
_TAKE_OTHER_LABELS = "git", "musicgen_decoder", "musicgen_melody_decoder"


class Result(NamedTuple):
    """What became of one family.

    Attributes:
        outcome: `WARNS` if all checks hold, but a warning says that much was left in bf16.
            `NOT_RUN` if transformers' own model fails, without this library.
        converted: The share of the multiplied weights whose GEMMs ran quantized in a step.
        packed: The share that was packed.
        note: The warning, or the stage that failed and its error.
    """

    outcome: str
    converted: float | None = None
    packed: float | None = None
    note: str = ""


class Step(NamedTuple):
    """The results of a forward and a backward pass, with gradients by their parameters' names."""

    logits: Tensor
    loss: Tensor
    gradients: dict[str, Tensor]


class Mismatch(Exception):
    """A result differs from its reference."""


def check(family: str, *, raises: bool = False) -> Result:
    """Take one family through every stage. With `raises`, a failure is raised and not returned."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trial = Trial(family, Path(folder))
        for stage in (
            trial.stock,
            trial.convert,
            trial.step,
            trial.pack,
            trial.generate,
            trial.reload,
        ):
            try:
                stage()
            except Exception as error:
                if raises:
                    raise
                first_line = str(error).strip().partition("\n")[0]
                note = f"{stage.__name__}: {type(error).__name__}: {first_line}"
                return Result(NOT_RUN if stage == trial.stock else FAILS, note=note)
    shares = {"convert_to_mx": trial.converted, "quantize_weights": trial.packed}
    outcome, note = PASSES, ""
    for caller, share in shares.items():
        if share < LEAST_SHARE:
            messages = (str(each.message) for each in caught)
            note = next((text for text in messages if text.startswith(f"{caller} left")), "")
            if not note:
                return Result(FAILS, *shares.values(), f"{caller} took too little, and didn't warn")
            outcome = WARNS
    return Result(outcome, *shares.values(), note)


class Trial:
    """The stages, in order. Each works on what the one before has left."""

    def __init__(self, family: str, folder: Path) -> None:
        self.family, self.folder = family, folder

    def stock(self) -> None:
        """transformers' own model saves, loads, trains and generates in bf16."""
        built = tiny_model(self.family)
        built.save_pretrained(self.folder / "stock")
        is_auto = type(built.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        self.loader = AutoModelForCausalLM if is_auto else type(built)
        self.plain = self._load("stock")
        self.plain_step = _step(self.plain)
        self.plain_float32_step = _step(self._load("stock").float())
        if not all(each.isfinite().all() for each in _tensors(self.plain_step)):
            raise Mismatch("its results are not finite")
        _logits(self.plain)
        _generate(self.plain)
        self.multiplied = _multiplied_weights(self.plain, self.plain_step.gradients)

    def convert(self) -> None:
        """With quantization turned off, the converted model is the stock one, in float32."""
        model = mx.convert_to_mx(self._load("stock").float(), _UNQUANTIZED)
        errors = _step_errors(_step(model), self.plain_float32_step)
        for what, error in errors.items():
            _require_small(what, error, tolerance=1e-3)

    def step(self) -> None:
        """A step in MXFP8 is as near the stock one as rounding to FP8 allows."""
        self.model = mx.convert_to_mx(self._load("stock"), "mxfp8")
        with mx.trace() as log:
            step = _step(self.model)
        # Families differ tenfold in how much they amplify rounding, so each is its own yardstick.
        rounded = self._load("stock")
        for key in self.multiplied:
            weight = rounded.get_parameter(key).data
            weight.copy_((weight * 64).to(torch.float8_e4m3fn).to(weight.dtype) / 64)
        yardstick = _step_errors(_step(rounded), self.plain_step)
        errors = _step_errors(step, self.plain_step)
        for what in "logits", "gradients":
            _require_small(what, errors[what], tolerance=3 * yardstick[what])
        if not any(event.role == "wgrad" for event in log.events):
            raise Mismatch("no quantized GEMM ran")
        reports = mx.explain(self.model).layers
        ran = {each.name for each in reports if each.converted and "not called" not in each.reason}
        self.converted = self._share(key for key in self.multiplied if _owner(key) in ran)

    def pack(self) -> None:
        """The packed model gives the logits of the stock one with its weights dequantized."""
        mx.quantize_weights(self.model, FORMAT)
        self.reference = self._load("stock")
        packed = _packed_weights(self.model)
        for key, weight in packed.items():
            original = self.reference.get_parameter(key).data
            _require_near(f"weight {key!r}", weight.dequantize(), original, tolerance=0.15)
            original.copy_(weight.dequantize())
        self.packed = self._share(key for key in self.multiplied if key in packed)
        self.logits, wanted = _logits(self.model), _logits(self.reference)
        # Far less than the rounding's own effect, so that weights left as they were can't pass.
        self.tolerance = _error(wanted, _logits(self.plain)) / 4
        _require_near("logits", self.logits, wanted, self.tolerance)

    def generate(self) -> None:
        """So does each step of `generate`, with its cache."""
        got, wanted = _generate(self.model), _generate(self.reference)
        _require_near("logits", got, wanted, self.tolerance)

    def reload(self) -> None:
        """Every way to save and load gives the same packed weights, and equal logits."""
        mx.save(self.model, self.folder / "saved")
        self.model.save_pretrained(self.folder / "pretrained")
        blank = self._load("stock")
        for parameter in blank.parameters():
            parameter.data.zero_()
        loaded = {
            "mx.load": mx.load(blank, self.folder / "pretrained"),
            "from_pretrained": self._load("saved"),
            "MXConfig": self._load("stock", quantization_config=MXConfig(FORMAT)),
        }
        for way, model in loaded.items():
            if _packed_weights(model).keys() != _packed_weights(self.model).keys():
                raise Mismatch(f"{way} packed other weights")
            # Under this flag, Jamba and FalconMamba add a bias and take it off again, which rounds.
            vars(model.config).pop("_is_quantized", None)
            if not torch.equal(_logits(model), self.logits):
                raise Mismatch(f"{way} gives other logits")

    def _load(self, name: str, **options: object) -> PreTrainedModel:
        return self.loader.from_pretrained(self.folder / name, dtype=torch.bfloat16, **options)

    def _share(self, keys: Iterable[str]) -> float:
        return round(sum(self.multiplied[key] for key in keys) / sum(self.multiplied.values()), 3)


def _multiplied_weights(model: PreTrainedModel, gradients: dict[str, Tensor]) -> dict[str, int]:
    """The size of each matrix that got a gradient, except tables, convolutions and heads."""
    head = set((model.get_output_embeddings() or nn.Identity()).modules())
    others = nn.Embedding, nn.Conv1d, nn.Conv2d
    return {
        key: gradient.numel()
        for key, gradient in gradients.items()
        if gradient.ndim > 1
        and not key.endswith("A_log")  # Mamba's rates of decay.
        and not isinstance(module := model.get_submodule(_owner(key)), others)
        and module not in head
    }


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


def _packed_weights(model: nn.Module) -> dict[str, mx.MXTensor]:
    return {key: each for key, each in model.named_parameters() if isinstance(each, mx.MXTensor)}


def _step(model: PreTrainedModel) -> Step:
    torch.manual_seed(0)  # For dropout.
    if model.config.model_type in _TAKE_OTHER_LABELS:
        logits = model.train()(input_ids=_TOKENS).logits
        loss = F.cross_entropy(logits.flatten(0, 1).float(), _TOKENS.flatten())
    else:
        output = model.train()(input_ids=_TOKENS, labels=_TOKENS, use_cache=False)
        logits, loss = output.logits, output.loss
    loss.backward()
    gradients = {key: each.grad for key, each in model.named_parameters() if each.grad is not None}
    model.eval().zero_grad()
    return Step(logits.detach(), loss.detach(), gradients)


@torch.no_grad()
def _logits(model: PreTrainedModel) -> Tensor:
    return model(input_ids=_TOKENS, use_cache=False).logits


def _generate(model: PreTrainedModel) -> Tensor:
    """Each step's logits. Tokens are dictated, since a near tie would change the text."""
    output = model.generate(
        _TOKENS[:1, :_PROMPT_LENGTH],
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        logits_processor=LogitsProcessorList([_dictate]),
        # MusicGen has no default for these.
        decoder_start_token_id=0,
        num_return_sequences=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits)


def _dictate(so_far: Tensor, scores: Tensor) -> Tensor:
    return F.one_hot(_TOKENS[:1, so_far.shape[1]], scores.shape[1]).to(scores.dtype)


def _tensors(step: Step) -> list[Tensor]:
    return [step.logits, step.loss, *step.gradients.values()]


def _step_errors(got: Step, wanted: Step) -> dict[str, float]:
    if got.gradients.keys() != wanted.gradients.keys():
        raise Mismatch("other parameters got gradients")
    got_all, wanted_all = (
        torch.cat([step.gradients[key].flatten() for key in wanted.gradients])
        for step in (got, wanted)
    )
    return {
        "logits": _error(got.logits, wanted.logits),
        "loss": _error(got.loss.view(1), wanted.loss.view(1)),
        "gradients": _error(got_all, wanted_all),
    }


def _error(got: Tensor, wanted: Tensor) -> float:
    """The median of the rows' relative errors. A router's near tie can change a few rows wholly."""
    errors = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)
    return float(errors.median())


def _require_near(what: str, got: Tensor, wanted: Tensor, tolerance: float) -> None:
    _require_small(what, _error(got, wanted), tolerance)


def _require_small(what: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise Mismatch(f"{what}: off by {error:.2g}, where {tolerance:.2g} is allowed")
