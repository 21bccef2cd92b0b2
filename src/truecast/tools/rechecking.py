"""Whether this machine computes what the exporting one did, from what the bundle keeps."""

import numpy as np

from truecast.bundle.keepsakes import INPUTS, KEEPSAKES, PYTORCH, load_keepsakes
from truecast.checks.exact import compare, form_problem, ordinary
from truecast.checks.store import save_arrays
from truecast.search.candidates import Workshop
from truecast.spec import Array, Arrays, sizes_of
from truecast.tools.deployed import Deployed
from truecast.tools.figures import figures
from truecast.tools.placed import Placed
from truecast.tools.results import FileVerdict, OutputCheck

_AS_FAR = 2.0  # another CPU rounds otherwise, which moves a lossy file by about its own error


def kept_probes(file: Deployed) -> list[dict[str, list[Array]]]:
    has_them = file.manifest and KEEPSAKES in file.manifest.side_files
    return load_keepsakes(file.file.path.parent, "probe") if has_them else []


def _grade(pytorch: Array, then: Array, now: Array, is_lossy: bool) -> tuple[str, str | None]:
    found = compare(then, now)
    if not found.problem or form_problem(then, now):
        return found.grade, found.problem
    usual = ordinary(pytorch)
    before, after = (
        np.linalg.norm(each[usual] - pytorch[usual].astype(float)) for each in (then, now)
    )
    if not compare(pytorch, now).problem or (is_lossy and after <= _AS_FAR * before):
        return "close", "differs from the exporting machine's, and is about as near to PyTorch's"
    return (
        "miss",
        f"is {after / (before or 1e-30):.3g} times as far from PyTorch's as when it was exported",
    )


def _checks(file: Deployed, probe: dict[str, list[Array]], outputs: Arrays) -> list[OutputCheck]:
    assert file.artifact and file.manifest
    sizes = sizes_of(file.manifest.inputs, [each.shape for each in probe[INPUTS]])
    rows = zip(file.outputs, probe[PYTORCH], probe[file.artifact.id], outputs, strict=True)
    return [
        OutputCheck(
            sizes=sizes,
            values="a stored probe",
            output=spec.name,
            grade=grade,
            note=note,
            **figures(pytorch, now, spec),
        )
        for spec, pytorch, then, now in rows
        for grade, note in [_grade(pytorch, then, now, file.is_lossy)]
    ]


def recheck(entry: Placed, shop: Workshop) -> FileVerdict:
    file, folder = entry.deployed, shop.new_folder()
    probes = [probe for probe in kept_probes(file) if file.accepts(probe[INPUTS])]
    stored = [save_arrays(folder / str(k), each[INPUTS]) for k, each in enumerate(probes)]
    checks: list[OutputCheck] = []
    for probe, outputs in zip(probes, shop.run(entry, stored), strict=True):
        if isinstance(outputs, str):
            return FileVerdict(
                file=file.name, status="failed", reason=f"the runtime fails: {outputs}"
            )
        checks += _checks(file, probe, outputs)
    if miss := next((each for each in checks if each.grade == "miss"), None):
        reason = f"on this machine, output {miss.output!r} {miss.note}"
        return FileVerdict(file=file.name, status="failed", reason=reason, checks=checks)
    if not checks:
        reason = "its bundle keeps no probe, since the model takes only inputs like the example"
        return FileVerdict(file=file.name, status="unverified", reason=f"{reason}; pass --against")
    reason = "this machine computes what the exporting one did"
    if file.artifact and file.artifact.status != "verified":
        reason += ", but it was never verified"
        return FileVerdict(file=file.name, status="unverified", reason=reason, checks=checks)
    return FileVerdict(file=file.name, status="passed", reason=reason, checks=checks)
