"""The parts that know transformers' classes by name alone, and so never import it.

Importing this adds them to the tables in `training.layers` and `serving.libraries`.
"""

from mxtensor.huggingface import (
    conv1d,
    expert_lora,
    experts,
    falcon,
    family_experts,
    fused_head,
    lora,
    loss,
    pretrained,
    trainer,
)
from mxtensor.huggingface.blocks import fusion

__all__ = [
    "conv1d",
    "expert_lora",
    "experts",
    "falcon",
    "family_experts",
    "fused_head",
    "fusion",
    "lora",
    "loss",
    "pretrained",
    "trainer",
]
