"""Operators that stay one node in the file, for a TensorRT plugin to take."""

from truecast.ops.correlation import group_correlation
from truecast.ops.plugins import plugin

__all__ = ["group_correlation", "plugin"]
