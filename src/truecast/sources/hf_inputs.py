"""What a Hugging Face model takes: an example, and how to read text, images or sound for it."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from truecast.data.images import preprocess
from truecast.data.processors import Processor
from truecast.data.reader import Reader
from truecast.data.tokens import Tokenizer
from truecast.errors import UsageError, blamed_on_input
from truecast.parameters import signature_of
from truecast.quiet import quiet
from truecast.settings import SourceSettings
from truecast.sources.hf_repository import (
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    Repository,
    resolve_repository,
    transformers_library,
)
from truecast.sources.sentences import SentenceEmbedder
from truecast.sources.source import Source
from truecast.sources.vision_hubs import imagenet_classes
from truecast.spec import Array, Preprocessing

_SENTENCE = "A short walk along the river, past the old mill, brings you back to where you began."
_LONGEST_TEXT = 100_000  # tokenizers that know no limit state a far larger one
_UNLIMITED_LENGTH = 2**31 - 1
_ALIKE = 0.01  # the mean difference, in units of white, that another resampler may make
_SOUND_SECONDS = 2
_DECODER_LENGTH = 5


def _load(auto: str, repository: Repository, settings: SourceSettings) -> Any:
    with blamed_on_input(f"could not load the {auto[4:]} of {repository.name}"):
        file_names = TOKENIZER_FILES if auto == "AutoTokenizer" else PROCESSOR_FILES
        return getattr(transformers_library(), auto).from_pretrained(
            repository.name,
            trust_remote_code=settings.trust_remote_code,
            **repository.select_directory_with(file_names).options,
        )


def _portable(tokenizer: Any, config: Any) -> Tokenizer | None:
    """Transformers keeps the padding and truncation settings outside `tokenizer.json`."""
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        return None
    backend = type(backend).from_str(backend.to_str())
    # A decoder's tokenizer often has no pad token, and its head pools by the config's.
    pad_ids = (tokenizer.pad_token_id, getattr(config, "pad_token_id", None))
    pad_id = next((value for value in pad_ids if value is not None and value >= 0), 0)
    backend.enable_padding(
        direction=tokenizer.padding_side,
        pad_id=pad_id,
        pad_type_id=tokenizer.pad_token_type_id,
        pad_token=backend.id_to_token(pad_id) or "",
    )
    # Even without a limit, the direction applies when a file's length axis is bounded.
    max_length = min(tokenizer.model_max_length, _UNLIMITED_LENGTH)
    backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
    return Tokenizer(backend.to_str())


def with_named_tokenizer(source: Source, settings: SourceSettings, config: Any = None) -> Source:
    """Read text with the tokenizer that `--tokenizer` names."""
    assert settings.tokenizer is not None
    repository = resolve_repository(settings.tokenizer, {}, TOKENIZER_FILES)
    if repository.commit:
        resolved = {**source.resolved_settings, "tokenizer": str(repository)}
        source = replace(source, resolved_settings=resolved)
    return _with_text(source, repository, settings, config)


def _with_text(
    source: Source, repository: Repository, settings: SourceSettings, config: Any
) -> Source:
    name = repository.name
    if isinstance(source.model, SentenceEmbedder) and not settings.tokenizer:
        tokenizer = source.model.tokenizer()
    else:
        tokenizer = _load("AutoTokenizer", repository, settings)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # made up, for a folder without one
        raise UsageError(f"{name} has no tokenizer; pass --tokenizer, or --input with int64")
    positions = getattr(config, "max_position_embeddings", None) or _LONGEST_TEXT
    longest = min(tokenizer.model_max_length, positions if positions > 0 else _LONGEST_TEXT)
    tokens = tokenizer(_SENTENCE, truncation=True, max_length=longest, return_tensors="pt")
    parameters = signature_of(source.model.forward).parameters
    example = {key: tokens[key] for key in parameters if key in tokens}
    if "input_ids" not in example:
        needed = [key for key, each in parameters.items() if each.default is each.empty]
        order = [key for key in ("input_ids", "attention_mask", "token_type_ids") if key in tokens]
        example = {key: tokens[field] for key, field in zip(needed, order, strict=False)}
    shortest = min(max(tokenizer.num_special_tokens_to_add(), 1), 2)
    axes = {0: "batch", 1: ("length", shortest, longest if longest < _LONGEST_TEXT else None)}
    portable = _portable(tokenizer, config)
    return _adding(source, example, dict.fromkeys(example, axes), tokenizer=portable)


def _adding(source: Source, example: dict[str, Any], dynamic: dict[str, Any], **how: Any) -> Source:
    known = source.example if isinstance(source.example, dict) else {}
    return replace(
        source,
        example=known | example,
        dynamic={**source.dynamic, **dynamic},
        reader=replace(source.reader, **how),
    )


def _picture(height: int, width: int) -> Image.Image:
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def _described(processor: Any, size: tuple[int, int]) -> Preprocessing | None:
    """Its work as plain figures, if that is all that it does."""
    wanted = processor.size or {}
    short, height = wanted.get("shortest_edge"), wanted.get("height")
    crop = min(size) / short if short else size[0] / (height or size[0])
    normalises = getattr(processor, "do_normalize", False)
    for fraction in {crop, getattr(processor, "crop_pct", None) or crop}:
        how = Preprocessing(
            size=size,
            crop_fraction=min(size) / int(min(size) / fraction + 1e-9),
            crop_mode="center" if short else "squash",
            interpolation=Image.Resampling(getattr(processor, "resample", 2)).name.lower(),
            mean=np.ravel(processor.image_mean if normalises else 0).tolist(),
            std=np.ravel(processor.image_std if normalises else 1).tolist(),
        )
        pairs = [
            (preprocess(p, how), Processor.of(processor).image(p))
            for p in (_picture(480, 640), _picture(450, 300))
        ]
        if all(
            a.shape == b.shape and np.abs(a - b).mean() * max(how.std) < _ALIKE for a, b in pairs
        ):
            return how
    return None


def _with_images(source: Source, repository: Repository, settings: SourceSettings) -> Source:
    processor = _load("AutoImageProcessor", repository, settings)
    wide, tall = (
        Processor.of(processor).image(_picture(*size)) for size in ((480, 640), (640, 480))
    )
    axes = {0: "batch"} | ({2: "height", 3: "width"} if wide.shape != tall.shape else {})
    try:
        how = _described(processor, wide.shape[2:])
    except AttributeError, TypeError, ValueError:  # it has other settings than the usual
        how = None
    return _adding(
        source,
        {"pixel_values": torch.from_numpy(wide)},
        {"pixel_values": axes},
        preprocessing=how,
        processor=None if how else Processor.of(processor),
    )


def _with_sound(source: Source, repository: Repository, settings: SourceSettings) -> Source:
    extractor = Processor.of(_load("AutoFeatureExtractor", repository, settings))
    rate, parameters = extractor.rate, signature_of(source.model.forward).parameters

    def features(samples: Array) -> dict[str, Any]:
        found = extractor.features(samples)
        return {key: found[key] for key in parameters if key in found}

    noise = np.random.default_rng(0).normal(0, 0.1, 2 * _SOUND_SECONDS * rate).astype(np.float32)
    example, longer = features(noise[: len(noise) // 2]), features(noise)
    dynamic = {
        key: {0: "batch"}
        | {k: "time" for k, n in enumerate(each.shape) if n != longer[key].shape[k]}
        for key, each in example.items()
    }

    return _adding(source, example, dynamic, sound=extractor)


def _needs_decoder_input(source: Source) -> bool:
    """Some encoder-decoders, such as BART, derive it from `input_ids`; the others raise."""
    with torch.no_grad(), quiet():
        try:
            source.model(**source.example)
        except ValueError, TypeError, AttributeError:
            return True
    return False


def _with_decoder_input(source: Source, config: Any) -> Source:
    """Add the tokens decoded so far. The logits at the last position predict the next one."""
    decoder_config = config.get_text_config(decoder=True)
    start_ids = (
        getattr(candidate, key, None)
        for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        for candidate in (config, decoder_config)
    )
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(decoder_config.vocab_size, (1, _DECODER_LENGTH), generator=generator)
    token_ids[0, 0] = next((value for value in start_ids if value is not None), 0)
    limits = ("max_target_positions", "max_position_embeddings")
    max_length = next(filter(None, (getattr(decoder_config, key, None) for key in limits)), None)
    axes = {0: "batch", 1: ("decoder_length", 1, max_length)}
    example = {"decoder_input_ids": token_ids[:, :max_length]}
    return _adding(source, example, {"decoder_input_ids": axes})


def _classes(config: Any) -> list[str]:
    labels = [str(label) for _, label in sorted((config.id2label or {}).items())]
    if all(re.fullmatch("LABEL_[0-9]+", label) for label in labels):
        return []
    synsets = imagenet_classes() if labels[0].startswith("tench") else []
    if len(synsets) == len(labels):
        pairs = list(zip(synsets, labels, strict=True))
        if np.mean([label.split(",")[0].lower() in s.lower() for s, label in pairs]) > 0.95:
            return [f"{synset.split()[0]} {label}" for synset, label in pairs]
    return labels


def with_hf_inputs(
    source: Source, repository: Repository, config: Any, settings: SourceSettings
) -> Source:
    """By what the part of the model that is exported takes."""
    parameters = signature_of(source.model.forward).parameters
    source = replace(source, reader=Reader(classes=_classes(config)))
    try:
        if "input_ids" in parameters and not settings.tokenizer:
            source = _with_text(source, repository, settings, config.get_text_config())
        if "pixel_values" in parameters:
            source = _with_images(source, repository, settings)
        if parameters.keys() & {"input_values", "input_features"}:
            source = _with_sound(source, repository, settings)
    except UsageError:
        if not (settings.inputs or settings.example):  # with either, it can do without
            raise
    if settings.tokenizer:
        source = with_named_tokenizer(source, settings, config.get_text_config())
    if "decoder_input_ids" in parameters and source.example and _needs_decoder_input(source):
        source = _with_decoder_input(source, config)
    return source
