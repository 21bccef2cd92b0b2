"""A flat file of metadata, for whatever consumes a bundle."""

import io
import json
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from truecast.errors import UsageError
from truecast.search.subject import Subject
from truecast.settings import SideFile
from truecast.sources.parts import member


def _plain(value: Any) -> Any:
    """Of a config object, a tensor or a namespace."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "items"):
        return dict(value.items())
    if hasattr(value, "__iter__"):
        return list(value)
    own = getattr(value, "__dict__", None)
    return (
        str(value)
        if own is None or callable(value)
        else {k: v for k, v in own.items() if k[0] != "_"}
    )


def side_text(wanted: SideFile, subject: Subject) -> str:
    content: dict[str, Any] = {}
    for path in wanted.attributes:
        step = partial(member, what=f"the side file's {path}")
        value = to_jsonable_python(
            reduce(step, path.split("."), subject.source.model), fallback=_plain
        )
        content |= value if isinstance(value, Mapping) else {path.rpartition(".")[2]: value}
    sizes = subject.eager.signature.named_sizes
    for key, axes in wanted.sizes.items():
        if unknown := set(axes) - sizes.keys():
            raise UsageError(
                f"the side file names the axis {min(unknown)!r}, but there are {list(sizes)}"
            )
        content[key] = [sizes[name] for name in axes]
    content |= wanted.values
    if wanted.name.endswith(".json"):
        return json.dumps(content, indent=1) + "\n"
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = False
    writer.dump(content, text)
    return text.getvalue()
