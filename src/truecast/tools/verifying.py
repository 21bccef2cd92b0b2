"""`verify`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from truecast.bundle.keepsakes import KEEPSAKES, load_keepsakes
from truecast.bundle.summary import DEMONSTRATION
from truecast.checks.budgets import check_limits
from truecast.data.live import sorted_out
from truecast.errors import UsageError, WorkerError
from truecast.memory import fewer_collections
from truecast.search.candidates import Workshop
from truecast.settings import EXACT, VerifySettings
from truecast.tools.deployed import Deployed, Places, groups_of, open_files
from truecast.tools.placed import placed, workshop
from truecast.tools.rechecking import recheck
from truecast.tools.results import FileVerdict, Verification

_ONLY_AS_BEFORE = (
    "No real sample was used, so this shows only that this machine computes what the exporting one "
    "did. For a full verdict on the lossy files, pass --data."
)


def _alone(file: Deployed, settings: VerifySettings, shop: Workshop) -> FileVerdict:
    entry = placed(shop, file)
    try:
        verdict = recheck(entry, shop)
        has_samples = file.is_lossy and file.manifest and KEEPSAKES in file.manifest.side_files
        kept = load_keepsakes(file.file.path.parent, "sample") if has_samples else []
        if kept and verdict.status != "failed":
            from truecast.tools.recalling import verdict_on_kept  # it imports torch

            return verdict.model_copy(update=verdict_on_kept(entry, kept, settings, shop))
    except WorkerError as error:
        return FileVerdict(file=file.name, status="failed", reason=f"it {error}")
    finally:
        shop.release(entry)
    return verdict


def _mark_demonstration(verdict: FileVerdict, file: Deployed, has_data: bool) -> FileVerdict:
    """A file judged on the sample photos remains a demonstration until real data is given."""
    was_demonstration = bool(file.artifact and file.artifact.demonstration) and not has_data
    if not (verdict.demonstration or was_demonstration):
        return verdict
    reason = (
        f"{verdict.reason}; a demonstration only" if verdict.status == "passed" else verdict.reason
    )
    return verdict.model_copy(update={"demonstration": True, "reason": reason})


def _exact_file_of(file: Deployed, settings: VerifySettings, shop: Workshop) -> str:
    """It stands in for the model, once it is known to work on this machine."""
    assert file.manifest is not None
    exact = [each for each in file.manifest.artifacts if each.precision == EXACT]
    if not exact:
        raise UsageError("the bundle has no exact file to judge the data by; pass --against SOURCE")
    path = file.file.path.parent / exact[0].path
    verdict = _alone(open_files(path, settings)[0], settings, shop)
    if verdict.status != "passed":
        raise UsageError(f"{path} cannot be the reference: {verdict.reason}; pass --against SOURCE")
    return str(path)


def _verdicts(
    group: Sequence[Deployed],
    settings: VerifySettings,
    live: dict[str, Any],
    shop: Workshop,
    progress: Callable[[str], None],
) -> Iterator[FileVerdict | str]:
    """And notes."""
    against = live["against"]
    if against is None:
        has_data = settings.data is not None or "data" in live
        compared = [each for each in group if each.is_lossy and has_data]
        for file in (each for each in group if each not in compared):
            progress(f"Checking {file.name}")
            yield (verdict := _alone(file, settings, shop))
            yield from [_ONLY_AS_BEFORE] if file.is_lossy and not verdict.losses else []
        if not (group := compared):
            return
        against = _exact_file_of(group[0], settings, shop)
    progress("Loading the reference")
    from truecast.tools.against import reference_for  # these import torch
    from truecast.tools.comparing import Comparison

    with reference_for(group[0], against, live, settings, progress) as subject:
        comparison = Comparison(group[0], subject, settings, shop, progress)
        yield from map(comparison.verdict, group)
        yield from comparison.notes


@fewer_collections()
def verify(
    files: Places,
    against: Any = None,
    *,
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> Verification:
    """Check files against a model or another file; or a bundle, against what it keeps."""
    checked, live = sorted_out(VerifySettings, settings | {"against": against})
    progress = progress or (lambda _: None)
    check_limits(checked.budget)
    opened = open_files(files, checked)
    if against is None and (bare := [each.name for each in opened if not each.manifest]):
        raise UsageError(
            f"{bare[0]} is in no bundle, so it needs a reference: pass --against SOURCE"
        )
    with workshop(checked.threads, progress) as shop:
        found = [
            each
            for group in groups_of(opened)
            for each in _verdicts(group, checked, live, shop, progress)
        ]
    has_data, by_name = checked.data is not None or "data" in live, {f.name: f for f in opened}
    verdicts = [
        _mark_demonstration(verdict, by_name[verdict.file], has_data)
        for verdict in found
        if isinstance(verdict, FileVerdict)
    ]
    found += [DEMONSTRATION] if any(verdict.demonstration for verdict in verdicts) else []
    allowed = ("passed", "unverified") if checked.allow_unverified else ("passed",)
    return Verification(
        passed=all(each.status in allowed for each in verdicts),
        files=verdicts,
        notes=list(dict.fromkeys(each for each in found if isinstance(each, str))),
    )
