"""`zip` and `next` for loops of no fixed length.

One traced iteration stands for all, so a plain iterator would give its first item to each.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from truecast.capture.sequences import Collected

if TYPE_CHECKING:
    from truecast.capture.trace import Trace


def _reject_iterator(iterable: object) -> NoReturn:
    raise ValueError(
        f"a loop of no fixed length takes items from a Python {type(iterable).__name__}, whose "
        "position a file cannot keep; index a tensor with the loop's counter"
    )


def _is_constant(iterable: object) -> bool:
    if isinstance(iterable, list | tuple):
        return len(set(map(id, iterable[:]))) <= 1
    return isinstance(iterable, itertools.repeat)


def advance_iterator(trace: Trace, iterator: Iterator[Any], *default: Any) -> Any:
    trace.latest_index = None
    item = next(iterator, *default)
    is_plain = trace.latest_index is None and not _is_constant(iterator)
    if is_plain and any(loop.was_defined_before(iterator) for loop in trace.running):
        _reject_iterator(iterator)
    return item


def zip_iterables(trace: Trace, *iterables: Iterable[Any], strict: bool = False) -> Iterator[Any]:
    loop_indices: dict[int, Any] = {}

    def record_indices(position: int, iterator: Iterator[Any]) -> Iterator[Any]:
        trace.latest_index = None
        for item in iterator:
            loop_indices[position] = trace.latest_index
            yield item
            trace.latest_index = None

    def create_iterator(iterable: Any) -> Iterator[Any]:
        is_from_loop = isinstance(iterable, Collected) and trace.collector.repeats(iterable)
        return iter(trace.rows(trace.collector.stack(iterable)) if is_from_loop else iterable)

    iterators = map(record_indices, itertools.count(), map(create_iterator, iterables))
    for items in zip(*iterators, strict=strict):
        trace.latest_index = next((x for x in loop_indices.values() if x is not None), None)
        for position, iterable in enumerate(iterables) if trace.latest_index is not None else ():
            if loop_indices[position] is None and not _is_constant(iterable):
                _reject_iterator(iterable)
        yield items
