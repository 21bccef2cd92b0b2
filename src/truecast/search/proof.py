"""From the model to an exact ONNX file: capture, lower, check, repair, and again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path as FilePath

import numpy as np
import onnx_ir as ir
from torch.export import ExportedProgram

from truecast.bundle.manifest import ProbeCheck, Probing
from truecast.capture.conditions import SizeExpression
from truecast.capture.eager import Eager
from truecast.capture.frames import Place
from truecast.capture.paths import Explorer
from truecast.capture.probing import Probe, Prober
from truecast.capture.program import Path
from truecast.checks.values import TYPICAL
from truecast.errors import CheckError, ExportError, UsageError, WorkerError
from truecast.search import probes
from truecast.search.candidates import Entry, Workshop
from truecast.search.diagnosis import first_departure, untraced_line
from truecast.search.evidence import Stored
from truecast.search.judge import Judge, Miss, summarize_sample_checks
from truecast.search.keeping import add_regression_probes, add_synthetic_probe
from truecast.search.reach import untraced_tests
from truecast.search.unreached import Unreached
from truecast.settings import EXACT
from truecast.spec import (
    Array,
    InputSpec,
    OutputSpec,
    Repair,
    Sizes,
    accepts_sizes,
    batch_axis,
    clamp_sizes,
)
from truecast.targets import TARGETS, Recipe
from truecast.targets.hardware import CPU
from truecast.targets.onnx.editing import forget_sizes
from truecast.targets.onnx.files import save
from truecast.targets.onnx.finish import finish
from truecast.targets.onnx.lower import lower, name_interface
from truecast.targets.onnx.operators.table import has_precise_form
from truecast.targets.onnx.plugins import Bodies
from truecast.targets.onnx.tails import spell_out_sigmoids

_MOST_REPAIRS = 4
_TINY = 1e-2
_WRONG_NOTED_SIZE = "dim_value"  # in the error of ONNX Runtime, which plans its buffers by them


class Proof:
    """The exact ONNX file, from which all others are made, and the probes that they must pass."""

    def __init__(
        self, eager: Eager, shop: Workshop, opset: int, seed: int, progress: Callable[[str], None]
    ) -> None:
        self.eager = eager
        self.opset = opset
        self._shop = shop
        self._spells_out_sigmoids = False
        self._forgets_sizes = False
        self._is_precise = False
        self._bodies = Bodies(opset)
        self._miss: Miss | None = None
        self._progress = progress
        self.keepsakes: list[Probe] = []
        self._sample_count = 0
        self._excused: set[Probe] = set()
        """The probes on which the last exact file that was checked needed an excuse."""
        self.prober = Prober(eager, shop.new_folder(), seed)
        self.unreached = Unreached(eager, shop)
        self._explorer = Explorer(eager, self.prober, progress)

    def establish(self, wanted: Sequence[Sizes], samples: Sequence[Stored]) -> Entry:
        self._progress("Probing the model")
        probes.probe_sizes(self.prober, wanted)
        probes.probe_samples(self.prober, samples)
        self._sample_count = len(samples)
        self.prober.require_free_axes()
        like_example = self.prober.probe(self.prober.example.sizes) or self.prober.example
        self.eager.require_repeatable(like_example.inputs, like_example.outputs)
        exact = self._exact_file()
        # A miss that was excused shows nothing of the side that its probe took.
        telling = [probe for probe in self._judge.probes if probe not in self._excused]
        if self.reach.missed(telling) or not self.reach.turns_all(telling):
            self._progress("Checking the branches that no probe takes")
            self._shop.release(exact)
            covering = self.reach.drop_redundant_samples(telling)
            self.unreached.explore(exact, self.capture.forks, covering)
        self._untraced = untraced_tests(self.eager, self.capture, telling)
        return exact

    def _in_either_form(self) -> Entry:
        try:
            return self._repair()
        except ExportError, CheckError:
            if not self._explorer.take_export_form():
                raise
        self._miss = None
        return self._repair()

    def _exact_file(self) -> Entry:
        try:
            return self._in_either_form()
        except (ExportError, CheckError) as failure:
            if not (self._is_about_batch() and self._explorer.go_by_row()):
                raise
            had_file = self._miss is not None
            try:
                probes.probe_large_batches(self.prober, self.eager)
                return self._in_either_form()
            except (ExportError, CheckError) as second:
                if self._miss and not (had_file or self._is_about_batch()):
                    raise  # it came further, so the batch is not the cause
                if str(second) != str(failure):
                    failure.args = (f"{failure}\nTaking one sample at a time failed too: {second}",)
                raise failure from failure.__cause__

    def _is_about_batch(self) -> bool:
        """Whether running one sample at a time could help. It cannot where one sample fails."""
        axis = batch_axis(self.eager.inputs)
        return bool(axis and (self._miss is None or self._miss.probe.sizes[axis.name] > 1))

    def _repair(self) -> Entry:
        first: Miss | None = None
        for _ in range(1 + _MOST_REPAIRS):
            entry, miss = self._checked_attempt()
            self._miss = miss
            if miss is None:
                return entry
            suspect = self._without_ones(entry, miss.probe) or miss.probe
            self._shop.release(entry)
            if not self._spells_out_sigmoids and self._is_tiny(miss.probe):
                self._spells_out_sigmoids = True
                continue
            if not self._forgets_sizes and _WRONG_NOTED_SIZE in miss.problem:
                self._forgets_sizes = True
                continue
            if self._explorer.keep_idle_conditions():
                continue
            is_stuck = first is not None and first.probe is miss.probe
            if is_stuck or not self._split_at(suspect, miss.probe):
                break
            first = miss
        assert miss is not None
        raise CheckError(f"the ONNX file is not the model: {miss}.{self.explain(entry, miss)}")

    def _checked_attempt(self) -> tuple[Entry, Miss | None]:
        """The slower and more precise lowerings are kept only if they mend a miss."""
        miss = self.check(entry := self._attempt())
        has_choice = any(has_precise_form(path.program) for path in self.capture.paths)
        if miss is None or not miss.is_of_values or self._is_precise or not has_choice:
            return entry, miss
        self._shop.release(entry)
        self._is_precise = True
        second = self.check(entry := self._attempt())
        self._is_precise = second is None or second.probe is not miss.probe
        return entry, second

    def _attempt(self) -> Entry:
        self.capture = self._explorer.capture()
        called = {call.node.op for path in self.capture.paths for call in path.plugin_calls}
        for name, node in self.eager.plugins.items():
            if node.op not in called:
                raise UsageError(f"--plugin {name} is never called by the model")
        self._progress("Writing ONNX")
        model, lowerings = self._lower()
        entry = self._shop.entry(TARGETS["onnx"], EXACT)
        lowerings += self._write(model, entry.path, self.outputs())
        self.repairs = list(dict.fromkeys([*self.capture.repairs, *lowerings]))
        self._progress("Probing the capture")
        self.reach, self.unchanging = probes.probe_values(self.eager, self.prober, self.capture)
        self.keepsakes = self.keepsakes or add_regression_probes(self.prober)
        self._shop.eager_seconds = max(probe.seconds for probe in self.prober.probes)
        self._judge = Judge(self.eager, self.prober.probes)
        return entry

    @staticmethod
    def _is_tiny(probe: Probe) -> bool:
        return any(0 < np.abs(each).max(initial=0) < _TINY for each in probe.outputs)

    def _lower(
        self, drafts: Mapping[Path, ExportedProgram] | None = None
    ) -> tuple[ir.Model, list[Repair]]:
        count = len(self.eager.output_names)
        model, repairs = lower(
            self.capture,
            self.eager.inputs,
            count,
            self.opset,
            self._bodies,
            drafts,
            self._is_precise,
        )
        if self._spells_out_sigmoids and spell_out_sigmoids(model):
            detail = "The last sigmoid is written with exp, to stay exact near zero"
            repairs.append(Repair(kind="operator", detail=detail))
        return model, repairs

    def _write(self, model: ir.Model, path: FilePath, outputs: list[OutputSpec]) -> list[Repair]:
        repairs = finish(model, self.opset)
        self._bodies.attach(model)
        name_interface(model, self.eager.inputs, outputs)
        if self._forgets_sizes:
            forget_sizes(model)
        save(model, path)
        return repairs

    def write_draft(self, drafts: Mapping[Path, ExportedProgram], path: FilePath) -> FilePath:
        self._write(self._lower(drafts)[0], path, self.outputs())
        return path

    def check(self, entry: Entry) -> Miss | None:
        self._progress(f"Checking {entry.id}")
        has_cache = entry.target.cache_workarounds and entry.is_exact and entry.device == CPU
        order_miss = self._select_cache_workaround(entry) if has_cache else None
        return self._check_probes(entry) or order_miss

    def _select_cache_workaround(self, entry: Entry) -> Miss | None:
        """Give `entry` the first options under which the order of its inputs does not matter."""
        own_options = entry.options
        for options in ({}, *entry.target.cache_workarounds):
            entry.options = {**own_options, **options}
            if not (miss := self._check_after_smallest_input(entry)):
                return None
        entry.options = own_options
        self._shop.release(entry)
        return miss

    def _check_probes(self, entry: Entry) -> Miss | None:
        chosen = self._judge.probes
        checks: list[ProbeCheck] = []
        if not entry.is_exact:
            typical = [probe for probe in chosen if probe.style == TYPICAL.name] or chosen[:1]
            chosen = [*typical, *self.keepsakes, *(p for p in chosen if p.has_identifiers)]
        results = self._results(entry, chosen)
        try:
            if not entry.is_exact:
                return self._judge.form(chosen, results, checks)
            miss = self._judge.exact(results, checks)
            graded = zip(chosen, checks, strict=False)
            self._excused = {probe for probe, check in graded if check.grade == "excused"}
            return miss
        except WorkerError as error:
            return Miss(self.prober.example, f"it {error}")
        finally:
            entry.checks += summarize_sample_checks(chosen, checks)

    def _check_after_smallest_input(self, entry: Entry) -> Miss | None:
        """Load the file anew and give it the smallest probe first, and then the example."""
        example = self.prober.example
        smallest = min(self.prober.generated_probes, key=lambda p: self.prober.elements(p.sizes))
        if smallest.sizes == example.sizes:
            return None
        self._shop.release(entry)
        try:
            _, outputs = self._shop.run(entry, [smallest.inputs_file, example.inputs_file])
        except WorkerError as error:
            return Miss(smallest, f"it {error}")
        if isinstance(outputs, str) or any(
            c.grade == "miss" for c in self._judge.checks(example, outputs)
        ):
            return Miss(example, f"its outputs are wrong if the first input was {smallest}")
        return None

    def _results(self, entry: Entry, chosen: Sequence[Probe]) -> Iterator[list[Array] | str]:
        results = self._shop.run(entry, [probe.inputs_file for probe in chosen])
        for probe, outputs in zip(chosen, results, strict=True):
            if probe in self.keepsakes and not isinstance(outputs, str):
                entry.kept[probe.inputs_file] = outputs
            yield outputs

    def _broken_by(self, probe: Probe) -> list[SizeExpression]:
        guards = (
            g for path in self.capture.paths if path.takes(probe.sizes) for g in path.guards()
        )
        return [each for each in guards if not each.holds(probe.sizes)]

    def _without_ones(self, entry: Entry, probe: Probe) -> Probe | None:
        """The probe with 2 for each size of 1, if it misses as well: they are not the cause."""
        axes = self.eager.axes
        sizes = {
            name: 2 if n == 1 and axes[name].allows(2) else n for name, n in probe.sizes.items()
        }
        if sizes == probe.sizes or not self._broken_by(probe):
            return None
        if not ((other := self.prober.probe(sizes)) and self._broken_by(other)):
            return None
        with suppress(WorkerError):
            results = self._shop.run(entry, [other.inputs_file])
            return other if Judge(self.eager, [other]).exact(results, []) else None
        return None

    def _split_at(self, probe: Probe, first_missed: Probe) -> bool:
        """If the trace assumed something of the sizes that this probe breaks, trace that too."""
        ones = [SizeExpression.axis_is(name, 1) for name, size in probe.sizes.items() if size == 1]
        # A guard that passing probes break as well is less likely to be the cause.
        passed = self._judge.probes[: self._judge.probes.index(first_missed)]
        passed = [each for each in passed if not each.is_sample]
        suspects = sorted(
            [*ones, *self._broken_by(probe)],
            key=lambda each: (
                sum(each.holds(p.sizes) == each.holds(probe.sizes) for p in passed),
                not each.says_one,  # a size that is 1 is taken for fixed
            ),
        )
        return any(self._explorer.split(each, probe.sizes) for each in suspects)

    def explain(self, entry: Entry, miss: Miss) -> str:
        self._progress("Looking for the cause")
        passed = None if miss.probe is self.prober.example else self.prober.example
        if line := untraced_line(self.eager, self.capture, miss.probe, passed):
            return f" {line}"
        if not self.capture.has_one_graph and (broken := self._broken_by(miss.probe)):
            axes = " and ".join(sorted({name for each in broken for name in each.axes}))
            return (
                f" These sizes break what PyTorch assumed of {axes} while tracing.\nTo fix it: "
                "pass a larger example that is not square, or narrow the ranges."
            )

        def run(model: ir.Model) -> Array | None:
            tapped = exact = self._shop.entry(TARGETS["onnx"], EXACT)
            try:
                self._write(model, exact.path, [OutputSpec(name="tap", dtype="float32", shape=())])
                if entry.target is not exact.target:
                    tapped = self._shop.entry(entry.target, EXACT)
                    self._shop.build(tapped, exact.path, Recipe(precision=EXACT), exact.size_bytes)
                (outputs,) = self._shop.run(tapped, [miss.probe.inputs_file])
            except WorkerError, ExportError:
                return None
            finally:
                self._shop.release(tapped)
                for file in {*exact.files, *tapped.files}:
                    file.unlink()
            return None if isinstance(outputs, str) else outputs[0]

        model = self._lower()[0]
        return " " + first_departure(self.eager, model, miss.probe, run, miss.is_of_values)

    def doubt(self) -> str | None:
        """Why no file can count as verified, and what would help."""
        if reason := self.reach.describe_empty_outputs(self.prober.probes):
            return reason
        if len(self.unchanging) == len(self.eager.output_names):
            return (
                "the model gave the same answer to every probe, so no check could fail and none "
                "proves anything; load trained weights or pass a real example"
            )
        for fork, reason in self.unreached.unchecked.items():
            remedy = (
                "narrow the ranges, or name sizes that take it with --verify-at"
                if fork.condition
                else "pass an example that takes it"
            )
            return f"no probe takes one side of {fork}, and {reason}; {remedy}"
        for line in self._untraced:
            return (
                f"the model skips a test at {Place(*line)} when it is traced, and no probe takes "
                "its other side; make that test when exporting too, or give an input that takes it"
            )
        return None

    def caveats(self) -> list[str]:
        """What the probes could not show."""
        unchecked = self.unreached.unchecked
        notes = [f"One side of {fork} is unchecked: {why}." for fork, why in unchecked.items()]
        notes += [
            f"No probe takes one side of {fork}, so it was checked with the condition negated."
            for fork in self.unreached.negated
            if fork not in unchecked
        ]
        notes += [
            f"The output {name!r} was the same for every probe, so its check proves nothing."
            for name in self.unchanging
        ]
        if (compared_count := self.count_compared_samples()) < self._sample_count:
            notes.append(
                f"Exact files were compared on {compared_count} of {self._sample_count} samples, "
                "the most extreme first; the rest exceeded the time or memory limit."
            )
        if self.prober.left_out:
            notes.append(
                f"The model takes {self.prober.call_seconds:.0f} s a call, so it got "
                f"{len(self.prober.generated_probes)} probes, fewer than usual."
            )
        for name, sizes in self.probing().sizes.items():
            if (high := self.eager.axes[name].high) and sizes[-1] < high:
                notes.append(f"The axis {name!r} was probed up to {sizes[-1]}, not {high}.")
        return list(dict.fromkeys(notes))

    def keep_probe_inside(self, inputs: Sequence[InputSpec]) -> None:
        """Add a regression probe that a file with the narrowed `inputs` accepts, if none does."""
        if not any(accepts_sizes(inputs, probe.sizes) for probe in self.keepsakes):
            sizes = clamp_sizes(inputs, self.prober.example.sizes)
            self.keepsakes += filter(None, [add_synthetic_probe(self.prober, sizes)])

    def count_compared_samples(self) -> int:
        return sum(probe.is_sample for probe in self.prober.probes)

    def probing(self) -> Probing:
        found = self.prober.generated_probes
        return Probing(
            sizes={
                name: sorted({probe.sizes[name] for probe in found}) for name in self.eager.axes
            },
            count=len(found),
            sample_count=self.count_compared_samples(),
            rejected_by_model=len(self.prober.rejections),
        )

    def outputs(self) -> list[OutputSpec]:
        return self.prober.outputs()
