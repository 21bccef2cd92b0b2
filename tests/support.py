"""Judging a bundle without truecast: stock runtimes, and a plain comparison."""

import dataclasses
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch


def flatten(result):
    if isinstance(result, torch.Tensor):
        return [result.detach().numpy()]
    if dataclasses.is_dataclass(result):
        result = vars(result)
    if isinstance(result, dict):
        result = list(result.values())
    return [array for each in result or () for array in flatten(each)]


def stock_runner(folder, artifact_id=None):
    manifest = json.loads((Path(folder) / "manifest.json").read_text())
    artifact = next(
        a for a in manifest["artifacts"] if a["id"] == (artifact_id or manifest["best"])
    )
    path = Path(folder) / artifact["path"]
    if artifact["runtime"] == "openvino":
        import openvino

        compiled = openvino.Core().compile_model(path, "CPU", artifact["options"])
        return lambda *tensors: list(compiled([each.numpy() for each in tensors]).to_tuple())
    if artifact["runtime"] == "executorch":
        from executorch.runtime import Runtime

        method = Runtime.get().load_program(path).load_method("forward")
        return lambda *tensors: flatten(method.execute(tensors))
    if artifact["runtime"] == "aoti":
        package = torch._inductor.aoti_load_package(str(path))
        return lambda *tensors: flatten(package(*tensors))
    onnx.checker.check_model(path)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} <= {
        "",
        *(function.domain for function in model.functions),
        *["com.microsoft"] * (artifact["precision"] == "int8"),
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *tensors: session.run(
        None, {name: each.numpy() for name, each in zip(names, tensors, strict=True)}
    )


def assert_gives_answers(folder, model, probes, artifact_id=None):
    run = stock_runner(folder, artifact_id)
    for probe in probes:
        with torch.no_grad():
            expected = flatten(model(*(each.clone() for each in probe)))
        for reference, actual in zip(expected, run(*probe), strict=True):
            assert actual.shape == reference.shape
            assert actual.dtype == reference.dtype
            if reference.dtype.kind != "f":
                np.testing.assert_array_equal(actual, reference)
            else:
                largest = np.abs(reference[np.isfinite(reference)]).max(initial=0)
                np.testing.assert_allclose(actual, reference, rtol=0, atol=1e-3 * largest)


def bert_folder(folder):
    """A tiny classifier whose words are the letters a to h."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, model_max_length=24).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        initializer_range=0.2,
        id2label={0: "bad", 1: "good"},
    )
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    return model


def can_unshare():
    return (
        bool(shutil.which("unshare"))
        and subprocess.run(["unshare", "-rnm", "true"]).returncode == 0
    )
