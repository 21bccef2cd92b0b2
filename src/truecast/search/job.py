"""One run, from a model to the candidates that go into its bundle."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from truecast import memory
from truecast.bundle.keepsakes import INPUTS, LABELS, PYTORCH, save_keepsakes
from truecast.bundle.manifest import PROCESSOR, TOKENIZER, Environment, Manifest
from truecast.bundle.report import Pictures
from truecast.bundle.summary import DEMONSTRATION
from truecast.bundle.writing import sha256
from truecast.capture.devices import require_device
from truecast.capture.probing import Probe
from truecast.checks.budgets import check_limits, get_limit
from truecast.errors import CheckError, UsageError
from truecast.extras import is_installed, version_of
from truecast.search.bench import Bench
from truecast.search.candidates import Entry, Workshop
from truecast.search.evidence import FEWEST, Evidence, Stored, Use
from truecast.search.fidelity import CONSTANT_OUTPUTS, Fidelity
from truecast.search.output_metrics import resolve_output_kinds
from truecast.search.pictures import pictures
from truecast.search.proof import Proof
from truecast.search.range_narrowing import describe_narrowing
from truecast.search.range_samples import RangeSampler, RangeSamples
from truecast.search.reference_outputs import ReferenceOutputs
from truecast.search.side_file import side_text
from truecast.search.subject import Subject
from truecast.settings import Settings
from truecast.spec import Arrays, OutputSpec, accepts_sizes
from truecast.targets import Target, check_targets
from truecast.targets.hardware import CPU, device_kind
from truecast.targets.onnx.opset import check_opset
from truecast.targets.onnx.translate import DEFAULT_OPSET
from truecast.targets.runnable import FORMATS
from truecast.targets.tensorrt.rules import HIGHEST_OPSET

_LIBRARIES = (
    "truecast",
    "torch",
    "onnx",
    "onnxscript",
    "onnxruntime",
    "openvino",
    "nncf",
    "executorch",
    "numpy",
)
_MOST_PICTURES = 3
_COPIES_IN_MEMORY = 1.1  # a runtime's own, beside the model


def _device_of(target: Target, settings: Settings) -> str:
    """Unless told otherwise, TensorRT's engine is built wherever that can be done."""
    if target.name == "tensorrt" and "device" not in settings.model_fields_set and not settings.ray:
        with suppress(UsageError):
            target.require_device("cuda")
            return "cuda"
    return settings.device


