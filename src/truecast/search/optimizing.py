"""`optimize`: the best file that passes."""

from collections.abc import Sequence

from truecast import memory
from truecast.errors import CheckError, UsageError
from truecast.extras import install_hint, is_installed
from truecast.search.candidates import Entry
from truecast.search.choice import choose
from truecast.search.clock import Clock
from truecast.search.evidence import Stored
from truecast.search.exploration import Exploration
from truecast.search.job import Job
from truecast.search.timing import crowding
from truecast.settings import EXACT, Settings
from truecast.spec import Sizes, batch_axis, describe_sizes, element_count
from truecast.targets import SEARCHED, TARGETS, Target
from truecast.targets.hardware import CPU, device_kind

_FOR_SPEED = ("bf16", "int8", "int8-dynamic")
_FOR_GPUS = ("fp16", "bf16", "int8")
_FOR_SIZE = ("fp16", "int8", "int8-dynamic", "w8", "w4")
_THROUGHPUT_BATCH = 8
_SHARE_FOR_VERDICT = 0.25
_RANGE_SECONDS, _RANGE_CALL_COUNT = 25, 1000
_COPIES_ON_DISK = 3


class Optimization(Job):
    command = "optimize"
    is_search = True

    @classmethod
    def targets(cls, settings: Settings) -> list[Target]:
        usual = [name for name in SEARCHED if device_kind(settings.device) in TARGETS[name].devices]
        return [TARGETS[name] for name in settings.target or usual]

    def _copies_on_disk(self) -> float:
        return _COPIES_ON_DISK

    def run(self) -> Entry:
        clock = Clock(self._settings.time_budget, self._progress)
        sizes = self._timed_sizes()
        wanted = self._search_space()
        lacks_engine = self._shop.devices.get("tensorrt") == CPU
        wanted = [each for each in wanted if not (lacks_engine and each[0].name == "tensorrt")]
        lossy = [(target, precision) for target, precision in wanted if precision != EXACT]
        if lossy and (shortage := self._read("choice")):
            self.notes.append(
                f"Only exact files were tried. To unlock int8, pass data: {shortage}."
            )
            lossy = []
        prober = self._proof.prober
        timed_on = prober.example if sizes == prober.example.sizes else prober.probe(sizes)
        if timed_on is None:
            raise UsageError(f"the model itself cannot run at {describe_sizes(sizes)}")
        self._establish()
        bench = self._bench
        bench.timed_on = timed_on
        exploration = Exploration(bench, self._proof, self._settings, clock, self._progress)
        exploration.exact([t for t, precision in wanted if precision == EXACT], self._exact)
        if lossy and self._evidence:
            verdict_seconds = _SHARE_FOR_VERDICT * self._settings.time_budget
            has_classes = any(spec.has_classes for spec in self._outputs)
            self._evidence.thin(verdict_seconds / (2 * prober.call_seconds), has_classes)
            if reason := self._prepare_evaluation():
                self.notes.append(f"Only exact files were tried: {reason}.")
            else:
                clock.reserve = self._estimate_judging_seconds(self._evidence.verdict)
                exploration.lossy(lossy, self._evidence, self._fidelity)
        self.notes += exploration.notes
        bench.time()
        self.notes += crowding(self._subject.threads)
        if self._settings.ray:
            self.notes.append(
                "PyTorch was timed here, not on the node, so speed-ups compare machines too."
            )
        best = choose(bench, self._settings.objective)
        if lacks_engine:
            self.notes.append(
                "Without an engine TensorRT cannot be timed, so its fp32 file did not compete; "
                "export writes its other precisions."
            )
            untimed = bench.enter(self._shop.entry(TARGETS["tensorrt"], EXACT))
            best = best or (None if untimed.rejection else untimed)
        if best is None:
            reasons = "".join(f"\n  {each.id}: {each.rejection}" for each in bench.entries)
            raise CheckError(f"no candidate passed:{reasons}")
        return best

    def _estimate_judging_seconds(self, samples: Sequence[Stored]) -> float:
        """Return the time for the verdict, taking a finalist for twice as fast as PyTorch."""
        batch, call_seconds = batch_axis(self._eager.inputs), self._proof.prober.call_seconds
        reference_count = sum(not self._references.has_outputs(sample) for sample in samples)
        call_count = reference_count + len(samples) * (1 if batch else 0.5)
        range_seconds = (
            min(_RANGE_SECONDS, _RANGE_CALL_COUNT * call_seconds)
            if len(self._eager.axes) > bool(batch)
            else 0
        )
        return call_count * call_seconds + range_seconds

    def _timed_sizes(self) -> Sizes:
        sizes, size = dict(self._eager.example_sizes), self._settings.batch_size
        axis = batch_axis(self._eager.inputs)
        if not size and axis and self._settings.objective == "throughput":
            size = max(sizes[axis.name], axis.at_most(_THROUGHPUT_BATCH))
        if size and axis and axis.allows(size):
            sizes[axis.name] = size
        elif size and self._eager.example[0].shape[:1] != (size,):
            raise UsageError(
                f"the model cannot be timed at a batch size of {size}: make its first axis free, "
                "with a range that holds that size, or pass an example of that size"
            )
        memory.require_room_for(element_count(self._eager.inputs, sizes), f"a batch of {size}")
        return sizes

    def _select_precisions(self, on_cpu: bool) -> set[str]:
        settings = self._settings
        usual = _FOR_SIZE if settings.objective == "size" else _FOR_SPEED if on_cpu else _FOR_GPUS
        lacking = {"bf16"} if on_cpu and not self._shop.hardware.has_bf16 else set()
        return {EXACT, *(settings.precision or usual)} - lacking

    def _search_space(self) -> list[tuple[Target, str]]:
        wanted = [
            (target, precision)
            for target in self.targets(self._settings)
            for precision in target.precisions
            if precision in self._select_precisions(self._shop.devices[target.name] == CPU)
        ]
        needed = dict.fromkeys(module for t, precision in wanted for module in t.needs(precision))
        missing = {module: None for module in needed if not is_installed(module)}
        self.notes += [f"{m} is missing, so it was not tried; {install_hint(m)}" for m in missing]
        return [(t, p) for t, p in wanted if missing.keys().isdisjoint(t.needs(p))]
