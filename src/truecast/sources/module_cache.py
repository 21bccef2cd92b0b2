"""Keeps the user's modules in `sys.modules` consistent with their files.

Installed libraries are never reloaded. The user's modules are reloaded only when one is stale,
since executing a module twice can fail, for example when it registers an operator.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from truecast.extras import is_own
from truecast.sources import load_records
from truecast.sources.load_records import evicted_stack, find_spec, get_own_modules, get_record
from truecast.sources.module_state import references_any

_suspended_packages: dict[tuple[str, frozenset[Path]], dict[str, ModuleType]] = {}
"""The packages of other projects, by their name and their parent directories."""
_evicted_parents: dict[str, ModuleType] = {}
"""Stale packages that were evicted without their unchanged submodules."""
_shadowed_names: set[str] = set()
"""The modules that `ShadowedDirectoryFinder` found. Each counts as a top-level package."""


class ShadowedDirectoryFinder:
    """Finds `kernels/large.py` in a project although a package named `kernels` is installed.

    Python prefers any installed package to a directory without `__init__.py`. This finder comes
    last in `sys.meta_path`, so it only serves imports that would otherwise fail.
    """

    def __init__(self) -> None:
        self.directories: Collection[Path] = ()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if not parent or is_own(sys.modules.get(parent)):
            return None
        search_path = [str(root.joinpath(*parent.split("."))) for root in self.directories]
        if spec := PathFinder.find_spec(name, search_path):
            _shadowed_names.add(name)
        return spec


def get_package_name(module_name: str) -> str:
    """Return the name of the package that is evicted as a whole with this module."""
    prefixes = (name for name in _shadowed_names if f"{module_name}.".startswith(f"{name}."))
    return next(prefixes, module_name.partition(".")[0])


def _is_caller_import(module: ModuleType) -> bool:
    if record := get_record(module):
        return record.is_caller_import
    return bool(vars(module).get("__file__"))


def _is_stale(module: ModuleType, start_time: float) -> bool:
    path = vars(module).get("__file__") or ""
    if not path.endswith(".py"):
        return False
    try:
        if record := get_record(module):
            return not load_records.is_record_current(record, Path(path))
        # Its import time is unknown, so any change during the process's lifetime may be later.
        status = Path(path).stat()
        return max(status.st_mtime, status.st_ctime) >= start_time
    except OSError:
        return True


def _get_packages() -> dict[str, dict[str, ModuleType]]:
    """Return the user's modules, grouped by top-level name."""
    packages: dict[str, dict[str, ModuleType]] = {}
    modules = sys.modules.copy()
    for name, module in modules.items():
        if (
            get_package_name(name) == name
            and name not in ("__main__", "__mp_main__")
            and is_own(module)
        ):
            packages[name] = {}
    for name, module in modules.items():
        if (package := packages.get(get_package_name(name))) is not None and module:
            package[name] = module
    return packages


def _get_parent_directories(name: str, module: ModuleType) -> set[Path]:
    """Return the `sys.path` entries that hold a top-level module or its namespace portions."""
    attributes = vars(module)
    paths = attributes.get("__path__") or [attributes["__file__"]]
    return {Path(path).parents[name.count(".")] for path in paths}


def _list_modules(names: Collection[str]) -> list[str]:
    modules = sys.modules.copy().items()
    return [key for key, module in modules if module and get_package_name(key) in names]


def _get_parent_attributes(name: str) -> dict[str, Any]:
    return getattr(sys.modules.get(name.rpartition(".")[0]), "__dict__", {})


def _remove_modules(names: Collection[str]) -> dict[str, ModuleType]:
    removed = {name: sys.modules.pop(name) for name in names}
    for name, module in removed.items():  # `from parent import` reads the attribute
        attributes, attribute = _get_parent_attributes(name), name.rpartition(".")[2]
        if attributes.get(attribute) is module:
            del attributes[attribute]
    for name in _shadowed_names - sys.modules.keys():
        _get_parent_attributes(name).pop(name.rpartition(".")[2], None)
    return removed


def _evict_modules(names: Collection[str]) -> dict[str, ModuleType]:
    if evicted_stack:
        keys = _list_modules(set(map(get_package_name, names)))
        caller_names = {get_package_name(k) for k in keys if _is_caller_import(sys.modules[k])}
        caller_names -= set(map(get_package_name, evicted_stack[-1]))
        evicted_stack[-1] |= {key: sys.modules[key] for key in _list_modules(caller_names)}
    return _remove_modules(names)


def evict_packages(names: Collection[str]) -> dict[str, ModuleType]:
    """Remove these top-level modules and their submodules from `sys.modules`, and return them."""
    return _evict_modules(_list_modules(names))


def _store_packages(names: Collection[str]) -> None:
    load_records.bind_dependencies()
    for name, modules in _get_packages().items():
        if name in names:
            directories = frozenset(_get_parent_directories(name, modules[name]))
            _suspended_packages[name, directories] = modules


def suspend_packages(names: Collection[str]) -> dict[str, ModuleType]:
    """Evict these packages, and keep them for `resume_packages`."""
    if names:
        _store_packages(names)
    return evict_packages(names)


def resume_packages(directories: Collection[Path]) -> None:
    """Reinstate the suspended packages that an import from `directories` would execute again."""
    for (name, parent_directories), modules in list(_suspended_packages.items()):
        if name in sys.modules:
            continue
        if "." in name:
            is_importable = not parent_directories.isdisjoint(directories)
        elif (spec := find_spec(name)) and spec.origin:
            is_importable = is_module_of(modules[name], Path(spec.origin))
        else:
            locations = spec.submodule_search_locations or () if spec else ()
            is_importable = parent_directories <= {Path(path).parent for path in locations}
        if is_importable:
            reinstate_modules(_suspended_packages.pop((name, parent_directories)))


