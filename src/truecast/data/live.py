"""Arguments that Python can pass as objects, apart from those that are settings."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from truecast.data.files import require_present
from truecast.data.samples import Sample, as_rows
from truecast.data.tensors import inputs_in
from truecast.errors import UsageError
from truecast.settings import Sampling
from truecast.spec import InputSpec

_MAY_BE_LIVE = ("against", "example", "data", "metric")


def _is_place(value: Any) -> bool:
    values = value.values() if isinstance(value, Mapping) and value else [value]
    return all(isinstance(each, str | os.PathLike) for each in values)


def sorted_out[Checked: Sampling](
    group: type[Checked], given: Mapping[str, Any]
) -> tuple[Checked, dict[str, Any]]:
    live = {
        k: v for k, v in given.items() if k in _MAY_BE_LIVE and v is not None and not _is_place(v)
    }
    if "data" in live and not (
        isinstance(live["data"], Iterable) or hasattr(live["data"], "__getitem__")
    ):
        raise UsageError(
            f"data must be a path or an iterable of samples, not {type(live['data']).__name__}"
        )
    plain = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in given.items()}
    settings = group.checked(**(plain | dict.fromkeys(live)))
    require_present(settings)
    return settings, {"against": getattr(settings, "against", None)} | live


def live_rows(items: Iterable[Any], specs: Sequence[InputSpec]) -> Iterator[Sample]:
    """Each item is the inputs, in order or by name, and then any labels."""
    for number, item in enumerate(items):
        yield from as_rows(str(number), *inputs_in(item, specs, f"sample {number}"), specs)
