"""The paths among settings, so that they can be moved from one folder's view to another's."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from truecast.settings import SAMPLE_PHOTOS
from truecast.sources.arguments import split_config

_PLAIN = (
    "checkpoint",
    "root",
    "example",
    "classes",
    "data",
    "out",
    "plugin_library",
    "compare",
    "ship",
)
_CODE = ("source", "wrap", "metric")
_MODULE = re.compile(r"(?!timm:|torchvision:|hf:)[\w.]+(?<!\.py):[\w.]+", re.IGNORECASE)


def moved(
    given: Mapping[str, Any],
    base: Path,
    move: Callable[[Path], str],
    exists: Callable[[Path], bool] = Path.exists,
) -> dict[str, Any]:
    """`move` gets each path as seen from `base`. Names on a hub stay as they are."""

    def found(text: str) -> Path:
        return Path(os.path.normpath(base / Path(text).expanduser()))

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value if value is None or value == SAMPLE_PHOTOS else move(found(value))

    def if_there(text: str) -> str:
        return plain(text) if exists(found(text)) else text

    def code(text: str) -> str:
        place, _, name = text.rpartition(":")
        if text.lower().startswith("hf:"):
            return f"hf:{if_there(text[3:])}"
        if place.endswith(".py"):  # it may be under the root instead
            return f"{(if_there if given.get('root') else plain)(place)}:{name}"
        return text if place and not exists(found(text)) else plain(text)

    result = dict(given)
    for key, value in given.items():
        if value is None:
            continue
        if key in _PLAIN:
            result[key] = plain(value)
        elif key in _CODE:
            result[key] = code(value)
            if _MODULE.fullmatch(value) and not given.get("root"):
                result["root"] = move(base)
        elif key == "plugin_implementations" and isinstance(value, Mapping):
            result[key] = {op: code(text) for op, text in value.items()}
        elif key == "tokenizer":
            result[key] = if_there(value)
        elif key == "config":
            file, section = split_config(value)
            result[key] = plain(str(file)) + (f":{section}" if section else "")
    return result
