"""A build key covers what the user's code reads, even under computed names."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import truecast
from truecast.recipes.dependencies import extend_key, is_key_current, record_dependencies
from truecast.settings import SourceSettings
from truecast.sources import load_source

MODEL = """
import importlib, os, pathlib, numpy, safetensors.torch, torch
class Net(torch.nn.Module):
    def forward(self, x):
        index = 1
        return x * {expression} if x.shape[0] > 4 else x
"""


def write_inputs(gain, monkeypatch):
    Path("tables").mkdir(exist_ok=True)
    Path("tables/gain1.py").write_text(f"GAIN = {gain}")
    Path("tables/1.txt").write_text(str(gain))
    Path(f"tables/{gain}.flag").touch()
    safetensors.torch.save_file({"gain": torch.tensor(gain)}, "tables/1.safetensors")
    monkeypatch.setenv("GAIN_1", str(gain))


@pytest.mark.parametrize(
    "expression",
    [
        "importlib.import_module(f'tables.gain{index}').GAIN",
        "int(open(f'tables/{index}.txt').read())",
        "float(numpy.loadtxt(dtype=float, fname=f'tables/{index}.txt'))",
        "safetensors.torch.load_file(f'tables/{index}.safetensors')['gain']",
        "pathlib.Path('tables', f'{index + 2}.flag').exists()",
        "len(os.listdir('tables'))",
        "int(os.environ[f'GAIN_{index}'])",
        "int(os.getenv(f'GAIN_{index}'))",
    ],
)
def test_a_key_is_current_until_a_dependency_changes(cli, monkeypatch, expression):
    Path("net.py").write_text(MODEL.format(expression=expression))
    write_inputs(2, monkeypatch)
    with record_dependencies() as dependencies:
        load_source("net.py:Net", SourceSettings()).model(torch.ones(5))
    stored_key = extend_key("key", dependencies, Path("bundle"))
    Path("unrelated.txt").touch()
    monkeypatch.setenv("UNRELATED", "1")
    assert is_key_current(stored_key, "key", Path("bundle"))
    assert not is_key_current(stored_key, "other key", Path("bundle"))
    write_inputs(3, monkeypatch)
    assert not is_key_current(stored_key, "key", Path("bundle"))


@pytest.mark.parametrize("stored_key", [None, "key", "key 1", "key [[1], [], []]"])
def test_a_key_without_dependencies_is_not_current(stored_key):
    assert not is_key_current(stored_key, "key", Path("bundle"))


def test_build_follows_an_edit_in_a_branch_that_the_example_skips(cli, monkeypatch):
    expression = "importlib.import_module(f'tables.gain{index}').GAIN"
    Path("net.py").write_text(MODEL.format(expression=expression))
    Path("recipe.yaml").write_text("source: net.py:Net\ninputs: x:batch=1..8,4\nout: bundle")
    for gain, status in [(2, "built"), (2, "unchanged"), (3, "built")]:
        write_inputs(gain, monkeypatch)
        assert truecast.build("recipe.yaml").jobs[0].status == status
        assert truecast.load("bundle")(torch.ones(6, 4))[0, 0] == gain
