"""A manifest in words, for the terminal and for the report alike."""

from pathlib import Path

from truecast.bundle.manifest import Artifact, Candidate, Manifest, Rejection, Timing
from truecast.checks.exact import TOLERANCE
from truecast.spec import describe_ranges

COLUMNS = ("runtime", "precision", "size", "error", "p50", "speed-up", "verdict")
DEMONSTRATION = (
    "Demonstration only: lossy files were judged on crops of a few sample photos, which are not "
    "evidence for your use. Run again with your own data."
)


def error(candidate: Candidate) -> str:
    if candidate.losses:
        stage = candidate.losses[-1].stage
        latest = (each for each in candidate.losses if each.stage == stage)
        return str(max(latest, key=lambda each: each.share_of_budget))
    errors = [c.error for c in candidate.checks if c.error is not None and c.grade != "excused"]
    parts = [f"{max(errors):.1e} (limit {TOLERANCE:.0e})"] if errors else []
    if excused := [check.error or 0 for check in candidate.checks if check.grade == "excused"]:
        parts.append(f"up to {max(excused):.1e} on {len(excused)} excused probes")
    return ", ".join(parts)


def describe_conditions(artifact: Artifact, manifest: Manifest) -> list[str]:
    """Return the limits of a lossy artifact's result, to be shown beside it."""
    conditions = [f"for {describe_ranges(artifact.inputs)}"] if artifact.inputs else []
    pixel_range = manifest.data.assumed_pixel_range if manifest.data else None
    if pixel_range and artifact.losses:
        conditions.append(f"assuming pixels in {pixel_range[0]}..{pixel_range[1]}")
    return conditions


def _verdict(candidate: Candidate, manifest: Manifest) -> str:
    if isinstance(candidate, Rejection):
        return f"{'passed, not selected' if candidate.passed else 'rejected'}: {candidate.reason}"
    assert isinstance(candidate, Artifact)
    is_demonstration = candidate.demonstration and candidate.status == "verified"
    status = "passed as a demonstration" if is_demonstration else candidate.status
    rank = ["best"] if candidate.id == manifest.best else []
    return ", ".join([*rank, status, *describe_conditions(candidate, manifest)])


def format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"


def _times(timing: Timing | None) -> tuple[str, str]:
    return (format_milliseconds(timing.p50_ms), f"{timing.speedup:.2f}×") if timing else ("", "")


def size(count: int | None) -> str:
    if count is None:
        return ""
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def rows(manifest: Manifest) -> list[tuple[str, ...]]:
    """The best first, then the other artifacts, the rejected, and PyTorch."""
    kept = sorted(manifest.artifacts, key=lambda each: each.id != manifest.best)
    table: list[tuple[str, ...]] = [
        (
            each.runtime,
            each.id.split("-", 1)[1],
            size(each.size_bytes),
            error(each),
            *_times(each.timing),
            _verdict(each, manifest),
        )
        for each in (*kept, *manifest.rejected)
    ]
    if manifest.pytorch_timing:
        table.append(("pytorch", "fp32", "", "", *_times(manifest.pytorch_timing), "reference"))
    return table


def details(artifact: Artifact) -> list[str]:
    found, lines = artifact.details, []
    if "delegated" in found:
        left = ", ".join(f"{name} ×{n}" for name, n in found["portable_operators"].items())
        rest = f"; on the slow portable kernels: {left}" if left else ""
        lines.append(f"{found['delegated']:.0%} of its operators are delegated{rest}.")
    if tied := found.get("tied_to"):
        lines.append(
            f"It is tied to: {', '.join(f'{key} {value}' for key, value in tied.items())}."
        )
    if "trtexec" in found:
        if "tied_to" not in found:
            lines.append(
                "It was checked on ONNX Runtime. TensorRT did not run, and no engine was built."
            )
        lines.append(f"To build its engine, in the bundle's folder: {found['trtexec']}")
    return lines


def loading_code(manifest: Manifest, folder: Path) -> str:
    best = manifest.artifact()
    names = [spec.name for spec in manifest.inputs]
    return best.runnable(folder).snippet(names)
