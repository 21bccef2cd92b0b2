"""Where a Hugging Face model's files are: a directory, or one commit of a hub repository."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from truecast.errors import UsageError, blamed_on_input
from truecast.extras import require

DOWNLOAD_ARGUMENTS = ("cache_dir", "token", "local_files_only", "force_download")
LOCATION_ARGUMENTS = ("revision", "subfolder", *DOWNLOAD_ARGUMENTS)
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json"),
    *("spiece.model", "sentencepiece.bpe.model", "tokenizer.model"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def transformers_library() -> Any:
    require("transformers", "an hf: source or --tokenizer")
    return import_module("transformers")  # slow to import, and optional


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str | None = None
    """None for a local directory."""
    subfolder: str = ""
    download_options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name}@{self.commit}" if self.commit else self.name

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that make `from_pretrained` read these files."""
        return {"revision": self.commit, "subfolder": self.subfolder, **self.download_options}

    def find_file(self, *file_names: str) -> str | None:
        """Return the local path of the first of `file_names` that exists."""
        download = transformers_library().utils.cached_file
        paths = (
            download(self.name, name, _raise_exceptions_for_missing_entries=False, **self.options)
            for name in file_names
        )
        return next(filter(None, paths), None)

    def select_directory_with(self, file_names: tuple[str, ...]) -> Repository:
        """Return the subfolder if it has one of `file_names`, or else the repository's root."""
        if self.subfolder and not self.find_file(*file_names):
            return replace(self, subfolder="")
        return self

    def download_subfolder(self) -> Path:
        """Return the subfolder as a local directory, for a library that takes no `subfolder`."""
        if not self.commit:
            return Path(self.name, self.subfolder)
        snapshot = import_module("huggingface_hub").snapshot_download(
            self.name,
            revision=self.commit,
            allow_patterns=f"{self.subfolder}/*",
            **self.download_options,
        )
        return Path(snapshot, self.subfolder)


def resolve_repository(
    text: str, arguments: Mapping[str, Any], file_names: tuple[str, ...]
) -> Repository:
    """Resolve `NAME[@REVISION]` or a directory, which must hold one of `file_names`.

    A revision is resolved once, so that all files come from one commit.
    """
    revision = arguments.get("revision")
    if isinstance(revision, float):  # 1.10 and 1.1 are different tags
        raise UsageError(f"revision {revision} was read as a number; write hf:NAME@REVISION")
    subfolder = str(arguments.get("subfolder") or "").strip("/")
    options = {key: arguments[key] for key in DOWNLOAD_ARGUMENTS if key in arguments}
    path = Path(text).expanduser()
    name, separator, suffix = (str(path), "", "") if path.is_dir() else text.partition("@")
    if Path(name).expanduser().is_dir():
        if separator or revision is not None:
            raise UsageError(f"{name} is a local directory, so it has no revisions")
        if not (path / subfolder).is_dir():
            raise UsageError(f"{name} has no subfolder {subfolder!r}")
        return Repository(name, None, subfolder)
    if not re.fullmatch(r"[\w][\w.-]*(/[\w.-]+)?", name):
        raise UsageError(f"the folder {name} does not exist")
    if separator and not suffix:
        raise UsageError(f"{text} has no revision after the @")
    revision = suffix or (None if revision is None else str(revision))
    with blamed_on_input(f"could not load {text}"):
        file = Repository(name, revision, subfolder, options).find_file(*file_names)
    if not file:
        location = f" in the subfolder {subfolder!r}" if subfolder else ""
        raise UsageError(f"could not load {text}: it has no {file_names[0]}{location}")
    # The cache stores a file as snapshots/COMMIT/SUBFOLDER/NAME.
    commit = Path(file).parents[len(Path(subfolder).parts)].name
    return Repository(name, commit, subfolder, options)
