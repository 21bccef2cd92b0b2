"""The files and environment variables that the user's code reads while a result is computed.

Capture runs every branch that goes into a file, so it meets reads that the example does not, even
under computed names. As with a compiler's dependency file, their names are stored after the key,
and the next build checks their contents again.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

from truecast.extras import LIBRARIES
from truecast.recipes.fingerprint import Digest
from truecast.search.repeating import make_relative_path
from truecast.sources.importing import get_project_modules
from truecast.sources.load_records import get_record

_EXISTENCE_TESTS = ("exists", "isfile", "is_file", "isdir", "is_dir")
_EXCLUDED_DIRECTORIES = (*LIBRARIES, "/proc/", "/sys/", "/dev/")
_MAX_PATH_LENGTH = 4096


@dataclass
class Dependencies:
    paths: set[str] = field(default_factory=set)
    """Files that were read, and paths whose existence was tested."""
    listings: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)


_recordings: list[tuple[Dependencies, set[FrameType]]] = []
"""With the frames that were already running, which are the caller's and not the model's."""


def _is_user_code(code: CodeType) -> bool:
    return not code.co_filename.startswith(("<frozen", *LIBRARIES))


def _record_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings or event not in ("open", "os.listdir", "os.scandir"):
        return
    dependencies, caller_frames = _recordings[-1]
    if not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
        return
    for frame, _ in walk_stack(sys._getframe()):
        file_name = frame.f_code.co_filename
        if frame in caller_frames or file_name.startswith("<frozen importlib"):
            return  # imports are recorded by their modules
        if _is_user_code(frame.f_code) and not file_name.startswith("<"):
            paths = dependencies.paths if event == "open" else dependencies.listings
            paths.add(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100
            return


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so one serves every recording."""
    sys.addaudithook(_record_audit_event)


@contextmanager
def _record_path_arguments(dependencies: Dependencies) -> Iterator[None]:
    """Native readers, such as safetensors and OpenCV, open files without an audit event."""
    monitoring, checked_paths = sys.monitoring, set()

    def record_call(code: CodeType, _: int, function: Any, argument: Any) -> Any:
        if not _is_user_code(code):
            return monitoring.DISABLE
        if issubclass(type(argument), str | Path) and len(text := str(argument)) < _MAX_PATH_LENGTH:
            is_test = getattr(function, "__name__", None) in _EXISTENCE_TESTS
            if is_test or (text not in checked_paths and os.path.isfile(text)):  # noqa: PTH113
                dependencies.paths.add(os.path.abspath(text))  # noqa: PTH100
            checked_paths.add(text)
        return None

    tool_id = next(index for index in reversed(range(6)) if not monitoring.get_tool(index))
    monitoring.use_tool_id(tool_id, "truecast dependencies")
    monitoring.register_callback(tool_id, monitoring.events.CALL, record_call)
    monitoring.set_events(tool_id, monitoring.events.CALL)
    try:
        yield
    finally:
        monitoring.free_tool_id(tool_id)


@contextmanager
def _record_variables(dependencies: Dependencies) -> Iterator[None]:
    """Only direct reads count, since libraries also set the variables that they read."""
    environment_class = type(os.environ)
    get_variable = environment_class.__getitem__

    def record_variable(environment: Any, name: Any) -> Any:
        callers = (
            frame.f_code
            for frame, _ in walk_stack(sys._getframe(1))
            if frame.f_globals.get("__name__") not in ("os", "collections.abc", "_collections_abc")
        )
        if (caller := next(callers, None)) and _is_user_code(caller):
            dependencies.variables.add(os.fsdecode(name))
        return get_variable(environment, name)

    with patch.object(environment_class, "__getitem__", record_variable):
        yield


@contextmanager
def record_dependencies() -> Iterator[Dependencies]:
    dependencies = Dependencies()
    _install_audit_hook()
    with ExitStack() as stack:
        stack.enter_context(_record_path_arguments(dependencies))
        stack.enter_context(_record_variables(dependencies))
        _recordings.append((dependencies, {frame for frame, _ in walk_stack(sys._getframe())}))
        stack.callback(_recordings.pop)
        yield dependencies


def _locate(name: str, bundle: Path) -> Path:
    return Path(os.path.normpath(bundle / Path(name).expanduser()))


def _join_key(key: str, names: list[list[str]], bundle: Path) -> str:
    path_names, listing_names, variables = names
    digest = Digest(key, names, [os.environ.get(name) for name in variables])
    for name in path_names:
        path = _locate(name, bundle)
        digest.add(path.exists())
        digest.add_files([path] if path.is_file() else [])
    for name in listing_names:
        entries = _locate(name, bundle).glob("[!.]*")  # a build in progress adds hidden ones
        digest.add(sorted(path.name for path in entries if not bundle.is_relative_to(path)))
    return f"{digest} {json.dumps(names)}"


def extend_key(key: str, dependencies: Dependencies, bundle: Path) -> str:
    """Return a digest of `key` and of the dependencies' contents, followed by their names."""
    bundle = bundle.resolve()

    def list_names(texts: set[str]) -> list[str]:
        paths = (Path(text) for text in texts if not text.startswith(_EXCLUDED_DIRECTORIES))
        return sorted(make_relative_path(bundle, p) for p in paths if not p.is_relative_to(bundle))

    # A module that an earlier run imported does not read its files again.
    for record in filter(None, map(get_record, get_project_modules())):
        existing = (path for path, status in record.file_statuses.items() if status)
        dependencies.paths.update(map(os.path.abspath, existing))
        dependencies.variables.update(record.variables)
    module_files = {vars(module).get("__file__") for module in get_project_modules()}
    paths = list_names(dependencies.paths.union(filter(None, module_files)))
    listings = list_names(dependencies.listings)
    return _join_key(key, [paths, listings, sorted(dependencies.variables)], bundle)


def is_key_current(stored_key: str | None, key: str, bundle: Path) -> bool:
    """Return whether `stored_key` extends `key`, and its dependencies are unchanged."""
    with suppress(ValueError, TypeError, OSError):
        names = json.loads((stored_key or "").partition(" ")[2])
        return stored_key == _join_key(key, names, bundle.resolve())
    return False
