"""Recognizing the string operations after which a number's digits no longer spell that number.

`None` stands for an unknown value, and `NUMBER` for the text of the number.
"""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any

NUMBER = "0"
_BRACE_FIELD = re.compile(r"\{[^{}:]*(?::((?:[^{}]|\{[^{}]*\})*))?\}")
_PERCENT_FIELD = re.compile(r"%(?:\([^)]*\))?([^a-zA-Z%]*[a-zA-Z])")
_DECIMAL_SPEC = re.compile(r"([^1-9]?>|\D?[<^])?[-+ ]?\d*[adirs]?")
_NUMERIC_SPEC = re.compile(r"[^.{]*|.*[eEfFgG%]")


class Alteration(IntEnum):
    NONE = 0
    DIGITS = 1
    """Digits may be added, removed or replaced."""
    CHARACTERS = 2
    """Any character may be, so a marker in the text does not survive either."""


def classify_spec(spec: Any) -> Alteration:
    if not isinstance(spec, str):
        return Alteration.CHARACTERS
    if _DECIMAL_SPEC.fullmatch(spec):
        return Alteration.NONE
    return Alteration.DIGITS if _NUMERIC_SPEC.fullmatch(spec) else Alteration.CHARACTERS


def classify_concatenation(parts: Iterable[str]) -> Alteration:
    """Return DIGITS if one of `parts` ends with a digit and the next starts with one."""
    pairs = pairwise(filter(None, parts))
    is_merging = any((left[-1] + right[0]).isdigit() for left, right in pairs)
    return Alteration.DIGITS if is_merging else Alteration.NONE


def classify_template(template: str, is_percent: bool = False) -> Alteration:
    parts = (_PERCENT_FIELD if is_percent else _BRACE_FIELD).split(template)
    specs = [spec or "" for spec in parts[1::2]]
    parts[1::2] = [NUMBER] * len(specs)
    return max([classify_concatenation(parts), *map(classify_spec, specs)])


def classify_characters(arguments: Sequence[Any]) -> Alteration:
    """Classify `strip` or `ljust` by `arguments`, which name the characters to remove or add."""
    has_digits = any(
        value is None or (isinstance(value, str) and re.search("[0-9]", value))
        for value in arguments
    )
    return Alteration.DIGITS if has_digits else Alteration.NONE
