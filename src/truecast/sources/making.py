"""Calling whatever makes a model."""

from collections.abc import Callable
from typing import Any

from torch import nn

from truecast import memory
from truecast.errors import TruecastError, UsageError
from truecast.quiet import quiet
from truecast.sources.importing import explained

_SHARE_OF_MEMORY = 0.95


def make(what: str, maker: Callable[[], Any]) -> Any:
    """Gives a module, or says why not."""
    free = memory.available()
    try:
        with memory.ceiling(_SHARE_OF_MEMORY), quiet():
            model = maker()
    except TruecastError:
        raise
    except Exception as error:  # the user's code, or a hub's client, raises all sorts
        if memory.ran_out(error):
            raise UsageError(
                f"{what} needs more than the {free / 1e9:.1f} GB of free memory"
            ) from None
        raise UsageError(f"could not load {what}: {explained(error)}") from error
    if not isinstance(model, nn.Module):
        raise UsageError(f"{what} gave a {type(model).__name__}, not a torch.nn.Module")
    return model
