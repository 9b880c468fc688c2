"""What each serving engine makes of each format. The manual's table is generated from this one.

tests/serving/test_engine_loaders.py checks it against the engines' own loaders.
"""

from enum import Enum
from typing import NamedTuple


class Support(Enum):
    """How an engine serves a layer. The values are the manual's words."""

    YES = "yes"
    WIDER = "yes, with wider inputs"
    ROUNDS = "yes, but rounds the inputs on Blackwell"
    BLACKWELL = "on Blackwell only"
    NO = "no"


YES, WIDER, ROUNDS, BLACKWELL, NO = Support

Formats = tuple[str, str | None]
"""The format of a layer's weights, and that of its inputs or None."""


class Row(NamedTuple):
    """An engine's support for some formats, in each kind of layer."""

    linear: Support
    experts: Support


class Limit(NamedTuple):
    """What an engine's code for some family of models can't do, though the engine can.

    Attributes:
        advice: How to stay within the limit.
        formats: The formats that the family's `layers` may have, or None for any.
        layers: A glob for the stored names of the layers that `formats` is about.
        mixes: Whether the packed layers may differ in format.
        skips: Whether layers may be left in high precision, besides heads, routers and towers.
        joins: The last words of the stored names of layers that only this family's code joins.
    """

    advice: str
    formats: tuple[str, ...] | None = None
    layers: str = "*"
    mixes: bool = True
    skips: bool = True
    joins: tuple[str, ...] = ()


def _joining(*names: str) -> Limit:
    return Limit(f"pack {', '.join(names[:-1])} and {names[-1]} alike", joins=names)


PLAIN_LAYERS = {
    "*.indexer.wk": "*.indexer",
    "*.indexer.weights_proj": "*.indexer",
    "*.compressor.wkv": "*.compressor",
    "*.compressor.wgate": "*.compressor",
}
"""Globs for the stored layers that both engines build as plain ones, and what to skip for each."""

_QKV = "q_proj", "k_proj", "v_proj"
_EIGHT_BITS = ("mxfp8", "float8_tensorwise", "float8_rowwise", "float8_blockwise")
_UNPACKED = Limit("leave the model unpacked", ())
_ROWWISE = Limit("choose float8_rowwise", ("float8_rowwise",))
_NO_TENSOR_SCALE = Limit(
    "choose mxfp8, mxfp4 or float8_rowwise", ("mxfp8", "mxfp4", "float8_rowwise")
)
_NO_FOUR_BITS = Limit("choose a format of 8 bits", _EIGHT_BITS)
_WIDE_SHARED_EXPERTS = Limit(
    "skip the shared experts, or choose a format of 8 bits", _EIGHT_BITS, "*.shared_experts.*"
)
_PLAIN_ATTENTION = Limit("skip the attention", (), "*.attn.*")
_ONE_FORMAT = Limit("pack in one format", mixes=False)
_UNIFORM = Limit("pack in one format, and skip no layer", mixes=False, skips=False)


class Engine(NamedTuple):
    """A serving engine, as of one version.

    Attributes:
        formats: It refuses or misreads any formats that are not here.
        limits: The families that have each limit, by their `model_type`.
    """

    title: str
    version: str
    formats: dict[Formats, Row]
    limits: dict[Limit, tuple[str, ...]]

    def support(self, formats: Formats, *, experts: bool) -> Support:
        row = self.formats.get(formats, Row(NO, NO))
        return row.experts if experts else row.linear


ENGINES = {
    "vllm": Engine(
        "vLLM",
        "0.36",
        {
            ("mxfp8", None): Row(ROUNDS, ROUNDS),
            ("mxfp8", "mxfp8"): Row(YES, YES),
            ("mxfp8", "mxfp4"): Row(WIDER, WIDER),
            ("mxfp4", None): Row(ROUNDS, YES),
            ("mxfp4", "mxfp8"): Row(YES, YES),
            ("mxfp4", "mxfp4"): Row(YES, YES),
            ("nvfp4", None): Row(YES, YES),
            ("nvfp4", "nvfp4"): Row(YES, YES),
            ("float8_tensorwise", None): Row(YES, NO),
            ("float8_tensorwise", "float8"): Row(YES, NO),
            ("float8_rowwise", None): Row(YES, NO),
            ("float8_rowwise", "float8"): Row(YES, YES),
            ("float8_blockwise", None): Row(YES, NO),
            ("float8_blockwise", "float8"): Row(YES, YES),
        },
        {
            _NO_TENSOR_SCALE: ("bloom",),
            _ONE_FORMAT: ("gemma3n_text",),
            _UNIFORM: ("falcon_h1", "minicpm3", "zamba2"),
            _PLAIN_ATTENTION: ("inkling2_loop_text", "inkling2_text"),
            _joining(*_QKV, "gate_proj"): ("beam",),
            _joining(*_QKV, "g_proj"): ("olmo_hybrid",),
            _joining(*_QKV, "b_proj", "f_a_proj"): ("kimi_linear",),
            _joining(*_QKV, "b_proj", "f_a_proj", "g_a_proj"): ("glm5_next_text",),
            _joining("wq_a", "wkv"): ("deepseek_v4",),
        },
    ),
    "sglang": Engine(
        "SGLang",
        "1.0",
        {
            ("mxfp8", "mxfp8"): Row(BLACKWELL, NO),
            # It skips the weights of MXFP4 experts, and serves zeros.
            ("mxfp4", None): Row(YES, NO),
            ("mxfp4", "mxfp8"): Row(WIDER, NO),
            ("mxfp4", "mxfp4"): Row(WIDER, NO),
            ("mxfp4", "nvfp4"): Row(WIDER, NO),
            ("nvfp4", None): Row(YES, YES),
            ("nvfp4", "nvfp4"): Row(YES, YES),
            ("float8_tensorwise", None): Row(YES, NO),
            ("float8_tensorwise", "float8"): Row(YES, NO),
            ("float8_rowwise", None): Row(YES, NO),
            ("float8_rowwise", "float8"): Row(YES, YES),
            ("float8_blockwise", "float8"): Row(YES, YES),
        },
        {
            _UNPACKED: ("falcon_h1", "gpt_bigcode", "gpt_oss", "lfm2_vl", "olmo", "stablelm"),
            _ROWWISE: ("beam",),
            _NO_TENSOR_SCALE: ("gemma3n_text", "gemma4_unified_assistant"),
            _NO_FOUR_BITS: ("afmoe", "minicpm3"),
            _WIDE_SHARED_EXPERTS: ("glm4_moe", "param2moe", "sarvam_moe"),
            _ONE_FORMAT: ("afmoe", "gemma4_unified", "qwen2_5_vl", "qwen3_vl"),
            _UNIFORM: ("hrm_text", "opt"),
            _PLAIN_ATTENTION: ("inkling2_loop_text", "inkling2_text"),
            _joining("q_a_proj", "kv_a_proj_with_mqa", "g_proj"): ("dots3_note_text",),
            _joining("wq_a", "wkv"): ("deepseek_v4",),
        },
    ),
}
