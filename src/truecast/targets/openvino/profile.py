"""Where an OpenVINO file spends its time."""

from collections.abc import Iterator

import numpy as np

from truecast.spec import Array, Arrays
from truecast.targets.openvino.runner import compiled
from truecast.targets.runnable import Runnable


class Profiler:
    def __init__(self, file: Runnable) -> None:
        self._model = compiled(file, PERF_COUNT="YES")
        self._request = self._model.create_infer_request()
        self._calls = [0]
        self._sums: list[Array] = []

    def _means(self, label: str = "originalLayersNames") -> Iterator[tuple[str, float]]:
        for kernel in self._model.get_runtime_model().get_ordered_ops():
            notes = kernel.get_rt_info()
            time = notes["execTimeMcs"].astype(str)
            seconds = 0 if time == "not_executed" else float(time) / 1e6
            yield notes[label].astype(str), seconds

    def run(self, inputs: Arrays, calls: int) -> None:
        for _ in range(calls):
            self._request.infer(list(inputs))
        # The runtime keeps only each kernel's mean since the first call, which is far slower.
        self._calls.append(self._calls[-1] + calls)
        self._sums.append(self._calls[-1] * np.array([mean for _, mean in self._means()]))

    def kernels(self, by_operator: bool) -> list[tuple[str, float]]:
        turns = np.diff(self._sums, axis=0) / np.diff(self._calls[1:])[:, None]
        seconds = np.median(turns, axis=0).clip(0).tolist()
        labels = self._means("layerType") if by_operator else self._means()
        return [(names, time) for (names, _), time in zip(labels, seconds, strict=True)]
