"""`run`."""

import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from truecast.data import directories, tensors
from truecast.data.files import DataFiles
from truecast.data.reader import Reader
from truecast.data.samples import Data, Sample, read_checked
from truecast.errors import UsageError, blamed_on_input
from truecast.filenames import escape_surrogates
from truecast.settings import RunSettings, Sampling
from truecast.spec import Array, describe_ranges
from truecast.tools.batches import answers
from truecast.tools.deployed import Deployed, open_files
from truecast.tools.results import Answer, Answers
from truecast.tools.writing import SUFFIXES, write_outputs

type Input = str | tuple[str, str]
"""A path or a text, or a pair of texts."""

_PAIR_NOTE = "The two texts were read as one pair; pass --no-pair to run each by itself."
_SEPARATE_NOTE = "Each text was run by itself; pass --pair to read every two as one pair."


def _is_pair_model(file: Deployed, reader: Reader) -> bool:
    """Whether the interface is that of a reranker, an entailment or an extractive QA model."""
    is_reranker = (
        len(file.inputs) > 1
        and not reader.classes
        and [spec.shape[1:] for spec in file.outputs] in ([()], [(1,)])
    )
    return (
        is_reranker
        or any("entail" in name.casefold() for name in reader.classes)
        or {"start_logits", "end_logits"} <= {spec.name for spec in file.outputs}
    )


def _parse_input(value: Any) -> Input:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    match value:
        case [str(first), str(second)]:
            return first, second
    raise UsageError(f"an input must be a path, a text or a pair of two texts, not {value!r:.100}")


def _group_pairs(
    inputs: list[Input], pair: bool | None, file: Deployed, reader: Reader
) -> tuple[list[Input], str | None]:
    """Return `inputs` with texts joined into pairs, and a note if `pair` left that open."""
    texts = [value for value in inputs if isinstance(value, str)]
    if pair:
        if len(texts) != len(inputs) or len(texts) % 2:
            raise UsageError(f"--pair takes an even number of single texts, not {inputs!r:.200}")
        return [(first, second) for first, second in batched(texts, 2, strict=True)], None
    is_ambiguous = reader.tokenizer and len(texts) == len(inputs) > 1
    if pair is False or not is_ambiguous or all(map(os.path.exists, texts)):
        return inputs, None
    if len(texts) == 2 and _is_pair_model(file, reader) and not any(map(os.path.isfile, texts)):
        return [(texts[0], texts[1])], _PAIR_NOTE
    return inputs, _SEPARATE_NOTE


def _samples(
    file: Deployed, reader: Reader, inputs: Sequence[Input], settings: RunSettings
) -> Iterator[Sample]:
    specs, given = file.inputs, [value for value in inputs if isinstance(value, str)]
    files = DataFiles(specs, reader, Sampling(text_column=settings.text_column), longest_side=None)
    paths = [Path(each) for each in given]
    for text, path in zip(given, paths, strict=True):
        is_sentence = " " in text and path.suffix.lower() == ".json"  # "I cannot open config.json"
        is_path = path.suffix.lower() in directories.SUFFIXES and not is_sentence
        if not os.path.exists(text) and (is_path or not reader.tokenizer):  # noqa: PTH110
            raise UsageError(f"the input {text} does not exist")
    if len(specs) == len(inputs) > 1 and not reader.tokenizer and all(map(Path.is_file, paths)):
        yield Sample(paths[0].name, lambda: list(map(files.one_input, paths, specs, strict=True)))
        return
    get_encoder = cache(partial(reader.encoder, specs))
    for value in inputs:
        if isinstance(value, tuple):
            yield Sample(" | ".join(value), partial(get_encoder(), value))
        elif not os.path.exists(value):  # noqa: PTH110  (a sentence may be too long for `Path`)
            yield Sample(value, partial(get_encoder(), [value]))
        else:
            data: Data = files.open(Path(value))
            yield from (*data.samples, *data.held_out)


