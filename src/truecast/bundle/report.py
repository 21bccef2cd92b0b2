"""`report.html`: the manifest as one self-contained page."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL.Image import Image

from truecast.bundle import summary
from truecast.bundle.manifest import Artifact, Manifest, ProbeCheck
from truecast.spec import describe_sizes

Pictures = Mapping[str, Sequence[tuple[str, Image]]]
"""For each sample's name, images with their captions."""

_THUMBNAIL = (320, 320)


def _address(image: Image) -> str:
    image, file = image.copy(), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _by_shape(artifact: Artifact) -> list[tuple[int, ProbeCheck]]:
    """How many probes each shape got, and the worst of them."""
    groups = defaultdict(list)
    for check in artifact.checks:
        groups[tuple(check.sizes.values())].append(check)
    return [(len(g), max(g, key=lambda c: c.error or 0)) for _, g in sorted(groups.items())]


def render_report(manifest: Manifest, pictures: Pictures | None = None) -> str:
    drawn = {"trade_off": "", "sensitivity": ""}
    if manifest.pytorch_timing or manifest.sensitivity:
        from truecast.bundle import plots  # matplotlib is slow to import

        drawn = {"trade_off": plots.trade_off(manifest), "sensitivity": plots.sensitivity(manifest)}
    templates = Environment(
        loader=PackageLoader("truecast.bundle", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template("report.html.jinja").render(
        manifest=manifest,
        best=manifest.artifact(),
        summary=summary,
        code=summary.loading_code(manifest, Path()),
        describe_sizes=describe_sizes,
        by_shape=_by_shape,
        address=_address,
        pictures=pictures or {},
        **drawn,
    )
