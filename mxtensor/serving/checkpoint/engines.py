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


class Engine(NamedTuple):
    """A serving engine, as of one version.

    Attributes:
        formats: It refuses or misreads any formats that are not here.
    """

    title: str
    version: str
    formats: dict[Formats, Row]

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
    ),
}

JOINED_AS = {
    "q_proj": ("qkv_proj",),
    "query": ("qkv_proj",),
    "q_a_proj": ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    "in_proj_qkv": ("in_proj_qkvz",),
    "in_proj_b": ("in_proj_ba",),
    "gate_proj": ("gate_up_proj",),
    "w1": ("w13", "gate_up_proj"),
}
"""What engines call the layer that they join siblings into, by the name of the first sibling."""
