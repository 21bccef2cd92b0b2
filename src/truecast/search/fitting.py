"""An int8 file that was asked for: in as many layers as the budget allows, whatever their speed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from truecast import memory
from truecast.errors import ExportError, UsageError
from truecast.passes.network import Unsupported, reason_for
from truecast.search.bench import Bench
from truecast.search.candidates import Entry
from truecast.search.clock import Clock
from truecast.search.evidence import Stored
from truecast.search.output_metrics import OutputMetrics
from truecast.search.proof import Proof
from truecast.search.rewritten import Draft
from truecast.search.savings import Savings, products
from truecast.search.tuning import Tuner
from truecast.targets import Target

LARGE_BYTES = 10**9
"""Past this the runtimes' quantizers, and a backward pass, hold too many copies of the weights."""

_SECONDS = 300  # in an export, of which the surveys take their shares
_ERRORS = (1.0, 0.4, 0.15)  # predicted, as shares of the budget
_LIKELY_TO_PASS = 0.7
_LEAST_SHARE = 0.5  # of the arithmetic, for a file to be called int8
_SHARE_OF_MEMORY = 0.8


@dataclass
class Fitting:
    bench: Bench
    proof: Proof
    calibration: Sequence[Stored]
    choice: Sequence[Stored]
    metrics: OutputMetrics | None
    """Without them every layer goes to int8, calibrated by forward passes alone."""
    progress: Callable[[str], None]
    clock: Clock | None = None
    """That of a search, in which the files are numbered. An export has no time budget."""

    def tries(self, target: Target, seed: int, is_last_resort: bool) -> list[Entry]:
        made: list[Entry] = []
        try:
            for draft in self._drafts(target, seed):
                entry = self.bench.shop.entry(target, "int8")
                entry.variant = f"tuned{len(made) + 1}" if self.clock else ""
                self.bench.shop.release(self.bench.enter(entry, draft))
                made.append(entry)
                is_out_of_time = self.clock and self.clock.left <= 0
                if (entry.outlook or 0) < _LIKELY_TO_PASS or is_out_of_time:
                    break
        except UsageError:
            raise
        except Exception as error:
            if is_last_resort and not made:
                reason = reason_for(error)
                raise ExportError(f"the model could not be put in int8: {reason}") from error
        return made

    def _drafts(self, target: Target, seed: int) -> Iterator[Draft]:
        self.progress("Surveying the layers")
        is_quick = self.metrics is None
        with memory.ceiling(_SHARE_OF_MEMORY):
            rewritten = self.bench.rewritten
            clock = self.clock or Clock(_SECONDS, self.progress)
            shop = self.bench.shop
            tuner = Tuner(rewritten, self.calibration, self.choice, self.metrics, shop, clock, seed)
            tuner.target = target
            if not is_quick:
                example = self.proof.prober.example
                inputs = list(map(torch.from_numpy, example.inputs))
                work = products(rewritten.network_at(example.sizes), inputs)
                tuner.appraise(Savings.by_arithmetic(work), may_restructure=False, everywhere=True)
        self.bench.sensitivity = tuner.sensitivity
        if is_quick:
            yield tuner.draft(dict.fromkeys(tuner.surveyed, 0))
            return
        tried = []
        for error in _ERRORS:
            settings, _ = tuner.settings(error, only_int8=True, least_price=1e-9)
            share = math.fsum(work[key] for key in work if key in settings) / work.total()
            if share < _LEAST_SHARE:
                raise Unsupported(f"inside the budget, only {share:.0%} of its arithmetic can be")
            if settings not in tried:
                tried.append(settings)
                yield tuner.draft(settings)
