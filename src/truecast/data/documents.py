"""YAML and JSON files as plain values. Nothing in them is evaluated."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from truecast.data.text import read_lines
from truecast.errors import UsageError
from truecast.fields import mark_boolean_word

LARGEST_BYTES = 1 << 20
MOST_VALUES = 100_000


class _Constructor(SafeConstructor):
    """PyYAML writes tuples with a tag of its own, and training configs are full of them."""


_Constructor.add_constructor(
    "tag:yaml.org,2002:python/tuple", lambda self, node: tuple(self.construct_sequence(node, True))
)


_Constructor.add_constructor(
    "tag:yaml.org,2002:str",
    lambda _, node: node.value if node.style else mark_boolean_word(node.value),
)


@dataclass(frozen=True)
class UnsupportedTag:
    """A config value that only the training code can construct. Using it is an error."""

    tag: str


class _ConfigLoader(yaml.SafeLoader):
    """YAML 1.1 as PyYAML reads it, with OmegaConf's floats, dates and paths."""


def _construct_tagged(loader: Any, tag: str, node: yaml.Node) -> Any:
    if tag == "tag:yaml.org,2002:python/tuple":
        return tuple(loader.construct_sequence(node, deep=True))
    if re.fullmatch(r"tag:yaml.org,2002:python/object/apply:pathlib(\._local)?\.\w*Path", tag):
        return Path(*map(str, loader.construct_sequence(node, deep=True)))
    return UnsupportedTag(tag)


def _construct_text(loader: Any, node: yaml.Node) -> Any:
    return loader.construct_yaml_str(node)


_ConfigLoader.add_multi_constructor("", _construct_tagged)
_ConfigLoader.add_constructor("tag:yaml.org,2002:timestamp", _construct_text)
_ConfigLoader.add_implicit_resolver(  # YAML 1.1 alone reads 1e-3 and 1.0e3 as text
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$"),
    list("-+0123456789"),
)


def _require_few_values(content: Any, path: Path) -> None:
    """Aliases can make a small file expand without end."""
    waiting, count = [content], 0
    while waiting:
        value = waiting.pop()
        inner = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list | tuple):
            waiting += inner
            if (count := count + len(value)) > MOST_VALUES:
                raise UsageError(f"{path} expands to over {MOST_VALUES} values")


def _read(path: Path, parse_yaml: Callable[[str], Any]) -> Any:
    if path.is_file() and path.stat().st_size > LARGEST_BYTES:
        raise UsageError(f"{path} is over {LARGEST_BYTES} bytes")
    text = "".join(read_lines(path))
    try:
        content = json.loads(text) if path.suffix.lower() == ".json" else parse_yaml(text)
    except (YAMLError, yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())[:300]
        raise UsageError(f"{path} cannot be parsed: {reason}") from None
    _require_few_values(content, path)
    return content


def read_document(path: Path) -> Any:
    """Read a recipe: YAML 1.2 or JSON."""
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _Constructor
    return _read(path, parser.load)


def read_config(path: Path) -> Any:
    """Read a training config as PyYAML and OmegaConf do, without resolving interpolations."""
    return _read(path, lambda text: yaml.load(text, _ConfigLoader))
