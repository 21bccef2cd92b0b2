"""The failures that a user can meet. Any other exception is a bug in truecast."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class TruecastError(Exception):
    """An expected failure, with a message that names its cause."""

    exit_status = 1


class UsageError(TruecastError):
    """Bad usage or bad input."""

    exit_status = 2


class ExportError(TruecastError):
    """The model could not be captured, or written in the form asked for."""


class CheckError(TruecastError):
    """A file was written, but could not be shown to give the model's answers."""


class WorkerError(TruecastError):
    """A runtime or a quantizer raised an error, crashed, hung or ran out of memory."""


_FOLDERS = re.compile(r"(?<![\w.:/])(?:[A-Za-z]:)?(?:[/\\][\w.@+~-]+)+[/\\](?=[\w.-])")


def summarize(error: BaseException, limit: int = 300) -> str:
    """Another library's exception as one line, without the folders of any path in it."""
    paragraph = str(error).strip().split("\n\n")[0]
    text = _FOLDERS.sub("", " ".join(paragraph.split()))
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@contextmanager
def blamed_on_input(what: str) -> Iterator[None]:
    """Around a library, or the user's own code, whose errors share no other base."""
    try:
        yield
    except TruecastError:
        raise
    except Exception as error:
        raise UsageError(f"{what}: {summarize(error)}") from error