class Job(ABC):
    command: str
    is_search: bool
    """Only then is the opset raised for speed, and not just where a precision needs it."""

    def __init__(
        self, subject: Subject, settings: Settings, shop: Workshop, progress: Callable[[str], None]
    ) -> None:
        self.notes = list(subject.source.notes)
        self._subject = subject
        self._settings = settings
        self._shop = shop
        self._progress = progress
        self._evidence: Evidence | None = None
        self._require_room()
        self._eager = eager = subject.eager
        self._references = ReferenceOutputs(eager)
        named = settings.judge_as if isinstance(settings.judge_as, dict) else {}
        if unknown := named.keys() - set(eager.output_names):
            raise UsageError(f"there is no output {min(unknown)!r}, only {eager.output_names}")
        self._side_text = side_text(settings.side_file, subject) if settings.side_file else ""
        shop.names = self.file_names(settings)
        shop.wants_full_range = settings.full_range_int8
        shop.plugin_libraries = settings.plugin_library
        for target in self.targets(settings):
            shop.devices[target.name] = _device_of(target, settings)
            if target.needs_bounds and (names := [n for n, a in eager.axes.items() if not a.high]):
                raise UsageError(
                    f"{target.name} needs an upper end for the axis {names[0]!r}: give it a range, "
                    f"as in {names[0]}=1..16"
                )
        self._reader, self._data = subject.reader, subject.data()
        self._proof = Proof(eager, shop, settings.opset or DEFAULT_OPSET, settings.seed, progress)

    @classmethod
    def check(cls, settings: Settings) -> None:
        """All that needs no model."""
        check_targets(settings.target, settings.precision)
        check_opset(DEFAULT_OPSET if settings.opset is None else settings.opset)
        check_limits(settings.budget)
        cls.file_names(settings)
        if settings.ray and settings.device != CPU:
            raise UsageError(
                "a search on Ray runs its files on CPUs; for a device, use build --ray"
            )
        for target in cls.targets(settings):
            target.require_device(settings.device)
        if device_kind(settings.device) == "cuda":
            require_device(settings.device)
        if "tensorrt" in settings.target and (settings.opset or 0) > HIGHEST_OPSET:
            raise UsageError(f"TensorRT takes opsets up to {HIGHEST_OPSET}, not {settings.opset}")
        for library in settings.plugin_library:
            if not library.is_file():
                raise UsageError(f"--plugin-library {library} does not exist")

    @classmethod
    @abstractmethod
    def targets(cls, settings: Settings) -> list[Target]: ...

    @classmethod
    def file_names(cls, settings: Settings) -> dict[str, str]:
        if isinstance(settings.file_name, dict):
            raise UsageError("a search names its own files; --file-name gives what they start with")
        name = Path(settings.file_name or "model")
        return {"": name.stem if name.suffix in FORMATS else name.name}

    @abstractmethod
    def run(self) -> Entry:
        """Gives the best."""

    @abstractmethod
    def _copies_on_disk(self) -> float:
        """Of the weights, at the least."""

    def _require_room(self) -> None:
        weights = self._subject.weight_bytes
        for what, copies, free in (
            ("memory", _COPIES_IN_MEMORY, memory.available()),
            ("disk space", self._copies_on_disk(), shutil.disk_usage(self._shop.scratch).free),
        ):
            if copies * weights > free:
                raise UsageError(
                    f"with {weights / 1e9:.2f} GB of weights this needs "
                    f"{copies * weights / 1e9:.2f} GB more {what}, and {free / 1e9:.2f} GB is free"
                )

    def _read(self, use: Use) -> str | None:
        """Gives what the data lacks for a verdict."""
        if (data := self._data) is None:
            return f"at least {FEWEST} samples are needed, and none was given"
        self._progress("Reading the data")
        folder = self._shop.new_folder()
        self._evidence = Evidence(
            data,
            self._eager.inputs,
            folder,
            self._settings.seed,
            use,
            (),
            self._settings.calibration_samples,
        )
        self.notes += [DEMONSTRATION] if data.is_demonstration and use != "verdict" else []
        self.notes += data.notes
        return self._evidence.shortage

    def _establish(self) -> None:
        if self.is_search or self._settings.target or self._settings.precision:
            self._shop.prepare(self.targets(self._settings))
        if self._evidence is None:
            self._read("verdict")
        samples = self._evidence.all_samples if self._evidence else []
        self._exact = self._proof.establish(self._settings.verify_at, samples)
        self._references.add_probes(self._proof.prober.probes)
        self._bench = Bench(
            self._proof,
            self._exact,
            self._shop,
            self._evidence,
            lambda: self._fidelity,
            lambda: self._range_samples,
            lambda draft: self._settings.opset is not None or bool(draft and not self.is_search),
            self._progress,
        )
        if (doubt := self._proof.doubt()) and not self._settings.allow_unverified:
            raise CheckError(f"{doubt}, or pass --allow-unverified to write the file all the same")

    @cached_property
    def _outputs(self) -> list[OutputSpec]:
        specs = self._subject.with_kinds(self._proof.outputs(), self._settings.judge_as)
        return resolve_output_kinds(specs, self._proof.prober.probes, self._settings)

    @cached_property
    def _fidelity(self) -> Fidelity:
        assert self._evidence is not None
        limits = {spec.name: get_limit(spec.kind, self._settings.budget) for spec in self._outputs}
        return Fidelity(
            self._references, self._evidence, self._outputs, limits, self._shop, self._progress
        )

    def _prepare_evaluation(self) -> str | None:
        """Fit the metrics and stratify the splits. Return why no lossy file can be verified."""
        if not self._fidelity.metrics.can_fail:
            return CONSTANT_OUTPUTS
        self.notes += self._fidelity.metrics.notes
        self._fidelity.stratify_splits()
        return None

    def _create_range_sampler(self, sources: Sequence[Stored]) -> RangeSampler:
        prober, paths = self._proof.prober, self._proof.capture.paths
        return RangeSampler(self._references, sources, prober, paths, self._shop.new_folder())

    @cached_property
    def _range_samples(self) -> RangeSamples:
        assert self._evidence is not None
        self._progress("Making samples across the ranges of the dynamic axes")
        sampler = self._create_range_sampler(self._evidence.verdict)
        return sampler.build_samples(self._settings.verify_at, self._evidence.all_samples)

    def enforce_ranges(self) -> None:
        for entry in self._bench.passing:
            inputs = entry.inputs or self._eager.inputs
            self._bench.guard(entry)
            if inputs != self._eager.inputs:
                self._proof.keep_probe_inside(inputs)
                self.notes.append(describe_narrowing(entry.id, inputs, entry.range_failure))

    def _get_kept_outputs(self, entry: Entry, probe: Probe) -> Arrays:
        """Return no outputs for a probe outside the range to which `entry` was narrowed."""
        if not accepts_sizes(entry.inputs or self._eager.inputs, probe.sizes):
            return []
        if probe.inputs_file in entry.kept:
            return entry.kept[probe.inputs_file]
        (outputs,) = self._shop.run(entry, [probe.inputs_file])
        if isinstance(outputs, str):
            raise CheckError(f"{entry.id} fails on {probe}: {outputs}")
        return outputs

    def side_files(self) -> list[Path]:
        folder, passing = self._shop.new_folder(), self._bench.passing
        if self._settings.side_file:
            (folder / self._settings.side_file.name).write_text(self._side_text, encoding="utf-8")
        if tokenizer := self._reader.tokenizer:
            (folder / TOKENIZER).write_text(tokenizer.definition, encoding="utf-8")
        if processor := self._reader.processor or self._reader.sound:
            (folder / PROCESSOR).write_text(processor.definition, encoding="utf-8")
        kept: dict[str, dict[str, Arrays]] = {
            f"probe{number}": {INPUTS: probe.inputs, PYTORCH: probe.outputs}
            | {entry.id: self._get_kept_outputs(entry, probe) for entry in passing}
            for number, probe in enumerate(self._proof.keepsakes)
        }
        samples = (
            self._evidence.verdict[: self._settings.keep_samples or 0] if self._evidence else []
        )
        for number, sample in enumerate(samples):
            answers, labels = self._references.get_outputs(sample), [np.array(sample.labels, int)]
            kept[f"sample{number}"] = {INPUTS: sample.inputs, PYTORCH: answers, LABELS: labels}
        save_keepsakes(kept, folder)
        return sorted(folder.iterdir())

    def pictures(self, best: Entry) -> Pictures:
        if not self._settings.pictures:
            return {}
        if not any(each.kind == "image" for each in self._outputs):
            self.notes.append("There are no pictures, since no output is judged as an image.")
        worst = {each.name: file for file, each in list(best.worst.items())[:_MOST_PICTURES]}
        samples = worst or {"the example": self._proof.prober.example.inputs_file}
        return pictures(best, samples, self._outputs, self._eager, self._shop)

    def artifact_files(self) -> list[Path]:
        return [file for entry in self._bench.passing for file in entry.files]

    def manifest(self, best: Entry, side_files: Sequence[Path]) -> Manifest:
        evidence, settings, bench = self._evidence, self._settings, self._bench
        on_sample_photos = bool(evidence and evidence.is_demonstration)
        if any("int8" in e.precision for e in bench.passing) and settings.full_range_int8:
            self.notes.append("With --full-range-int8, int8 can be wrong on x86 without VNNI.")
        return Manifest(
            best=best.id,
            artifacts=[
                entry.as_artifact(on_sample_photos, self._eager.inputs) for entry in bench.passing
            ],
            rejected=[entry.as_rejection() for entry in bench.entries if entry.rejection],
            side_files={file.name: sha256(file) for file in side_files},
            model=self._subject.source.name,
            opset=self._proof.opset,
            objective=settings.objective if bench.pytorch_timing else None,
            timed_at=dict(bench.timed_on.sizes) if bench.pytorch_timing else {},
            inputs=self._eager.inputs,
            outputs=self._outputs,
            preprocessing=self._reader.preprocessing,
            embedded=self._subject.embedding.how if self._subject.embedding else None,
            is_pixel_range_assumed=self._reader.is_range_assumed,
            inputs_outside_pixel_range=list(self._reader.range_conflicts),
            needs_processor=self._reader.processor is not None,
            example_sizes=self._eager.example_sizes,
            sensitivity=bench.sensitivity,
            classes=list(self._reader.classes),
            repairs=[*self._subject.adjustments(), *self._proof.repairs],
            probing=self._proof.probing(),
            data=evidence.use() if evidence else None,
            pytorch_timing=bench.pytorch_timing,
            notes=[*self.notes, *self._proof.caveats()],
            environment=Environment(
                cpu=self._shop.hardware.cpu,
                node=self._shop.node_name,
                threads=self._shop.threads,
                seed=settings.seed,
                versions={name: version_of(name) for name in _LIBRARIES if is_installed(name)},
            ),
            metadata=settings.metadata,
        )
