"""Which line of the user's code is running."""

import dis
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile
from linecache import getline
from pathlib import Path
from types import CodeType, FrameType

import numpy
import sympy
import torch

Line = tuple[str, int]
_PACKAGES = tuple(
    f"{Path(folder).as_posix()}/"
    for folder in (*torch.__path__, *numpy.__path__, *sympy.__path__, Path(__file__).parents[1])
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
MIN_AND_MAX = "torch._export.non_strict_utils"  # which replaces those builtins
_BUILTINS = (MIN_AND_MAX, "truecast.capture.shadows")


def _is_standard(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename


@cache
def is_model_file(filename: str) -> bool:
    """Model libraries such as timm count; PyTorch itself and Python's own modules do not."""
    return not _is_standard(filename) and (
        not Path(filename)
        .as_posix()
        .startswith((*_PACKAGES, "torch/", "<frozen", "<eval_with_key"))
    )


def works_for_model(frame: FrameType) -> bool:
    """Whether it is the model's, or that of a part of Python or NumPy which the model called."""
    while frame.f_back and (
        _is_standard(frame.f_code.co_filename)
        or frame.f_globals.get("__name__", "").startswith(("numpy.", *_BUILTINS))
    ):
        frame = frame.f_back
    return is_model_file(frame.f_code.co_filename)


@dataclass(frozen=True)
class Place:
    """A line of the user's code, and the module that was running it."""

    filename: str
    line: int
    module: str = ""

    @property
    def position(self) -> Line:
        return self.filename, self.line

    @property
    def short(self) -> str:
        return f"{Path(self.filename).name}:{self.line}"

    def __str__(self) -> str:
        source = getline(self.filename, self.line).strip()
        inside = f" in module {self.module!r}" if self.module else ""
        return f"{self.short}{inside}" + (f" (`{source}`)" if source else "")


def caller() -> FrameType:
    """The innermost frame that is not truecast's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("truecast."):
        frame = frame.f_back
    return frame


def _calls_model(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "truecast.capture.signature"


def model_frames() -> list[FrameType]:
    """The running frames of the user's model, innermost first."""
    frames = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if _calls_model(frame):
            break
        if is_model_file(frame.f_code.co_filename):
            frames.append(frame)
    return frames


def line_of(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno


def place_of(frames: list[tuple[FrameType, int]], model: torch.nn.Module) -> Place | None:
    """`frames` are innermost first, each with its line."""
    if not frames:
        return None
    paths = {id(module): path or type(model).__name__ for path, module in model.named_modules()}
    owners = (paths.get(id(frame.f_locals.get("self"))) for frame, _ in frames)
    frame, line = frames[0]
    return Place(frame.f_code.co_filename, line, next(filter(None, owners), ""))


def current_place(model: torch.nn.Module) -> Place | None:
    return place_of([(frame, frame.f_lineno) for frame in model_frames()], model)


def frames_of_error(error: BaseException) -> list[tuple[FrameType, int]]:
    frames = dropwhile(
        lambda each: not _calls_model(each[0]), traceback.walk_tb(error.__traceback__)
    )
    return [each for each in frames if is_model_file(each[0].f_code.co_filename)][::-1]


def place_of_error(error: BaseException, model: torch.nn.Module) -> Place | None:
    return place_of(frames_of_error(error), model)


def was_raised_on_purpose(error: BaseException, after: Place | None) -> bool:
    """Whether a `raise` or `assert` made this error, in the function that tested `after`."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None or after is None or error.__context__ is not None:
        return False
    code: CodeType = entry.tb_frame.f_code
    is_raise = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    lines = {(code.co_filename, line) for *_, line in code.co_lines()}
    return is_raise and after.position in lines