def reinstate_modules(modules: dict[str, ModuleType]) -> None:
    """Put back what `evict_packages` returned, in place of any packages of the same names."""
    _remove_modules(_list_modules({get_package_name(key) for key in modules}))
    sys.modules.update(modules)
    for name, module in modules.items():
        _get_parent_attributes(name).setdefault(name.rpartition(".")[2], module)


@contextmanager
def restore_caller_modules() -> Iterator[None]:
    """On exit, reinstate the modules that the caller had imported and that were evicted."""
    evicted_stack.append({})
    try:
        yield
    finally:
        if modules := evicted_stack.pop():
            _store_packages(set(map(get_package_name, modules)))
            reinstate_modules(modules)


def find_packages_in(directories: Collection[Path]) -> dict[str, dict[str, ModuleType]]:
    """Return the imported packages that lie directly in one of `directories`."""
    return {
        name: modules
        for name, modules in _get_packages().items()
        if not _get_parent_directories(name, modules[name]).isdisjoint(directories)
    }


def find_recorded_packages(directories: Collection[Path]) -> set[str]:
    """Return those in `directories` that were imported since `install_import_hooks`."""
    return {
        name
        for name, modules in find_packages_in(directories).items()
        if all(get_record(module) for module in modules.values() if vars(module).get("__file__"))
    }


def find_shadowing_packages(directories: Collection[Path]) -> set[str]:
    """Return the imported packages that hide one of the same name in `directories`."""
    search_path, names = list(map(str, directories)), set()
    for name, modules in _get_packages().items():
        if "." in name or not (spec := PathFinder.find_spec(name, search_path)):
            continue
        if spec.origin:
            is_shadowed = not is_module_of(modules[name], Path(spec.origin))
        else:  # a namespace package has no file of its own to compare
            is_shadowed = any(
                (path := directory / f"{key.replace('.', '/')}.py").is_file()
                and not is_module_of(module, path)
                for directory in directories
                for key, module in modules.items()
            )
        if is_shadowed:
            names.add(name)
    return names


def is_module_of(module: ModuleType, path: Path) -> bool:
    file = vars(module).get("__file__")
    return file is not None and Path(file).resolve() == path.resolve()


def invalidate_holders(objects: Collection[object]) -> None:
    """Make the next source reload the modules that hold one of `objects`, which are modified."""
    object_ids = set(map(id, objects))
    for module in get_own_modules().values():
        record = get_record(module)
        if record and references_any(module, object_ids):
            record.is_invalidated = True


def _find_imports(module: ModuleType, module_names: Collection[str]) -> Collection[str]:
    if record := get_record(module):
        return record.dependencies
    attributes = vars(module)
    with suppress(OSError, SyntaxError):  # then the module is stale itself
        if (path := Path(attributes.get("__file__") or "")).suffix == ".py":
            names = load_records.scan_source(path.read_bytes(), attributes.get("__package__"))
            return load_records.select_imported(names, module_names)
    return ()


def _add_dependents(stale_names: set[str], modules: dict[str, ModuleType]) -> set[str]:
    """Add the modules that import a stale one, or that a stale one modified, transitively."""
    dependents: dict[object, list[str]] = defaultdict(list)
    for name, module in modules.items():
        modifiers = record.modifiers if (record := get_record(module)) else ()
        for key in (*_find_imports(module, modules), *modifiers):
            dependents[key].append(name)
    pending = list(stale_names)
    for name in pending:
        for dependent in (*dependents[name], *dependents[get_record(modules[name])]):
            if dependent not in stale_names:
                stale_names.add(dependent)
                pending.append(dependent)
    return stale_names


def _has_stale_modifier(module: ModuleType, current_records: Collection[object]) -> bool:
    """Return whether a module that modified `module` has failed or been evicted since."""
    record = get_record(module)
    return record is not None and any(
        modifier.is_invalidated and modifier not in current_records for modifier in record.modifiers
    )


def evict_stale_modules(directories: Collection[Path], protected_names: Collection[str]) -> None:
    """Evict the stale modules and their dependents, except in the packages `protected_names`."""
    project_packages = find_packages_in(directories)
    # A module that cannot be imported again was registered by hand, or belongs to another project.
    modules = {
        key: module
        for name, package in _get_packages().items()
        if name not in protected_names
        and (name in project_packages or ("." not in name and find_spec(name)))
        for key, module in package.items()
        if key not in load_records.stubs
    }
    start_time, records = psutil.Process().create_time(), set(map(get_record, modules.values()))
    stale_names = {
        name
        for name, module in modules.items()
        if _is_stale(module, start_time) or _has_stale_modifier(module, records)
    }
    if not stale_names:
        return
    evicted = _evict_modules(_add_dependents(stale_names, modules))
    for record in filter(None, map(get_record, evicted.values())):
        record.is_invalidated = True
    retained_names = modules.keys() - evicted.keys()
    parent_names = {
        prefix for name in retained_names for prefix in load_records.list_prefixes(name)
    }
    _evicted_parents.update({name: evicted[name] for name in parent_names & evicted.keys()})


def import_evicted_parents() -> None:
    """Import them now, since importing a submodule that is in `sys.modules` skips its parents."""
    for name in sorted(_evicted_parents):
        with suppress(Exception, SystemExit):  # raised again if the source imports the package
            import_module(name)


def restore_evicted_parents() -> None:
    """Put back those that failed to import, so that no submodule is left without its package."""
    while _evicted_parents:
        name, module = _evicted_parents.popitem()
        if any(key.startswith(f"{name}.") for key in sys.modules.copy()):
            sys.modules.setdefault(name, module)
