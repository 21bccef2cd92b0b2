"""Attention as one operator on [batch, tokens, channels], which each runtime writes its own way."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


@torch.library.custom_op("truecast::attention", mutates_args=())
def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, heads: int, scale: float
) -> Tensor:
    return attend(query, key, value, bias, heads, scale).contiguous()


@_attention.register_fake
def _(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, heads: int, scale: float
) -> Tensor:
    return query.new_empty([*query.shape[:-1], value.shape[-1]])


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, heads: int, scale: float
) -> Tensor:
    """`bias` has four axes, and is added to the scores."""
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in (query, key, value))
    mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
    return mixed.transpose(1, 2).flatten(2)


ATTENTION = torch.ops.truecast.attention.default


def mask_as_bias(
    call: Callable[..., Any], mask: Any, is_boolean: bool, dtype: torch.dtype
) -> tuple[Any, Any]:
    """What to add to the scores, and what to multiply the result by. `call` applies an operator.

    A query that sees no key gives zeros in PyTorch, where a softmax would give NaN.
    """
    visible = mask if is_boolean else call(aten.ne.Scalar, mask, -math.inf)
    factor = call(aten.amax.default, call(aten._to_copy.default, visible, dtype=dtype), [-1], True)
    sees, zero = call(aten.gt.Scalar, factor, 0.0), torch.scalar_tensor(0.0, dtype=dtype)
    if not is_boolean:
        return call(aten.where.self, sees, mask, zero), factor
    # In one `where`: OpenVINO gets two in a row wrong when sizes grow.
    hidden = call(aten.logical_and.default, call(aten.logical_not.default, mask), sees)
    return call(aten.where.self, hidden, torch.scalar_tensor(-math.inf, dtype=dtype), zero), factor
