"""Which sides of the model's conditions some probes take."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import filterfalse
from types import CodeType

from torch import Tensor

from truecast.capture.bytecode import may_test_input
from truecast.capture.coverage import (
    Turn,
    is_one_sided,
    may_be_one_sided,
    recording_turns,
    watching_jumps,
)
from truecast.capture.eager import Eager
from truecast.capture.forms import is_known_alike
from truecast.capture.frames import Line, Place, model_frames
from truecast.capture.probing import Probe
from truecast.capture.program import Branch, Capture, Fork, Path, leaves
from truecast.capture.syntax import goes_on_after_errors, is_assertion
from truecast.search.judge import unchanging_outputs

_MIN_SAMPLE_COUNT = 4


def _is_statically_empty(path: Path, output_index: int) -> bool:
    name = path.program.graph_signature.user_outputs[output_index]
    nodes = path.program.graph.output_node().all_input_nodes
    value = next((node.meta.get("val") for node in nodes if node.name == name), None)
    return isinstance(value, Tensor) and any(isinstance(n, int) and n == 0 for n in value.shape)


def _put_samples_last(probes: Sequence[Probe]) -> list[Probe]:
    return sorted(probes, key=lambda probe: probe.is_sample)


class Reach:
    def __init__(self, eager: Eager, capture: Capture | None) -> None:
        forks = capture.forks if capture else ()
        self._eager = eager
        self._paths = capture.paths if capture else ()
        self._branches = capture.branches if capture else ()
        self._lines = {fork.line for fork in forks if fork.line and not fork.condition}
        self._seen: dict[Probe, set[Turn]] = {}

    def _turns_of(self, probe: Probe) -> set[Turn]:
        if probe not in self._seen:
            with recording_turns(self._lines) as self._seen[probe]:
                self._eager(probe.inputs)
        return self._seen[probe]

    def _is_in_doubt(self, turns: set[Turn]) -> bool:
        return any(may_be_one_sided(line, turns) for line in self._lines)

    def _select_turning(self, probes: Sequence[Probe]) -> tuple[list[Probe], set[Turn]]:
        """Return the probes that add a branch outcome, and all outcomes. Stops at full coverage."""
        selected: list[Probe] = []
        turns: set[Turn] = set()
        is_in_doubt = self._is_in_doubt(turns)
        for probe in _put_samples_last(probes):
            if is_in_doubt and not self._turns_of(probe) <= turns:
                selected.append(probe)
                turns |= self._turns_of(probe)
                is_in_doubt = self._is_in_doubt(turns)
        return selected, turns

    def _turns(self, probes: Sequence[Probe]) -> set[Turn]:
        return self._select_turning(probes)[1]

    def drop_redundant_samples(self, probes: Sequence[Probe]) -> list[Probe]:
        """Return `probes` without the many samples that add no branch outcome and no path."""
        ordered = _put_samples_last(probes)
        needed = {
            *self._select_turning(probes)[0],
            *(next((p for p in ordered if path.takes(p.sizes)), None) for path in self._paths),
            *[probe for probe in probes if probe.is_sample][:_MIN_SAMPLE_COUNT],
        }
        return [probe for probe in probes if not probe.is_sample or probe in needed]

    def count_nonempty_outputs(self, probes: Sequence[Probe]) -> dict[str, int]:
        """Return, for each output that can have elements, the number of probes on which it has."""
        counts = {}
        for index, name in enumerate(self._eager.output_names):
            count = sum(all(probe.output_shapes[index]) for probe in probes)
            paths = self._paths
            if count or not (paths and all(_is_statically_empty(path, index) for path in paths)):
                counts[name] = count
        return counts

    def describe_empty_outputs(self, probes: Sequence[Probe]) -> str | None:
        """Return why no file can be verified, if an output is empty or padding on all `probes`."""
        for name, count in self.count_nonempty_outputs(probes).items():
            if not count:
                return (
                    f"the output {name!r} is empty on every probe, so none of its values was "
                    "compared; pass an example or data on which it is not empty"
                )
        for name in self.find_fill_outputs(probes):
            return (
                f"the output {name!r} holds only its fill value on every probe, since nothing is "
                "selected, so the code that computes it was not compared; pass an example or data "
                "on which something is selected"
            )
        return None

    def find_fill_outputs(self, probes: Sequence[Probe]) -> list[str]:
        """Return the outputs that never change because they pad a selection that is empty."""
        names = unchanging_outputs(probes, self._eager.output_names)
        has_loops = any(path.has_loops for path in self._paths)
        # A probe whose size no other has was compared with none, so it may differ.
        last_by_size = {tuple(probe.sizes.values()): probe for probe in probes}
        for probe in (probes[0], *last_by_size.values()):
            if names:
                fill_names = self._eager.find_fill_outputs(probe.inputs, has_loops)
                names = [name for name in names if name in fill_names]
        return names

    def is_new(self, probe: Probe, others: Sequence[Probe]) -> bool:
        return not self._turns_of(probe) <= self._turns(others)

    def turns_all(self, probes: Sequence[Probe]) -> bool:
        """Whether they surely turn every condition on values both ways."""
        return not self._is_in_doubt(self._turns(probes))

    def missed(self, probes: Sequence[Probe]) -> list[Fork]:
        """Those with a side that they surely do not take."""

        def is_probed(side: Branch | Path) -> bool:
            return any(path.takes(probe.sizes) for path in leaves(side) for probe in probes)

        turns = self._turns(probes)
        by_value = {Fork(line) for line in self._lines if is_one_sided(line, turns)}
        by_size = {
            branch.decision.fork
            for branch in self._branches
            if not (is_probed(branch.if_true) and is_probed(branch.if_false))
        }
        return sorted(by_value | by_size, key=str)


def untraced_tests(eager: Eager, capture: Capture, probes: Sequence[Probe]) -> list[Line]:
    """Those that only the eager form of a model makes, and that all these probes turn one way."""
    if not capture.knows_of_trace:
        return []
    traced = {test for path in capture.paths for test in path.tests}
    files = {filename for path in capture.paths for filename, _ in path.lines}
    files = set(filterfalse(is_known_alike, files))
    ways = defaultdict(set)

    def on_jump(code: CodeType, turn: Turn) -> None:
        if turn[:2] in traced or code.co_filename not in files:
            return
        if goes_on_after_errors(model_frames()) or not is_assertion(Place(*turn.line)):
            ways[code, turn.line, turn.offset].add(turn.way)

    def find_one_sided_tests(selected: Sequence[Probe]) -> list[Line]:
        with watching_jumps(on_jump):
            for probe in selected:
                eager(probe.inputs)
        return [
            line
            for (code, line, offset), taken in ways.items()
            if len(taken) == 1 and may_test_input(code, offset)
        ]

    samples = [probe for probe in probes if probe.is_sample]
    generated = [probe for probe in probes if not probe.is_sample]
    one_sided = find_one_sided_tests([*generated, *samples[:_MIN_SAMPLE_COUNT]])
    return one_sided and find_one_sided_tests(samples[_MIN_SAMPLE_COUNT:])
