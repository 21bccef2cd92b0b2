"""`inspect`."""

from contextlib import suppress
from typing import Any

from truecast.settings import FileSettings
from truecast.targets.description import Description
from truecast.tools.deployed import Deployed, Places, description_of, open_files
from truecast.tools.results import Inspection


def _described(file: Deployed) -> Description:
    stated: dict[str, Any] = {"inputs": list(file.inputs), "outputs": list(file.outputs)}
    if file.file.path.suffix in (".pt2", ".engine"):
        return Description(runtime=file.file.format.runtime, size_bytes=file.size_bytes, **stated)
    found = description_of(file.file).model_copy(update=stated)
    with suppress(Exception):  # its format does not say, or it does not run on made-up inputs
        count = file.file.format.module("describe").multiply_adds(
            file.file.path, file.made_up_inputs()
        )
        return found.model_copy(update={"multiply_adds": count, "counted_at": file.sizes})
    return found


def inspect(files: Places, **settings: Any) -> Inspection:
    """Describe each file's interface, operators, weights and arithmetic."""
    opened = open_files(files, FileSettings.checked(**settings))
    return Inspection(files={each.name: _described(each) for each in opened})
