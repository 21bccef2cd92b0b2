"""Text that holds a free size may be formatted and logged, but not read."""

import io
import json
import logging
import re
import warnings

import pytest
import torch
from networks import Function

from truecast.capture.eager import Eager
from truecast.capture.lessons import Lessons, Retrace
from truecast.capture.tracing import trace_path
from truecast.errors import ExportError
from truecast.settings import Interface


def trace_with_size(function):
    """Trace a model that calls `function` with its free size."""

    def forward(_, x):
        return x * 2 if function(x.shape[0]) is True else x

    eager = Eager(Function(forward), (torch.ones(6),), {"x": {0: "size"}}, Interface())
    lessons = Lessons()
    while True:
        try:
            return trace_path(eager, lessons, {"size": 6}, (), {})
        except Retrace:
            continue


def format_size(size):
    return f"size {size}"


def read_stored_text(size):
    names = {"input": [format_size(size)]}
    name = names["input"][0]
    return name[-1]


def search_in_a_statement(size):
    def record_digit(text):
        found.append("7" in text)

    found = []
    record_digit(format_size(size))
    return found[0]


READS = {
    "slice": lambda n: f"size {n}"[-2:],
    "variable slice": lambda n, k=5: f"size {n}"[k:],
    "index": lambda n: ("size " + str(n))[-1],
    "find": lambda n: f"size {n}".find("7"),
    "count": lambda n: format_size(n).count("0"),
    "in": lambda n: "77" in f"size {n}",
    "in a string": lambda n: f"{n}," in "640,1280,",
    "split": lambda n: f"1x{n}".split("x"),
    "regex": lambda n: re.search("7$", f"size {n}"),
    "compiled regex": lambda n: re.compile("7$").search(f"size {n}"),
    "len": lambda n: len("size {}".format(n)),  # noqa: UP032
    "len of percent": lambda n: len("size %s" % n),  # noqa: UP031
    "len of join": lambda n: len("x".join(str(k) for k in (n, n))),
    "len of mapped join": lambda n: len("x".join(map(str, (n, n)))),
    "len of joined list": lambda n: len("x".join([f"{k}" for k in (n, 2)])),
    "int": lambda n: int(f"{n}0"),
    "ordering": lambda n: f"size {n}" > "size 7",
    "max": lambda n: max(f"{n}", "size"),
    "iteration": lambda n: [digit for digit in f"size {n}"],  # noqa: C416
    "bytes": lambda n: sum(f"size {n}".encode()),
    "shape": lambda n: str(torch.ones(n).shape)[-3],
    "json": lambda n: json.dumps([n], default=str)[-3],
    "float": lambda n: f"{n / 2:.1f}"[-1],
    "two sizes": lambda n: f"{n}" == f"{n % 100}",
    "rstrip": lambda n: str(n).rstrip("0") == "37",
    "unbound strip": lambda n: str.lstrip(str(n), "1") in ("37", "38"),
    "truth of strip": lambda n: 1 if str(n).strip("1") else 0,
    "digit padding": lambda n: str(n).ljust(4, "0") == "3700",
    "precision": lambda n: f"{n!s:.3}" == "371",
    "percent precision": lambda n: "%.3s" % n == "371",  # noqa: UP031
    "format precision": lambda n: "{:.3}".format(str(n)) == "371",  # noqa: UP032
    "builtin format": lambda n: format(str(n), ".3") == "371",
    "separator": lambda n: f"{n:,}" == "1,000",
    "hexadecimal": lambda n: {"ff": True}.get(f"{n:x}"),
    "rounded float": lambda n: f"{n / 2:.1f}" == "3.5",
    "join of digits": lambda n: "-".join(str(n)) == "3-7",
    "appended digit": lambda n: f"{n}0" == "370",
    "float without a spec": lambda n: f"{n / 2}" == "3.5",
    "float str": lambda n: str(n / 2) == "3.5",
    "repetition": lambda n: str(n) * 2 == "3737",
    "replace": lambda n: str(n).replace("0", "") == "37",
    "translate": lambda n: str(n).translate({48: None}) == "37",
    "removesuffix": lambda n: str(n).removesuffix("0") == "37",
    "stored strip": lambda n: (text := str(n).rstrip("0"), text == "37"),
    "stored precision": lambda n: (text := f"{n!s:.1}", text == "3"),
    "stored join": lambda n: (text := "x".join(str(n)), text.count("7")),
    "stored": read_stored_text,
    "statement": search_in_a_statement,
}


@pytest.mark.parametrize("name", READS)
def test_reading_is_refused(name):
    with pytest.raises(ExportError, match="digits of a free size"):
        trace_with_size(READS[name])


class LineStream(io.StringIO):
    def write(self, text):
        return super().write(text.splitlines()[0] if text else text)


def require(condition, message):
    if not condition:
        raise ValueError(message)


def format_everywhere(size):
    logger = logging.Logger("model")
    logger.addHandler(logging.StreamHandler(LineStream()))
    message = f"size {size:>4}, " + ", ".join(str(k) for k in (size, size / 2))
    logger.info(message)
    logger.info("size %s", size)
    print(message.ljust(20), size, "name"[1:], file=LineStream())
    warnings.warn(message, stacklevel=1)
    assert size > 0, message
    require(size > 0, f"{message}!")
    if size < 0:
        raise ValueError(message)
    altered = f"{size / 2:.2f}".rstrip("0") + f" {size!s:.3} {size:,}"
    logger.info(altered)
    cache = {}
    if f"key {size}" not in cache:
        cache[f"key {size}"] = torch.ones(size, 2)
    with torch.profiler.record_function(message):
        return len(cache[f"key {size}"][0]) + len([message]) + len(cache.get(f"key {size}").shape)


@pytest.mark.filterwarnings("ignore:size")
def test_formatting_and_logging_are_traced():
    assert all(decision.pins is None for decision in trace_with_size(format_everywhere).decisions)


def compare_after_logging(size):
    logging.Logger("model").info(f"{size / 2:.2f}".rstrip("0"))
    print(f"{size!s:.3}", "-".join(str(size)), file=io.StringIO())
    key = "x".join(list(map(str, (size, 2))))
    return f" {key:>4} ".strip() == "37x2"


def test_altered_text_in_a_log_line_leaves_other_text_comparable():
    assert trace_with_size(compare_after_logging).decisions
