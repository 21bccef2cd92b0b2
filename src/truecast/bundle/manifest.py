"""`manifest.json`: what a bundle holds, and how each claim in it was shown."""

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ValidationError, model_validator

from truecast.checks.budgets import Budget
from truecast.checks.exact import Grade
from truecast.errors import UsageError
from truecast.spec import InputSpec, OutputSpec, Preprocessing, Record, Repair
from truecast.targets.runnable import Runnable

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
REPORT = "report.html"
TOKENIZER = "tokenizer.json"
PROCESSOR = "preprocessor_config.json"
RECIPE = "recipe.json"
RESULTS = "results.json"
_NOTABLE_RATIO = 1.2


def _inside_bundle(path: str) -> str:
    if any(
        form.anchor or ".." in form.parts for form in (PurePosixPath(path), PureWindowsPath(path))
    ):
        raise ValueError(f"{path!r} points outside the bundle")
    return path


RelativePath = Annotated[str, AfterValidator(_inside_bundle)]


class ProbeCheck(Record):
    """One probe's result, for the output that came off worst."""

    sizes: dict[str, int]
    values: str
    output: str
    grade: Grade | Literal["same form"]
    error: float | None = None
    note: str | None = None
    """The problem, or the excuse."""


class LossCheck(Record):
    """A lossy file's distance from PyTorch, for one output, on one part of the data."""

    stage: Literal["choice", "verdict", "range"]
    budget: Budget
    batch_size: int | None
    samples: int
    mean_loss: float
    bound: float | None = None
    class_mean_loss: float | None = None
    """The mean over the predicted classes, in which a rare class counts as much as a common one."""
    class_bound: float | None = None
    confidence: float | None = None
    sizes: dict[str, int] = {}
    """For the stage `range`, the sizes to which the samples were brought."""

    def __str__(self) -> str:
        text = self.budget.show_against_limit(self.mean_loss)
        if self.worst_mean > _NOTABLE_RATIO * self.mean_loss:
            text += f", by class {self.budget.show(self.worst_mean)}"
        return text if self.bound is None else f"{text}, bound {self.budget.show(self.worst_loss)}"

    @property
    def worst_mean(self) -> float:
        return max(self.mean_loss, self.class_mean_loss or 0)

    @property
    def worst_loss(self) -> float:
        return max(self.worst_mean, self.bound or 0, self.class_bound or 0)

    @property
    def share_of_budget(self) -> float:
        return self.worst_loss / self.budget.allowed_loss


class Accuracy(Record):
    samples: int
    pytorch_top1: float
    top1: float


class WorstSample(Record):
    name: str
    output: str
    error: str


class Timing(Record):
    p50_ms: float
    round_medians_ms: list[float]
    speedup: float = 1.0
    """PyTorch's `p50_ms` over this one."""


class Candidate(Record):
    id: str
    runtime: str
    precision: str
    options: dict[str, str]
    steps: list[str] = []
    """The rewrites and lossy changes that truecast itself made."""
    device: str = "cpu"
    details: dict[str, Any] = {}
    """What is particular to its target."""
    size_bytes: int | None = None
    checks: list[ProbeCheck] = []
    losses: list[LossCheck] = []
    range_losses: list[LossCheck] = []
    """At each size that was tried across the ranges, the worst output's."""
    accuracy: Accuracy | None = None
    timing: Timing | None = None


class Artifact(Candidate):
    path: RelativePath
    files: dict[RelativePath, str]
    """Each of its files, with its SHA-256."""
    status: Literal["verified", "unverified"]
    verified_on: str
    inputs: list[InputSpec] | None = None
    """The shapes that it accepts, where they are fewer than the model's."""
    worst_samples: list[WorstSample] = []
    demonstration: bool = False
    """It was judged on the sample photos, which are no evidence for any real use."""

    @model_validator(mode="after")
    def _has_a_digest(self) -> Self:
        if self.path not in self.files:
            raise ValueError(f"{self.path!r} is not among its files")
        return self

    def runnable(
        self, folder: Path, threads: int | None = None, plugin_libraries: tuple[Path, ...] = ()
    ) -> Runnable:
        return Runnable(
            path=folder / self.path,
            options=tuple(self.options.items()),
            threads=threads,
            device=self.device,
            plugin_libraries=plugin_libraries,
        )


class Rejection(Candidate):
    reason: str
    passed: bool = False
    """It passed every check that it was given, and another file was selected."""


class Probing(Record):
    sizes: dict[str, list[int]]
    """For each free axis, the sizes that were probed."""
    count: int
    sample_count: int = 0
    """How many of the user's samples the exact files were compared on."""
    rejected_by_model: int


class DataUse(Record):
    calibration: int
    choice: int
    verdict: int
    demonstration: bool
    assumed_pixel_range: tuple[int, int] | None = None
    """How images were read, where nothing stated the model's preprocessing."""
    fitted_on: list[str] = []
    """Digests of the samples that shaped the lossy files, which an evaluation must leave out."""


class Environment(Record):
    cpu: str
    """On which the files were checked and timed."""
    node: str | None = None
    """Its name in a Ray cluster."""
    threads: int
    seed: int
    versions: dict[str, str]


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    best: str
    artifacts: list[Artifact]
    rejected: list[Rejection]
    side_files: dict[RelativePath, str] = {}
    model: str
    opset: int
    objective: str | None = None
    timed_at: dict[str, int] = {}
    """The sizes of the free axes at which the files were timed."""
    inputs: list[InputSpec]
    outputs: list[OutputSpec]
    preprocessing: Preprocessing | None
    embedded: Preprocessing | None = None
    """What the files do to an image's bytes themselves."""
    is_pixel_range_assumed: bool = False
    """Nothing stated the range of `preprocessing`."""
    inputs_outside_pixel_range: list[str] = []
    """Image inputs whose example that range cannot have produced. No image is read for them."""
    needs_processor: bool = False
    """The model's own code prepares its images, in a way that `preprocessing` cannot state."""
    classes: list[str] = []
    example_sizes: dict[str, int] = {}
    sensitivity: dict[str, float] = {}
    repairs: list[Repair]
    probing: Probing
    data: DataUse | None
    pytorch_timing: Timing | None
    notes: list[str]
    """What was not shown, and what would allow more."""
    environment: Environment
    metadata: dict[str, Any]
    build_key: str | None = None
    """A digest of all that a recipe made it from."""

    def artifact(self, name: str | None = None) -> Artifact:
        for each in self.artifacts:
            if each.id == (name or self.best):
                return each
        known = [each.id for each in self.artifacts]
        raise UsageError(f"the bundle has no artifact {name or self.best!r}, only {known}")

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            version = content.get("format_version") if isinstance(content, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format version {version}; upgrade truecast to read it"
                )
            return cls.model_validate(content)
        except OSError as error:
            raise UsageError(f"{folder} is not a bundle: {error.strerror}: {MANIFEST}") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise UsageError(f"{path} is not a manifest: {where}: {first['msg']}") from None
        except ValueError as error:
            raise UsageError(f"{path} is not JSON: {error}") from None
