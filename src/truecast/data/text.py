"""Text files as lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from truecast.errors import UsageError

LARGEST_BYTES = 10**9


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 or UTF-16 file; read and decode errors in the block become `UsageError`."""
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise UsageError(f"{path} is over {LARGEST_BYTES} bytes; pass a part of it")
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not in UTF-8 or UTF-16; save it as UTF-8") from None


def read_lines(path: Path) -> Iterator[str]:
    """With their line ends."""
    with open_text(path) as file:
        yield from file
