"""What settings are made of: their types, their flags, and their errors."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from truecast.errors import UsageError

_TYPES = ("str", "bool", "int")  # that pydantic adds to the place of an error in a union


class BooleanWord(str):
    """An unquoted word such as `no`, which is a boolean in YAML 1.1 and text in YAML 1.2."""

    VALUES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


def mark_boolean_word(text: str) -> str:
    return BooleanWord(text) if text.lower() in BooleanWord.VALUES else text


def literal(text: str) -> Any:
    """A JSON or Python literal, or else the text. Nothing is evaluated."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return mark_boolean_word(text)


@dataclass(frozen=True)
class Flag:
    """How a setting is typed on the command line, where its name does not say."""

    metavar: str | None = None
    names: tuple[str, ...] = ()


def listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def split(given: Any) -> Any:
    parts = (part.strip() for item in listed(given) for part in str(item).strip("[]()").split(","))
    return [part for part in parts if part]


def lower(given: Any) -> Any:
    if isinstance(given, dict):
        return {key: lower(value) for key, value in given.items()}
    return given.strip().lower() if isinstance(given, str) else given


File = Annotated[Path, AfterValidator(Path.expanduser)]
Names = Annotated[
    tuple[str, ...], BeforeValidator(split, json_schema_input_type=str | list[str | int])
]
Choices = Annotated[
    Names, AfterValidator(lambda names: tuple(dict.fromkeys(map(str.lower, names))))
]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NUMBERS = BeforeValidator(split, json_schema_input_type=float | list[float])


def setting(description: str, default: Any = None) -> Any:
    return Field(default, description=description)


class Group(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True
    )

    @classmethod
    def by_own_names(cls, given: Mapping[Any, Any]) -> dict[str, Any]:
        """A key may also be spelt as its flag is, in any letter case."""
        names = {
            flag.strip("-").replace("-", "_"): n for n in cls.model_fields for flag in cls.flags(n)
        }
        names |= {name: name for name in cls.model_fields}
        found: dict[str, Any] = {}
        for key, value in given.items():
            plain = str(key).strip().lower().replace("-", "_")
            if plain not in names:
                nearest = names[get_close_matches(plain, names, 1, 0)[0]]
                raise UsageError(f"there is no setting {key!r}; the nearest is {nearest!r}")
            if found.setdefault(names[plain], value) is not value:
                raise UsageError(f"the setting {names[plain]!r} is given twice")
        return found

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {key: value for key, value in cls.by_own_names(given).items() if value is not None}

    @classmethod
    def checked(cls, /, **given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = max(error.errors(), key=lambda each: len(each["loc"]))
            name = str(problem["loc"][0])
            inner = (
                each
                for each in problem["loc"][1:]
                if str(each).isidentifier() and each not in _TYPES
            )
            found = "" if problem["type"] == "missing" else f", not {problem['input']!r}"
            where = f"{'.'.join([name, *map(str, inner)])} ({cls.flags(name)[0]})"
            raise UsageError(f"{where}: {problem['msg']}{found}") from None

    @classmethod
    def flag(cls, name: str) -> Flag:
        found = (each for each in cls.model_fields[name].metadata if isinstance(each, Flag))
        return next(found, Flag())

    @classmethod
    def flags(cls, name: str) -> tuple[str, ...]:
        return cls.flag(name).names or (f"--{name.replace('_', '-')}",)

    def given_of(self, group: type[Group]) -> list[str]:
        """The flags of that group that are not at their defaults."""
        fields = group.model_fields.items()
        return [self.flags(name)[0] for name, f in fields if getattr(self, name) != f.default]
