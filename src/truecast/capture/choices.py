"""An `if` on values with both sides in one trace, so that many in a row do not multiply."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from truecast.capture import markers
from truecast.capture.frames import caller, line_of
from truecast.capture.program import Fork
from truecast.capture.variables import Variables, as_tensor, differing_axes, form_of, is_same

if TYPE_CHECKING:
    from truecast.capture.trace import Trace


def sides(trace: Trace, test: Any) -> Iterator[bool]:
    """Yields True, puts the variables back, yields False, then chooses between the results."""
    is_number = isinstance(test, torch.SymBool | torch.SymInt)
    if not (isinstance(test, Tensor) or (is_number and has_free_unbacked_symbols(test))):
        yield trace.decide_on(test != 0 if isinstance(test, torch.SymInt) else test)
        return
    frame = caller()
    site = (frame.f_code, frame.f_lineno)
    predicate = trace.outside_loops(as_tensor(test)).reshape(()).bool()
    trace.report("branch", "Both sides of a condition on values are in the file")
    trace.choices.add(line := line_of(frame))
    variables = Variables(frame, trace.model)
    before = variables.read()
    tensors = {id(each): each for each in before.values() if isinstance(each, Tensor)}
    saved = {key: tensor.clone() for key, tensor in tensors.items()}

    def give_up() -> NoReturn:
        trace.leave_as_written(*site)

    # By slot for what was rebound, and by `id` for the tensors that were changed in place.
    results: list[dict[Any, Any]] = []
    for side in (True, False):
        versions = {key: tensor._version for key, tensor in tensors.items()}
        lengths = {
            slot: len(each) for slot, each in before.items() if isinstance(each, list | dict)
        }
        trace.open_choices.append(site)
        yield side
        trace.open_choices.pop()
        after = variables.read()
        if any(len(before[slot]) != length for slot, length in lengths.items()):
            give_up()
        written = [key for key, tensor in tensors.items() if tensor._version != versions[key]]
        rebound = {
            slot: value.clone() if isinstance(value, Tensor) else value
            for slot, value in after.items()
            if slot[0] != markers.SIDE and not (slot in before and is_same(before[slot], value))
        }
        results.append({**rebound, **{key: tensors[key].clone() for key in written}})
        for key in written:
            tensors[key].copy_(saved[key])
        for slot in rebound.keys() & before.keys():
            if slot[:-1] not in rebound:
                variables.write(slot, before[slot])

    unchanged: dict[Any, Any] = {**before, **saved}
    pairs = {
        key: [result.get(key, unchanged.get(key)) for result in results]
        for key in (*results[0], *results[1])
        if key in unchanged or all(key in result for result in results)
    }
    pairs = {key: pair for key, pair in pairs.items() if not is_same(*pair)}
    for key, (a, b) in list(pairs.items()):
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            del pairs[key]  # its members are chosen one by one
        elif not form_of(a) or form_of(a) != form_of(b):
            give_up()
    if not pairs:
        return
    if_true, if_false = ([as_tensor(pair[k]) for pair in pairs.values()] for k in (0, 1))
    choice = markers.choice(predicate, if_true, if_false, Fork(line).name)
    for number, (key, a, b) in enumerate(zip(pairs, if_true, if_false, strict=True)):
        value = trace.tagged(markers.chosen(choice, a, sorted(differing_axes(a, b)), str(number)))
        if isinstance(key, int):
            tensors[key].copy_(value)
        else:
            variables.write(key, value if isinstance(pairs[key][0], Tensor) else value.item())
