"""Variable names for the code that runs a file in its stock runtime."""

import keyword
import unicodedata
from collections.abc import Sequence


def _to_identifier(name: str) -> str:
    # Python compares identifiers in NFKC, so two spellings could be one variable.
    characters = unicodedata.normalize("NFKC", name)
    identifier = "".join(c if f"_{c}".isidentifier() else "_" for c in characters)
    if not identifier.isidentifier():
        return f"input_{identifier}"
    is_reserved = keyword.iskeyword(identifier) or identifier in ("__debug__", "__builtins__")
    return f"{identifier}_" if is_reserved else identifier


class SnippetScope:
    """An input whose name is a valid identifier keeps it; every other variable gives way."""

    def __init__(self, input_names: Sequence[str]) -> None:
        valid_names = {name for name in input_names if _to_identifier(name) == name}
        self._used_names = set(valid_names)
        self._variables = {
            name: name if name in valid_names else self.allocate_variable(name)
            for name in input_names
        }

    def allocate_variable(self, name: str) -> str:
        identifier = _to_identifier(name)
        while identifier in self._used_names:
            identifier += "_"
        self._used_names.add(identifier)
        return identifier

    def allocate_import(self, name: str) -> tuple[str, str]:
        """Return the variable for `name`, and the text after `import` that binds it."""
        variable = self.allocate_variable(name)
        return variable, name if variable == name else f"{name} as {variable}"

    def format_arguments(self) -> str:
        return ", ".join(self._variables.values())

    def format_feed(self) -> str:
        items = (f"{name!r}: {variable}" for name, variable in self._variables.items())
        return f"{{{', '.join(items)}}}"
