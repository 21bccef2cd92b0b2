"""A model's data files are those that it refers to."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper

import truecast
from truecast.checks.store import save_arrays
from truecast.targets.runnable import Runnable, with_companions


def create_external_tensor(directory, location):
    tensor = onnx.numpy_helper.from_array(np.ones(4, np.float32), "weight")
    (directory / location).parent.mkdir(exist_ok=True)
    (directory / location).write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location, 0, 16)
    tensor.ClearField("raw_data")
    return tensor


def save_model(path, nodes, initializers=(), **model_fields):
    output = helper.make_tensor_value_info("weight", onnx.TensorProto.FLOAT, [4])
    graph = helper.make_graph(nodes, "graph", [], [output], initializers)
    opsets = [helper.make_opsetid("", 20)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, **model_fields)
    path.write_bytes(model.SerializeToString())
    return path


def test_references_are_followed_and_name_prefixes_are_not(tmp_path):
    def create_constant(location):
        return helper.make_node(
            "Constant", [], ["c"], value=create_external_tensor(tmp_path, location)
        )

    branch = helper.make_graph(
        [], "branch", [], [], [create_external_tensor(tmp_path, "sub/branch")]
    )
    sparse = helper.make_sparse_tensor(
        create_external_tensor(tmp_path, "sparse"), onnx.numpy_helper.from_array(np.arange(4)), [9]
    )
    nodes = [
        create_constant("attribute"),
        helper.make_node("If", ["c"], [], then_branch=branch),
        helper.make_node("Constant", [], ["s"], sparse_value=sparse),
    ]
    function = helper.make_function("own", "f", [], ["c"], [create_constant("function")], [])
    weights = [create_external_tensor(tmp_path, name) for name in ("weights.bin", "./weights.bin")]
    path = save_model(tmp_path / "model.onnx", nodes, weights, functions=[function])
    for name in ("model_final.ckpt", "model.onnx.data", "model.bin"):
        (tmp_path / name).touch()
    expected = ["model.onnx", "attribute", "function", "sparse", "sub/branch", "weights.bin"]
    assert with_companions(path) == [tmp_path / name for name in expected]
    assert with_companions(save_model(path, [])) == [path]


def test_a_location_outside_the_directory_and_a_corrupt_model_add_no_files(tmp_path):
    (directory := tmp_path / "model").mkdir()
    weights = [create_external_tensor(directory, name) for name in ("../a", str(tmp_path / "b"))]
    path = save_model(directory / "model.onnx", [], weights)
    assert with_companions(path) == [path]
    path.write_text("not a model")
    assert with_companions(path) == [path]


def test_openvino_has_only_its_bin(tmp_path):
    for name in ("model.xml", "model.bin", "model.int8.xml", "model.int8.bin", "model.ckpt"):
        (tmp_path / name).touch()
    for stem in ("model", "model.int8"):
        expected = [tmp_path / f"{stem}.xml", tmp_path / f"{stem}.bin"]
        assert with_companions(expected[0]) == expected


def test_inspect_counts_and_checks_the_data_files(tmp_path):
    path = save_model(tmp_path / "model.onnx", [], [create_external_tensor(tmp_path, "sub/w")])
    describe = Runnable(path=path).format.module("describe").describe
    assert describe(path).size_bytes == path.stat().st_size + 16
    (tmp_path / "sub/w").write_bytes(b"short")
    with pytest.raises(truecast.UsageError, match="is cut short"):
        describe(path)


def test_onnx_runtime_loads_from_a_directory_whose_name_is_not_utf8(tmp_path):
    (directory := tmp_path / "caf\udce9").mkdir()
    path = save_model(directory / "model.onnx", [], [create_external_tensor(directory, "w")])
    exec(Runnable(path=path).snippet([]), namespace := {})
    for outputs in (Runnable(path=path).open()([]), namespace["outputs"]):
        np.testing.assert_array_equal(outputs, [np.ones(4)])


def test_a_cluster_task_brings_the_referenced_files(monkeypatch, tmp_path):
    """No cluster is started: Ray's object store is replaced by the objects themselves."""
    from truecast.workers import cluster, tasks, transfer

    for name in ("put", "get"):
        monkeypatch.setattr(transfer.ray, name, lambda content: content)
    (root := tmp_path / "données caf\udce9").mkdir()
    path = save_model(root / "model.onnx", [], [create_external_tensor(root, "sub/weights.bin")])
    (root / "model_final.ckpt").touch()
    task = tasks.Run(
        file=Runnable(path=path), inputs=[save_arrays(root / "x", [])], folder=root / "y"
    )
    node = SimpleNamespace(_root=root, _sender=transfer.Sender())
    text, parcels = cluster.Node.packed(node, task)
    assert set(parcels) == {"model.onnx", "sub/weights.bin", "x.npz"}
    shutil.rmtree(root)
    reply, outputs = cluster._perform_once(text, parcels)
    assert reply == {"result": [None]} and list(outputs) == ["0.npz"]
