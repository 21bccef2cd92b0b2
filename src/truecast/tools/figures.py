"""How far one output is from another, in the figures that people ask for."""

import math
from typing import Any

import numpy as np

from truecast.checks.budgets import MEASURES
from truecast.checks.metric_fitting import fit_metric
from truecast.spec import Array, OutputSpec


def figures(reference: Array, actual: Array, spec: OutputSpec) -> dict[str, Any]:
    if reference.shape != actual.shape:
        return {}
    finite = np.isfinite(reference) & np.isfinite(actual)
    a, b = (each[finite].astype(np.float64) for each in (reference, actual))
    errors, lengths = np.abs(a - b), np.linalg.norm(a) * np.linalg.norm(b)
    measure = MEASURES[spec.kind]
    loss = fit_metric(spec, measure.default_limit, [reference]).compute_loss(reference, actual).mean
    return {
        "max_abs_error": errors.max(initial=0),
        "mean_abs_error": errors.mean() if errors.size else 0.0,
        "cosine": a @ b / lengths if lengths else float(np.array_equal(a, b)),
        "measure": measure.name,
        "value": None if math.isnan(loss) else measure.from_loss(min(loss, 1e300)),
    }
