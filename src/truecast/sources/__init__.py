"""A hub name, own code or a saved model as a model, its example and how to read its data."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from truecast.errors import UsageError
from truecast.settings import Loading, SourceSettings
from truecast.shapes import InputShape
from truecast.sources.checkpoints import checkpoint_files
from truecast.sources.examples import with_example
from truecast.sources.hf_inputs import with_hf_inputs, with_named_tokenizer
from truecast.sources.hf_models import load_hf
from truecast.sources.importing import protect_live_model, reset_imports
from truecast.sources.own_code import load_own_code
from truecast.sources.parts import narrowed, set_attribute, submodule
from truecast.sources.saved import load_pickled, load_program
from truecast.sources.source import Source
from truecast.sources.vision_hubs import load_timm, load_torchvision
from truecast.sources.weights import load_weights

_HUBS = {"timm": load_timm, "torchvision": load_torchvision, "hf": load_hf}


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers that `torch.compile` and data parallelism put around a model."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def _whole(text: str, settings: SourceSettings) -> Source:
    hub, _, name = text.partition(":")
    path = Path(text).expanduser()
    if hub.lower() in _HUBS:
        reset_imports(settings)
        return _HUBS[hub.lower()](name, settings)
    if name and not path.is_file():
        return load_own_code(text, settings)
    if path.is_file() and path.suffix != ".py":
        if settings.args or settings.config:
            raise UsageError(f"{path} is built already, so it takes --set, not --arg or --config")
        return (load_program if path.suffix.lower() == ".pt2" else load_pickled)(path, settings)
    raise UsageError(
        "a source is timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, file.py:NAME, "
        f"package.module:NAME, or an existing .pt2 file or pickled module, not {text!r}"
    )


def load_source(given: str | nn.Module, settings: SourceSettings) -> Source:
    for shape in settings.inputs:  # before the slow work
        InputShape.parse(shape)
    if settings.checkpoint:
        checkpoint_files(settings.checkpoint)
    if isinstance(given, str):
        source = _whole(given, settings)
    elif flags := settings.given_of(Loading):
        raise UsageError(f"{flags[0]} is for a source's name; a live model is left as it is")
    else:
        protect_live_model(given, settings)
        source = Source(type(unwrapped(given)).__name__, given)
    whole = unwrapped(source.model)
    part = unwrapped(submodule(whole, settings.submodule or ""))
    notes = load_weights(part, settings, settings.submodule or "") if settings.checkpoint else []
    if attributes := {path: set_attribute(whole, path, v) for path, v in settings.set.items()}:
        source = replace(source, resolved_settings={**source.resolved_settings, "set": attributes})
    source = narrowed(replace(source, model=whole, notes=[*source.notes, *notes]), part, settings)
    if source.repository:
        return with_hf_inputs(source, source.repository, whole.config, settings)
    if settings.tokenizer:
        source = with_named_tokenizer(source, settings)
    return source


__all__ = ["load_source", "with_example"]
