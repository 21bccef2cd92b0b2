"""Samples read ahead in threads, and put into batches for a file."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np

from truecast.data.samples import Padding, Sample, batch_key, batched, digest, read_checked
from truecast.spec import Array, Arrays, Axis, InputSpec
from truecast.targets.runnable import Runner

Read = tuple[Sample, list[Array]]

_MOST_READERS = 8
_AHEAD = 32


def read_ahead(
    samples: Iterable[Sample], specs: Sequence[InputSpec], threads: int, unwanted: Collection[str]
) -> Iterator[Read | None]:
    """None stands for a sample whose digest is unwanted."""

    def read(sample: Sample) -> Read | None:
        arrays = read_checked(sample, specs)
        return None if unwanted and digest(arrays) in unwanted else (sample, arrays)

    coming = iter(samples)
    with ThreadPoolExecutor(min(threads, _MOST_READERS)) as pool:
        waiting: deque[Future[Read | None]] = deque()
        while True:
            waiting += (pool.submit(read, each) for each in islice(coming, _AHEAD - len(waiting)))
            if not waiting:
                return
            yield waiting.popleft().result()


def in_batches(reads: Iterable[Read], size: int, padding: Padding | None) -> Iterator[list[Read]]:
    """In order. A batch ends early where the shapes change."""
    batch: list[Read] = []
    key = None
    for read in reads:
        own = batch_key([each.shape for each in read[1]], padding)
        is_row = read[1][0].shape[:1] == (1,)
        if batch and (own != key or len(batch) == size or not is_row):
            yield batch
            batch = []
        batch.append(read)
        key = own
    if batch:
        yield batch


def answers(
    run: Runner,
    members: Sequence[Arrays],
    specs: Sequence[InputSpec],
    padding: Padding | None,
) -> list[list[Array]]:
    """For each member, its outputs. A batch that is too short is filled up with its last."""
    first = specs[0].shape[0] if specs[0].shape else 1
    count = len(members)
    size = first.at_least(count) if isinstance(first, Axis) else first
    if members[0][0].shape[:1] != (1,) or size == 1:
        return [run(each) for each in members]
    outputs = run(batched([*members, *[members[-1]] * (size - count)], padding))
    if any(each.shape[:1] != (size,) for each in outputs):
        raise ValueError("its outputs do not have a row for each sample; pass --batch-size 1")
    return [[np.asarray(each[k : k + 1]) for each in outputs] for k in range(count)]
