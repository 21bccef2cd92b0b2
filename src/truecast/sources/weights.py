"""Finding a model's weights among all that a checkpoint holds, and putting them in."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import torch
from torch import Tensor, nn

from truecast.errors import UsageError, summarize
from truecast.settings import Loading
from truecast.sources.checkpoints import Place, read_checkpoint

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
_IDLE = ("num_batches_tracked", "total_ops", "total_params")
_LISTED = 5


class Match(NamedTuple):
    prefix: str
    """In the checkpoint."""
    own_prefix: str
    """What the model's keys have in its place."""
    tensors: dict[str, Tensor]
    """All under the prefix, by the keys that they would have in the model."""


def _bare(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _cuts(key: str) -> list[int]:
    return [0, *(k + 1 for k, letter in enumerate(key) if letter == ".")]


def matches(stored: Mapping[Place, Tensor], own: Collection[str]) -> list[Match]:
    """Each prefix under which the checkpoint has some of these keys."""
    first = min(own, default="")
    shared = [first[:cut] for cut in _cuts(first) if all(k.startswith(first[:cut]) for k in own)]
    by_tail: dict[str, set[str]] = defaultdict(set)
    for own_prefix in shared:
        for key in own:
            by_tail[_bare(key.removeprefix(own_prefix))].add(own_prefix)
    found: dict[tuple[str, str], set[str]] = defaultdict(set)
    for outer, inner in stored:
        key = outer + inner
        for cut in _cuts(key):
            if not _WRAPPERS.match(key[cut:]):
                for own_prefix in by_tail.get(_bare(key[cut:]), ()):
                    found[key[:cut], own_prefix].add(outer)
    spellings = {_bare(key): key for key in own}

    def under(prefix: str, own_prefix: str, dicts: set[str]) -> dict[str, Tensor]:
        keys = {
            o + i: t for (o, i), t in stored.items() if o in dicts and (o + i).startswith(prefix)
        }
        moved = {own_prefix + key.removeprefix(prefix): tensor for key, tensor in keys.items()}
        return {k if k in own else spellings.get(_bare(k), k): t for k, t in moved.items()}

    return [Match(*prefixes, under(*prefixes, dicts)) for prefixes, dicts in found.items()]


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more


def _with_nearest(keys: Iterable[str], others: Collection[str]) -> str:
    def told(key: str) -> str:
        nearest = get_close_matches(key, others, 2, 0.3)
        return f"{key} (nearest: {', '.join(nearest)})" if nearest else key

    return _listed([told(key) if k < _LISTED else key for k, key in enumerate(keys)])


def _fits(tensor: Tensor | None, own: Tensor) -> bool:
    return tensor is not None and (nn.parameter.is_lazy(own) or tensor.shape == own.shape)


def _have_equal_values(first: Tensor, second: Tensor) -> bool:
    if first.dtype != second.dtype:  # PyTorch does not promote float8 or uint16
        first, second = first.to(torch.complex128), second.to(torch.complex128)
    return torch.equal(first.to_dense(), second.to_dense())


def _assign_tensor(destination: Tensor, tensor: Tensor) -> None:
    """Give `destination` the values of `tensor`, keeping its identity, dtype and layout."""
    tensor = tensor.to(destination.dtype).resolve_conj().resolve_neg()
    if destination.layout == torch.strided:
        destination.data = tensor.to_dense().contiguous()
        return
    if tensor.layout != destination.layout:
        is_blocked = destination.layout in (torch.sparse_bsr, torch.sparse_bsc)
        block_size = destination.values().shape[-2:] if is_blocked else None
        tensor = tensor.to_dense().to_sparse(layout=destination.layout, blocksize=block_size)
    tensor = tensor.detach()  # a new object, since the swap modifies it
    if isinstance(destination, nn.Parameter):
        tensor = nn.Parameter(tensor, destination.requires_grad)
    # Assigning `.data` leaves the indices and values of a compressed tensor unchanged.
    torch.utils.swap_tensors(destination, tensor)


def choose(
    found: Sequence[Match], own: Mapping[str, Tensor], wanted: str | None, part: str
) -> Match:
    """`part` is the submodule's path in its model, which the checkpoint may have too."""
    if wanted is not None:
        prefixes = sorted({each.prefix for each in found})
        start = _bare(f"{wanted.strip('.')}.").lstrip(".")
        named = [each for each in found if _bare(each.prefix) == start]
        found = named or [each for each in found if f".{start}" in f".{_bare(each.prefix)}"]
        if not found:
            raise UsageError(f"has no weights under {wanted!r}, only under {_listed(prefixes)}")
    learned = [key for key, each in own.items() if isinstance(each, nn.Parameter)] or list(own)

    def merit(match: Match) -> tuple[int, int, bool]:
        fitting = {id(own[key]) for key in learned if _fits(match.tensors.get(key), own[key])}
        present = {id(own[key]) for key in learned if key in match.tensors}
        return len(fitting), len(present), f".{match.prefix}".endswith(f".{part}.")

    top = max(map(merit, found))
    best, *rivals = sorted(
        (each for each in found if merit(each) == top),
        key=lambda each: (len(each.own_prefix), -len(each.tensors.keys() & own.keys())),
    )
    rivals = [
        each
        for each in rivals
        if top[0] == len({id(own[key]) for key in learned})
        and not all(
            tensor is best.tensors[key] or _have_equal_values(tensor, best.tensors[key])
            for key, tensor in each.tensors.items()
            if key in own and key in best.tensors
        )
    ]
    if rivals:
        names = sorted(each.prefix.rstrip(".") or "." for each in (best, *rivals))
        raise UsageError(
            f"has several sets of weights that fit, under {_listed(names)}; choose one with "
            "--checkpoint-prefix"
        )
    return best


def _put(model: nn.Module, tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    """Gives the keys that found no place. The file's memory is used where it can be."""
    present = [key for key in own if key in tensors and not nn.parameter.is_lazy(own[key])]
    if wrong := [key for key in present if tensors[key].shape != own[key].shape]:
        shapes = [f"{k} is {list(tensors[k].shape)}, not {list(own[k].shape)}" for k in wrong]
        raise UsageError(f"has other shapes than the model: {_listed(shapes)}")
    for key in present:
        tensor = tensors[key]
        if tensor.is_complex() and not own[key].is_complex():
            raise UsageError(f"holds {key} as {tensor.dtype}, but the model's is {own[key].dtype}")
        if own[key].is_floating_point() and not tensor.is_floating_point():
            raise UsageError(f"holds {key} as {tensor.dtype}; pass weights that are not quantized")
        _assign_tensor(own[key], tensor)
    rest = {key: tensor for key, tensor in tensors.items() if key not in set(present)}
    try:  # modules rename the keys of their older versions themselves
        missing, unused = model.load_state_dict(rest, strict=False)
    except RuntimeError as error:
        raise UsageError(f"does not fit the model: {summarize(error)}") from None
    filled = {id(own[key]) for key in present}  # tied weights are often stored once
    missing = [k for k in missing if id(own.get(k)) not in filled and not k.endswith(_IDLE)]
    if missing := [key for key in missing if key in own]:
        raise UsageError(f"lacks weights of the model: {_with_nearest(missing, unused or tensors)}")
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return [key for key in unused if key not in buffers and not key.endswith(_IDLE)]


def _of_other_parts(model: nn.Module, key: str, own_prefix: str) -> bool:
    """As a training head is, and a layer that the model was built without is not."""
    first, dot, _ = key.removeprefix(own_prefix).partition(".")
    holder = model.get_submodule(own_prefix.rstrip("."))
    return bool(dot) and not first.isdigit() and not hasattr(holder, first)


def load_weights(model: nn.Module, settings: Loading, part: str = "") -> list[str]:
    """Gives notes on what it took and left."""
    path = settings.checkpoint
    assert path is not None
    stored = read_checkpoint(path)
    own = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    try:
        if not (found := matches(stored, own)):
            keys = list(map("".join, stored))
            raise UsageError(f"has none of the model's weights: {_with_nearest(own, keys)}")
        match = choose(found, own, settings.checkpoint_prefix, part)
        unused = _put(model, match.tensors, own)
        misfits = [key for key in unused if not _of_other_parts(model, key, match.own_prefix)]
        if misfits and not settings.ignore_unused_weights:
            raise UsageError(
                f"has weights that the model was built without: {_listed(misfits)}; check the "
                "model's arguments, or pass --ignore-unused-weights"
            )
    except UsageError as error:
        raise UsageError(f"the checkpoint {path} {error}") from None
    notes = [f"The weights were found under {match.prefix!r}."] if match.prefix else []
    return notes + ([f"Unused in the checkpoint: {_listed(unused)}."] if unused else [])
