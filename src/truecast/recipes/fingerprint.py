"""A digest of all that a result depends on, so that it is redone exactly when it could differ.

The model is really loaded, so its weights count however they were read. Its graph counts through
all that determines it: its code, the values that the code can reach, and its answer to the example.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

import truecast
from truecast.bundle.writing import sha256
from truecast.data.files import files_in
from truecast.extras import LIBRARIES, is_own
from truecast.search.subject import Subject

_MOST_BYTES_READ = 2 * 10**9
_PLAIN = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    np.generic,
    torch.dtype,
    os.PathLike,
    range,
    slice,
)
_LIVE = ("logging", "threading", "_thread", "_io", "weakref")


class Digest:
    def __init__(self, *values: Any) -> None:
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}
        self.texts: set[str] = set()
        self.add(values)

    def __str__(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: Any) -> None:
        waiting = [value]
        while waiting:
            parts = list(self._parts(waiting.pop()))
            self._hash.update(len(parts).to_bytes(8))
            waiting += reversed(parts)

    def _note(self, text: object) -> None:
        self._hash.update(f"{text}\0".encode(errors="backslashreplace"))

    def _parts(self, value: Any) -> Iterator[Any]:
        """Notes what the value itself is, and gives those inside it."""
        kind = type(value)
        self._note(kind.__qualname__)
        if isinstance(value, _PLAIN):
            self._note(repr(value))
            if isinstance(value, str | os.PathLike):
                self.texts.add(str(value))
        elif id(value) in self._seen and not isinstance(value, tuple):
            self._note(self._seen[id(value)][0])
        elif kind.__module__.partition(".")[0] not in _LIVE:
            self._seen[id(value)] = len(self._seen), value
            yield from self._contents(value)

    def _contents(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
            self._note((dense.dtype, dense.shape))
            self._hash.update(dense.reshape(-1).view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            yield from (
                str(value.dtype),
                value.shape,
                value.tolist() if value.dtype.hasobject else value.tobytes(),
            )
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield value.__qualname__
            if is_own(sys.modules.get(value.__module__)):
                yield _public(vars(value))
        elif isinstance(value, FunctionType):
            yield value.__qualname__
            yield from (value.__defaults__, value.__kwdefaults__)
            if not value.__code__.co_filename.startswith(LIBRARIES):
                with suppress(ValueError):  # a cell that was never filled
                    yield from (
                        value.__code__,
                        [cell.cell_contents for cell in value.__closure__ or ()],
                    )
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, set | frozenset):
            yield sorted(str(Digest(each)) for each in value)
        elif isinstance(value, list | tuple):
            yield from value
        else:
            items = dict.items(value) if isinstance(value, dict) else ()
            yield from (part for item in items for part in item)
            slots = [
                getattr(value, name, None)
                for name in getattr(type(value), "__slots__", ())
                if name[:2] != "__"
            ]
            yield from (
                type(value),
                getattr(value, "__dict__", None) or None,
                slots,
                getattr(value, "__name__", None),
            )

    def add_files(self, paths: Iterable[Path]) -> None:
        """By content; past 2 GB, by size and by the times that any change moves."""
        for path in paths:
            files = files_in(path) if path.is_dir() else [path]
            stats = [file.stat() for file in files]
            is_large = sum(each.st_size for each in stats) > _MOST_BYTES_READ
            for file, stat in zip(files, stats, strict=True):
                self._note(file.relative_to(path))
                self._note(
                    (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if is_large else sha256(file)
                )


def _public(space: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in space.items() if not name.startswith(("__", "_abc_"))}


@cache
def _machine() -> str:
    """The folders of installed packages have their versions in their names."""
    packages = sorted(Path(str(getattr(each, "_path", each.name))).name for each in distributions())
    gpus = [torch.cuda.get_device_name(k) for k in range(torch.cuda.device_count())]
    digest = Digest(sys.version, sorted(set(packages)), dict(torch.cpu.get_capabilities()), gpus)
    digest.add_files(sorted(Path(truecast.__file__).parent.rglob("*.py")))
    return str(digest)


def of_model(subject: Subject, imported: Iterable[str]) -> Digest:
    """`imported` names the modules that loading it brought in."""
    source, outputs = subject.source, subject.eager.example_outputs
    names = {*imported, *(type(each).__module__ for each in nn.Module.modules(source.model))}
    own = sorted(
        filter(is_own, map(sys.modules.get, names)), key=lambda m: str(vars(m).get("__file__"))
    )
    reader = subject.reader
    digest = Digest(_machine(), subject.threads, source.model, subject.eager.example, outputs)
    digest.add(
        (
            subject.eager.inputs,
            source.resolved_settings,
            source.kind,
            source.kinds,
            reader.preprocessing,
            reader.tokenizer,
            reader.classes,
        )
    )
    digest.add([reader.processor, reader.sound, *(_public(vars(module)) for module in own)])
    # Its neighbours too, which a branch that the example does not take may import.
    folders = dict.fromkeys(
        Path(file).parent for module in own if (file := vars(module).get("__file__"))
    )
    digest.add_files(file for folder in folders for file in sorted(folder.glob("*.py")))
    # Such a branch may also read a variable or a file, which the code then has to name.
    texts = sorted(each for each in digest.texts if len(each) > 1)
    digest.add([each for each in sorted(os.environ.items()) if each[0] in texts])
    named = (folder / text for folder in (Path(), *folders) for text in texts if "." in text)
    digest.add_files(filter(os.path.isfile, named))
    return digest
