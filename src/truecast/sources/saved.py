"""Models that were saved whole: exported programs and pickled modules."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from unittest.mock import patch
from zipfile import ZipFile, is_zipfile

import torch
from torch import nn

from truecast.errors import UsageError
from truecast.parameters import signature_of
from truecast.settings import Loading
from truecast.sources.importing import prepare_imports, reset_imports
from truecast.sources.making import make
from truecast.sources.source import Source
from truecast.sources.unpickling import is_torchscript


def _free_axes(program: torch.export.ExportedProgram) -> list[dict[int, Any]]:
    """Of each tensor that it takes."""

    def axis(size: Any) -> tuple[str, int, int | None]:
        expression = size.node.expr
        ends = program.range_constraints[expression]
        # Where no lower end is declared PyTorch assumes 2, and takes 1 all the same.
        low = int(ends.lower) if ends.lower > 2 else 1
        name = str(expression).replace(" ", "").replace("*", "x").replace("+", "_plus_")
        return (
            f"size_{name}".replace("-", "_less_"),
            low,
            int(ends.upper) if ends.upper < 2**31 else None,
        )

    names = program.graph_signature.user_inputs
    values = [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in names]
    return [
        {k: axis(n) for k, n in enumerate(value.shape) if isinstance(n, torch.SymInt)}
        for value in values
        if isinstance(value, torch.Tensor)
    ]


@contextmanager
def _only_tensors(path: Path) -> Iterator[None]:
    """Where its safe reader refuses a part of a program, PyTorch unpickles that freely."""
    refusal = UsageError(
        f"{path} holds pickled objects, and loading runs code from them: pass --trust-pickle if "
        "you trust it"
    )
    with ZipFile(path) as archive:
        if any(re.search("(opaque|custom)_obj_", name) for name in archive.namelist()):
            raise refusal
    try:
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            yield
    except UnpicklingError:
        raise refusal from None


def load_program(path: Path, settings: Loading) -> Source:
    reset_imports(settings)
    programs = []

    def read() -> nn.Module:
        with nullcontext() if settings.trust_pickle else _only_tensors(path):
            programs.append(torch.export.load(path))
        module = programs[0].module()
        # Its mode is part of the program, and PyTorch raises an error if asked to set it.
        vars(module).update(train=lambda mode=True: module, eval=lambda: module)
        for each in module.modules():
            each.training = False
        return module

    model = make(str(path), read)
    if not programs[0].example_inputs:
        return Source(path.stem, model)
    args, kwargs = programs[0].example_inputs
    example = signature_of(model.forward).bind(*args, **kwargs).arguments
    plain = [name for name, value in example.items() if isinstance(value, torch.Tensor)]
    free = _free_axes(programs[0])
    dynamic = dict(zip(plain, free, strict=True)) if len(plain) == len(free) else {}
    return Source(path.stem, model, tuple(example.values()), dynamic)


def load_pickled(path: Path, settings: Loading) -> Source:
    if is_torchscript(path):
        raise UsageError(f"{path} is TorchScript, which cannot be captured; pass the model's code")
    if not settings.trust_pickle:
        raise UsageError(
            f"if {path} holds weights, name the model's code and pass it as --checkpoint. If it is "
            "a whole pickled module, loading runs code from it: pass --trust-pickle if you trust it"
        )
    prepare_imports(settings, [Path.cwd()])

    def read() -> Any:
        content = torch.load(path, "cpu", weights_only=False, mmap=is_zipfile(path))
        if not isinstance(content, Mapping):
            return content
        found = {str(k): each for k, each in content.items() if isinstance(each, nn.Module)}
        wanted = settings.checkpoint_prefix
        if wanted in found or (len(found) == 1 and not wanted):
            return found[wanted or min(found)]
        raise UsageError(
            f"{path} holds the modules {list(found)}; choose one with --checkpoint-prefix"
            if found
            else f"{path} holds no module; name the model's code and pass it as --checkpoint"
        )

    model = make(str(path), read)
    if any(each.dtype in (torch.float16, torch.bfloat16) for each in nn.Module.parameters(model)):
        return Source(path.stem, model.float(), notes=["Its weights were widened to fp32."])
    return Source(path.stem, model)
