"""The generated parts of the README and the manual, as Markdown, by name."""

import statistics
from collections.abc import Callable, Mapping

from benchmarks import memory_figures
from benchmarks.results import Results, Row
from benchmarks.tables import listing, markdown, pivot

Figure = Callable[[Results], str]

# The contenders of `models`, as they are published. The others are in the guide to memory.
CONTENDER_LABELS = {
    "bf16": "bf16",
    "mxfp8": "convert_to_mx",
    "unfused": "fuse=False",
    "fuse_loss": "fuse_loss=True",
    "packed": "packed MXFP4",
    "compiled": "compiled bf16",
    "torchao": "compiled torchao float8",
    "liger": "Liger",
}
_NOT_MEASURED = "Not measured yet."
_WITH_OPTIONS = ("unfused", "fuse_loss")
_MODEL = {"model": "", "tokens": ","}
_STEP = {"contender": "", "ms": ".2f", "speed": ".2f", "held MiB": ","}


def caption(setup: Mapping[str, str]) -> str:
    """Return the sentence that says on what a suite was measured."""
    versions = [f"{name} {version}" for name, version in setup.items() if name != "device"]
    return f"Measured on: {', '.join([setup['device'], *versions])}."


def _figure(suite: str, table: Callable[[list[Row]], str]) -> Figure:
    """Return the figure that shows a suite's rows, with their setup below."""

    def figure(results: Results) -> str:
        if suite not in results:
            return _NOT_MEASURED
        return f"{table(results[suite]['rows'])}\n\n{caption(results[suite]['setup'])}"

    return figure


def _listed(suite: str, columns: Mapping[str, str]) -> Figure:
    return _figure(suite, lambda rows: listing(rows, columns))


def _with_labels(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["contender"] in CONTENDER_LABELS]


