"""A draft and its weights as an ONNX model, in the forms that OpenVINO fuses."""

from typing import Any

import numpy as np
import onnx_ir as ir

from truecast.targets.onnx.editing import Replacement
from truecast.targets.onnx.fill import Filler

_DOMAIN = "org.openvinotoolkit"
_LEVELS = 256


class OpenVinoFiller(Filler):
    attention = Filler.spelt_out_attention

    def _fake_quantized(self, new: Replacement, x: Any, role: str, low: Any, high: Any) -> Any:
        self.model.opset_imports[_DOMAIN] = 1
        ends = (
            self.hold(f"{role}_low", np.float32(low)),
            self.hold(f"{role}_high", np.float32(high)),
        )
        x = new.FakeQuantize(x, *ends, *ends, levels=_LEVELS)
        new.nodes[-1].domain = _DOMAIN
        return x

    def _rounded_for_all(self, x: Any, step: float) -> Any:
        """It fuses a sum with the convolution before it only if both terms are rounded."""
        if x.producer().op_type == "FakeQuantize":
            return x
        new, uses = Replacement(x.producer()), list(x.uses())
        rounded = self._fake_quantized(new, x, "input", 0, (_LEVELS - 1) * step)
        x.producer().append(new.nodes)
        for node, position in uses:
            node.replace_input_with(position, rounded)
        return rounded

    def in_int8(self, new: Replacement, x: Any, weights: Any, window: Any) -> Any:
        scale = weights.scale
        if weights.is_shared:
            x, scale = self._rounded_for_all(x, weights.step[0]), scale / weights.step[0]
        else:
            low = -int(weights.zero_point)
            x = self._fake_quantized(
                new, self.in_steps(new, x, weights), "input", low, low + _LEVELS - 1
            )
        scale = self.hold("scale", scale.reshape(-1, *[1] * (weights.weight.ndim - 1)))
        weight = new.Mul(new.Cast(self.hold("weight", weights.weight), to=ir.DataType.FLOAT), scale)
        bias = self.hold("bias", weights.bias)
        if not window:
            return new.Add(new.MatMul(x, new.Transpose(weight)), bias)
        y, limit = new.Conv(x, weight, bias, **window), weights.output_limit
        return (
            y
            if limit is None
            else self._fake_quantized(new, y, "output", -limit * 128 / 127, limit)
        )
