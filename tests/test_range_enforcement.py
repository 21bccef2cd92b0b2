"""Outside its range a file raises in the stock runtime; inside, its outputs are unchanged."""

import shlex
from contextlib import closing

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import openvino
import pytest
import torch
from networks import Function
from support import stock_runner

import truecast
from truecast.capture.probing import Probe
from truecast.checks.store import save_arrays
from truecast.errors import CheckError
from truecast.search.candidates import Workshop
from truecast.search.range_enforcement import enforce_ranges
from truecast.spec import Axis, InputSpec
from truecast.targets import TARGETS, Recipe
from truecast.targets.runnable import FORMATS
from truecast.targets.tensorrt.rules import violations

LENGTH = Axis(name="length", low=4, high=16, multiple=2)
INPUTS = tuple(InputSpec(name=n, dtype="float32", shape=(Axis(name="batch"), LENGTH)) for n in "xm")
SIGNATURE = "(float[batch, length] x, float[batch, length] m)"
PRODUCT = "(float[batch, length] y, float[batch, length] z) { y = Mul(x, m) z = Neg(m) }"
GRAPHS = {
    "product": PRODUCT,
    "unread_first_input": "(float[batch, length] y) { y = Neg(m) }",
    "shape_of_first_input": "(float[batch, length] y) { s = Shape(x) y = Expand(m, s) }",
    "reshape_first": """(float[n] y) {
        s = Constant<value_ints = [-1]>() y = Reshape(x, s) }""",
    "unsqueeze_first": """(float[batch, length, 1] y) {
        a = Constant<value_ints = [2]>() u = Unsqueeze(x, a) y = Neg(u) }""",
    "identity": "(float[batch, length] y) { y = Identity(x) }",
    "branch": """(float[batch, length] y) {
        s = ReduceSum<keepdims = 0>(m) c = Cast<to = 9>(s)
        y = If(c) <then_branch = a () => (float[batch, length] p) { p = Neg(x) },
                   else_branch = b () => (float[batch, length] q) { q = Abs(x) }> }""",
    "constant": "(float[1] y) { y = Constant<value_floats = [2.0]>() }",
    "scaled": "(float[batch, length] y) { c = Constant<value_float = 2.0>() y = Mul(x, c) }",
    "only_shapes": "(int64[2] y) { y = Shape(x) }",
    "scalar_from_shapes": "(int64 y) { y = Size(x) }",
}


def parse_graph(body, opset=18):
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(f"{header} graph {SIGNATURE} => {body}")


def write_file(stem, body, target):
    onnx.save(parse_graph(body), source := stem.with_suffix(".onnx"))
    if target == "onnx":
        return source
    TARGETS[target].build(source, path := stem.with_suffix(".xml"), Recipe(precision="fp32"))
    source.unlink()
    return path


def create_inputs(batch, length, mask_shape=None):
    rng = np.random.default_rng(0)
    shapes = (batch, length), mask_shape or (batch, length)
    return [rng.random(shape, np.float32) for shape in shapes]


