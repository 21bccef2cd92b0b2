"""Recognising outputs that are probabilities, which a softmax would flatten if taken for logits."""

from collections.abc import Sequence

import numpy as np

from truecast.checks.budgets import class_axis
from truecast.spec import Array, OutputSpec

_SUM_TOLERANCE = 1e-3


def _is_in_unit_interval(references: Sequence[Array]) -> bool:
    return any(array.size for array in references) and not any(
        ((array < 0) | (array > 1 + _SUM_TOLERANCE)).any() for array in references
    )


def find_normalized_axis(spec: OutputSpec, references: Sequence[Array]) -> int | None:
    """Return the axis along which `references` sum to 1, apart from padding that sums to 0."""
    rank = len(spec.shape)
    arrays = [array for array in references if array.size and array.ndim == rank]
    for axis in (class_axis(spec.shape), *range(-1, -rank - 1, -1)):
        if axis is None or not any(array.shape[axis] > 1 for array in arrays):
            continue
        sums = np.concatenate([array.sum(axis, dtype=np.float64).ravel() for array in arrays])
        sums = sums[np.isfinite(sums) & (sums != 0)]
        if sums.size and np.abs(sums - 1).max() < _SUM_TOLERANCE:
            return axis
    return None


def recognize_probabilities(
    spec: OutputSpec, references: Sequence[Array], is_kind_stated: bool
) -> OutputSpec:
    """Return `spec` with the kind `probabilities` if `references` show that it has that kind.

    Supposed logits need only stay in 0..1. An output of unknown kind must also sum to 1.
    """
    if not spec.dtype.startswith("float") or not _is_in_unit_interval(references):
        return spec
    is_unknown = spec.kind == "tensor" and not is_kind_stated
    if spec.kind in ("logits", "multilabel") or (
        is_unknown and find_normalized_axis(spec, references) is not None
    ):
        return spec.model_copy(update={"kind": "probabilities"})
    return spec
