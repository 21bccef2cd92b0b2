"""Turn a trained PyTorch model into the fastest file that still gives its answers."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from truecast.errors import CheckError, ExportError, TruecastError, UsageError

# The dependencies read these when they are imported, and workers inherit them.
for _name, _value in {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}.items():
    os.environ.setdefault(_name, _value)

if TYPE_CHECKING:
    from truecast import ops
    from truecast.api import export, optimize
    from truecast.bundle.loading import Bundle, load
    from truecast.recipes.building import build
    from truecast.tools.benching import bench
    from truecast.tools.doctoring import doctor
    from truecast.tools.evaluating import eval
    from truecast.tools.inspecting import inspect
    from truecast.tools.running import run
    from truecast.tools.verifying import verify

__all__ = [
    "Bundle",
    "CheckError",
    "ExportError",
    "TruecastError",
    "UsageError",
    "bench",
    "build",
    "doctor",
    "eval",
    "export",
    "inspect",
    "load",
    "ops",
    "optimize",
    "run",
    "verify",
]

# Imported on first use, so that `--help` and `load` never pay for torch.
_HOMES = {
    "Bundle": "bundle.loading",
    "bench": "tools.benching",
    "build": "recipes.building",
    "doctor": "tools.doctoring",
    "eval": "tools.evaluating",
    "export": "api",
    "inspect": "tools.inspecting",
    "load": "bundle.loading",
    "optimize": "api",
    "run": "tools.running",
    "verify": "tools.verifying",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("truecast.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'truecast' has no attribute {name!r}")
    from truecast.memory import fewer_collections

    with fewer_collections():
        return getattr(import_module(f"truecast.{_HOMES[name]}"), name)