def open_file(path):
    """Return a function that fetches only the last output, from one session or request."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        names = [session.get_outputs()[-1].name]
        return lambda inputs: session.run(names, dict(zip("xm", inputs, strict=True)))[0]
    model = openvino.Core().compile_model(path, "CPU", TARGETS["openvino"].options)
    assert [port.any_name for port in model.inputs] == ["x", "m"]
    assert "y" in model.output(0).names
    return lambda inputs: model(inputs).to_tuple()[-1]


def assert_is_guarded(run, run_original):
    for sizes in ((1, 4), (3, 16)):
        np.testing.assert_array_equal(*(f(create_inputs(*sizes)) for f in (run, run_original)))
    valid_inputs = create_inputs(2, 8)
    run(valid_inputs)
    for invalid_inputs, message in (
        *((create_inputs(3, n), r"expected length=4\.\.16|4\.\.16\]|4 - 16") for n in (0, 2, 18)),
        (create_inputs(3, 5), r"expected length=4\.\.16 in multiples of 2"),
        (create_inputs(2, 8, mask_shape=(1, 8)), r"expected batch=1\.\. and one size in all"),
    ):
        for _ in range(2):  # a runtime may cache the shapes that it has rejected
            with pytest.raises(Exception, match=message):
                run(invalid_inputs)
        np.testing.assert_array_equal(run(valid_inputs), run_original(valid_inputs))


def add_guard(target, original, method="checks", **options):
    recipe = Recipe(precision="fp32", inputs=INPUTS, range_guard=method, **options)
    TARGETS[target].build(original, guarded := original.with_stem("guarded"), recipe)
    if guarded.suffix == ".onnx":
        onnx.checker.check_model(guarded, full_check=True)
    return guarded


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize(
    ("target", "method"), [("onnx", "checks"), ("openvino", "bounds"), ("openvino", "checks")]
)
def test_guard_survives_optimization(tmp_path, name, target, method):
    original = write_file(tmp_path / "model", GRAPHS[name], target)
    assert_is_guarded(open_file(add_guard(target, original, method)), open_file(original))


@pytest.mark.parametrize("opset", [13, 28])
def test_guard_is_valid_in_the_lowest_and_highest_opset(tmp_path, opset):
    onnx.save(parse_graph(PRODUCT, opset), original := tmp_path / "model.onnx")
    assert_is_guarded(open_file(add_guard("onnx", original)), open_file(original))


def test_guard_has_only_operators_that_tensorrt_parses(tmp_path):
    guarded = add_guard("tensorrt", write_file(tmp_path / "model", PRODUCT, "onnx"))
    assert not list(violations(ir.load(guarded), has_plugins=False))


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_guard_raises_before_the_model_does(tmp_path, target):
    body = "(float[n, 2] y) { s = Constant<value_ints = [-1, 2]>() r = Reshape(x, s) y = Neg(r) }"
    guarded = add_guard(target, write_file(tmp_path / "model", body, target))
    with pytest.raises(Exception, match="expected length"):
        open_file(guarded)(create_inputs(1, 5))


def test_openvino_file_for_a_device_has_only_bounds(tmp_path):
    original = write_file(tmp_path / "model", PRODUCT, "openvino")
    model = openvino.Core().read_model(add_guard("openvino", original, "bounds", device="gpu"))
    assert str(model.input(0).partial_shape) == "[1..,4..16]"
    assert len(model.get_ops()) == len(openvino.Core().read_model(original).get_ops())


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with closing(Workshop(tmp_path_factory.mktemp("pool"), 1, lambda message: None)) as pool:
        yield pool


def create_candidate(pool, body, target="onnx"):
    candidate = pool.entry(TARGETS[target], "fp32")
    write_file(candidate.folder / "model", body, target)
    return candidate


def create_probes(pool, *lengths):
    directory = pool.new_folder()
    files = [save_arrays(directory / str(n), create_inputs(2, n)) for n in lengths]
    return [
        Probe({"batch": 2, "length": length}, "typical", file, file, [], 0)
        for length, file in zip(lengths, files, strict=True)
    ]


def test_file_without_constraints_is_untouched(pool):
    candidate = create_candidate(pool, PRODUCT)
    content = candidate.path.read_bytes()
    inputs = [InputSpec(name=n, dtype="float32", shape=(Axis(name=n), 8)) for n in "xm"]
    enforce_ranges(pool, candidate, inputs, [])
    assert candidate.path.read_bytes() == content


def test_external_data_is_not_rewritten(pool):
    candidate = pool.entry(TARGETS["onnx"], "fp32")
    model = parse_graph("(float[batch, length] y) { s = ReduceSum<keepdims = 0>(w) y = Mul(x, s) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(4096, np.float32), "w"))
    onnx.save(model, candidate.path, save_as_external_data=True, location="model.onnx.data")
    modified_ns = (data := candidate.folder / "model.onnx.data").stat().st_mtime_ns
    enforce_ranges(pool, candidate, INPUTS, create_probes(pool, 3, 8, 40))
    assert candidate.files == [candidate.path, data] and data.stat().st_mtime_ns == modified_ns
    assert candidate.path.stat().st_size < data.stat().st_size
    assert_is_guarded(open_file(candidate.path), lambda inputs: 4096 * inputs[0])


def test_guard_needs_no_probe_in_range(pool):
    candidate = create_candidate(pool, GRAPHS["unread_first_input"], "openvino")
    enforce_ranges(pool, candidate, INPUTS, create_probes(pool, 3, 40))
    assert [file.name for file in candidate.files] == ["model.bin", "model.xml"]
    assert_is_guarded(open_file(candidate.path), lambda inputs: -inputs[1])


def test_changed_outputs_are_an_error(pool):
    body = "(float[batch, length] y) { y = RandomUniformLike(x) }"
    candidate = create_candidate(pool, body)
    content = candidate.path.read_bytes()
    with pytest.raises(CheckError, match=r"cannot be restricted to .*length=4.*output 0 changes"):
        enforce_ranges(pool, candidate, INPUTS, create_probes(pool, 8))
    assert candidate.path.read_bytes() == content


def test_trtexec_profile_follows_the_narrowed_range():
    command = "trtexec --onnx='a b.onnx' --minShapes=x:1x1,m:1x1 --optShapes=x:2x64,m:2x64"
    details = {"trtexec": f"{command} --maxShapes=x:8x512,m:8x512"}
    assert shlex.split(TARGETS["tensorrt"].narrow_details(details, INPUTS)["trtexec"]) == [
        *("trtexec", "--onnx=a b.onnx", "--minShapes=x:1x4,m:1x4"),
        *("--optShapes=x:2x16,m:2x16", "--maxShapes=x:8x16,m:8x16"),
    ]


def test_exported_files_raise_where_the_trace_dropped_a_branch(tmp_path):
    model = Function(lambda m, x: x * 2 if x.shape[1] <= 64 else x * 3)
    settings = {"dynamic": {"x": {1: ("length", 1, 32)}}, "target": "onnx,openvino"}
    bundle = truecast.export(model, torch.rand(1, 8), out=tmp_path, **settings)
    for artifact in bundle.manifest.artifacts:
        run = stock_runner(bundle, artifact.id)
        np.testing.assert_array_equal(run(torch.ones(1, 32))[0], np.full((1, 32), 2))
        with pytest.raises(Exception, match=r"expected length=1\.\.32|1\.\.32\]|1 - 32"):
            run(torch.ones(1, 100))


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_standalone_file_states_its_ranges(tmp_path, target):
    guarded = add_guard(target, write_file(tmp_path / "model", PRODUCT, target))
    assert FORMATS[guarded.suffix].module("describe").describe(guarded).inputs == list(INPUTS)
