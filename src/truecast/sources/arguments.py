"""A constructor's arguments, from a section of a config file and from `--arg`."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from truecast.data.documents import UnsupportedTag, read_config
from truecast.errors import UsageError, blamed_on_input
from truecast.fields import BooleanWord
from truecast.parameters import signature_of
from truecast.settings import Loading


def split_config(text: str) -> tuple[Path, str]:
    file, _, section = text.rpartition(":")
    has_section = Path(file).suffix and not Path(text).is_file()
    return Path(file if has_section else text).expanduser(), section if has_section else ""


def _is_unresolved(value: Any) -> bool:
    """Return whether `value` holds an OmegaConf interpolation or missing value."""
    texts = (leaf for leaf in tree_leaves(value) if isinstance(leaf, str))
    return any("${" in text or text == "???" for text in texts)


def _resolve_value(
    document: Any, keys: list[Any], config: str, overrides: Mapping[Any, Any], is_deep: bool = True
) -> Any:
    """Resolve the value at `keys` alone, since others may need the training run's resolvers."""
    from omegaconf import OmegaConf  # slow to import

    name = ".".join(map(str, keys))
    with blamed_on_input(f"in {config}, {name} cannot be resolved, so give it with --arg"):
        root = OmegaConf.create(document, flags={"allow_objects": True})
        section: Any = reduce(getitem, keys[:-1], root)
        for key, value in overrides.items():
            section[key] = value
        value = section[keys[-1]]
        if OmegaConf.is_config(value):
            return OmegaConf.to_container(value, resolve=is_deep, throw_on_missing=is_deep)
        return value


def _find_section(document: Any, text: str) -> tuple[Mapping[Any, Any], list[Any]]:
    """Return the section that `text` names, and the keys that lead to it."""
    path, section = split_config(text)
    content, section_keys = document, []
    for key in filter(None, section.split(".")):
        keys = list(content) if isinstance(content, Mapping) else []
        found = [k for k in keys if k == key] or [k for k in keys if str(k).lower() == key.lower()]
        if not found:
            raise UsageError(
                f"{path} has no section {section!r}; where {key!r} would be are {keys}"
            )
        content = content[found[0]]
        section_keys.append(found[0])
        if isinstance(content, str) and _is_unresolved(content):
            content = _resolve_value(document, section_keys, text, {}, is_deep=False)
    if not isinstance(content, Mapping):
        raise UsageError(f"--config {text} is not a mapping of arguments")
    return content, section_keys


def _parameters(maker: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    """A constructor that takes any keyword may only be passing them on to its base class."""
    own = (
        (vars(each).get("__init__") for each in inspect.getmro(maker))
        if isinstance(maker, type)
        else [maker]
    )
    for function in filter(None, own):
        if function.__module__.startswith("torch.nn.modules.module"):
            return
        found = signature_of(function).parameters.values()
        yield from found
        if not any(each.kind is each.VAR_KEYWORD for each in found):
            return


def resolve_boolean_word(name: str, value: Any, expected_type: str) -> Any:
    """Read an unquoted `no` or `on` as a boolean or as text, by the type that `name` takes."""
    if isinstance(value, BooleanWord):
        type_names = re.findall(r"\w+", expected_type)
        is_boolean, is_text = "bool" in type_names, "str" in type_names
        if is_boolean != is_text:
            return BooleanWord.VALUES[value.lower()] if is_boolean else str(value)
    for leaf in tree_leaves(value):
        if isinstance(leaf, BooleanWord):
            raise UsageError(
                f"in {name}, {leaf} can be a boolean or text; write "
                f'{str(BooleanWord.VALUES[leaf.lower()]).lower()}, or "{leaf}" with its quotes'
            )
    return value


def _resolve_arguments(maker: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve the boolean words in `arguments` by the annotations and defaults of `maker`."""
    if not any(isinstance(leaf, BooleanWord) for leaf in tree_leaves(dict(arguments))):
        return dict(arguments)
    types = {
        parameter.name: f"{parameter.annotation} {type(parameter.default).__name__}"
        for parameter in reversed(list(_parameters(maker)))
    }
    return {
        name: resolve_boolean_word(name, value, types.get(name, ""))
        for name, value in arguments.items()
    }


def get_resolved_args(arguments: Mapping[str, Any], settings: Loading) -> dict[str, Any]:
    """Return the `args` setting as the constructor received it."""
    return {"args": {name: arguments[name] for name in settings.args if name in arguments}}


def arguments_for(maker: Callable[..., Any], settings: Loading) -> tuple[dict[str, Any], list[str]]:
    """Also gives a note on the keys that were left out."""
    return merge_config(maker, settings, _resolve_arguments(maker, settings.args))


def merge_config(
    maker: Callable[..., Any], settings: Loading, arguments: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return `arguments` over the config's values, and a note on the keys that were left out."""
    if not settings.config:
        return arguments, []
    document = read_config(split_config(settings.config)[0])
    section, section_keys = _find_section(document, settings.config)
    parameters = list(_parameters(maker))
    takes_any = bool(parameters) and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
    names = {each.name.lower(): each.name for each in parameters} | {
        p.name: p.name for p in parameters
    }
    places = {key: names.get(key, names.get(str(key).lower().replace("-", "_"))) for key in section}
    keys = {places[key] or str(key): key for key in section if places[key] or takes_any}
    taken = {name: section[key] for name, key in keys.items()}
    overrides = {key: arguments[name] for name, key in keys.items() if name in arguments}
    for name in taken.keys() - arguments.keys():
        if _is_unresolved(taken[name]):
            value_keys = [*section_keys, keys[name]]
            taken[name] = _resolve_value(document, value_keys, settings.config, overrides)
        for leaf in tree_leaves(taken[name]):
            if isinstance(leaf, UnsupportedTag):
                raise UsageError(
                    f"in {settings.config}, {name} has the tag {leaf.tag}, which is not "
                    "evaluated; give it with --arg"
                )
    left = [str(key) for key in section if not (places[key] or takes_any)]
    if left and not taken:
        raise UsageError(
            f"the constructor takes none of the keys of {settings.config}: {', '.join(left)}; name "
            "the right section, as in FILE:SECTION"
        )
    notes = [f"Keys of the config that the constructor does not take: {', '.join(left)}."]
    return taken | arguments, notes if left else []
