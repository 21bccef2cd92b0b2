"""PyTorch functions that cannot be traced as they are, each with a form that can."""

from truecast.capture.rewrites.patches import patched_functions
from truecast.capture.rewrites.table import REWRITES, import_families

__all__ = ["REWRITES", "patched_functions"]

import_families(__name__)
