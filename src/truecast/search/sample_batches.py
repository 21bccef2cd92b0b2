"""Samples joined into small batches, in which some kernels err more and text is padded."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from truecast.capture.eager import Rejected
from truecast.checks.exact import compare
from truecast.search.evidence import Evidence, Stored
from truecast.search.reference_outputs import ReferenceOutputs
from truecast.spec import Array, batch_axis

SECOND_BATCH_SIZE = 4


def _concatenate_outputs(
    references: ReferenceOutputs, members: Sequence[Stored]
) -> list[Array] | None:
    rows = list(map(references.get_outputs, members))
    try:
        return [np.concatenate(column) for column in zip(*rows, strict=True)]
    except ValueError:
        return None


def build_batches(
    samples: Sequence[Stored], evidence: Evidence, references: ReferenceOutputs, directory: Path
) -> list[Stored]:
    """Return `samples` in batches, or none if the model has no batch axis with room for them."""
    axis = batch_axis(references.reference.inputs)
    samples = sorted(samples, key=lambda sample: sample.group)
    row_count = max(sample.shapes[0][0] for sample in samples) if axis else 0
    size = axis.at_most(SECOND_BATCH_SIZE * row_count) // row_count if axis else 1
    if size < 2:
        return []
    batches = []
    rows_are_independent = None
    for index, chunk in enumerate(evidence.chunks(samples, size)):
        members = list(islice(cycle(chunk), size))
        batch = evidence.joined(members, directory / str(index))
        if rows_are_independent is None:
            try:
                batch_outputs = references.reference(batch.inputs)
            except Rejected:  # its first axis is no batch
                return []
            row_outputs = _concatenate_outputs(references, members)
            rows_are_independent = row_outputs is not None and not any(
                compare(*pair).problem for pair in zip(batch_outputs, row_outputs, strict=True)
            )
        if rows_are_independent and (outputs := _concatenate_outputs(references, members)):
            references.store_outputs(batch, outputs)
        batches.append(batch)
    return batches
