"""The docs' commands and code are run, and their flags and links exist."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import typer

from truecast.cli import app

ROOT = Path(__file__).parents[1]
TOUR = ROOT / "examples" / "tour"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted(ROOT.glob("examples/*/README.md"))]


def blocks(page):
    """Those marked `console` need a cluster, an install or a benchmark's data."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tour")
    for name in ("model.py", "prepare.py", "recipe.yaml"):
        shutil.copy(TOUR / name, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.delitem(sys.modules, "model", raising=False)
        runpy.run_path(str(folder / "prepare.py"))
        del sys.modules["model"]
    return folder


@pytest.mark.parametrize("page", list(filter(blocks, MANUAL)), ids=lambda page: page.stem)
def test_a_page_runs(page, tour, cli, tmp_path):
    shutil.copytree(tour, tmp_path, dirs_exist_ok=True)
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
            result = cli(line.removeprefix("truecast "))
            assert result.exit_code == 0, f"{line}\n{result.stdout}{result.stderr}"


def test_the_recipe_that_is_shown_is_the_one_that_is_run():
    assert (TOUR / "recipe.yaml").read_text() in (ROOT / "docs" / "recipes.md").read_text()


def test_the_docs_name_every_flag_and_no_other():
    commands = typer.main.get_command(app).commands.values()
    options = [each.opts + each.secondary_opts for command in commands for each in command.params]
    pages = (page.read_text() for page in PAGES if page.stem != "comparison")
    text = re.sub(r"^(ray|pip|uv run python|python) .*", "", "\n".join(pages), flags=re.MULTILINE)
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))
    assert [each for each in options if each[0][0] == "-" and named.isdisjoint(each)] == []
    of_examples = {"--full"}
    assert named - {flag for each in options for flag in each} == of_examples


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}-{page.stem}")
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for script in re.findall(r"python ((?:benchmarks|examples)/\S+)", text):
        assert (ROOT / script).is_file()
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", e).lower().replace(" ", "-") for e in titles]
