import shlex
import sys

import pytest
import torch
from typer.testing import CliRunner

from truecast.cli import app  # importing truecast turns telemetry off before any runtime loads


@pytest.fixture(autouse=True)
def _seeded_and_on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tests run two at a time


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in a fresh folder, and forgets the modules that it imports from there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda line: CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__spec__") if module else ""):
            del sys.modules[name]
