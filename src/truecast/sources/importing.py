"""Importing the user's code."""

import re
import sys
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from truecast.errors import UsageError, summarize
from truecast.settings import Loading
from truecast.sources import load_records, module_cache


@dataclass
class _ImportState:
    """What the current source, and the functions imported with it, changed in the process."""

    search_path: Sequence[Path] | None = None
    """Modules stay in `sys.modules` only while consecutive sources have an equal one."""
    directories: list[Path] = field(default_factory=list)
    source_directories: Sequence[Path] = ()
    source_module: ModuleType | None = None
    live_packages: set[str] = field(default_factory=set)
    metric_packages: set[str] = field(default_factory=set)
    """Those just imported for the run that the next source belongs to."""


_state = _ImportState()
_finder = module_cache.ShadowedDirectoryFinder()
_path_entries: dict[str, str] = {}
"""The strings that were put in `sys.path`. Identity tells them from the caller's equal ones."""


class _Absent:
    """What is imported from a stubbed module. Using it is an error, so it cannot change answers."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> _Absent:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{self._name}.{name}")

    def __call__(self, *_: Any, **__: Any) -> None:
        raise ImportError(f"{self._name} is used, so its module cannot be stubbed")


def _stub(name: str) -> None:
    parent, _, last = name.rpartition(".")
    stub = ModuleType(name)
    vars(stub).update(__path__=[], __getattr__=_Absent(name).__getattr__)
    load_records.stubs.setdefault(name, sys.modules.get(name))
    sys.modules[name] = stub
    if parent:
        try:
            import_module(parent)
        except ImportError:
            _stub(parent)
        setattr(sys.modules[parent], last, stub)


def _remove_stubs() -> None:
    for name, original in reversed(load_records.stubs.items()):
        parent, _, last = name.rpartition(".")
        attributes = vars(sys.modules[parent]) if parent in sys.modules else {}
        sys.modules.pop(name, None)
        attributes.pop(last, None)
        if original:
            sys.modules[name] = attributes[last] = original
    load_records.stubs.clear()
    load_records.requested_stub_names.clear()


def _add_to_path(directories: Sequence[Path], fallback_directories: Sequence[Path] = ()) -> None:
    """The entries stay in `sys.path` until the next source, for the imports in `forward`."""
    entries = [_path_entries.setdefault(str(path), str(path)) for path in directories]
    entry_ids = set(map(id, entries))
    sys.path[:] = [*entries, *(entry for entry in sys.path if id(entry) not in entry_ids)]
    for entry in map(str, fallback_directories):  # last, so that they hide no installed package
        if entry not in sys.path:
            sys.path.append(_path_entries.setdefault(entry, entry))
    _state.directories += [*directories, *fallback_directories]
    _finder.directories = list(dict.fromkeys([*directories, *_state.directories]))
    if _finder not in sys.meta_path:
        sys.meta_path.append(_finder)
    invalidate_caches()


def _get_roots(settings: Loading) -> list[Path]:
    for root in settings.root:
        if not root.is_dir():
            raise UsageError(f"--root {root} is not a folder")
    return [root.absolute() for root in settings.root]


def reset_imports(settings: Loading, search_path: Sequence[Path] | None = None) -> None:
    """Undo the previous source's changes, so that it cannot supply a module to the next one."""
    global _state
    _remove_stubs()
    module_cache.restore_evicted_parents()
    load_records.bind_dependencies()
    if search_path != _state.search_path:
        names = module_cache.find_recorded_packages(_state.directories)
        module_cache.suspend_packages(names - _state.metric_packages)
    sys.path[:] = [entry for entry in sys.path if _path_entries.get(entry) is not entry]
    _finder.directories = ()
    # Directories are remembered for as long as their modules stay imported.
    directories = _state.directories if search_path == _state.search_path else []
    _state = _ImportState(search_path, list(dict.fromkeys(directories)))
    if metric := getattr(settings, "metric", None):  # it is imported before the source
        location = _locate(metric, settings)
        _add_to_path((), [*location.directories, *location.fallback_directories])


def protect_live_model(model: nn.Module, settings: Loading) -> None:
    """Keep the modules that define `model`, so that its wrapper sees the same classes."""
    reset_imports(settings, _state.search_path)
    _state.live_packages = {
        base.__module__.partition(".")[0]
        for module in nn.Module.modules(model)
        for base in type(module).__mro__
    }


def _refresh_modules(
    settings: Loading, directories: Sequence[Path], protected_names: Set[str]
) -> dict[str, ModuleType]:
    """Evict the stale modules. Return those evicted because they hide one in `directories`."""
    load_records.install_import_hooks()
    shadowing = module_cache.suspend_packages(module_cache.find_shadowing_packages(directories))
    module_cache.resume_packages(_finder.directories)
    # A resumed namespace package can hold a module that another of its portions now overrides.
    module_cache.suspend_packages(module_cache.find_shadowing_packages(directories))
    load_records.requested_stub_names.update(settings.stub_module)
    module_cache.evict_stale_modules(_state.directories, protected_names - shadowing.keys())
    for name in settings.stub_module:
        _stub(name)
    module_cache.import_evicted_parents()
    return shadowing


