"""The report's plots, as inline SVG that takes the page's text colour."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from truecast.bundle.manifest import Artifact, Candidate, Manifest

_INK = "#010101"  # stands for the page's own colour
_BEST, _KEPT, _LOST, _LIMIT = "#1a9850", "#3b82c4", "#8c8c8c", "#d6604d"
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK
    ),
    "svg.fonttype": "none",
    "svg.hashsalt": "truecast",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_FARTHEST = 3.0  # budgets
_MOST_LAYERS = 12


@contextmanager
def _drawing(into: list[str], height: float) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE):
        figure, text = Figure((9, height), layout="constrained"), io.StringIO()
        yield figure.add_subplot()
        figure.savefig(
            text,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
        )
    svg = text.getvalue().replace(_INK, "currentColor")
    into.append(
        re.sub(r"font(-family)?: ([\d.]+px )?'DejaVu[^;\"]*", _page_font, svg[svg.index("<svg") :])
    )


def _page_font(found: re.Match[str]) -> str:
    return f"font-size: {found[2]}" if found[2] else "font-family: inherit"


def _share(candidate: Candidate) -> float:
    stage = candidate.losses[-1].stage if candidate.losses else None
    shares = (e.mean_loss / e.budget.allowed_loss for e in candidate.losses if e.stage == stage)
    return min(max(shares, default=0.0), _FARTHEST)


def trade_off(manifest: Manifest) -> str:
    """Latency against error, if anything was timed."""
    timed = [
        (each, each.timing.p50_ms)
        for each in (*manifest.artifacts, *manifest.rejected)
        if each.timing
    ]
    if not (timed and manifest.pytorch_timing):
        return ""
    points = [
        (
            ms,
            _share(e),
            e.id,
            _BEST if e.id == manifest.best else _KEPT if isinstance(e, Artifact) else _LOST,
        )
        for e, ms in timed
    ]
    points = sorted([*points, (manifest.pytorch_timing.p50_ms, 0.0, "PyTorch", _INK)])
    drawn: list[str] = []
    markers = cycle("osD^vP<>Xph*")
    with _drawing(drawn, 3.4) as axes:
        for ms, share, name, colour in points:
            size, marker = 70 if colour == _BEST else 36, next(markers)
            axes.scatter(
                ms, 100 * share, size, colour, marker=marker, label=name, zorder=3, clip_on=False
            )
        axes.axhline(100, color=_LIMIT, linestyle="--", linewidth=1)
        axes.annotate(
            "budget",
            (1, 100),
            (0, 3),
            axes.get_yaxis_transform(),
            "offset points",
            color=_LIMIT,
            ha="right",
        )
        axes.set(xscale="log", xlabel="latency, ms", ylabel="error, % of the budget")
        axes.set_ylim(0, max(112, *(110 * each[1] for each in points)))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
    return drawn[0]


def sensitivity(manifest: Manifest) -> str:
    layers = sorted(manifest.sensitivity.items(), key=lambda each: each[1])[-_MOST_LAYERS:]
    if not layers:
        return ""
    drawn: list[str] = []
    with _drawing(drawn, 0.7 + 0.2 * len(layers)) as axes:
        axes.barh(range(len(layers)), [100 * share for _, share in layers], color=_KEPT)
        axes.set_yticks(range(len(layers)), [name[-60:] for name, _ in layers])
        axes.set_xlabel("% of the budget that this layer alone takes in int8")
    return drawn[0]
