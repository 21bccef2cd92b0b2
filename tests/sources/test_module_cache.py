"""A named source is the code on disk, whatever the process imported before."""

import importlib
import os
import py_compile
import sys
from pathlib import Path

import pytest
import torch

from truecast.errors import UsageError
from truecast.settings import EvalSettings, SourceSettings
from truecast.sources import load_source
from truecast.sources.importing import import_name
from truecast.sources.module_cache import restore_caller_modules

pytestmark = pytest.mark.usefixtures("cli")

MODEL = """
import importlib, importlib.util, pathlib, torch
{header}
class Net(torch.nn.Module):
    def forward(self, x):
        {body}
        return x * GAIN
"""
LOAD_BY_PATH = """
path = pathlib.Path(__file__).with_name("gains.py")
spec = importlib.util.spec_from_file_location("by_path", path)
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
GAIN = module.GAIN
"""


def write_file(name, text):
    """Keep the modification time, as an edit within one second does for a `.pyc`."""
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (1e9, 1e9))


def write_model(name, header="", body="pass"):
    write_file(name, MODEL.format(header=header, body=body))


def compute_gain(source, **settings):
    return load_source(source, SourceSettings(**settings)).model(torch.ones(1)).item()


@pytest.mark.parametrize("dont_write_bytecode", [False, True])
@pytest.mark.parametrize("source", ["project/net.py:Net", "net:Net"])
@pytest.mark.parametrize(
    ("header", "body", "file_name"),
    [
        ("from gains import GAIN", "pass", "gains.py"),
        ("from relay import GAIN", "pass", "gains.py"),
        ("", "from blocks.gains import GAIN", "blocks/gains.py"),
        ("", "GAIN = importlib.import_module('ga' + 'ins').GAIN", "gains.py"),
        ("", "from json.gains import GAIN", "json/gains.py"),
        ("from json import gains", "GAIN = gains.GAIN", "json/gains.py"),
        (LOAD_BY_PATH, "pass", "gains.py"),
    ],
    ids=["direct", "transitive", "lazy_namespace", "computed", "shadowed", "attribute", "by_path"],
)
def test_an_edited_module_is_reloaded(
    monkeypatch, dont_write_bytecode, source, header, body, file_name
):
    monkeypatch.setattr(sys, "dont_write_bytecode", dont_write_bytecode)
    write_model("project/net.py", header, body)
    write_file("project/relay.py", "from gains import GAIN")
    for gain in (2, 3):
        write_file(f"project/{file_name}", f"GAIN = {gain}")
        assert compute_gain(source, root="project") == gain
        py_compile.compile(f"project/{file_name}")


def test_an_unchanged_module_is_executed_once():
    write_model("net.py", "from gains import GAIN")
    write_file("metric.py", "import gains\ndef score(output): return 0")
    write_file("gains.py", "GAIN = 2\nwith open('runs', 'a') as file: file.write('x')")
    settings = EvalSettings(metric="metric.py:score")
    import_name(settings.metric, settings)
    load_source("net.py:Net", settings)
    assert compute_gain("net.py:Net") == 2
    assert Path("runs").read_text() == "x"


def test_a_module_is_reloaded_when_a_file_that_it_names_changes():
    write_model("net.py", "from gains import GAIN")
    write_file("gains.py", "import pathlib\nGAIN = int(pathlib.Path('gain.txt').read_text())")
    for gain in (2, 30):
        write_file("gain.txt", str(gain))
        assert compute_gain("net.py:Net") == gain


@pytest.mark.parametrize("first_is_regular", [False, True])
def test_two_projects_do_not_share_modules(first_is_regular):
    for gain in (2, 3):
        write_model(f"p{gain}/net.py", body="from blocks.gains import GAIN")
        write_file(f"p{gain}/blocks/gains.py", f"GAIN = {gain}")
    if first_is_regular:
        write_file("p2/blocks/__init__.py", "")
    assert [compute_gain(f"p{gain}/net.py:Net") for gain in (2, 3, 2)] == [2, 3, 2]
    write_model("p4/net.py", "from blocks.gains import GAIN")
    with pytest.raises(UsageError, match="No module named 'blocks'"):
        compute_gain("p4/net.py:Net")


@pytest.mark.parametrize("has_load_record", [False, True])
def test_the_callers_modules_are_bypassed_and_then_restored(monkeypatch, has_load_record):
    write_model("net.py", "from gains import GAIN")
    write_file("gains.py", "GAIN = 2")
    monkeypatch.syspath_prepend(Path.cwd())
    net, gains = map(importlib.import_module, ("net", "gains"))
    if not has_load_record:
        for module in (net, gains):
            vars(module.__loader__).pop("_load_record", None)
    write_file("gains.py", "GAIN = 3")
    for source in ("net:Net", "net.py:Net"):
        with restore_caller_modules():
            assert compute_gain(source) == 3
        assert (sys.modules["net"], sys.modules["gains"]) == (net, gains)
        assert net.Net()(1) == 2


def test_a_wrapper_shares_the_models_module_and_is_reloaded():
    for gain in (2, 3):
        wrapper = f"def wrap(model, x): return model(x) * isinstance(model, Net) * {gain}"
        write_model("net.py", f"GAIN = 1\n{wrapper}")
        assert compute_gain("net.py:Net", wrap="net.py:wrap") == gain


