"""The recipe that repeats a run, for its bundle."""

import json
import os
from pathlib import Path
from typing import Any

from truecast.bundle.manifest import RECIPE
from truecast.search.subject import Subject
from truecast.settings import Settings
from truecast.shapes import InputShape
from truecast.sources.paths import moved


def make_relative_path(bundle: Path, path: Path) -> str:
    """Never by way of the home folder's name, which is the user's own."""
    home = Path.home().resolve()
    if path.is_relative_to(home) and not bundle.is_relative_to(home):
        return str("~" / path.relative_to(home))
    return os.path.relpath(path, bundle)


def write_recipe(
    command: str, subject: Subject, settings: Settings, bundle: Path, scratch: Path
) -> Path:
    """What Python passed as objects cannot be in it, but for the example's shapes."""
    given, eager = subject.given, subject.eager
    stated = settings.model_fields_set & Settings.model_fields.keys() - {"ray"}
    content: dict[str, Any] = {
        "command": command,
        "source": given.model if isinstance(given.model, str) else None,
    }
    resolved = dict(subject.source.resolved_settings)
    content["source"] = resolved.pop("source", content["source"])
    settings = settings.model_copy(update=resolved)
    content |= settings.model_dump(mode="json", include=stated, fallback=str) | {"out": str(bundle)}
    if (given.example is not None or given.dynamic is not None) and not settings.inputs:
        sizes = eager.example_sizes
        content["inputs"] = [str(InputShape.of(s.name, s, sizes)) for s in eager.own_inputs]
    relative = moved(content, Path.cwd(), lambda path: make_relative_path(bundle, path.resolve()))
    (scratch / RECIPE).write_text(json.dumps(relative, indent=1) + "\n", encoding="utf-8")
    return scratch / RECIPE
