"""The nodes of a draft that each runtime writes in its own way."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from truecast.passes.attention import ATTENTION
from truecast.passes.draft import STAND_IN
from truecast.targets.onnx.operators.table import record
from truecast.targets.plan import DRAFT_DOMAIN


def _layer(
    x: ir.Value,
    key: str,
    weight: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> ir.Value:
    window = {"strides": stride, "pads": [*padding] * 2, "dilations": dilation, "group": groups}
    return record("Layer", [x], 1, DRAFT_DOMAIN, key=key, **(window if stride else {}))[0]


def _attention(
    query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value | None, heads: int, scale: float
) -> ir.Value:
    inputs = [query, key, value] + ([] if bias is None else [bias])
    return record("Attention", inputs, 1, DRAFT_DOMAIN, heads=heads, scale=float(scale))[0]


STAND_INS: dict[Any, Callable[..., Any]] = {STAND_IN: _layer, ATTENTION: _attention}
