"""A model that asks whether it is being traced has two forms; the eager one is the reference."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import _symbolic_trace

from truecast.capture.frames import is_model_file, model_frames
from truecast.capture.lessons import Lessons

# Patched below the functions that models call, since they import those by name.
_FLAGS = ((torch.compiler, "_IS_KEY_IN_TLS"), (_symbolic_trace, "_get_is_fx_tracing"))
_QUESTIONS = {"is_compiling", "is_exporting", "is_fx_tracing"}
_TESTS_OF_TENSORS = {"FakeTensor", "is_fake"}


def is_known_alike(filename: str) -> bool:
    """Transformers asks of every mask, but only to leave out one that hides nothing."""
    return "/transformers/" in Path(filename).as_posix()


def _find_out(lessons: Lessons) -> None:
    files = (Path(frame.f_code.co_filename).as_posix() for frame in model_frames())
    asker = next((each for each in files if "/transformers/utils/" not in each), None)
    if asker and not is_known_alike(asker):
        lessons.knows_of_trace = True


def watch_for_tests(lessons: Lessons, frame: FrameType) -> None:
    """A traced tensor cannot pass for a real one."""
    if not _TESTS_OF_TENSORS.isdisjoint(frame.f_code.co_names):
        _find_out(lessons)


@contextmanager
def answering_the_model(lessons: Lessons) -> Iterator[None]:
    """It is told that nothing traces it, unless that has failed. PyTorch is told the truth."""

    def answer(flag: Callable[..., bool]) -> Callable[..., bool]:
        def hook(*key: Any) -> bool:
            asker = sys._getframe(1)
            while asker.f_code.co_name in _QUESTIONS and asker.f_back:
                asker = asker.f_back
            if not (flag(*key) and is_model_file(asker.f_code.co_filename)):
                return flag(*key)
            lessons.has_export_form = True
            if lessons.takes_export_form:
                _find_out(lessons)
            return lessons.takes_export_form

        return hook

    with ExitStack() as stack:
        for owner, name in _FLAGS:
            stack.enter_context(patch.object(owner, name, answer(getattr(owner, name))))
        yield
