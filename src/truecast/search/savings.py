"""How much time each lossy change would save, from the runtime's own profile."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from truecast.passes.layers import Layer, layers
from truecast.passes.lossy.channels import Channels
from truecast.passes.lossy.merging import merge_points
from truecast.passes.lossy.streams import Stream
from truecast.passes.network import Network
from truecast.targets.runnable import Kernels

_KEY = re.compile("layer_[0-9a-f]{16}")
_KERNEL = re.compile(f"({_KEY.pattern})_(?:Conv|MatMul)")
_SHARE_IN_LAYERS = 0.8  # assumed where the profile does not name them
_MERGING_COSTS = 0.004
_SUMS_COST = 0.25  # in floats, of the time of the layers that are added up
_WORTHWHILE = 0.95  # of its time in floats, that a layer in int8 must stay under


def products(network: Network, inputs: Sequence[Tensor]) -> Counter[str]:
    """Each layer's multiply-adds."""
    counts: Counter[str] = Counter()

    def observe(node: Node, operator: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = operator(*args)
        if layer := Layer.at(node):
            counts[layer.key] += result.numel() * math.prod(layer.weight.shape[1:])
        return result

    network.run(inputs, observe)
    return counts


def _named(profile: Kernels) -> dict[str, float]:
    """The seconds of each layer whose kernel the profile names."""
    kernels: dict[str, float] = defaultdict(float)
    rounding: dict[str, float] = defaultdict(float)
    for names, time in profile:
        if found := _KERNEL.search(names):
            kernels[found[1]] += time
        elif (found := _KEY.match(names)) and all(map(_KEY.match, names.split(","))):
            rounding[found[0]] += time  # not fused with anything that floats need too
    return {key: time + rounding[key] for key, time in kernels.items()}


def _by_layer(profiles: Sequence[Kernels], work: Mapping[str, int]) -> Iterator[dict[str, float]]:
    named = list(map(_named, profiles))
    known = set(work).intersection(*named)
    for profile, seconds in zip(profiles, named, strict=True):
        rate = _SHARE_IN_LAYERS * sum(time for _, time in profile) / sum(work.values())
        yield {key: seconds[key] if key in known else rate * n for key, n in work.items()}


class Savings:
    """Each is a share of the time that the model takes with int8 wherever that pays."""

    def __init__(self, in_floats: Kernels, in_int8: Kernels, work: Mapping[str, int]) -> None:
        slow, fast = _by_layer((in_floats, in_int8), work)
        total = sum(time for _, time in in_int8) or 1.0
        self._shares = {key: min(slow[key], fast[key]) / total for key in work}
        self.of_floats = sum(max(fast[key] - slow[key], 0) for key in work) / total
        """By leaving in floats the layers that int8 slows down."""
        self.of_int8 = {
            key: (slow[key] - fast[key]) / total
            for key in work
            if fast[key] < _WORTHWHILE * slow[key]
        }

    @classmethod
    def by_arithmetic(cls, work: Mapping[str, int]) -> Savings:
        """For a runtime that is not at hand to be profiled."""
        slow, fast = ([(f"{key}_Conv", n / rate) for key, n in work.items()] for rate in (1, 2))
        return cls(slow, fast, work)

    def of_removing(self, channels: Channels) -> float:
        """Were all of them removed."""
        keys = (*channels.writers, *channels.filters, *channels.readers)
        return sum(self._shares.get(key, 0) for key in keys)

    def of_rounding(self, stream: Stream) -> float:
        return _SUMS_COST * sum(self._shares.get(key, 0) for key in stream.summands)

    def of_merging(self, network: Network, point: int, share: float) -> float:
        attention = merge_points(network)[point]
        times = [(each.node, self._shares.get(each.key, 0)) for each in layers(network)]
        later = [time for node, time in times if node > attention][1:]
        return share * sum(later) / (sum(time for _, time in times) or 1) - _MERGING_COSTS