def _top(
    file: Deployed, reader: Reader, outputs: Sequence[Array], count: int
) -> list[tuple[str, float]]:
    for spec, scores in zip(file.outputs, outputs, strict=True):
        is_named = scores.shape == (1, len(reader.classes))
        is_scores = spec.kind in ("logits", "probabilities", "multilabel") or not file.manifest
        if (
            scores.ndim == 2
            and len(scores) == 1
            and scores.dtype.kind == "f"
            and (is_named or is_scores)
        ):
            row = scores[0].astype(float)
            apart = spec.kind == "multilabel" or len(row) == 1
            chances = np.exp(row - (np.logaddexp(row, 0) if apart else np.logaddexp.reduce(row)))
            chances = row if spec.kind == "probabilities" else chances
            best = np.argsort(-row)[:count]
            return [(reader.classes[k] if is_named else str(k), chances[k]) for k in best]
    return []


def _places(out: Path, names: Sequence[str]) -> list[Path]:
    """Of several samples, each is written under its own name."""
    places = [out.with_stem(f"{out.stem}-{Path(name).stem}") for name in names]
    return (
        places
        if len(set(places)) == len(names)
        else [out.with_stem(f"{out.stem}-{k}") for k in range(len(names))]
    )


def _destinations(
    out: Path, found: Sequence[tuple[str, dict[str, Array]]]
) -> dict[Path, dict[str, Array]]:
    names, outputs = zip(*found, strict=True)
    if len(found) == 1:
        return {out: outputs[0]}
    shapes = {
        tuple(array.shape[1:] if array.ndim else None for array in each.values())
        for each in outputs
    }
    if out.suffix.lower() in tensors.SUFFIXES and len(shapes) == 1 and None not in shapes.pop():
        return {out: {key: np.concatenate([each[key] for each in outputs]) for key in outputs[0]}}
    return dict(zip(_places(out, names), outputs, strict=True))


def run(
    file: str | os.PathLike[str],
    *inputs: str | os.PathLike[str] | tuple[str, str],
    pair: bool | None = None,
    **settings: Any,
) -> Answers:
    """Run a bundle's best file, or a bare one, on tensor files, images or text.

    A tuple of two texts is one sample, and with `pair` so is every two texts. By default two texts
    are a pair only for a reranker, an entailment model or an extractive question-answering model.
    """
    checked, given = RunSettings.checked(**settings), list(map(_parse_input, inputs))
    deployed, *others = open_files(file, checked, only_best=True)
    names = [spec.name for spec in deployed.outputs]
    kept = [
        names[int(k)] if k.isdigit() and int(k) < len(names) else k for k in checked.keep_outputs
    ]
    if others or not given:
        raise UsageError("run takes one artifact, and at least one input")
    if unknown := set(kept) - set(names):
        raise UsageError(f"--keep-outputs names {min(unknown)!r}, but the outputs are {names}")
    if checked.out and checked.out.suffix.lower() not in SUFFIXES:
        raise UsageError(f"-o {checked.out} must end in one of {' '.join(sorted(SUFFIXES))}")
    reader = deployed.reader.fitted(deployed.inputs, checked).fit_classes(deployed.outputs, checked)
    given, pair_note = _group_pairs(given, pair, deployed, reader)
    samples, runner = list(_samples(deployed, reader, given, checked)), deployed.file.opened()
    found, told = [], []
    for sample in samples:
        arrays = read_checked(sample, deployed.inputs)
        if not deployed.accepts(arrays):
            raise UsageError(
                f"{sample.name} is outside the ranges of {deployed.name}, "
                f"{describe_ranges(deployed.accepted_inputs)}; choose an exact file with --artifact"
            )
        with blamed_on_input(f"{deployed.name} fails on {sample.name}"):
            (outputs,) = answers(runner, [arrays], deployed.inputs, None)
        named = {name: outputs[names.index(name)] for name in kept or names}
        found += [(sample.name, named)] if checked.out else []
        top = _top(deployed, reader, outputs, checked.top)
        told.append(
            Answer(input=sample.name, shapes={k: v.shape for k, v in named.items()}, top=top)
        )
    destinations = _destinations(checked.out, found) if checked.out else {}
    sources = {os.path.realpath(each) for each in given if isinstance(each, str)}
    for path in (each for each in destinations if os.path.realpath(each) in sources):
        raise UsageError(f"-o {path} is one of the inputs, which would be lost")
    notes = [write_outputs(outputs, path) for path, outputs in destinations.items()]
    return Answers(
        answers=told,
        written=[escape_surrogates(str(path)) for path in destinations],
        notes=list(dict.fromkeys(filter(None, [pair_note, *notes]))),
    )
