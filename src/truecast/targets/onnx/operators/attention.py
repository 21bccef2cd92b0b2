"""Attention with a mask, or of a rank other than four."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.attention import mask_as_bias
from truecast.targets.onnx.operators.table import aten, lowers


@lowers(aten.scaled_dot_product_attention.default)
def _attention(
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
    """A query that the mask lets see no key gives zeros."""
    is_plain = attn_mask is None and query.ndim == key.ndim == value.ndim == 4
    if dropout_p or (is_plain and (scale is None or scale > 0)):
        return NotImplemented
    if enable_gqa:
        key, value = (_share_heads(tensor, query.shape[-3]) for tensor in (key, value))
    scale = 1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale
    scores = (query * scale) @ key.transpose(-2, -1)
    if is_causal:
        future = torch.arange(key.shape[-2]) > torch.arange(query.shape[-2])[:, None]
        scores = scores + torch.where(future, torch.scalar_tensor(-math.inf, dtype=scores.dtype), 0)
    if attn_mask is None:
        return scores.softmax(-1) @ value

    # The work is done on the mask and the result, which are smaller than the scores.
    is_boolean = attn_mask.dtype == torch.bool
    bias, sees_a_key = mask_as_bias(operator.call, attn_mask, is_boolean, scores.dtype)
    return ((scores + bias.to(scores.dtype)).softmax(-1) @ value) * sees_a_key


def _share_heads(tensor: Tensor, heads: int) -> Tensor:
    own = tensor.shape[-3]
    if always_equal(own, heads):
        return tensor
    return tensor.index_select(-3, torch.arange(heads) // (heads // own))
