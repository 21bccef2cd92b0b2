"""An evaluation's samples in shards, scored on a Ray cluster."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from truecast.data.samples import Sample
from truecast.errors import UsageError, blamed_on_input
from truecast.extras import is_own
from truecast.scratch import scratch
from truecast.targets.runnable import with_companions
from truecast.tools.scoring import Scorer, Tally
from truecast.workers.cluster import RETRIES, ray, result_of
from truecast.workers.transfer import Parcels, Sender, unpack

_SHARD = 256
_AHEAD = 2  # shards for each CPU, so that the data is never all in memory
_ROOT = Path("/")


def _portable(sample: Sample) -> tuple[Sample, bytes | None]:
    """A photo travels as its file, to be decoded on the node."""
    if sample.file:
        return sample, sample.file.read_bytes()
    return replace(sample, read=partial(list, sample.read())), None


def _score(
    pickled: bytes, parcels: Parcels, shard: Iterable[tuple[Sample, bytes | None]]
) -> list[Tally]:
    scorer: Scorer = ray.cloudpickle.loads(pickled)
    with scratch() as folder:
        unpack(parcels, folder)
        samples = []
        for number, (sample, content) in enumerate(shard):
            if content is not None and sample.file and isinstance(sample.read, partial):
                (file := folder / f"{number}-{sample.file.name}").write_bytes(content)
                sample = replace(sample, read=partial(sample.read.func, file))
            samples.append(sample)
        files = {
            name: each.model_copy(update={"path": folder / each.path.relative_to(_ROOT)})
            for name, each in scorer.files.items()
        }
        return replace(scorer, files=files).score(samples, lambda _: None)


def _with_code(scorer: Scorer) -> bytes:
    """The user's own modules travel by value, since the node cannot import them."""
    own = [
        each for name, each in list(sys.modules.items()) if is_own(each) and each.__name__ == name
    ]
    with ExitStack() as stack:
        for module in own:
            ray.cloudpickle.register_pickle_by_value(module)
            stack.callback(ray.cloudpickle.unregister_pickle_by_value, module)
        with blamed_on_input("the model or the metric cannot be sent"):
            return bytes(ray.cloudpickle.dumps(scorer))


def scored_shards(
    scorer: Scorer, samples: Iterable[Sample], resource: str | None
) -> Iterator[list[Tally]]:
    if resource and resource not in ray.cluster_resources():
        raise UsageError(f"no node of the cluster has the resource {resource!r}")
    threads = scorer.threads or 1
    files = {
        k: each.model_copy(
            update={"threads": threads, "path": each.path.parent.resolve() / each.path.name}
        )
        for k, each in scorer.files.items()
    }
    pickled = ray.put(_with_code(replace(scorer, threads=threads, files=files)))
    paths = (each for file in files.values() for each in with_companions(file.path))
    parcels = Sender().parcels(paths, _ROOT)
    wanted = {resource: 1e-3} if resource else {}
    task: Any = ray.remote(_score).options(num_cpus=threads, resources=wanted, max_retries=RETRIES)
    waiting = deque[Any]()
    for shard in batched(map(_portable, samples), _SHARD, strict=False):
        waiting.append(task.remote(pickled, parcels, shard))
        if len(waiting) > _AHEAD * ray.cluster_resources().get("CPU", 1):
            yield result_of(waiting.popleft())
    yield from map(result_of, waiting)
