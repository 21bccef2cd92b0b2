"""File names that are not valid UTF-8."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_SURROGATE = re.compile("[\ud800-\udfff]")


def escape_surrogates(text: str) -> str:
    """Return `text` as valid Unicode; a file name's non-UTF-8 byte 0xE9 becomes `\\xe9`."""
    return _SURROGATE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


@contextmanager
def link_as_utf8(path: Path) -> Iterator[Path]:
    """Yield `path`, or a temporary link to it for native libraries that accept only UTF-8 paths."""
    if not _SURROGATE.search(str(path)):
        yield path
        return
    with TemporaryDirectory() as directory:
        # Linking the directory keeps the files beside `path`, such as external data, reachable.
        if _SURROGATE.search(path.name):
            (link := Path(directory, f"file{path.suffix}")).symlink_to(path.absolute())
            yield link
        else:
            (link := Path(directory, "directory")).symlink_to(path.absolute().parent)
            yield link / path.name
