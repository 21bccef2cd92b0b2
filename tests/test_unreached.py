"""A side of a condition that no probe takes is checked all the same, or the file is refused."""

import onnx_ir as ir
import pytest
import torch
from patterns import Host
from support import assert_gives_answers

import truecast
from truecast.search import bench, proof

KEY = 123.5
FREE = {"x": {0: "batch"}}
EXAMPLE = (torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0)),)


def with_key(*positions):
    x = torch.randn(2, 3, 8)
    x[0, 0, list(positions)] = KEY
    return (x,)


def on_a_tensor(self, x):
    if x[0, 0, 0] == KEY:
        return x.sin()
    return x * 2


def on_a_number(self, x):
    if not self.training and x[0, 0, 0].item() == KEY:
        x = x.sin()
    return x * 2


def through_bool(self, x):
    is_marked = bool(x[0, 0, 0] == KEY)
    return x.sin() if is_marked else x * 2


def one_inside_another(self, x):
    if x[0, 0, 0] == KEY:
        if x[0, 0, 1].item() == KEY:
            return x.sin()
        return x + 1
    return x * 2


def in_a_loop(self, x):
    rows = []
    for row in x:
        if row[0, 0] == KEY:
            row = row.sin()
        rows.append(row * 2)
    return torch.stack(rows)


def one_of_many(self, x):
    for _ in range(5):
        if x[0, 0, 0] == KEY:
            x = x.sin()
        x = x.flip(1)
    return x * 2


def at_a_vast_size(self, x):
    return x.sin() if x.shape[0] > 3_000_000 else x * 2


def as_cosine(model):
    for node in model.graph.all_nodes():
        if node.op_type == "Sin":
            node.op_type = "Cos"


def export(forward, folder, **settings):
    return truecast.export(Host(forward).eval(), EXAMPLE, out=folder, dynamic=FREE, **settings)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr("truecast.memory.available", lambda: 2 * 10**9)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize(
    "forward",
    [
        on_a_tensor,
        on_a_number,
        through_bool,
        one_inside_another,
        in_a_loop,
        one_of_many,
        at_a_vast_size,
    ],
)
def test_a_side_is_checked_with_its_condition_negated(forward, tmp_path, monkeypatch):
    bundle = export(forward, tmp_path / "right")
    assert bundle.manifest.artifact().status == "verified"
    assert "checked with the condition negated" in bundle.manifest.notes[0]
    assert_gives_answers(bundle, Host(forward).eval(), [EXAMPLE, with_key(0), with_key(0, 1)])

    save = proof.save
    monkeypatch.setattr(proof, "save", lambda model, path: (as_cosine(model), save(model, path)))
    with pytest.raises(truecast.CheckError, match="negated, the file is not the model"):
        export(forward, tmp_path / "wrong")
    assert not (tmp_path / "wrong").exists()


def test_another_runtime_takes_that_side_too(tmp_path, monkeypatch):
    bundle = export(on_a_tensor, tmp_path / "right", target="openvino")
    assert_gives_answers(bundle, Host(on_a_tensor), [EXAMPLE, with_key(0)])
    build = bench.Bench._build_from

    def build_wrongly(self, draft, entry, source):
        as_cosine(model := ir.load(source))
        ir.save(model, tmp_path / "damaged.onnx")
        build(self, draft, entry, tmp_path / "damaged.onnx")

    monkeypatch.setattr(bench.Bench, "_build_from", build_wrongly)
    with pytest.raises(truecast.CheckError, match=r"openvino-fp32 is rejected: with .* negated"):
        export(on_a_tensor, tmp_path / "wrong", target="openvino")


def test_a_search_checks_its_rewritten_files_there(tmp_path):
    model = Host(one_of_many).eval()
    bundle = truecast.optimize(model, EXAMPLE, out=tmp_path, dynamic=FREE)
    assert all(each.passed for each in bundle.manifest.rejected)
    for artifact in bundle.manifest.artifacts:
        assert_gives_answers(bundle, model, [EXAMPLE, with_key(0)], artifact.id)


def test_a_side_that_cannot_be_taken_leaves_the_file_unverified(tmp_path):
    def forward(self, x):
        while x[0, 0, 0] == KEY:  # negated, it never ends
            x = x.sin()
        return x * 2

    with pytest.raises(truecast.CheckError, match=r"test_unreached\.py:.*pass an example that"):
        export(forward, tmp_path / "refused")
    manifest = export(forward, tmp_path / "allowed", allow_unverified=True).manifest
    assert manifest.artifact().status == "unverified" and "unchecked" in manifest.notes[0]


def test_conditions_that_the_probes_turn_need_no_more(tmp_path):
    lines = "".join(f"        x = x + {number}\n" for number in range(80))  # a long jump
    source = tmp_path / "far.py"
    source.write_text(
        "def forward(self, x):\n"
        f"    if not self.training and x.max().item() > 2e4:\n{lines}"
        "    is_low = bool(x.min() < -2e4)\n"
        "    return -x if is_low else x\n"
    )
    exec(compile(source.read_text(), source, "exec"), space := {})
    assert not export(space["forward"], tmp_path / "out").manifest.notes


@pytest.mark.filterwarnings("ignore")
def test_a_file_from_elsewhere_may_lack_that_side(tmp_path):
    model, file = Host(on_a_tensor).eval(), tmp_path / "traced.onnx"
    torch.onnx.export(model, EXAMPLE, file, dynamo=False, input_names=["x"])
    (verdict,) = truecast.verify(file, model).files
    assert verdict.status == "unverified" and "no probe takes one side" in verdict.reason


def test_an_excused_miss_does_not_count_as_taking_a_side(tmp_path, monkeypatch):
    """A nudge takes this example to the other side, which excuses any answer to it."""
    save = proof.save
    monkeypatch.setattr(proof, "save", lambda model, path: (as_cosine(model), save(model, path)))
    with pytest.raises(truecast.CheckError, match="negated, the file is not the model"):
        truecast.export(Host(on_a_tensor).eval(), with_key(0), out=tmp_path, dynamic=FREE)
