"""`eval`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

from truecast.data.files import DataFiles
from truecast.data.live import live_rows, sorted_out
from truecast.data.samples import Data, smallest_batch
from truecast.errors import UsageError
from truecast.memory import fewer_collections
from truecast.settings import EvalSettings
from truecast.spec import batch_axis, free_axes
from truecast.tools.deployed import Deployed, Places, groups_of, open_files
from truecast.tools.results import Evaluation, FileScore
from truecast.tools.scoring import Scorer, Tally, requires_reference
from truecast.workers import on_cluster

_USUAL_BATCH = 8

Progress = Callable[[str], None]


def _tallies(scorer: Scorer, data: Data, settings: EvalSettings, progress: Progress) -> list[Tally]:
    samples = islice(data.held_out or data.samples, settings.limit)
    if not settings.ray:
        return scorer.score(samples, progress)
    totals: dict[str, Tally] = {}
    with on_cluster(settings.ray):
        from truecast.tools.shards import scored_shards

        for shard in scored_shards(scorer, samples, settings.ray_resource):
            for tally in shard:
                totals.setdefault(tally.name, Tally(tally.name)).absorb(tally)
            progress(f"{totals[tally.name].count} samples")
    return list(totals.values()) or [Tally("")]


def _exclude_reference_file(group: Sequence[Deployed], reference: Deployed) -> list[Deployed]:
    """Return `group` without `reference`, for which an error metric would always be 0."""
    others = [file for file in group if not file.file.path.samefile(reference.file.path)]
    if not others:
        raise UsageError(
            f"--against is {reference.name} itself, so the metric's `reference` would be the "
            "file's own output; pass the model or another file"
        )
    return others


def _evaluate(
    group: Sequence[Deployed],
    settings: EvalSettings,
    live: dict[str, Any],
    fitted_on: set[str],
    progress: Progress,
) -> tuple[list[FileScore], list[str]]:
    first, eager = group[0], None
    first.sizes_at(settings.batch_size)
    with ExitStack() as stack:
        if live["against"] is None:
            specs = first.inputs
            reader = first.reader.fitted(specs, settings).fit_classes(first.outputs, settings)
            files = {each.name: each.file for each in group}
            data = (
                Data(live_rows(live["data"], specs))
                if "data" in live
                else DataFiles(specs, reader, settings).open()
            )
        else:
            progress("Loading the reference")
            from truecast.tools.against import FileModel, adapted, reference_for  # imports torch

            subject = stack.enter_context(
                reference_for(first, live["against"], live, settings, progress)
            )
            eager, reader, data = subject.eager, subject.reader, subject.data() or Data([])
            if isinstance(eager.model, FileModel) and requires_reference(live.get("metric")):
                group = _exclude_reference_file(group, eager.model.file)
            specs, files = eager.inputs, {each.name: adapted(each, subject) for each in group}
        narrowed_axes = [
            axis
            for file in group
            if file.accepted_inputs is not file.inputs
            for axis in free_axes(file.accepted_inputs).values()
        ]
        axis = batch_axis(specs)
        for narrowed in narrowed_axes:
            if axis and narrowed.name == axis.name:
                axis = axis.intersect(narrowed.low, narrowed.high)
        size = settings.batch_size or (
            axis.at_most(_USUAL_BATCH) if axis else smallest_batch(specs)
        )
        scorer = Scorer(
            files,
            eager,
            specs,
            size,
            data.padding,
            fitted_on,
            live.get("metric"),
            settings.threads,
            len(reader.classes),
            [narrowed for narrowed in narrowed_axes if not axis or narrowed.name != axis.name],
        )
        progress(f"Evaluating {', '.join(files)}")
        tallies = _tallies(scorer, data, settings, progress)
    skipped = tallies[0].skipped
    reason = "were fitted on" + (" or do not accept" if narrowed_axes else "")
    left_out = f"{skipped} samples that the lossy files {reason}"
    if not tallies[0].count:
        raise UsageError(f"the data has no sample to score, beside {left_out}")
    notes = [f"{left_out} are left out."] if skipped else []
    scores = [each.score() for each in tallies]
    if not any(each.top1 or each.agreement or each.metrics for each in scores):
        raise UsageError(
            data.note or "there is nothing to score: pass labels, --against or --metric"
        )
    return scores, notes + data.notes


@fewer_collections()
def eval(
    files: Places,
    data: Any = None,
    against: Any = None,
    *,
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> Evaluation:
    """Score files on labelled data, by a metric, or by their agreement with a model."""
    checked, live = sorted_out(EvalSettings, settings | {"against": against, "data": data})
    if data is None:
        raise UsageError("eval needs --data")
    opened = open_files(files, checked)
    with ExitStack() as stack:
        if checked.metric:
            from truecast.sources.importing import import_name  # it imports torch
            from truecast.sources.module_cache import restore_caller_modules

            stack.enter_context(restore_caller_modules())
            live["metric"] = import_name(checked.metric, checked)
        if against is None and requires_reference(live.get("metric")):
            raise UsageError(
                "the metric has the parameter `reference`, which is the model's output; pass "
                "--against SOURCE"
            )
        uses = (each.manifest.data for each in opened if each.manifest and each.is_lossy)
        fitted_on = {mark for use in uses if use for mark in use.fitted_on}
        found = [
            _evaluate(g, checked, live, fitted_on, progress or (lambda _: None))
            for g in groups_of(opened)
        ]
    return Evaluation(
        files=list({each.file: each for scores, _ in found for each in scores}.values()),
        notes=list(dict.fromkeys(note for _, notes in found for note in notes)),
    )
