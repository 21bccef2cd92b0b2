"""Text as a model's token ids."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from truecast.data.samples import Padding
from truecast.data.text import read_lines
from truecast.errors import UsageError, blamed_on_input
from truecast.extras import require
from truecast.spec import Array, Axis, InputSpec

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_CONFIG_NAMES = ("special_tokens_map.json", "tokenizer_config.json")
_NO_LENGTH_LIMIT = 2**31 - 1  # tokenizer.json stores a truncation side only with a length
_SURROGATE = re.compile("[\ud800-\udfff]")


def _download_configs(repository: str) -> list[Path]:
    hub, paths = import_module("huggingface_hub"), []
    for name in _CONFIG_NAMES:
        with suppress(hub.errors.EntryNotFoundError):
            paths.append(Path(hub.hf_hub_download(repository, name)))
    return paths


def _apply_config(backend: Any, config: dict[str, Any]) -> None:
    """Set the sides and the pad token that Transformers stores outside `tokenizer.json`."""
    padding, token = {}, config.get("pad_token")
    token = token.get("content") if isinstance(token, dict) else token
    if token and (pad_id := backend.token_to_id(token)) is not None:
        padding = {"pad_token": token, "pad_id": pad_id}
    if side := config.get("padding_side"):
        padding["direction"] = side
    if padding:
        backend.enable_padding(**(backend.padding or {}) | padding)
    if side := config.get("truncation_side"):
        truncation = backend.truncation or {"max_length": _NO_LENGTH_LIMIT}
        backend.enable_truncation(**truncation | {"direction": side})


@dataclass(frozen=True)
class Tokenizer:
    definition: str
    """The content of a `tokenizer.json`."""

    @classmethod
    def named(cls, name: str) -> Tokenizer:
        """That file, a folder with one, or a name on the hub."""
        require("tokenizers", "--tokenizer")
        kind, path = import_module("tokenizers").Tokenizer, Path(name).expanduser()
        path = path / "tokenizer.json" if path.is_dir() else path
        with blamed_on_input(f"could not load the tokenizer {name}"):
            if path.exists():
                backend = kind.from_str("".join(read_lines(path)))
                config_paths = list(filter(Path.is_file, map(path.with_name, _CONFIG_NAMES)))
            else:
                backend, config_paths = kind.from_pretrained(name), _download_configs(name)
            for config_path in config_paths:
                _apply_config(backend, json.loads("".join(read_lines(config_path))))
            return cls(backend.to_str())


@dataclass(frozen=True)
class Encoder:
    """Inputs with other names than the usual get ids, mask and types in that order."""

    tokenizer: Tokenizer
    specs: Sequence[InputSpec]

    def __post_init__(self) -> None:
        if len(self.specs) > len(_FIELDS) or any(len(each.shape) != 2 for each in self.specs):
            raise UsageError("text needs a model whose inputs are ids and masks of [batch, length]")
        for spec in self.specs:
            if re.search("decoder|position|label", spec.name.lower()):
                raise UsageError(f"text does not give the input {spec.name!r}; pass tensor files")

    @cached_property
    def _fields(self) -> list[str]:
        return [_FIELDS.get(s.name, f) for s, f in zip(self.specs, _FIELDS.values(), strict=False)]

    @cached_property
    def _backend(self) -> Any:
        require("tokenizers")
        with blamed_on_input("the tokenizer cannot be read"):
            backend = import_module("tokenizers").Tokenizer.from_str(self.tokenizer.definition)
        if longest := self._length.high:
            side = (backend.truncation or {}).get("direction", "right")
            backend.enable_truncation(longest, direction=side)
        if padding := backend.padding:  # a fixed length is kept only if the input can take it
            length = padding["length"] and min(padding["length"], longest or padding["length"])
            backend.enable_padding(**padding | {"length": length, "pad_to_multiple_of": None})
        return backend

    @cached_property
    def _length(self) -> Axis:
        size = self.specs[0].shape[1]
        return size if isinstance(size, Axis) else Axis(name="length", low=size, high=size)

    @cached_property
    def padding(self) -> Padding:
        settings = self._backend.padding or {}
        values = {"ids": settings.get("pad_id", 0), "type_ids": settings.get("pad_type_id", 0)}
        side = settings.get("direction", "right")
        return Padding(tuple(values.get(field, 0) for field in self._fields), side)

    def __call__(self, texts: Sequence[str]) -> list[Array]:
        with blamed_on_input(f"cannot encode the text {texts[0][:50]!r}"):
            # A JSON escape or a command line can hold half of a surrogate pair.
            encoding = self._backend.encode(*(_SURROGATE.sub("\ufffd", text) for text in texts))
            rows = [getattr(encoding, field) for field in self._fields]
            if not len(encoding):  # a mask of only zeros would make attention or pooling NaN
                pairs = zip(self._fields, self.padding.values, strict=True)
                rows = [[1 if field == "attention_mask" else value] for field, value in pairs]
            arrays = [np.array([row], s.dtype) for row, s in zip(rows, self.specs, strict=True)]
        return self.padding.pad_arrays(arrays, self._length.at_least(len(rows[0])))
