"""A verdict on the samples that a bundle was asked to keep."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from truecast.bundle.keepsakes import INPUTS, LABELS, PYTORCH
from truecast.capture.eager import Rejected
from truecast.checks.probabilities import recognize_probabilities
from truecast.data.samples import Data, Sample, digest
from truecast.search.candidates import Workshop
from truecast.search.evidence import Evidence
from truecast.search.fidelity import Fidelity
from truecast.search.reference_outputs import ReferenceOutputs
from truecast.settings import VerifySettings
from truecast.spec import Array, Arrays, InputSpec
from truecast.tools.comparing import report_shortage, resolve_limits, verdict_on_samples
from truecast.tools.placed import Placed

Kept = Sequence[dict[str, list[Array]]]


class _Recalled:
    def __init__(self, inputs: Sequence[InputSpec], kept: Kept) -> None:
        self.inputs = list(inputs)
        self._answers = {digest(each[INPUTS]): each[PYTORCH] for each in kept}

    def __call__(self, inputs: Arrays) -> list[Array]:
        if (mark := digest(inputs)) not in self._answers:
            raise Rejected("it was not kept")
        return self._answers[mark]


def verdict_on_kept(
    entry: Placed, kept: Kept, settings: VerifySettings, shop: Workshop
) -> dict[str, Any]:
    file = entry.deployed
    kept = [sample for sample in kept if file.accepts(sample[INPUTS])]
    labels = (int(e[LABELS][0][0]) if len(e[LABELS][0]) == 1 else None for e in kept)
    pairs = enumerate(zip(kept, labels, strict=True))
    samples = [
        Sample(f"kept sample {k}", partial(list, e[INPUTS]), label) for k, (e, label) in pairs
    ]
    evidence = Evidence(Data(samples), file.inputs, shop.new_folder(), settings.seed, "verdict")
    if evidence.shortage:
        return report_shortage(evidence.shortage)
    columns = zip(*(sample[PYTORCH] for sample in kept), strict=True)
    outputs = [
        recognize_probabilities(spec, column, is_kind_stated=True)
        for spec, column in zip(file.outputs, columns, strict=True)
    ]
    references = ReferenceOutputs(_Recalled(file.inputs, kept))
    limits = resolve_limits(file, outputs, settings.budget)
    fidelity = Fidelity(references, evidence, outputs, limits, shop, lambda _: None)
    return verdict_on_samples(entry, fidelity, evidence)
