"""Small random-weight language models, and what the serving tests compare."""

import copy

import torch
import transformers

import mxtensor as mx
from tests.support.helpers import assert_same
from tests.training.experts.models import small_moe

PACKED = (mx.MXTensor, mx.Float8Tensor)
TOKENS = torch.arange(2, 20).view(2, 9)
_TOKEN_IDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_OTHERS = {
    "llama": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "tie_word_embeddings": True,
    },
    "granitemoe": {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "gpt2": {"n_embd": 48, "n_layer": 1, "n_head": 2, "n_positions": 32},
}


def small(family, dtype=torch.float32):
    if family not in _OTHERS:
        return small_moe(family, dtype=dtype).eval()
    config = transformers.AutoConfig.for_model(family, **_TOKEN_IDS, **_OTHERS[family])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def on_meta(model):
    with torch.device("meta"):
        config = copy.deepcopy(model.config)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()


def packed_weights(model):
    return {k: v for k, v in model.state_dict().items() if isinstance(v, PACKED)}


def dequantized(model):
    return {
        k: v.dequantize() if isinstance(v, PACKED) else v for k, v in model.state_dict().items()
    }


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def assert_same_model(got, want):
    assert packed_weights(got).keys() == packed_weights(want).keys()
    assert_same(dequantized(got), dequantized(want))
    assert_same(logits(got), logits(want))
