"""For each kind of model: what to calibrate it on, and how to judge it on other data."""

import copy
import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageClassification,
    AutoTokenizer,
    PreTrainedModel,
)

from benchmarks.measure import Row
from benchmarks.perplexity import figures, model_and_windows
from mxtensor.huggingface import own_text
from mxtensor.tools import perplexity

_JUDGED_TOKENS = 4096
_FEWEST_JUDGED_CROPS = 24
_CROPS_PER_JUDGED_IMAGE = 3
_BATCH = 8


class Task(NamedTuple):
    """A model in fp32, its calibration batches, their tokens, and what measures a packed copy."""

    model: PreTrainedModel
    batches: list[dict[str, Tensor]]
    tokens: int
    judge: Callable[[PreTrainedModel], Row]


@torch.no_grad()
def load(name: str, tokens: int, images: list[Path] | None, cache: Path | None) -> Task:
    """Return the task of a causal language model, an image classifier or a text encoder."""
    config = AutoConfig.from_pretrained(name)
    if hasattr(config, "image_size"):
        if images is None:
            raise ValueError(f"{name} needs --images")
        return _image_classifier(name, tokens, images)
    if config.architectures[0].endswith(("ForCausalLM", "LMHeadModel")):
        return _language_model(name, tokens, cache)
    return _encoder(name, tokens)


def _language_model(name: str, tokens: int, cache: Path | None) -> Task:
    """Calibrated on what `calibration="generated"` samples, and judged as by `perplexity`."""
    model, windows = model_and_windows(name, _JUDGED_TOKENS)
    file = cache and cache / f"{name.replace('/', '--')}-{tokens}.pt"
    if file and file.exists():
        batches = torch.load(file, map_location=model.device)
    else:
        torch.manual_seed(0)
        start = time.process_time()
        batches = own_text.sample(copy.deepcopy(model), tokens)
        print(f"sampling took {time.process_time() - start:.0f} CPU s")
        if file:
            torch.save(batches, file)
    exact = list(perplexity.predictions(model, windows))

    def judge(packed: PreTrainedModel) -> Row:
        value, divergence = figures(list(perplexity.predictions(packed, windows)), exact, windows)
        return {"perplexity": round(value, 2), "divergence": round(divergence, 4)}

    return Task(model, batches, sum(batch["input_ids"].numel() for batch in batches), judge)


def _encoder(name: str, tokens: int) -> Task:
    """Calibrated on padded docstrings of `torch.nn`, and judged on Python's language reference.

    It predicts nothing, so its divergence is the relative squared error of its last hidden states.
    """
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [inspect.getdoc(cls) or "" for _, cls in inspect.getmembers(torch.nn, inspect.isclass)]
    batches, count = [], 0
    for start in range(0, len(texts), _BATCH):
        if count < tokens:
            options = {"padding": True, "truncation": True, "max_length": 256}
            batches.append(
                dict(tokenizer(texts[start : start + _BATCH], return_tensors="pt", **options))
            )
            count += int(batches[-1]["attention_mask"].sum())
    lines = perplexity.default_text().splitlines()
    passages = ["\n".join(lines[start : start + 40]) for start in range(0, 640, 40)]
    judged = tokenizer(passages, return_tensors="pt", **options)

    @torch.no_grad()
    def states(encoder: PreTrainedModel) -> Tensor:
        return encoder(**judged).last_hidden_state[judged["attention_mask"].bool()]

    exact = states(model)

    def judge(packed: PreTrainedModel) -> Row:
        error = (states(packed) - exact).square().sum() / exact.square().sum()
        return {"divergence": round(error.item(), 4)}

    return Task(model, batches, count, judge)


def _image_classifier(name: str, tokens: int, folders: list[Path]) -> Task:
    """Calibrated on random crops of the first folder's photographs, and judged on the others'.

    A lone folder's photographs are dealt out to the two in turn.
    """
    model = AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    side = model.config.image_size
    per_image = (side // model.config.patch_size) ** 2 + 1
    first, *others = (
        sorted(path for path in folder.iterdir() if path.suffix in (".jpg", ".png"))
        for folder in folders
    )
    seen_files = first if others else first[::2]
    judged_files = [path for files in others for path in files] or first[1::2]
    count = max(_FEWEST_JUDGED_CROPS, _CROPS_PER_JUDGED_IMAGE * len(judged_files))
    torch.manual_seed(0)
    seen = _crops(seen_files, tokens // per_image, side)
    judged = _crops(judged_files, count, side)

    @torch.no_grad()
    def predictions(classifier: PreTrainedModel) -> Tensor:
        return classifier(judged).logits.log_softmax(1)

    exact = predictions(model)

    def judge(packed: PreTrainedModel) -> Row:
        divergence = F.kl_div(predictions(packed), exact, log_target=True, reduction="batchmean")
        return {"divergence": round(divergence.item(), 4)}

    batches = [{"pixel_values": pixels} for pixels in seen.split(_BATCH)]
    return Task(model, batches, len(seen) * per_image, judge)


def _crops(files: list[Path], count: int, side: int) -> Tensor:
    """Return `[count, 3, side, side]` random squares of the images, with values from -1 to 1.

    An image's squares are next to each other, as a document's windows are.
    """
    from PIL import Image

    crops = []
    for number in range(count):
        image = Image.open(files[number * len(files) // count]).convert("RGB")
        share, across, down = torch.rand(3).tolist()
        size = min(image.size) * (1 + share) / 2
        left, top = across * (image.width - size), down * (image.height - size)
        square = image.resize((side, side), box=(left, top, left + size, top + size))
        crops.append(torch.from_numpy(numpy.array(square)).permute(2, 0, 1) / 127.5 - 1)
    return torch.stack(crops)
