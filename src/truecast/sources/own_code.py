"""`file.py:NAME` and `package.module:NAME`, where NAME is a class or a factory."""

from torch import nn

from truecast.errors import UsageError
from truecast.settings import Loading
from truecast.sources.arguments import arguments_for, get_resolved_args
from truecast.sources.importing import import_source
from truecast.sources.making import make
from truecast.sources.source import Source


def load_own_code(text: str, settings: Loading) -> Source:
    name, maker = text.rpartition(":")[2], import_source(text, settings)
    if isinstance(maker, nn.Module):
        return Source(name, maker)
    arguments, notes = arguments_for(maker, settings)
    model = make(text, lambda: maker(**arguments))
    has_weights = settings.checkpoint or settings.random_weights or not model.state_dict()
    if isinstance(maker, type) and not has_weights:
        raise UsageError(
            f"{name} is a class, so its weights are random; pass --checkpoint FILE, or "
            "--random-weights if that is meant"
        )
    return Source(
        name, model, notes=notes, resolved_settings=get_resolved_args(arguments, settings)
    )