def prepare_imports(
    settings: Loading, directories: Sequence[Path], fallback_directories: Sequence[Path] = ()
) -> None:
    """Make a source's code importable, as it is on disk now."""
    directories = list(dict.fromkeys([*_get_roots(settings), *directories]))
    reset_imports(settings, directories)
    _add_to_path(directories, fallback_directories)
    _state.source_directories = directories
    _refresh_modules(settings, [*directories, *fallback_directories], set())


def get_project_modules() -> list[ModuleType]:
    """Return the imported modules in the directories of the current source and its functions."""
    packages = module_cache.find_packages_in(_state.directories)
    return [module for modules in packages.values() for module in modules.values()]


def explained(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return (
            f"{summarize(error)}; install it, pass --root DIR if it is in a folder, or "
            f"--stub-module {error.name} if the model does not use it"
        )
    return summarize(error)


def _top_of(path: Path) -> Path:
    """The folder above the file's package. Its relative imports show one without `__init__.py`."""
    dots = re.findall(rb"^\s*from\s+(\.+)", path.read_bytes(), re.MULTILINE)
    above = path.parents[min(max(map(len, dots), default=0), len(path.parents) - 1) :]
    return next((each for each in above if not (each / "__init__.py").is_file()), above[-1])


def _project_folders(path: Path) -> Sequence[Path]:
    """Those from which its authors may run it: up to its repository's top, or the current one."""
    tops = (k for k, e in enumerate(path.parents) if e == Path.cwd() or (e / ".git").exists())
    return path.parents[: next(tops, 0) + 1]


@dataclass(frozen=True)
class _Location:
    module_name: str
    attribute: str
    directories: Sequence[Path]
    fallback_directories: Sequence[Path] = ()
    script: Path | None = None
    """The module's file, if it is in no package."""


def _locate(text: str, settings: Loading) -> _Location:
    module_text, _, attribute = text.rpartition(":")
    if not module_text or not all(map(str.isidentifier, attribute.split("."))):
        raise UsageError(f"{text!r} is not file.py:NAME or package.module:NAME")
    roots = _get_roots(settings)
    if not module_text.endswith(".py"):
        return _Location(module_text, attribute, [*roots, Path.cwd()])
    paths = (directory / Path(module_text).expanduser() for directory in (Path.cwd(), *roots))
    if not (path := next(filter(Path.is_file, paths), None)):
        raise UsageError(f"the file {module_text} does not exist")
    enclosing_roots = (
        root
        for root in roots
        if path.is_relative_to(root)
        and all(map(str.isidentifier, path.parent.relative_to(root).parts))
    )
    top = next(enclosing_roots, None) or _top_of(path)
    # A file of a package is imported as such, so that its relative imports work.
    parts = path.with_suffix("").relative_to(top).parts
    directories = list(dict.fromkeys([*roots, top, path.parent]))
    script = path if len(parts) == 1 else None
    return _Location(".".join(parts), attribute, directories, _project_folders(path), script)


def _execute_script(path: Path) -> ModuleType:
    """Execute `path` anew, under another name if a library or a live model uses its own."""
    name = path.stem
    if name in module_cache.find_packages_in([path.parent]).keys() - _state.live_packages:
        module_cache.evict_packages([name])
    if name in sys.modules or "." in name:
        name = f"_{name.replace('.', '_')}_{len(sys.modules)}"
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def _import_attribute(text: str, location: _Location) -> tuple[ModuleType, Any]:
    try:
        if not location.script:
            *_, module = map(import_module, load_records.list_prefixes(location.module_name))
        elif _state.source_module and module_cache.is_module_of(
            _state.source_module, location.script
        ):
            module = _state.source_module
        else:
            module = _execute_script(location.script)
        return module, reduce(getattr, location.attribute.split("."), module)
    except (Exception, SystemExit) as error:  # it is the user's code that runs
        raise UsageError(f"could not import {text}: {explained(error)}") from error


def import_source(text: str, settings: Loading) -> Any:
    """Import the model's class, factory or instance: `file.py:NAME` or `package.module:NAME`."""
    location = _locate(text, settings)
    prepare_imports(settings, location.directories, location.fallback_directories)
    _state.source_module, value = _import_attribute(text, location)
    if isinstance(value, nn.Module):  # a checkpoint or a wrapper may modify it in place
        module_cache.invalidate_holders(list(nn.Module.modules(value)))
    return value


def import_name(text: str, settings: Loading) -> Any:
    """Import a function that goes with the source: `file.py:NAME` or `package.module:NAME`."""
    location = _locate(text, settings)
    if is_metric := text == getattr(settings, "metric", None):  # it precedes its source
        reset_imports(settings, _state.search_path)
    source_names = module_cache.find_packages_in(_state.source_directories).keys()
    protected_names = source_names | _state.live_packages
    _add_to_path(location.directories, location.fallback_directories)
    shadowing = _refresh_modules(settings, location.directories, protected_names)
    previous_names = set(sys.modules)
    try:
        return _import_attribute(text, location)[1]
    finally:  # the model's later imports must find its own modules, not the function's namesakes
        _add_to_path(_state.source_directories)
        shadowing_names = module_cache.find_shadowing_packages(_state.source_directories)
        module_cache.suspend_packages(shadowing_names)
        _state.metric_packages = sys.modules.keys() - previous_names if is_metric else set()
        module_cache.reinstate_modules(
            {
                key: m
                for key, m in shadowing.items()
                if module_cache.get_package_name(key) in protected_names
            }
        )
