"""The table that the families of rewrites fill."""

from collections.abc import Callable
from functools import partial, update_wrapper
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {}
"""By the function that a `TorchFunctionMode` sees. A rewrite takes the same arguments, and returns
`NotImplemented` where the original will do. The first line of its docstring describes the repair.
"""


def rewrites[Function: Callable[..., Any]](
    *functions: Callable[..., Any], **bound: Any
) -> Callable[[Function], Function]:
    """Register a rewrite, with `bound` as extra arguments."""

    def register(rewrite: Function) -> Function:
        for function in functions:
            REWRITES[function] = update_wrapper(partial(rewrite, **bound), rewrite)
        return rewrite

    return register


def import_families(package: str) -> None:
    """Import every module of a package, so that each fills its table."""
    for family in iter_modules(import_module(package).__path__):
        import_module(f"{package}.{family.name}")
