"""Commands whose flags are the fields of a group of settings."""

import inspect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from traceback import print_exception
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Option, Typer

from truecast.errors import TruecastError, UsageError
from truecast.fields import Group, literal

_INTERRUPTED = 130

Progress = Callable[[str], None]
Printer = Callable[[bool], int | None]
"""Prints a result, as JSON if asked. Gives the exit status, unless that is 0."""


def _shapes(field: FieldInfo) -> set[Any]:
    """Such as `dict` and `tuple`: what the field's type is, or is a union of."""
    is_union = get_origin(field.annotation) is Union
    members = get_args(field.annotation) if is_union else [field.annotation]
    kinds = {get_origin(each) or each for each in members}
    return {dict if inspect.isclass(each) and issubclass(each, Group) else each for each in kinds}


def _pairs(flag: str, items: list[str], may_be_plain: bool) -> Any:
    keys = [item.partition("=")[0].strip() if "=" in item else "" for item in items]
    if may_be_plain and len(items) == 1 and not keys[0].isidentifier():
        return items[0]
    if "" in keys:
        raise UsageError(f"{flag} takes KEY=VALUE here, not {items[keys.index('')]!r}")
    values = (item.partition("=")[2].strip() for item in items)
    return dict(zip(keys, values if may_be_plain else map(literal, values), strict=True))


def _settings(group: type[Group], flags: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value or value == ""}
    for name, value in given.items():
        if dict in (shapes := _shapes(group.model_fields[name])):
            given[name] = _pairs(
                group.flags(name)[0], value, may_be_plain=len(shapes - {type(None)}) > 1
            )
    group.checked(**given)  # before anything slow is imported
    return given


def _parameter(name: str, kind: Any, default: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _options(group: type[Group]) -> Iterator[inspect.Parameter]:
    for name, field in group.model_fields.items():
        shapes = _shapes(field)
        kind = bool if bool in shapes else list[str] if shapes & {dict, tuple} else str
        text = f"{field.description}" + (f" [default: {field.default}]" if field.default else "")
        option = Option(*group.flags(name), help=text, metavar=group.flag(name).metavar)
        yield _parameter(name, kind, False if kind is bool else None, option)
    yield _parameter("as_json", bool, False, Option("--json", help="Print JSON, not a table."))
    yield _parameter(
        "traceback", bool, False, Option("--traceback", help="Show an error's causes.")
    )


def command(app: Typer, group: type[Group]) -> Callable[[Callable[..., Printer]], None]:
    """The function takes `progress`, `settings`, and then its own arguments."""

    def register(function: Callable[..., Printer]) -> None:
        own = list(inspect.signature(function).parameters.values())[2:]  # noqa: TID251

        def run(as_json: bool, traceback: bool, **flags: Any) -> None:
            start = time.monotonic()

            def progress(step: str) -> None:
                print(f"[{time.monotonic() - start:4.0f} s] {step}", file=sys.stderr, flush=True)

            arguments = {each.name: flags.pop(each.name) for each in own}
            try:
                with redirect_stdout(sys.stderr):  # the model's code may print
                    printer = function(progress, _settings(group, flags), **arguments)
            except KeyboardInterrupt:
                print("Stopped. Nothing unfinished was kept.", file=sys.stderr)
                sys.exit(_INTERRUPTED)
            except TruecastError as error:
                if traceback:
                    print_exception(error)
                print(f"Error: {error}", file=sys.stderr)
                sys.exit(error.exit_status)
            if status := printer(as_json):
                sys.exit(status)

        run.__signature__ = inspect.Signature([*own, *_options(group)])  # type: ignore[attr-defined]
        run.__annotations__ = {}
        app.command(function.__name__.strip("_"), help=function.__doc__)(run)

    return register
