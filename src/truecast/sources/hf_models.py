"""`hf:NAME_OR_FOLDER`: the model, with the head that its config names."""

from pathlib import Path
from typing import Any

import torch

from truecast.errors import UsageError
from truecast.fields import BooleanWord
from truecast.settings import Kind, SourceSettings
from truecast.sources.arguments import merge_config, resolve_boolean_word
from truecast.sources.hf_repository import (
    LOCATION_ARGUMENTS,
    Repository,
    resolve_repository,
    transformers_library,
)
from truecast.sources.making import make
from truecast.sources.sentences import SentenceEmbedder, embeds_sentences
from truecast.sources.source import Source

_EMBEDDINGS = (
    *("last_hidden_state", "pooler_output", "image_embeds", "text_embeds", "embeddings"),
    *("token_embeddings", "sentence_embedding"),
)
_SHARED_ARGUMENTS = {"code_revision", "gguf_file"}  # they select the weights' files or code too
_LOGITS = ("logits", "start_logits", "end_logits", "logits_per_image", "logits_per_text")


def _class_of(config: Any) -> Any:
    library, name = transformers_library(), (config.architectures or [""])[0]
    own_code = getattr(config, "auto_map", None) or {}
    autos = [auto for auto, target in own_code.items() if str(target).endswith(f".{name}")]
    return getattr(library, next(iter(autos), name), library.AutoModel)


def _load_config(
    repository: Repository, settings: SourceSettings, arguments: dict[str, Any]
) -> Any:
    name, trust = repository.name, {"trust_remote_code": settings.trust_remote_code}
    try:
        config, left = transformers_library().AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **trust, **repository.options, **arguments
        )
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise UsageError(
            f"{name} brings its own code; if you trust it, pass --trust-remote-code"
        ) from None
    if unknown := left.keys() & settings.args.keys() & arguments.keys():
        raise UsageError(f"the config of {name} has no {min(unknown)!r}")
    return config


def _built(repository: Repository, settings: SourceSettings, arguments: dict[str, Any]) -> Any:
    """Boolean words in `arguments` are resolved in place, by the types in the stored config."""
    name, trust = repository.name, {"trust_remote_code": settings.trust_remote_code}
    has_words = any(isinstance(value, BooleanWord) for value in arguments.values())
    stored_config = _load_config(repository, settings, {}) if has_words else None
    for key, value in arguments.items():
        expected_type = type(getattr(stored_config, key, None)).__name__
        arguments[key] = resolve_boolean_word(key, value, expected_type)
    config = _load_config(repository, settings, arguments)
    config.use_cache = False
    kind = _class_of(config)
    if embeds_sentences(repository, settings.trust_remote_code):
        if not (settings.submodule or settings.wrap):
            if settings.random_weights or arguments:
                raise UsageError(f"{name} is a sentence embedder, which is built as it was saved")
            return SentenceEmbedder(repository, settings.trust_remote_code)
        kind = transformers_library().AutoModel  # its config may name a head that it was cut from
    is_auto = not issubclass(kind, torch.nn.Module)
    wants_part = settings.submodule or settings.wrap or settings.keep_outputs
    if not wants_part and (kind.can_generate() if not is_auto else "LM" in kind.__name__):
        raise UsageError(
            f"{name} generates its answer in a loop, and generation loops are out of scope. For "
            "its encoder pass --submodule (as in encoder or model.encoder), and for one step "
            "without a cache --keep-outputs logits"
        )
    how = {"dtype": torch.float32, **(trust if is_auto else {})}
    if settings.checkpoint or settings.random_weights:
        return (kind.from_config if is_auto else kind._from_config)(config, **how)
    how |= repository.options | {
        key: arguments[key] for key in _SHARED_ARGUMENTS & arguments.keys()
    }
    model, report = kind.from_pretrained(name, config=config, output_loading_info=True, **how)
    part = f"{settings.submodule}." if settings.submodule else ""
    missing = [key for key in report["missing_keys"] if key.startswith(part)]
    if missing := sorted(key for key in missing if not key.endswith("masked_spec_embed")):
        raise UsageError(
            f"{name} lacks weights of {type(model).__name__}: {', '.join(missing[:5])}"
        )
    return model


def _kinds(config: Any) -> dict[str, Kind]:
    kinds: dict[str, Kind] = dict.fromkeys(_EMBEDDINGS, "embedding")
    kinds |= dict.fromkeys(_LOGITS, "logits")
    problem = getattr(config, "problem_type", None)
    if problem == "multi_label_classification":
        kinds["logits"] = "multilabel"
    elif problem == "regression" or config.num_labels == 1:  # a score, however large
        kinds["logits"] = "tensor"
    return kinds


def load_hf(text: str, settings: SourceSettings) -> Source:
    arguments, notes = merge_config(lambda **_: None, settings, dict(settings.args))
    location = {key: arguments.pop(key) for key in LOCATION_ARGUMENTS if key in arguments}
    suffix, revision = text.partition("@")[2], settings.args.get("revision")
    if suffix and revision is not None and str(revision) != suffix:
        raise UsageError(f"hf:{text} and --arg revision={revision} name different revisions")
    for key in location.keys() - {"revision", "subfolder"}:
        location[key] = resolve_boolean_word(key, location[key], "bool")
    repository = resolve_repository(text, location, (arguments.get("gguf_file", "config.json"),))
    model = make(f"hf:{text}", lambda: _built(repository, settings, arguments))
    # A token is a secret, and the commit replaces the revision.
    stored_keys = [key for key in settings.args if key not in ("revision", "token")]
    resolved: dict[str, Any] = {"args": {key: (location | arguments)[key] for key in stored_keys}}
    if repository.commit:
        resolved["source"] = f"hf:{repository}"
        subfolder = f", subfolder {repository.subfolder}" if repository.subfolder else ""
        notes = [*notes, f"Loaded {repository.name} at commit {repository.commit}{subfolder}."]
    path = Path(repository.name)
    return Source(
        (path if repository.commit else path.resolve()).name,
        model.eval(),
        kinds=_kinds(model.config),
        notes=notes,
        repository=repository,
        resolved_settings=resolved,
    )
