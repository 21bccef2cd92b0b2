"""`export` and `optimize`."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from truecast.bundle.loading import Bundle
from truecast.errors import UsageError
from truecast.memory import fewer_collections
from truecast.settings import Searching, Settings

if TYPE_CHECKING:
    from torch import nn

    from truecast.capture.signature import Dynamic

Place = str | os.PathLike[str]


def export(
    model: "nn.Module | Place",
    example: Any = None,
    *,
    dynamic: "Dynamic | None" = None,
    data: Iterable[Any] | Place | None = None,
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> Bundle:
    """Write exactly these targets and precisions (ONNX in fp32 by default), each verified."""
    for name in sorted(Searching.model_fields.keys() & settings.keys()):
        if settings[name] is not None:
            raise UsageError(f"{name} steers a search, so it belongs to optimize")
    given = settings | {"example": example, "data": data}
    return _run("export", model, dynamic, given, progress)


def optimize(
    model: "nn.Module | Place",
    example: Any = None,
    *,
    dynamic: "Dynamic | None" = None,
    data: Iterable[Any] | Place | None = None,
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> Bundle:
    """Search runtimes and precisions, and keep the fastest file that passes."""
    given = settings | {"example": example, "data": data}
    return _run("optimize", model, dynamic, given, progress)


@fewer_collections()
def _run(
    command: str,
    model: Any,
    dynamic: "Dynamic | None",
    given: dict[str, Any],
    progress: Callable[[str], None] | None,
) -> Bundle:
    progress = progress or (lambda _: None)
    progress(f"Loading {model if isinstance(model, str | os.PathLike) else 'the exporters'}")
    from truecast.search.producing import make_bundle  # these take seconds to import
    from truecast.search.subject import Given

    return make_bundle(command, *Given.sorted(Settings, model, dynamic, given), progress)
