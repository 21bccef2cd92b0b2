"""Constructor arguments from `--config`, `--arg` and recipes."""

import json
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from truecast.errors import UsageError
from truecast.fields import literal
from truecast.recipes.reading import read_recipe
from truecast.settings import Loading
from truecast.sources.arguments import arguments_for
from truecast.sources.parts import set_attribute

pytestmark = pytest.mark.usefixtures("cli")


def read_arguments(text, section="model", **arguments):
    Path("train.yaml").write_text(text)
    settings = Loading(config=f"train.yaml:{section}", args=arguments)
    return arguments_for(lambda **_: None, settings)[0]


@pytest.mark.parametrize(
    "value",
    [
        *("no", "No", "OFF", "yes", "on", "y", "n", "'no'", "[no, {a: on}]", "~", "None", ""),
        *("1e-3", "1.0e3", "-1E+3", "1.", ".5", ".inf", "1_000", "010", "08", "0o10", "0x1F"),
        *("1:30", "2024-01-02", "{<<: *base, b: 3}", "{<<: [*base, {c: 1}]}"),
        *("${base.a}", "${base}", "${.width}", "w${..base.b}", "['${base.b}']", r"\${base}"),
        *("${oc.env:ABSENT_VARIABLE,7}", "!!python/object/apply:pathlib.PosixPath [a, b]"),
    ],
)
def test_a_value_is_read_as_omegaconf_reads_it(value):
    text = f"base: &base {{a: no, b: 2}}\nrun: ${{now:%H}}\nmodel:\n  width: 4\n  value: {value}\n"
    actual = read_arguments(text)
    expected = OmegaConf.to_container(OmegaConf.load("train.yaml").model, resolve=True)
    assert repr(actual) == repr(expected)


def test_what_only_pyyaml_reads():
    text = "out: !!python/name:os.getcwd\nmodel: {size: !!python/tuple [1, 2], depth: 1, depth: 2}"
    assert read_arguments(text) == {"size": (1, 2), "depth": 2}


def test_interpolations_follow_arguments_and_can_name_a_section():
    text = "small: {width: 4, hidden: '${.width}', depth: '???'}\nmodel: ${small}"
    assert read_arguments(text, "small", width=8, depth=1) == {"width": 8, "hidden": 8, "depth": 1}
    assert read_arguments(text, width=8, depth=1) == {"width": 8, "hidden": 8, "depth": 1}


@pytest.mark.parametrize("value", ["${absent}", "???", "[1, '${eval:1}']", "!include other.yaml"])
def test_an_unresolvable_value_is_refused_unless_given(value):
    with pytest.raises(UsageError, match=r"width .*give it with --arg"):
        read_arguments(f"model:\n  width: {value}")
    assert read_arguments(f"model:\n  width: {value}", width=3) == {"width": 3}


def build_model(untyped, normalize=True, language="en", bias: bool | None = None):
    pass


def test_boolean_words_follow_the_parameters_type():
    Path("r.yaml").write_text("source: a:b\nargs: {normalize: no, language: no, bias: On}")
    from_flags = {"normalize": literal("no"), "language": literal("no"), "bias": literal("TRUE")}
    for given in (read_recipe(Path("r.yaml"))["r"].args, from_flags):
        arguments, _ = arguments_for(build_model, Loading(args=given))
        assert arguments == {"normalize": False, "language": "no", "bias": True}
    assert set_attribute(torch.nn.ReLU(True), "inplace", literal("off")) is False
    with pytest.raises(UsageError, match="in untyped, no can be a boolean or text"):
        arguments_for(build_model, Loading(args={"untyped": literal("no")}))


def test_quoted_words_and_json_stay_text():
    Path("r.yaml").write_text("source: a:b\nargs: {untyped: 'no'}")
    Path("r.json").write_text('{"source": "a:b", "args": {"untyped": "no"}}')
    for name in ("r.yaml", "r.json"):
        settings = Loading(args=read_recipe(Path(name))["r"].args)
        assert arguments_for(build_model, settings)[0] == {"untyped": "no"}


def test_the_stored_recipe_holds_the_resolved_boolean(cli):
    Path("net.py").write_text(
        "import torch\ndef build(bias=True): return torch.nn.Linear(2, 2, bias=bias)"
    )
    assert cli("export net.py:build --arg bias=no --input input:1x2 -o out").exit_code == 0
    assert json.loads(Path("out/recipe.json").read_text())["args"] == {"bias": False}
