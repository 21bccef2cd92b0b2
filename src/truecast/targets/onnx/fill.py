"""A draft and its weights as an ONNX model, in the forms that ONNX Runtime fuses."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from truecast.targets.onnx.editing import Replacement
from truecast.targets.plan import DRAFT_DOMAIN, Weights, load_plan

ATTENTION_OPSET = 23
_DOMAIN = "com.microsoft"


class Filler:
    """Every node made for a layer has the layer's key in its name, for profiles to show."""

    def __init__(self, draft: Path, plan: Path) -> None:
        self.model = ir.load(draft)
        self._plan = load_plan(plan)
        self._held: dict[str, ir.Value] = {}
        self._expanded: dict[object, ir.Value] = {}
        self._key = ""

    def filled(self) -> ir.Model:
        drafted = [node for node in self.model.graph.all_nodes() if node.domain == DRAFT_DOMAIN]
        for number, node in enumerate(drafted):
            new = Replacement(node)
            settings = {name: each.value for name, each in node.attributes.items()}
            self._key = settings.pop("key", f"attention_{number}")
            if node.op_type == "Attention":
                result = self.attention(new, *node.inputs, **settings)
            elif (weights := self._plan[self._key]).scale is None:
                result = self._in_floats(new, node.inputs[0], weights, settings)
            else:
                result = self.in_int8(new, node.inputs[0], weights, settings)
            for each in new.nodes:
                each.name = f"{self._key}_{each.op_type}"
            new.replace(result)
        self.model.opset_imports.pop(DRAFT_DOMAIN, None)
        ir.passes.Sequential(
            common.RemoveUnusedNodesPass(),
            common.CommonSubexpressionEliminationPass(),
            common.NameFixPass(),
        )(self.model)
        return self.model

    def hold(self, role: str, array: Any) -> ir.Value:
        """A constant of the present layer, stored once however often the layer is used."""
        name = f"{self._key}_{role}"
        if name not in self._held:
            tensor = ir.tensor(np.asarray(array, order="C"), name=name)
            self._held[name] = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
            self.model.graph.register_initializer(self._held[name])
        return self._held[name]

    def _in_floats(self, new: Replacement, x: Any, weights: Weights, window: Any) -> Any:
        bias = self.hold("bias", weights.bias)
        if window:
            return new.Conv(x, self.hold("weight", weights.weight), bias, **window)
        return new.Add(new.MatMul(x, self.hold("weight", weights.weight.T)), bias)

    def in_steps(self, new: Replacement, x: Any, weights: Any) -> Any:
        """The input, counted in steps from the origin. A norm that feeds only this does it free."""
        sizes = (-1, *[1] * (weights.weight.ndim - 2))
        gain, shift = 1 / weights.step, -weights.origin / weights.step
        norm = x.producer()
        is_own = len(x.uses()) == 1 and not x.is_graph_output() and weights.weight.ndim == 2
        if is_own and norm and norm.op_type == "LayerNormalization":
            held = [_array(each) for each in norm.inputs[1:] if each is not None]
            if all(each is not None and each.shape == gain.shape for each in held):
                own_gain, own_shift = [*held, 0][:2]
                norm.resize_inputs(3)
                for place, array in ((1, own_gain * gain), (2, own_shift * gain + shift)):
                    norm.replace_input_with(place, self.hold(f"norm_{len(self._held)}", array))
                return x
        x = new.Mul(x, self.hold("gain", gain.reshape(sizes)))
        return new.Add(x, self.hold("shift", shift.reshape(sizes))) if shift.any() else x

    def _rounded(self, new: Replacement, x: Any, weights: Any, zero: Any) -> tuple[Any, Any]:
        """The input's integers, and the step that `QuantizeLinear` was given."""
        is_uniform = len(set(weights.step)) == 1 and not weights.origin.any()
        step = weights.step[0] if is_uniform else np.float32(1)
        x = x if is_uniform else self.in_steps(new, x, weights)
        return new.QuantizeLinear(x, self.hold("step", step), zero), step

    def in_pairs(self, new: Replacement, x: Any, weights: Any, window: Any, zero_point: Any) -> Any:
        """In standard operators: the layer in floats, between quantize and dequantize nodes."""
        zero = self.hold("zero_point", zero_point)
        integers, step = self._rounded(new, x, weights, zero)
        x = new.DequantizeLinear(integers, self.hold("step", step), zero)
        weight = new.DequantizeLinear(
            self.hold("weight", weights.weight if window else weights.weight.T),
            self.hold("scale", weights.scale / step),
            self.hold("zeros", np.zeros(len(weights.scale), np.int8)),
            axis=0 if window else 1,
        )
        bias = self.hold("bias", weights.bias)
        return (
            new.Conv(x, weight, bias, **window) if window else new.Add(new.MatMul(x, weight), bias)
        )

    def in_int8(self, new: Replacement, x: Any, weights: Any, window: Any) -> Any:
        if window:
            return self.in_pairs(new, x, weights, window, weights.zero_point)
        zero = self.hold("zero_point", weights.zero_point)
        integers, _ = self._rounded(new, x, weights, zero)
        # Its own operator: it does not fuse the standard ones where both scales are constants.
        self.model.opset_imports[_DOMAIN] = 1
        result = new.MatMulIntegerToFloat(
            integers,
            self.hold("weight", weights.weight.T),
            self.hold("one", np.float32(1)),
            self.hold("scale", weights.scale),
            zero,
            None,
            self.hold("bias", weights.bias),
        )
        new.nodes[-1].domain = _DOMAIN
        return result

    def attention(self, new: Replacement, *inputs: Any, heads: int, scale: float) -> Any:
        if self.model.opset_imports[""] < ATTENTION_OPSET:
            return self.spelt_out_attention(new, *inputs, heads=heads, scale=scale)
        query, key, value, *bias = inputs
        if bias:  # the kernel broadcasts it over batches and heads only
            sizes = [each.shape and each.shape[1] for each in (query, key)]
            name = (bias[0], new.node.graph, *(str(n) if _is_known(n) else object() for n in sizes))
            if name not in self._expanded:
                lengths = (new.Shape(each, start=1, end=2) for each in (query, key))
                self._expanded[name] = new.Expand(bias[0], new.Concat(*lengths, axis=0))
            bias = [self._expanded[name]]
        counts = {"q_num_heads": heads, "kv_num_heads": heads}
        return new.Attention(query, key, value, *bias, scale=scale, **counts)

    def spelt_out_attention(self, new: Replacement, *inputs: Any, heads: int, scale: float) -> Any:
        def split(x: ir.Value, order: list[int]) -> Any:
            return new.Transpose(new.Reshape(x, self.hold("heads", [0, 0, heads, -1])), perm=order)

        query, key, value, *bias = inputs
        scores = new.MatMul(split(query, [0, 2, 1, 3]), split(key, [0, 2, 3, 1]))
        scores = new.Mul(scores, self.hold("scale", np.float32(scale)))
        chances = new.Softmax(new.Add(scores, *bias) if bias else scores, axis=-1)
        mixed = new.Transpose(new.MatMul(chances, split(value, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return new.Reshape(mixed, self.hold("joined", [0, 0, -1]))


def _is_known(size: Any) -> bool:
    return isinstance(size, int) or getattr(size, "value", None) is not None


def _array(value: ir.Value) -> Any:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
