"""What the commands on finished files give."""

from typing import Literal

from truecast.bundle.manifest import Accuracy, LossCheck
from truecast.spec import Record
from truecast.targets.description import Description


class OutputCheck(Record):
    sizes: dict[str, int]
    values: str
    output: str
    grade: str
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    cosine: float | None = None
    measure: str | None = None
    """Such as KL or PSNR, by the output's kind."""
    value: float | None = None
    note: str | None = None


class FileVerdict(Record):
    file: str
    status: Literal["passed", "failed", "unverified"]
    reason: str
    checks: list[OutputCheck] = []
    losses: list[LossCheck] = []
    range_losses: list[LossCheck] = []
    accuracy: Accuracy | None = None
    demonstration: bool = False
    """Its error is known only on the sample photos, which are no evidence for any real use."""


class Verification(Record):
    passed: bool
    files: list[FileVerdict]
    notes: list[str] = []


class FileTiming(Record):
    file: str
    iterations: int
    mean_ms: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    samples_per_second: float
    speedup: float
    """The baseline's `p50_ms` over this one."""
    within_noise_of: list[str]
    load_ms: float | None = None
    peak_memory_bytes: int | None = None
    size_bytes: int | None = None
    operators_ms: dict[str, float] = {}


class Benchmark(Record):
    baseline: str
    shapes: list[tuple[int, ...]]
    threads: int
    files: list[FileTiming]
    notes: list[str] = []


class Estimate(Record):
    """With its 95% interval."""

    value: float
    low: float
    high: float
    samples: int


class FileScore(Record):
    file: str
    samples: int
    top1: Estimate | None = None
    top5: Estimate | None = None
    agreement: Estimate | None = None
    """How often its top class is PyTorch's."""
    metrics: dict[str, Estimate] = {}
    runtime_share: float
    """Of the time that the evaluation took."""


class Evaluation(Record):
    files: list[FileScore]
    notes: list[str] = []


class Answer(Record):
    input: str
    shapes: dict[str, tuple[int, ...]]
    top: list[tuple[str, float]] = []
    """The likeliest classes, with their probabilities."""


class Answers(Record):
    answers: list[Answer]
    written: list[str]
    notes: list[str] = []


class Inspection(Record):
    files: dict[str, Description]


class Finding(Record):
    name: str
    purpose: str
    version: str | None
    install: str | None


class Diagnosis(Record):
    python: str
    cpu: str
    cores: int
    cpu_features: list[str]
    free_memory_bytes: int
    libraries: list[Finding]
    devices: dict[str, list[str]]
    notes: list[str] = []
