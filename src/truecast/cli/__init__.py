"""The command line. Nothing heavy is imported until a command runs, so that `--help` is quick."""

import atexit
import os
import signal
import sys
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option, Typer

import truecast
from truecast.cli.flags import Printer, Progress, command
from truecast.fields import Group
from truecast.settings import (
    BenchSettings,
    BuildSettings,
    EvalSettings,
    ExportSettings,
    FileSettings,
    RunSettings,
    Settings,
    VerifySettings,
)

app = Typer(
    help="Turn a trained PyTorch model into the fastest file that still gives its answers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Given = dict[str, Any]
Source = Annotated[
    str,
    Argument(
        help="timm:NAME, torchvision:NAME, hf:NAME[@REVISION], hf:FOLDER, file.py:NAME, "
        "package.module:NAME, "
        "a .pt2 file, or a pickled module"
    ),
]


Files = Annotated[
    list[str], Argument(metavar="BUNDLE|FILE...", help="A bundle, or an .onnx, .xml or .pte file")
]


def _printer(result: object) -> Printer:
    from truecast.cli.printing import show

    return partial(show, result)


@command(app, Settings)
def optimize(progress: Progress, settings: Given, source: Source) -> Printer:
    """Search runtimes and precisions, and keep the fastest file that passes."""
    return _printer(truecast.optimize(source, progress=progress, **settings))


@command(app, ExportSettings)
def export(progress: Progress, settings: Given, source: Source) -> Printer:
    """Write exactly these targets and precisions, each verified."""
    return _printer(truecast.export(source, progress=progress, **settings))


@command(app, BuildSettings)
def build(
    progress: Progress, settings: Given, recipe: Annotated[str, Argument(metavar="RECIPE.yaml")]
) -> Printer:
    """Do all that a recipe asks for, but for what has not changed."""
    progress(f"Reading {recipe}")
    return _printer(truecast.build(recipe, progress=progress, **settings))


@command(app, VerifySettings)
def verify(progress: Progress, settings: Given, files: Files) -> Printer:
    """Check files against a model or another file; or a bundle, on this machine."""
    return _printer(truecast.verify(files, progress=progress, **settings))


@command(app, BenchSettings)
def bench(progress: Progress, settings: Given, files: Files) -> Printer:
    """Time files, and with --against PyTorch beside them."""
    return _printer(truecast.bench(files, progress=progress, **settings))


@command(app, EvalSettings)
def eval_(progress: Progress, settings: Given, files: Files) -> Printer:
    """Score files on labelled data, by your own metric, or against PyTorch."""
    return _printer(truecast.eval(files, progress=progress, **settings))


@command(app, RunSettings)
def run(
    progress: Progress,
    settings: Given,
    file: Annotated[str, Argument(metavar="BUNDLE|FILE")],
    given: Annotated[list[str], Argument(metavar="INPUT...", help="Tensor files, images or text")],
    pair: Annotated[
        bool | None,
        Option(
            "--pair/--no-pair",
            help="Read every two texts as one sample, such as a query and a passage. By default "
            "two texts are a pair for rerankers, entailment and question-answering models.",
        ),
    ] = None,
) -> Printer:
    """Run a file, and write its outputs or print its top labels."""
    return _printer(truecast.run(file, *given, pair=pair, **settings))


@command(app, FileSettings)
def inspect(progress: Progress, settings: Given, files: Files) -> Printer:
    """Describe files: interface, operators, weights, arithmetic and size."""
    return _printer(truecast.inspect(files, **settings))


@command(app, Group)
def doctor(progress: Progress, settings: Given) -> Printer:
    """Show the runtimes, devices and CPU features, and how to install what is missing."""
    return _printer(truecast.doctor())


def _leave(status: int) -> None:
    """Taking PyTorch's modules apart, as Python would next, lasts over a second."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main() -> None:
    # As Ctrl-C does, so that clean-up runs and no handler of errors takes it for the model's own.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status: Any = 1
    atexit.register(lambda: _leave(status))  # before any library's handler, so it runs after them
    try:
        app(prog_name="truecast")
    except SystemExit as stop:
        status = stop.code or 0
        raise
