"""The loading snippet runs whatever the inputs are named."""

import shlex
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import truecast
from truecast.targets import TARGETS, Recipe
from truecast.targets.runnable import Runnable
from truecast.targets.snippets import SnippetScope

# Each input's name, and its variable in the snippet.
VARIABLES = {
    "in": "in__",
    "in_": "in_",
    "1st": "input_1st",
    "None": "None_",
    "ﬁ": "fi_",
    "fi": "fi",
}
VARIABLES |= {name: name for name in ("options", "session", "model", "method", "outputs")}
VARIABLES |= {name: name for name in ("onnxruntime", "openvino", "Runtime", "torch", "open", "trt")}


class Concatenate(torch.nn.Module):
    def forward(self, *inputs):
        return torch.cat(inputs)


def test_names_become_distinct_identifiers():
    scope = SnippetScope(["a.b", "a-b", "a_b", "__debug__", "x²", "½", "", "'\n", "größe", "match"])
    assert scope.format_arguments().split(", ") == [
        *("a_b_", "a_b__", "a_b", "__debug___", "x2", "input_1_2"),
        *("input_", "__", "größe", "match"),
    ]


@pytest.mark.parametrize("target_name", ["onnx", "openvino", "executorch-xnnpack"])
def test_each_runtime_gets_the_inputs_in_order(target_name, tmp_path):
    example = tuple(torch.tensor([float(index)]) for index in range(len(VARIABLES)))
    target, model = TARGETS[target_name], Concatenate().eval()
    if target.reads_programs:
        torch.export.save(torch.export.export(model, example), path := tmp_path / "source.pt2")
    else:
        path = tmp_path / "source.onnx"
        torch.onnx.export(model, example, path, input_names=list(VARIABLES), verbose=False)
        example = [x.numpy() for x in example]
    if target_name != "onnx":
        target.build(path, path := tmp_path / f"model{target.suffix}", Recipe(precision="fp32"))
    namespace = dict(zip(VARIABLES.values(), example, strict=True))
    exec(Runnable(path=path).snippet(list(VARIABLES)), namespace)
    np.testing.assert_array_equal(namespace["outputs"][0], range(len(VARIABLES)))


def test_aoti_gets_the_inputs_in_order(monkeypatch):
    code = Runnable(path=Path("model.pt2")).snippet(list(VARIABLES))
    monkeypatch.setattr("torch._inductor.aoti_load_package", lambda path: lambda *inputs: inputs)
    exec(code, namespace := {variable: name for name, variable in VARIABLES.items()})
    assert namespace["outputs"] == tuple(VARIABLES)


def test_tensorrt_gets_the_inputs_by_name(monkeypatch, tmp_path):
    """TensorRT needs a GPU, so a mock returns what it is fed."""
    from truecast.targets.tensorrt.runner import snippet

    backend = MagicMock()
    backend.trt.TrtRunner().__enter__().infer = lambda feed: feed
    monkeypatch.setitem(sys.modules, "polygraphy.backend", backend)
    (path := tmp_path / "model.engine").touch()
    code = snippet(Runnable(path=path), list(VARIABLES))
    exec(code, namespace := {variable: name for name, variable in VARIABLES.items()})
    assert namespace["outputs"] == {name: name for name in VARIABLES}


def test_the_printed_snippet_and_trtexec_command(tmp_path):
    settings = {"input_names": "in,options", "target": "tensorrt", "device": "cpu", "out": tmp_path}
    example = (torch.ones(2), torch.zeros(2))
    bundle = truecast.export(
        Concatenate(), example, inputs=["in:n=1..4", "options:n=1..4"], **settings
    )
    assert "--maxShapes=in:4,options:4" in shlex.split(
        bundle.manifest.artifact().details["trtexec"]
    )
    exec(
        bundle.loading_code,
        namespace := {"in_": example[0].numpy(), "options": example[1].numpy()},
    )
    assert namespace["outputs"][0].tolist() == [1, 1, 0, 0]
