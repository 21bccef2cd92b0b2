"""A model, with all that is known about how to call it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from truecast.data.reader import Reader
from truecast.settings import Kind
from truecast.sources.hf_repository import Repository


@dataclass(frozen=True)
class Source:
    name: str
    model: nn.Module
    example: Any = None
    dynamic: Mapping[str, Any] = field(default_factory=dict)
    reader: Reader = field(default_factory=Reader)
    kind: Kind = "tensor"
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    """Of the outputs that have these names in the model's result."""
    notes: Sequence[str] = ()
    repository: Repository | None = None
    resolved_settings: Mapping[str, Any] = field(default_factory=dict)
    """Replacements for the given settings that load this same model again, such as its commit."""
