"""`build`: jobs, failures, and what is and is not redone."""

import json
import os
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_gives_answers

import truecast
from truecast.data.documents import read_document
from truecast.recipes import fingerprint
from truecast.recipes.model import json_schema
from truecast.recipes.reading import read_recipe
from truecast.search import producing

ROOT = Path(__file__).parents[1]
CODE = """
import os, pathlib, safetensors.torch, torch
import helper
LIMIT = float(os.environ.get("LIMIT", 90))
class Net(torch.nn.Linear):
    def __init__(self, width=3):
        super().__init__(4, width)
    def forward(self, x):
        return super().forward(x) if x.sum() < LIMIT else helper.rare(super().forward(x))
def trained():
    model = Net()
    safetensors.torch.load_model(model, pathlib.Path(__file__).with_name("own.safetensors"))
    return model
"""
HELPER = """
import os, pathlib
def rare(y):
    gain = pathlib.Path(__file__).with_name("gain.txt").read_text()
    return y * 2 * float(gain) + float(os.environ.get("SHIFT", 0))
"""
RECIPE = """
Source: net.py:Net
input: x:batch=1..4,4
out: made
jobs:
  a: {checkpoint: a.pt, file-name: first.onnx}
  gone: {checkpoint: gone.pt}
  misfit: {checkpoint: a.pt, args: {width: 5}}
  b: {checkpoint: b.pt, bench: {iterations: 3}}
"""


@pytest.fixture
def team(cli):
    folder = Path("my team").absolute()
    folder.mkdir()
    (folder / "net.py").write_text(CODE)
    (folder / "helper.py").write_text(HELPER)
    (folder / "gain.txt").write_text("1.5")
    (folder / "recipe.yaml").write_text(RECIPE)
    for name in "ab":
        torch.save(torch.nn.Linear(4, 3).state_dict(), folder / f"{name}.pt")
    return folder


def statuses(result):
    return {job["name"]: job["status"] for job in json.loads(result.stdout)["jobs"]}


@pytest.mark.long
def test_failures_do_not_stop_the_rest_and_a_second_run_resumes(cli, team):
    assert statuses(cli("build 'my team/recipe.yaml' --only a --json")) == {"a": "built"}
    result = cli("build 'my team/recipe.yaml' --json")
    assert statuses(result) == {
        "a": "unchanged",
        "gone": "failed",
        "misfit": "failed",
        "b": "built",
    }
    assert result.exit_code == 2 and "gone.pt not found" in result.stderr.splitlines()[1]
    for name in "ab":
        model = torch.nn.Linear(4, 3)
        model.load_state_dict(torch.load(team / f"{name}.pt"))
        assert_gives_answers(team / "made" / name, model, [(torch.rand(3, 4),)])
    assert (team / "made/a/first.onnx").is_file()
    assert (
        json.loads((team / "made/b/results.json").read_text())["bench"]["files"][1]["iterations"]
        == 3
    )
    result = cli("build 'my team/recipe.yaml' --only b")
    assert result.exit_code == 0 and "unchanged" in result.stdout and "p95" in result.stdout
    assert statuses(
        cli("build 'my team/recipe.yaml' --only b --with bench.iterations=4 --json")
    ) == {"b": "built"}
    (team / "made/a/first.onnx").write_bytes(b"changed")
    assert statuses(cli("build 'my team/recipe.yaml' --only a --json")) == {"a": "built"}


