"""Records what each of the user's modules read, imported and modified while it was executed."""

import ast
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from threading import local
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from truecast.extras import LIBRARIES, is_own
from truecast.sources.module_state import compute_state_hash

_DYNAMIC_IMPORT_NAMES = frozenset(("import_module", "__import__", "resolve_name", "locate"))
_EXCLUDED_DIRECTORIES = (*LIBRARIES, "/proc/", "/sys/", "/dev/")


class SourceNames(NamedTuple):
    """The names in a module's source, including those in its functions."""

    imports: frozenset[str]
    """`a.b` for both `import a.b` and `from a import b`."""
    bound_modules: frozenset[str]
    """The imports whose submodules the code can access as attributes."""
    identifiers: frozenset[str]
    strings: frozenset[str]
    has_dynamic_import: bool


@dataclass(eq=False)
class LoadRecord:
    source: bytes
    names: SourceNames
    is_caller_import: bool
    stub_names: frozenset[str]
    variables: dict[str, str]
    file_statuses: dict[str, tuple[int, int] | None]
    missing_imports: set[str] = field(default_factory=set)
    dependencies: dict[str, ModuleType] = field(default_factory=dict)
    modifiers: set[LoadRecord] = field(default_factory=set)
    """The modules whose execution modified this one, for example by filling its registry."""
    state_hash: int | None = None
    log_index: int = 0
    """The length of the execution log when `state_hash` was computed."""
    is_invalidated: bool = False


class _Execution(local):
    def __init__(self) -> None:
        self.stack: list[LoadRecord] = []
        self.log: list[LoadRecord] = []
        """A record is appended whenever its module starts or resumes executing."""


_execution = _Execution()
evicted_stack: list[dict[str, ModuleType]] = []
"""For each run in progress, the caller's modules that it evicted."""
stubs: dict[str, ModuleType | None] = {}
"""The module that each current stub replaced."""
requested_stub_names: set[str] = set()
"""The keys of `stubs`, without the absent parents that were stubbed for them."""


def get_record(module: ModuleType) -> LoadRecord | None:
    return getattr(vars(module).get("__loader__"), "_load_record", None)


def get_own_modules() -> dict[str, ModuleType]:
    modules = sys.modules.copy().items()
    return {k: m for k, m in modules if k not in ("__main__", "__mp_main__") and is_own(m)}


def find_spec(name: str) -> ModuleSpec | None:
    """Search for the top-level `name` as an import would if it were not in `sys.modules`."""
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def list_prefixes(name: str) -> list[str]:
    return [name.rsplit(".", count)[0] for count in range(name.count("."), -1, -1)]


def scan_source(source: bytes, package: str | None) -> SourceNames:
    imports: set[str] = set()
    bound_modules, identifiers, strings = set(), set(), set()
    has_dynamic_import = False
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                imports.update(alias.name for alias in aliases)
                for alias in aliases:
                    bound_modules.update(
                        [alias.name] if alias.asname else list_prefixes(alias.name)
                    )
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):
                    parent = resolve_name("." * level + (module or ""), package)
                    imports.update(names := [f"{parent}.{alias.name}" for alias in aliases])
                    bound_modules.update(name.removesuffix(".*") for name in names)
            case ast.Call(
                func=ast.Name(id=name) | ast.Attribute(attr=name), args=[argument, *_]
            ) if name in _DYNAMIC_IMPORT_NAMES or name == "find_spec":
                if isinstance(argument, ast.Constant) and str(argument.value)[:1].isidentifier():
                    imports.add(str(argument.value))
                    bound_modules.add(str(argument.value))
                else:
                    has_dynamic_import |= name != "find_spec"
            case ast.Attribute(value=ast.Name(id="sys"), attr="modules"):
                has_dynamic_import = True
            case ast.alias(name=name, asname=str()) if name in _DYNAMIC_IMPORT_NAMES:
                has_dynamic_import = True
            case ast.Attribute(attr=name) | ast.Name(id=name):
                identifiers.add(name)
            case ast.Constant(value=str(text)):
                strings.add(text)
    name_sets = (imports, bound_modules, identifiers, strings)
    return SourceNames(*map(frozenset, name_sets), has_dynamic_import)  # type: ignore[call-arg, arg-type]


def select_imported(names: SourceNames, module_names: Collection[str]) -> set[str]:
    """Return those of `module_names` from which the code can take values."""
    if names.has_dynamic_import:
        return set(module_names)
    selected = {name for name in names.bound_modules if name in module_names}
    attributes = names.identifiers | names.strings
    for name in module_names:
        parent, _, attribute = name.rpartition(".")
        if attribute in attributes and not names.bound_modules.isdisjoint(list_prefixes(parent)):
            selected.add(name)
    for name in names.imports:  # `from a import b` reads `a` only if `b` is not a submodule
        if name not in module_names and (parent := name.rpartition(".")[0]) in module_names:
            selected.add(parent)
    return selected


def _select_stubs(names: SourceNames) -> frozenset[str]:
    """Return the stubs that the code imports, or whose absent parent package it imports."""
    prefixes = {prefix for name in names.imports for prefix in list_prefixes(name)}
    selected = {
        name
        for name in requested_stub_names
        if name in prefixes or ((top := name.partition(".")[0]) in prefixes and not find_spec(top))
    }
    return frozenset(selected | select_imported(names, requested_stub_names))


def _select_variables(names: SourceNames) -> dict[str, str]:
    return {name: os.environ[name] for name in names.strings.intersection(os.environ)}


