"""A lossy file made to measure: int8 where it pays, fewer channels, fewer tokens.

Every change has a predicted error and a saving. The best bargains are taken up to a predicted
total, the file is built and measured, and the total is corrected for the next try.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean, mean

import torch
from torch import Tensor

from truecast.passes.draft import content_key
from truecast.passes.layers import Layer
from truecast.passes.lossy.appraisal import appraise
from truecast.passes.lossy.channels import Channels, removable_channels
from truecast.passes.lossy.merging import merge_points, merge_tokens
from truecast.passes.lossy.pruning import Cut, cuts, narrow, pruned
from truecast.passes.lossy.quantize import Quantized, choose_grid, quantize
from truecast.passes.lossy.sensitivity import Visit, visits
from truecast.passes.lossy.streams import (
    Stream,
    levelled,
    residual_streams,
    rounding_error,
    shared_grid,
)
from truecast.passes.lossy.survey import Statistics, survey, survey_ranges
from truecast.passes.network import Network, Unsupported, aten, only_user
from truecast.search.candidates import Workshop
from truecast.search.clock import Clock
from truecast.search.evidence import Stored
from truecast.search.output_metrics import OutputMetrics
from truecast.search.rewritten import Draft, Rewritten, write_plan
from truecast.search.savings import Savings
from truecast.search.tradeoff import Setting, settings_within
from truecast.targets import Target
from truecast.targets.onnx.origin import Origin

Knob = str | Stream | Channels | int
"""A layer's key, a residual stream, a set of channels, or the number of a merge point."""

_FEWEST_SAMPLES = 6
_MOST_APPRAISED = 48
_MERGED_SAMPLES = 24
_MOST_MERGE_POINTS = 5
_MERGED_SHARES = (0.08, 0.16, 0.24, 0.32, 0.4, 0.48)
_TRIAL_SHARE = 0.32
_MERGING_GROWS = 2.5  # the power of the share with which its error does
_TRIAL_ERROR = 0.3  # of all trial cuts together
_LEAST_PRICE = 0.04  # no change is made at a rate that would spend the budget to save less


def _tensors(sample: Stored) -> list[Tensor]:
    return [torch.from_numpy(each) for each in sample.inputs]