def test_the_key_moves_with_all_that_matters_and_nothing_else(team, monkeypatch):
    keys = []
    monkeypatch.setattr(producing, "produce", lambda *arguments: keys.append(arguments[-1]))
    recipe = team / "own.yaml"
    recipe.write_text("{source: 'net.py:trained', inputs: 'x:1x4', data: rows.npy}")

    def save_weights():
        safetensors.torch.save_model(torch.nn.Linear(4, 3), team / "own.safetensors")

    def change_in_place(name, old, new):
        stat = (team / name).stat()
        (team / name).write_bytes((team / name).read_bytes().replace(old, new))
        os.utime(team / name, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def is_new(**overrides):
        assert truecast.build(recipe, overrides=overrides).passed
        return keys[-1] not in keys[:-1]

    save_weights()
    np.save(team / "rows.npy", np.zeros((2, 4)))
    assert is_new() and not is_new()
    (team / "rows.npy").touch()
    assert not is_new(out="elsewhere")
    for change in (
        save_weights,
        lambda: change_in_place("helper.py", b"* 2", b"* 3"),
        lambda: change_in_place("rows.npy", bytes(64), bytes(63) + b"\1"),
        lambda: monkeypatch.setenv("LIMIT", "80"),
        lambda: monkeypatch.setenv("SHIFT", "1"),
        lambda: change_in_place("gain.txt", b"1.5", b"2.5"),
        lambda: monkeypatch.setattr(fingerprint, "_machine", lambda: "another CPU"),
    ):
        change()
        assert is_new() and not is_new()
    assert is_new(opset=17) and is_new(threads=2)


def test_a_bundle_holds_the_recipe_that_repeats_it_byte_for_byte(cli, team):
    line = "export 'my team/net.py:Net' -c 'my team/a.pt' --input x:batch=1..4,4 --opset 17 -o a/b"
    assert cli(line).exit_code == 0
    before = Path("a/b/model.onnx").read_bytes()
    stored = json.loads(Path("a/b/recipe.json").read_text())
    assert (stored["checkpoint"], stored["out"]) == ("../../my team/a.pt", ".")
    jsonschema.validate(stored, json_schema())
    Path("a/b/model.onnx").unlink()
    assert cli("build a/b/recipe.json").exit_code == 0
    assert Path("a/b/model.onnx").read_bytes() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source: a:b\nprecison: int8", "no setting 'precison'; the nearest is 'precision'"),
        (
            "source: a:b\njobs: {x: {bench: {iteration: 3}}}",
            "in the job x, .* nearest is 'iterations'",
        ),
        ("source: a:b\nopset: high", "opset .*integer"),
        ("source: a:b\nsource: c:d", "duplicate key"),
        ("source: a:b\ninput: x:1\ninputs: x:2", "given twice"),
        ("source: a:b\njobs: {../up: {}}", "its name is a folder's"),
        ("source: a:b\njobs: {a: {out: o}, b: {out: o/b}}", "one output folder"),
        ("source: a:b\ntime_budget: 5", "command: optimize"),
        ("source: !!python/object/apply:os.getcwd []", "cannot be parsed"),
        ("opset: 17", "names no source"),
        ("- source", "must be a mapping"),
        (
            "a: &a [1,1,1,1,1,1,1,1,1]\n"
            + "".join(
                f"{b}: &{b} [{f'*{a},' * 9}]\n"
                for a, b in zip("abcdefghi", "bcdefghij", strict=True)
            ),
            "expands to over",
        ),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(truecast.UsageError, match=message):
        truecast.build(tmp_path / "r.yaml")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 30) | st.sampled_from(["", "a:b", "x:1x3", "onnx"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "out", "inputs", "a"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(sorted(json_schema()["properties"])), VALUES, max_size=3))
def test_any_recipe_is_read_or_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps({"source": "net.py:Net"} | content))
    try:
        jobs = read_recipe(path)
    except truecast.UsageError as error:
        assert str(error).startswith(str(path))
    else:
        assert jobs and all(job.out.is_absolute() for job in jobs.values())


def test_the_published_schema_is_current_and_takes_the_examples():
    published = json.loads((ROOT / "docs" / "recipe.schema.json").read_text())
    assert published == json_schema(), "run: uv run python -m truecast.recipes.model"
    for path in ROOT.glob("examples/*/recipe.yaml"):
        jsonschema.validate(read_document(path), published)
        assert len(path.read_text().splitlines()) < 30
