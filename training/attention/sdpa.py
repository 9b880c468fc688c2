"""`F.scaled_dot_product_attention` on quantized tensors, which `attention` runs."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from mxtensor.quant_kernels.attention_operators import note_sdpa
from mxtensor.tensor import QuantizedTensor
from mxtensor.training.attention.function import attention
from mxtensor.training.attention.routes import decoded, labels


def _sdpa(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands, options = (query, key, value), {"scale": scale, "enable_gqa": enable_gqa}
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[0] == key.shape[0]
        and query.shape[1] >= key.shape[1]
        and key.shape[:2] == value.shape[:2]
    ):
        plain = [decoded(tensor, tensor.dtype) for tensor in operands]
        reason = "the operands are not 4-D, or they broadcast"
        note_sdpa(plain[0], key.shape, labels(*operands), reason)
        return func(*plain, attn_mask, dropout_p, is_causal, **options)
    causal: Any = is_causal
    if isinstance(attn_mask, CausalBias):
        made_for = attn_mask.seq_len_q, attn_mask.seq_len_kv
        if is_causal or made_for != (query.shape[2], key.shape[2]):
            raise ValueError(
                f"a causal bias for {made_for} tokens needs is_causal=False and as many; got "
                f"is_causal={is_causal} and {(query.shape[2], key.shape[2])}"
            )
        causal = True if attn_mask.variant == CausalVariant.UPPER_LEFT else "bottom_right"
        attn_mask = None
    return attention(
        *operands, attn_mask, dropout_p, causal, scale=scale, enable_gqa=enable_gqa, format=None
    )


QuantizedTensor._functions[F.scaled_dot_product_attention] = _sdpa