class Tuner:
    target: Target
    """Set once the runtime is chosen."""

    def __init__(
        self,
        rewritten: Rewritten,
        calibration: Sequence[Stored],
        choice: Sequence[Stored],
        metrics: OutputMetrics | None,
        shop: Workshop,
        clock: Clock,
        seed: int,
    ) -> None:
        """Without metrics it takes only the layers' ranges, and can only put them all in int8."""
        if not rewritten.runs_in_pytorch:
            raise Unsupported("the model has loops, or conditions on values")
        self._rewritten = rewritten
        self._choice = choice
        self._metrics = metrics.metrics if metrics else ()
        self._shop = shop
        self._clock = clock
        self._generator = torch.Generator().manual_seed(seed)
        self._knobs: dict[Knob, list[Setting]] = {}
        self._cuts: dict[Channels, list[Cut]] = {}
        self._quantized: dict[tuple[str, bool], Quantized] = {}
        self._sketched: dict[str, dict[str, Quantized]] = {}
        self.sensitivity: dict[str, float] = defaultdict(float)
        """By module, the share of the budget that it takes in int8."""
        self._stretches: dict[str, float] = {}
        samples = clock.rationed(calibration, 0.2, _FEWEST_SAMPLES if metrics else 2)
        if metrics:
            self.surveyed = survey(map(self._visits, samples), self._generator)
        else:
            runs = ((rewritten.network_for(each), _tensors(each)) for each in samples)
            self.surveyed = survey_ranges(runs, self._generator)
        if not self.surveyed:
            raise Unsupported("no gradient reaches a convolution or a linear layer")

    def _visits(self, sample: Stored) -> list[Visit]:
        return visits(
            self._rewritten.network_for(sample), _tensors(sample), self._metrics, self._generator
        )

    def _in_int8(self, layer: Layer, seen: Statistics, target: Target, stretch: float) -> Quantized:
        follows_norm = layer.input.target is aten.layer_norm.default and only_user(layer.input)
        scales_freely = target.fuses_scaling or bool(follows_norm)
        grid = choose_grid(layer, seen, self._largest(target), scales_freely, target.is_symmetric)
        return quantize(layer, seen, grid.stretched(stretch), self._largest(target))

    def _largest(self, target: Target) -> int:
        return (1 << self._shop.weight_bits(target) - 1) - 1

    def _rounded(self, target: Target, everywhere: bool = False) -> dict[str, Quantized]:
        """Every layer, or those that the target runs faster in int8, rounded the quick way."""
        if target.name not in self._sketched:
            self._sketched[target.name] = {
                key: self._in_int8(layer, replace(seen, covariance=None), target, 1)
                for key, (layer, seen) in self.surveyed.items()
                if everywhere or target.has_int8_convolutions or not layer.kernel
            }
        return self._sketched[target.name]

    def sketch(self, target: Target) -> Draft:
        """As fast as int8 alone can be, for timing."""
        plan = write_plan(self._rewritten.networks, self._rounded(target), self._shop.new_folder())
        return replace(self._rewritten.draft, plan=plan)

    def appraise(self, savings: Savings, may_restructure: bool, everywhere: bool = False) -> None:
        target = self.target
        networks = self._rewritten.networks.values()
        self._find_cuts(removable_channels(networks) if may_restructure else [], savings)
        each_trial = _TRIAL_ERROR / max(len(self._cuts), 1)
        trials = {
            channels: min(found, key=lambda cut: abs(cut.error - each_trial))
            for channels, found in self._cuts.items()
        }
        samples = self._clock.rationed(self._choice[:_MOST_APPRAISED], 0.2, _FEWEST_SAMPLES)
        appraisal = appraise(
            map(self._visits, samples),
            self.surveyed,
            {
                key: each
                for key, each in self._rounded(target, everywhere).items()
                if key in savings.of_int8
            },
            {channels: cut.kept for channels, cut in trials.items()},
        )
        self._stretches = appraisal.stretches
        for key, error in appraisal.int8_errors.items():
            node = self.surveyed[key][0].node
            self.sensitivity[Origin.of_meta(node.meta).module or node.name] += error
        for key, error in appraisal.int8_errors.items():
            self._knobs[key] = [Setting(savings.of_int8[key], error)]
        if target.has_int8_convolutions:
            self._weigh_streams(savings)
        misses = {c: (appraisal.cut_errors[c] + 1e-9) / (trials[c].error + 1e-9) for c in trials}
        for channels, miss in misses.items():
            factor = miss**0.7 * geometric_mean(misses.values()) ** 0.3  # each alone is noisy
            width = self.surveyed[min(channels.readers)][0].width
            self._knobs[channels] = [
                Setting(savings.of_removing(channels) * (1 - len(c.kept) / width), factor * c.error)
                for c in self._cuts[channels]
            ]
        if may_restructure and len(networks) == 1:
            self._try_merging(next(iter(networks)), savings)

    def _weigh_streams(self, savings: Savings) -> None:
        streams = residual_streams(self._rewritten.networks.values(), self.surveyed)
        level = levelled(self.surveyed, streams, self._largest(self.target))
        for stream in streams:
            if stream.summands | stream.readers <= self._knobs.keys():
                error = rounding_error(stream, level)
                self._knobs[stream] = [Setting(savings.of_rounding(stream), error)]

    def _find_cuts(self, removable: Sequence[Channels], savings: Savings) -> None:
        known = [
            each
            for each in removable
            if each.readers and (each.readers | each.writers | each.filters) <= self.surveyed.keys()
        ]
        known.sort(key=savings.of_removing, reverse=True)
        for channels in self._clock.rationed(known, 0.12, 0):
            if found := cuts([self.surveyed[key] for key in sorted(channels.readers)]):
                self._cuts[channels] = found

    def _try_merging(self, network: Network, savings: Savings) -> None:
        count = len(merge_points(network))
        stride = -(-count // (_MOST_MERGE_POINTS + 1)) or 1
        points = [
            k for k in range(stride - 1, count, stride) if savings.of_merging(network, k, 0.4) > 0
        ]
        samples = [_tensors(each) for each in self._choice[:_MERGED_SAMPLES]]
        references = [network.run(each) for each in samples] if points else []
        for point in self._clock.rationed(points[::-1], 0.2, 0):
            merged = network.copy()
            merge_tokens(merged, {point: _TRIAL_SHARE})
            pairs = zip(references, map(merged.run, samples), strict=True)
            error = mean(max(self._shares(*pair)) for pair in pairs)
            self._knobs[point] = [
                Setting(
                    savings.of_merging(network, point, share),
                    error * (share / _TRIAL_SHARE) ** _MERGING_GROWS,
                )
                for share in _MERGED_SHARES
            ]

    def _shares(self, references: list[Tensor], outputs: list[Tensor]) -> Iterator[float]:
        for metric, reference, output in zip(self._metrics, references, outputs, strict=True):
            loss = metric.compute_loss(reference.numpy(), output.numpy()).mean
            yield 0.0 if math.isnan(loss) else metric.budget.as_share(loss)

    def settings(
        self, error: float, only_int8: bool = False, least_price: float = _LEAST_PRICE
    ) -> tuple[dict[Knob, int], float]:
        knobs = {
            knob: each
            for knob, each in self._knobs.items()
            if isinstance(knob, str) or not only_int8
        }
        return settings_within(knobs, error, least_price)

    def draft(self, settings: dict[Knob, int]) -> Draft:
        kept = {c: found[settings[c]].kept for c, found in self._cuts.items() if c in settings}
        shares = {k: _MERGED_SHARES[n] for k, n in settings.items() if isinstance(k, int)}
        streams = [
            each
            for each in settings
            if isinstance(each, Stream) and each.summands | each.readers <= settings.keys()
        ]
        smaller = levelled(pruned(self.surveyed, kept), streams, self._largest(self.target))
        networks = {path: network.copy() for path, network in self._rewritten.networks.items()}
        for network in networks.values():
            narrow(network, smaller)
            if shares:
                merge_tokens(network, shares)
        sharing = {key for stream in streams for key in stream.readers}
        quantized = {k: self._finely(*e, k in sharing) for k, e in smaller.items() if k in settings}
        for key in (key for stream in streams for key in stream.summands):
            limit = float(smaller[key][1].output_peak.max())
            quantized[key] = replace(quantized[key], output_limit=limit)
        steps = [f"int8 in {len(quantized)} of {len(smaller)} layers"]
        steps += [f"int8 in {len(streams)} residual streams"] if streams else []
        if kept:
            before, after = (
                sum(each.weight.numel() for each, _ in found.values())
                for found in (self.surveyed, smaller)
            )
            steps.append(f"channels with {1 - after / before:.0%} of the weights removed")
        steps += [
            f"{s:.0%} of the tokens merged in block {k + 1}" for k, s in sorted(shares.items())
        ]
        all_steps = (*self._rewritten.steps, *steps)
        return self._rewritten.drafted(networks, quantized, all_steps)

    def _finely(self, layer: Layer, seen: Statistics, shares_grid: bool) -> Quantized:
        name = content_key(layer), shares_grid
        if name not in self._quantized:
            self._quantized[name] = (
                quantize(layer, seen, shared_grid(layer, seen.high), self._largest(self.target))
                if shares_grid
                else self._in_int8(layer, seen, self.target, self._stretches.get(layer.key, 1))
            )
        return self._quantized[name]
