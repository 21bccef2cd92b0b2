"""What `build` gives."""

from pathlib import Path
from typing import Literal

from truecast.spec import Record
from truecast.targets.description import Description
from truecast.tools.results import Answers, Benchmark, Evaluation, Verification


class Findings(Record):
    """A bundle's `results.json`. `is_build_results` recognises the file by these keys."""

    key: str = ""
    comparison: Verification | None = None
    graphs: dict[str, Description] = {}
    bench: Benchmark | None = None
    eval: Evaluation | None = None


class JobResult(Findings):
    name: str
    status: Literal["built", "unchanged", "failed"]
    seconds: float = 0.0
    bundle: Path | None = None
    error: str | None = None
    exit_status: int = 0
    run: Answers | None = None


class Build(Record):
    passed: bool
    exit_status: int
    jobs: list[JobResult]
