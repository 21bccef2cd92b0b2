"""The reference's outputs for samples, computed once and stored on disk."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from truecast.capture.eager import Rejected
from truecast.capture.probing import Probe
from truecast.checks.store import load_arrays, save_arrays
from truecast.errors import UsageError
from truecast.search.evidence import Stored
from truecast.spec import Array, Arrays, InputSpec


class Reference(Protocol):
    inputs: list[InputSpec]

    def __call__(self, inputs: Arrays) -> list[Array]: ...


class ReferenceOutputs:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._output_files: dict[Path, Path] = {}
        """By the file of the inputs."""

    def add_probes(self, probes: Iterable[Probe]) -> None:
        """Reuse the outputs of the samples that exact files were compared on."""
        self._output_files |= {p.inputs_file: p.outputs_file for p in probes if p.is_sample}

    def has_outputs(self, sample: Stored) -> bool:
        return sample.inputs_file in self._output_files

    def get_outputs(self, sample: Stored) -> list[Array]:
        if self.has_outputs(sample):
            return load_arrays(self._output_files[sample.inputs_file])
        try:
            outputs = self.reference(sample.inputs)
        except Rejected as rejection:
            raise UsageError(f"the model fails on the sample {sample.name}: {rejection}") from None
        self.store_outputs(sample, outputs)
        return outputs

    def store_outputs(self, sample: Stored, outputs: Arrays) -> None:
        stem = sample.inputs_file.with_suffix(".out")
        self._output_files[sample.inputs_file] = save_arrays(stem, outputs)