def _get_file_status(path: str) -> tuple[int, int] | None:
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    status = Path(path).stat()
    return status.st_size, status.st_ctime_ns


def is_record_current(record: LoadRecord, path: Path) -> bool:
    """Return whether executing the module at `path` again would read the same inputs."""
    return (
        not record.is_invalidated
        and path.read_bytes() == record.source
        and _select_stubs(record.names) == record.stub_names
        and _select_variables(record.names) == record.variables
        and all(_get_file_status(p) == status for p, status in record.file_statuses.items())
        and all(sys.modules.get(name) is module for name, module in record.dependencies.items())
        and not any(map(find_spec, record.missing_imports))
    )


def _record_file_read(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _execution.stack or isinstance(arguments[0], int):
        return
    caller = sys._getframe(1).f_code.co_filename
    is_import = caller.startswith(("<frozen importlib", "<frozen zipimport"))
    if not is_import and not arguments[2] & (os.O_WRONLY | os.O_CREAT):
        path = os.fsdecode(arguments[0])
        if not path.startswith(_EXCLUDED_DIRECTORIES):
            _execution.stack[-1].file_statuses.setdefault(path, _get_file_status(path))


def _record_modifications(modules: Collection[ModuleType]) -> None:
    """Attribute a change in each of `modules` to those executed since it was last hashed."""
    for module in modules:
        if (record := get_record(module)) and record not in _execution.stack:
            state_hash = compute_state_hash(module)
            if record.state_hash not in (None, state_hash):
                record.modifiers.update(_execution.log[record.log_index :])
            record.state_hash, record.log_index = state_hash, len(_execution.log)


def _get_imported_modules(record: LoadRecord) -> list[ModuleType]:
    """Return the direct imports, and the modules that define the names imported from them."""
    modules = []
    for name in record.names.imports:
        parent, _, attribute = name.rpartition(".")
        if not is_own(module := sys.modules.get(name) or sys.modules.get(parent)):
            continue
        modules.append(module)
        if isinstance(value := vars(module).get(attribute), FunctionType):
            modules.append(sys.modules.get(value.__module__))
    return list(filter(None, dict.fromkeys(modules)))


def bind_dependencies() -> None:
    """Bind each module's imports to the current modules. Functions can import at any time."""
    modules = get_own_modules()
    for record in filter(None, map(get_record, modules.values())):
        names = select_imported(record.names, modules)
        record.dependencies = {name: modules[name] for name in names} | record.dependencies


def _create_record(module: ModuleType, path: str, source: bytes, code: CodeType) -> LoadRecord:
    names = scan_source(source, vars(module).get("__package__"))
    # Native readers open files without an audit event, so top-level strings count as paths.
    texts = [value for value in code.co_consts if isinstance(value, str) and "." in value]
    paths = [str(directory / text) for text in texts for directory in (Path(), Path(path).parent)]
    statuses = {path: _get_file_status(path) for path in paths}
    return LoadRecord(
        source, names, not evicted_stack, _select_stubs(names), _select_variables(names), statuses
    )


@contextmanager
def _record_execution(module: ModuleType, record: LoadRecord) -> Iterator[None]:
    stack, log = _execution.stack, _execution.log
    if not stack:  # changes between imports, such as a cache that `forward` fills, are ignored
        log.clear()
    _record_modifications(_get_imported_modules(record) if stack else get_own_modules().values())
    stack.append(record)
    log.append(record)
    try:
        yield
    except BaseException:
        record.is_invalidated = True
        raise
    finally:
        stack.pop()
        modules = _get_imported_modules(record) if stack else get_own_modules().values()
        _record_modifications([module, *modules])
        log += stack[-1:]
    record.variables = _select_variables(record.names)  # the module may have set some
    top_names = {name.partition(".")[0] for name in record.names.imports}
    record.missing_imports = {n for n in top_names if n not in sys.modules and not find_spec(n)}
    if stack and sys.modules.get(module.__name__) is not module:  # it was loaded by path
        path = vars(module)["__file__"]
        stack[-1].file_statuses |= record.file_statuses | {path: _get_file_status(path)}


def _attach_submodules(package: ModuleType) -> None:
    """Set the attributes for submodules that outlived an earlier copy of `package`."""
    for name, module in sys.modules.copy().items():
        parent, _, attribute = name.rpartition(".")
        if parent == package.__name__ and module:
            setattr(package, attribute, module)


@cache
def install_import_hooks() -> None:
    """Compile the user's modules from source from now on, and record their execution.

    Python validates a `.pyc` by size and whole seconds, so it misses a quick edit of equal size.
    The hooks are permanent, since `forward` can import at any time.
    """
    get_cached_code, execute_module = SourceFileLoader.get_code, SourceFileLoader.exec_module

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if (path := os.fspath(loader.path)).startswith(LIBRARIES):
            return get_cached_code(loader, fullname)
        return loader.source_to_code(loader.get_data(path), path)

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        if (path := os.fspath(loader.path)).startswith(LIBRARIES):
            execute_module(loader, module)
            return
        source = loader.get_data(path)
        code = loader.get_code(module.__name__)
        assert code
        record = vars(loader)["_load_record"] = _create_record(module, path, source, code)
        if "__path__" in vars(module):
            _attach_submodules(module)
        with _record_execution(module, record):
            exec(code, vars(module))

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
    sys.addaudithook(_record_file_read)
