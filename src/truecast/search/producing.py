"""A job, from its model to its published bundle."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from truecast.bundle.loading import Bundle
from truecast.bundle.writing import publish, require_replaceable, scratch_for
from truecast.search.candidates import Workshop
from truecast.search.exporting import Export
from truecast.search.job import Job
from truecast.search.optimizing import Optimization
from truecast.search.repeating import write_recipe
from truecast.search.subject import Given, Subject
from truecast.settings import Settings
from truecast.targets import needs_bounds
from truecast.workers import on_cluster

COMMANDS: dict[str, type[Job]] = {kind.command: kind for kind in (Export, Optimization)}


def make_bundle(
    command: str, given: Given, settings: Settings, progress: Callable[[str], None]
) -> Bundle:
    kind = COMMANDS[command]
    kind.check(settings)
    if settings.out:
        require_replaceable(settings.out.resolve())
    with Subject.opened(given, settings, progress, needs_bounds(settings.target)) as subject:
        return produce(kind, subject, settings, progress)


def produce(
    kind: type[Job],
    subject: Subject,
    settings: Settings,
    progress: Callable[[str], None],
    extend_key: Callable[[str], str] = str,
    key: str | None = None,
) -> Bundle:
    folder = settings.out or subject.default_folder
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_for(folder.resolve()))
        node, threads = None, subject.threads
        if settings.ray:
            stack.enter_context(on_cluster(settings.ray))
            from truecast.workers.cluster import Node

            progress("Waiting for an idle node")
            node = stack.enter_context(closing(Node(scratch, settings.ray_resource)))
            threads = settings.threads or node.cpus
        shop = stack.enter_context(closing(Workshop(scratch, threads, progress, node)))
        job = kind(subject, settings, shop, progress)
        best = job.run()
        job.enforce_ranges()
        side_files, pictures = job.side_files(), job.pictures(best)
        shop.close()
        key = key and extend_key(key)  # only now has every branch run
        manifest = job.manifest(best, side_files).model_copy(update={"build_key": key})
        recipe = write_recipe(kind.command, subject, settings, folder.resolve(), scratch)
        files = [recipe, *side_files, *job.artifact_files()]
        publish(manifest, files, pictures, scratch, folder.resolve())
    return Bundle(folder, manifest)