def _model_speeds(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        label = CONTENDER_LABELS[row["contender"]]
        if "failure" in row:
            return {label: "failed"}
        if row["contender"] == "bf16":
            return {"bf16 ms": f"{row['ms']:.0f}", "its host's ms": f"{row['host ms']:.0f}"}
        return {label: f"{row['speed']:.2f}"}

    return pivot(_with_labels(rows), _MODEL, cells)


def _speeds_without_options(rows: list[Row]) -> str:
    return _model_speeds([row for row in rows if row["contender"] not in _WITH_OPTIONS])


def _model_memory(rows: list[Row]) -> str:
    measured = [row for row in _with_labels(rows) if "failure" not in row]
    return pivot(
        measured, _MODEL, lambda row: {CONTENDER_LABELS[row["contender"]]: f"{row['peak GiB']:.1f}"}
    )


def _memory_options(results: Results) -> str:
    if not memory_figures.measured(results["models"]["rows"] if "models" in results else []):
        return _NOT_MEASURED
    return _figure("models", memory_figures.options)(results)


def _varying_lengths(rows: list[Row]) -> str:
    body = [
        [CONTENDER_LABELS[row["contender"]], f"{row['fixed ms']:.1f}", f"{row['ms']:.1f}"]
        for row in rows
        if "fixed ms" in row and "failure" not in row
    ]
    return markdown(["contender", "ms at a fixed length", "ms at a new length each step"], body)


def _block(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        keys = ("ms", "speed", "held MiB")
        return {f"{row['mode']} {key}": format(row[key], _STEP[key]) for key in keys}

    return pivot(rows, {"contender": ""}, cells)


def _speed_by_mode(row: Row) -> dict[str, str]:
    return {row["mode"]: f"{row['speed']:.2f}"}


def _without_bf16(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["contender"] != "bf16"]


def _recipes(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        shows_error = row["mode"] == "eager" and "error" in row
        error = {"error": f"{row['error']:.2f}"} if shows_error else {}
        return error | _speed_by_mode(row)

    return pivot(_without_bf16(rows), {"contender": ""}, cells)


def _shapes(rows: list[Row]) -> str:
    return pivot(_without_bf16(rows), {"block": "", "tokens": ","}, _speed_by_mode)


def _crossover(rows: list[Row]) -> str:
    return listing(rows, dict.fromkeys(rows[0], ".2f") | {"features": ","})


def _calibration(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        text = f"{row['divergence']:.4f}"
        if "perplexity" in row:
            text += f" ({row['perplexity']:.2f})"
        return {row["method"]: text if row["method"] == "nearest" else f"{text}, {row['CPU s']} s"}

    return pivot(rows, {"model": "", "tokens": ",", "format": ""}, cells)


def _perplexity(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        heading = row["scale_mode"]
        if row["activations"]:
            heading += f", {row['activations']} activations"
        return {heading: f"{row['perplexity']:.2f} ({row['divergence']:.3f})"}

    parts = []
    for exact in (row for row in rows if row["format"] == "fp32"):
        packed = [row for row in rows if row["model"] == exact["model"] and row is not exact]
        parts.append(f"{exact['model']} has a perplexity of {exact['perplexity']:.2f} in fp32.")
        parts.append(pivot(packed, {"format": ""}, cells))
    return "\n\n".join(parts)


_PACKED = "mxfp8", "mxfp4", "nvfp4", "float8_rowwise", "float8_blockwise", "W8A8", "W4A8"


def _main_layer(rows: list[Row]) -> str:
    own = [row for row in rows if row["layer"] == rows[0]["layer"]]
    return listing(own, {"tokens": ",", "bf16 us": ""} | _speeds(*_PACKED, "Humming"))


def _all_layers(rows: list[Row]) -> str:
    """Return each contender's median and worst speed, at the token counts that all layers have."""
    layer_count = len({row["layer"] for row in rows})
    body = []
    for tokens in dict.fromkeys(row["tokens"] for row in rows):
        layers = [row for row in rows if row["tokens"] == tokens]
        if len(layers) == layer_count:
            speeds = [[row[name] for row in layers] for name in _PACKED]
            cells = [f"{statistics.median(each):.2f} ({min(each):.2f})" for each in speeds]
            worst = min(layers, key=lambda row: row["mxfp4"])["layer"]
            body.append([f"{tokens:,}", *cells, worst])
    return markdown(["tokens", *_PACKED, "worst in mxfp4"], body)


def _find(results: Results, suite: str, **labels: object) -> Row:
    """Return the first row of a suite that has these values."""
    for row in results[suite]["rows"]:
        if labels.items() <= row.items():
            return row
    raise LookupError(f"the results of {suite} have no row with {labels}")


def _headline(results: Results) -> str:
    """Return the README's main figure: the speed of whole models."""
    chart = "![Speed of a whole training step against bf16](docs/reference/models.png)"
    about = (
        "Speed of a whole training step against eager bf16: stock transformers models, with\n"
        "their own loss and AdamW. `convert_to_mx` has no options and no `torch.compile`."
    )
    return f"{chart}\n\n{about}\n\n{_figure('models', _speeds_without_options)(results)}"


def _highlights(results: Results) -> str:
    """Return the README's table of everything but dense training."""

    def line(label: str, suite: str, column: str, **labels: object) -> list[str]:
        row = _find(results, suite, **labels)
        card = results[suite]["setup"]["device"].split()[1]
        return [label.format_map(row), f"{row[column]:.2f}x", card]

    experts = "Mixtral's experts, forward and backward"
    step = (
        "a step of Llama-3-8B's `generate` in MXFP4, at {tokens a second:.0f} tokens a second, "
        "against the stock step's CUDA graph"
    )
    layer = "one token through a layer of MXFP8 weights, from a CUDA graph"
    cache = "attention over an MXFP8 KV cache of half the size, from a CUDA graph"
    body = [
        line(experts, "experts", "mxfp8", size="Mixtral", routing="balanced"),
        line(step, "generate", "speed", model="Llama-3-8B", weights="mxfp4", generate="captured"),
        line(layer, "serving", "mxfp8", tokens=1),
        line("the same with MXFP4 weights", "serving", "mxfp4", tokens=1),
        line(cache, "attention", "speed", step="decode, CUDA graph", contender="mxfp8"),
    ]
    return markdown(["also", "speed against bf16", "card"], body)


def _loss_gap(results: Results) -> str:
    """Return the README's sentence on convergence."""
    row = _find(results, "seeds", recipe="mxfp8")
    return (
        f"Over {row['seeds']} seeds, pre-training a model of 52M parameters in `mxfp8` changes the "
        f"final loss by {row['gap']:+.2%}\nagainst bf16, with a standard error of "
        f"{row['standard error']:.2%}."
    )


def _speeds(*contenders: str) -> dict[str, str]:
    return dict.fromkeys(contenders, ".2f")


_OVER_SEEDS = (
    {"recipe": "", "seeds": ""}
    | dict.fromkeys(("mean loss", "lowest", "highest"), ".4f")
    | {"gap": "+.2%", "standard error": ".2%"}
)

FIGURES: dict[str, Figure] = {
    "headline": _headline,
    "highlights": _highlights,
    "loss_gap": _loss_gap,
    "models": _figure("models", _model_speeds),
    "model_memory": _figure("models", _model_memory),
    "varying_lengths": _figure("varying", _varying_lengths),
    "host": _listed("host", {"call": "", "bf16 us": ",.0f", "mx us": ",.0f", "ratio": ".2f"}),
    "block": _figure("block", _block),
    "fused": _listed("fused", _STEP),
    "llama": _listed("llama", _STEP | {"ms": ".1f"}),
    "breakdown": _listed("breakdown", {"part": "", "ms": ".2f", "floor": ".2f"}),
    "recipes": _figure("recipes", _recipes),
    "blockwise": _figure("blockwise", _recipes),
    "shapes": _figure("shapes", _shapes),
    "crossover": _figure("crossover", _crossover),
    "casts": _listed("casts", {"cast": "", "us": ",", "of copy": ".2f"}),
    "experts": _listed(
        "experts", {"size": "", "routing": "", "bf16 ms": ".1f"} | _speeds("mxfp8", "torchao")
    ),
    "serving": _figure("serving", _main_layer),
    "serving_layers": _figure("serving", _all_layers),
    "generate": _listed(
        "generate",
        dict.fromkeys(("model", "weights", "generate", "batch", "new tokens"), "")
        | {"tokens a second": ",.0f", "step ms": ".2f", "bf16 step ms": ".2f", "speed": ".2f"},
    ),
    "packed_experts": _listed(
        "packed_experts", {"tokens per expert": "", "bf16 us": ","} | _speeds("mxfp8", "mxfp4")
    ),
    "perplexity": _figure("perplexity", _perplexity),
    "calibration": _figure("calibration", _calibration),
    "distillation": _listed(
        "distillation",
        dict.fromkeys(["model", "text", "format", "activations", "method"], "")
        | {"tokens": ",", "learning rate": ".0e", "perplexity": ".2f", "divergence": ".3f"},
    ),
    "merging": _listed(
        "merging", {"model": "", "format": "", "way": "", "loss": ".3f", "gain kept": ".0%"}
    ),
    "calibration_time": _listed(
        "calibration_time",
        {"format": "", "tokens": ",", "s per block": ".1f"}
        | {"minutes for all blocks": ".1f", "peak GiB": ".1f"},
    ),
    "attention": _listed(
        "attention", {"step": "", "contender": "", "us": ",", "speed": ".2f", "memory": ".3f"}
    ),
    "attention_layouts": _listed(
        "attention_layouts",
        {"model": "", "heads": "", "batch": "", "tokens": ",", "bf16 us": ","}
        | _speeds("mxfp8", "mxfp8, pages of 16", "mxfp4", "mxfp4, pages of 16"),
    ),
    "loss": _listed(
        "loss",
        {"head": "", "tokens": ",", "contender": "", "ms": ".1f", "speed": ".2f"}
        | {"peak GiB": ".2f", "loss error": ".3%", "gradient error": ".1%"},
    ),
    "chunking": _listed(
        "chunking", {"layer": "", "whole us": ",", "graph cost": ".0%", "eager cost": ".0%"}
    ),
    "growth": _listed(
        "growth",
        {"job": ""} | dict.fromkeys(("ms", "time grew", "peak MiB", "memory grew"), ",.1f"),
    ),
    "convergence": _listed(
        "convergence",
        {"recipe": "", "seed": "", "loss": ".4f", "gap": "+.1%", "gap in bf16": "+.1%"},
    ),
    "seeds": _listed("seeds", _OVER_SEEDS),
    "four_bit_seeds": _listed("four_bit_seeds", _OVER_SEEDS),
    "capacity": lambda results: memory_figures.capacity(),
    "memory_chart": _figure(
        "memory", lambda _: "![What each option holds at its peak](memory.png)"
    ),
    "memory_options": _memory_options,
    "optimizer": _listed(
        "optimizer",
        {"contender": "", "ms": ".1f", "speed": ".2f", "host ms": ".1f", "TB/s": ".2f"}
        | {"state bytes": ".2f", "error": ".1%"},
    ),
    "optimizer_seeds": _listed("optimizer_seeds", {"run": ""} | _OVER_SEEDS),
    "finetuning": _listed(
        "finetuning",
        {"model": "", "steps": "", "optimizer": "", "loss before": ".3f", "loss after": ".3f"}
        | {"share of the gain": ".0%"},
    ),
}