def test_a_wrapper_and_a_model_each_import_their_own_namesake():
    write_model("a/net.py", body="from gains import GAIN")
    write_file("a/gains.py", "GAIN = 2")
    write_file("b/wrapper.py", "import gains\ndef wrap(model, x): return model(x) + gains.GAIN")
    for gain in (10, 20):
        write_file("b/gains.py", f"GAIN = {gain}")
        assert compute_gain("a/net.py:Net", wrap="b/wrapper.py:wrap") == 2 + gain


def test_a_metrics_helper_is_reloaded():
    write_file("metrics/score.py", "def score():\n    from gains import GAIN\n    return GAIN")
    settings = EvalSettings(metric="metrics/score.py:score")
    for gain in (2, 3):
        write_file("metrics/gains.py", f"GAIN = {gain}")
        assert import_name(settings.metric, settings)() == gain


def test_overrides_and_stubs_do_not_outlast_their_run():
    header = "try:\n    import absent_kernels\n    GAIN = 5\nexcept ImportError:\n    GAIN = 2"
    write_model("net.py", header)
    assert compute_gain("net:Net", stub_module="absent_kernels") == 5
    assert compute_gain("net:Net") == 2
    write_file("instance.py", "import torch\nnet = torch.nn.Threshold(9, 4)")
    assert compute_gain("instance:net", set={"value": 7}) == 7
    assert compute_gain("instance:net") == 4


def test_repeated_roots_are_searched_in_order(cli):
    write_model("a/net.py", "from gains import GAIN\nimport only_in_b")
    write_file("a/gains.py", "GAIN = 2")
    write_file("b/gains.py", "GAIN = 3")
    write_file("b/only_in_b.py", "")
    assert compute_gain("net:Net", root=["a", "b"]) == 2
    assert compute_gain("net.py:Net", root=["b", "a"]) == 3
    assert "an example input is needed" in cli("export net:Net --root a --root b").stderr


RUN_ONCE = "import pathlib\npathlib.Path(__file__ + '.lock').touch(exist_ok=False)\n"
INSTANCE = "import torch\nnet = torch.nn.Threshold(9, {gain})"


@pytest.mark.parametrize("directory", ["a", "a/package"])
def test_unchanged_helpers_are_executed_once(directory):
    header = "import ops\n"
    if directory == "a/package":
        header = "import package.ops\npackage.ops\n"
        write_file("a/package/__init__.py", "from .net import *")
    write_file(f"{directory}/ops.py", RUN_ONCE)
    write_file("b/ops.py", RUN_ONCE)
    write_model("b/net.py", "import ops\nGAIN = 9")
    source = f"{directory}/net.py"
    for gain in (2, 3):
        write_model(source, f"{header}GAIN = {gain}\n{INSTANCE.format(gain=gain)}")
        assert compute_gain(f"{source}:Net") == gain
        assert compute_gain(f"{source}:Net", set={"training": False}) == gain
        assert compute_gain(f"{source}:Net", stub_module="absent_kernels") == gain
        assert compute_gain(f"{source}:net", set={"value": 7}) == 7
        assert compute_gain(f"{source}:net") == gain
        assert compute_gain("b/net.py:Net") == 9
        write_file(source, "syntax error")
        with pytest.raises(UsageError, match="SyntaxError"):
            compute_gain(f"{source}:Net")


def test_a_registry_is_reloaded_with_an_edited_module_that_filled_it():
    write_file("registry.py", "GAINS = {}\ndef register(key, gain): GAINS.setdefault(key, gain)")
    write_file("ops.py", RUN_ONCE)
    write_model("net.py", "import ops, layers, registry\nGAIN = registry.GAINS['a']")
    for gain in (2, 3):
        write_file("layers.py", f"from registry import register\nregister('a', {gain})")
        assert compute_gain("net.py:Net") == gain


def test_a_removed_assignment_to_another_module_is_undone():
    write_file("gains.py", "GAIN = 2")
    for statement, expected in (("gains.GAIN = 3", 3), ("", 2)):
        write_model("net.py", f"import gains\n{statement}\nGAIN = gains.GAIN")
        assert compute_gain("net.py:Net") == expected


def test_an_override_of_a_shared_config_does_not_outlast_its_run():
    write_file("config.py", "CONFIG = {'head': {'gain': 2}}")
    header = "from config import CONFIG\ndef create(): net = Net(); net.config = CONFIG; return net"
    write_model("net.py", header, "GAIN = self.config['head']['gain']")
    assert compute_gain("net.py:create", set={"config.head.gain": 7}) == 7
    assert compute_gain("net.py:create") == 2


def test_a_resumed_helper_follows_the_roots():
    write_model("net.py", "from relay import GAIN")
    write_file("relay.py", "import importlib\nGAIN = importlib.import_module('ga' + 'ins').GAIN")
    for gain in (2, 3):
        write_file(f"p{gain}/gains.py", f"GAIN = {gain}")
    assert [compute_gain("net.py:Net", root=f"p{gain}") for gain in (2, 3, 2)] == [2, 3, 2]


def test_a_package_module_is_reloaded_when_a_file_that_it_read_changes():
    write_file("package/__init__.py", "")
    header = "def read(stem): return pathlib.Path(f'{stem}.txt').read_text()\nGAIN = int(read('w'))"
    write_model("package/net.py", header)
    for gain in (2, 30):
        write_file("w.txt", str(gain))
        assert compute_gain("package/net.py:Net") == gain
