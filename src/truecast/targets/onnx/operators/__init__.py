"""Lowerings for the operators that the stock exporter lacks or gets wrong, one family a file."""

from truecast.capture.rewrites.table import import_families

import_families(__name__)
