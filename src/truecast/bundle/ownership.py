"""Which files in an output directory truecast wrote, and so may replace."""

import json
import re
from pathlib import Path
from typing import Any

from truecast.bundle.manifest import MANIFEST, RECIPE, REPORT, RESULTS, Manifest

ALTERNATE_RESULTS = "results.truecast.json"
"""Where `build` writes if `results.json` is the user's."""

_RESULT_KEYS = {"key", "comparison", "graphs", "bench", "eval"}
_REPORT_TITLE = b": truecast report</title>"


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def is_build_results(path: Path) -> bool:
    """`build` writes exactly these keys, and `key` starts with a SHA-256."""
    content = _read_json_object(path)
    return content.keys() == _RESULT_KEYS and bool(re.match(r"[0-9a-f]{64}\b", str(content["key"])))


def _is_generated(path: Path) -> bool:
    """For the files that the manifest does not list, the content decides."""
    if path.name in (RESULTS, ALTERNATE_RESULTS):
        return is_build_results(path)
    if path.name == RECIPE:
        return _read_json_object(path).keys() >= {"command", "source", "out"}
    return path.name == REPORT and path.is_file() and _REPORT_TITLE in path.read_bytes()


def list_user_files(bundle_directory: Path, manifest: Manifest) -> list[Path]:
    listed_names = {MANIFEST, *manifest.side_files}
    listed_names.update(name for artifact in manifest.artifacts for name in artifact.files)
    return [
        path
        for path in sorted(bundle_directory.iterdir())
        if path.is_dir() or not (path.name in listed_names or _is_generated(path))
    ]
