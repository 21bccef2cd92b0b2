"""Why a capture failed, where, and the smallest change that would help."""

from collections import Counter
from collections.abc import Sequence

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from truecast.capture.eager import Eager
from truecast.capture.frames import place_of_error
from truecast.capture.program import Decision, Path
from truecast.errors import ExportError, summarize
from truecast.spec import Sizes, describe_sizes

_ADVICE = (
    ("numpy", "write this NumPy step with torch functions"),
    (
        "data_ptr",
        "a call into compiled code cannot be traced; write this step with torch functions",
    ),
    ("data pointer", "a call into compiled code cannot be traced; write it with torch functions"),
    ("only some iterations", "append in every iteration, and select afterwards with a mask"),
    ("it returns", "return the same outputs on both sides of the branch"),
    ("ScriptModule", "pass the original nn.Module, not its TorchScript form"),
)


def untraceable(
    error: Exception, eager: Eager, sizes: Sizes, decisions: Sequence[Decision]
) -> ExportError:
    place = place_of_error(error, eager.model)
    cause = summarize(error)
    advice = next(
        (advice for sign, advice in _ADVICE if sign in cause),
        "write this line with tensor operations, or move it out of forward",
    )
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = "Python needs a tensor's value as a plain number"
        advice = "keep the value in a tensor: index or mask with it, or use torch.where"
    if any(size < eager.example_sizes[name] / 2 for name, size in sizes.items()):
        advice = f"if you need no such small sizes, raise the low ends of the ranges; else {advice}"
    shapes = [list(spec.shape_at(sizes)) for spec in eager.inputs]
    forced = [each for each in decisions if not (each.condition or each.follows_eager)]
    side = "".join(
        f", when the condition at {each.place} is {each.outcome}" for each in forced[-1:]
    )
    return ExportError(
        f"the model could not be captured at {place or 'its top level'}, for inputs of shape "
        f"{shapes}{side}: {cause}\nTo fix it: {advice}."
    )


def frozen_axis(decision: Decision, traced: Sizes, other: Sizes) -> ExportError:
    assert decision.pins is not None
    names = " and ".join(decision.pins.axes)
    return ExportError(
        f"the free axis {names} would be frozen at {decision.place}, which needs `{decision.pins}` "
        f"as a plain number: a file traced at {describe_sizes(traced)} would be wrong at "
        f"{describe_sizes(other)}.\nTo fix it: compute that step with tensor operations, or make "
        f"{names} fixed, or give it a range with at most 8 sizes."
    )


def too_many_paths(paths: Sequence[Path], limit: int) -> ExportError:
    outcomes = {(each.place, each.outcome) for path in paths for each in path.decisions}
    counts = Counter(
        each.place.position
        for path in paths
        for each in path.decisions
        if each.place and (each.place, not each.outcome) in outcomes
    )
    busiest = counts.most_common(1)[0][0] if counts else None
    place = next((at for at, _ in outcomes if at and at.position == busiest), "its size checks")
    return ExportError(
        f"the model has more than {limit} ways through it, most of them from the condition at "
        f"{place}.\nTo fix it: run that step always or select with torch.where, or narrow the "
        "ranges of the free axes."
    )
