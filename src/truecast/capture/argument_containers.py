"""Subclasses of dict, list and tuple as arguments: their type and attributes are preserved."""

from collections import OrderedDict, UserDict
from collections.abc import Mapping
from typing import Any

from truecast.capture.argument_objects import UNSET, read_slots


def is_rebuildable(container: Any) -> bool:
    """Return whether the storage of the items of `container` is known."""
    return isinstance(container, dict | list | tuple | UserDict)


def _mirrors_item(container: Any, name: str, attribute: Any) -> bool:
    """`EasyDict` and `ModelOutput` store each item as an attribute too."""
    return isinstance(container, dict) and dict.get(container, name, UNSET) is attribute


def _get_namespace(container: Any) -> Any:
    """Return `vars(container)`, or an empty dict, without a call to `__getattr__`."""
    return vars(container) if type(container).__dictoffset__ else {}


def get_extra_attributes(container: Any) -> dict[str, Any]:
    """Return the attributes of `container`, except those known to store its items."""
    members = {} if isinstance(container, tuple) else read_slots(container)  # a tuple's are items
    slots = {slot.__name__: value for slot, value in members.items()}
    return {
        name: attribute
        for name, attribute in {**_get_namespace(container), **slots}.items()
        if attribute is not UNSET
        and not _mirrors_item(container, name, attribute)
        and not (name == "data" and isinstance(container, UserDict))
    }


def rebuild_container(container: Any, items: Mapping[Any, Any]) -> Any:
    """Return a copy of `container` that holds `items`. Other mappings become a dict."""
    container_type: Any = type(container)
    duplicate: Any
    if not is_rebuildable(container):
        return dict(items)
    if isinstance(container, tuple):
        duplicate = getattr(container_type, "_make", container_type)(items.values())
        if not container_type.__dictoffset__:
            return duplicate
    elif isinstance(container, list):
        duplicate = list.__new__(container_type)
        list.extend(duplicate, items.values())
    elif isinstance(container, UserDict):
        duplicate = object.__new__(container_type)
        vars(duplicate)["data"] = dict(items)
    else:
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        duplicate = base.__new__(container_type)
        for key, item in items.items():
            base.__setitem__(duplicate, key, item)
        if _get_namespace(container) is container:
            object.__setattr__(duplicate, "__dict__", duplicate)
        for name, attribute in _get_namespace(container).items():
            if _mirrors_item(container, name, attribute):
                vars(duplicate)[name] = items[name]
    for name, attribute in get_extra_attributes(container).items():
        object.__setattr__(duplicate, name, attribute)
    return duplicate
