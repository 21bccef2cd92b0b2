"""Where an ONNX file spends its time."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from truecast.spec import Arrays
from truecast.targets.onnx.runner import Runner
from truecast.targets.runnable import Runnable


class Profiler:
    def __init__(self, file: Runnable) -> None:
        self._folder = TemporaryDirectory()
        self._runner = Runner(file, Path(self._folder.name) / "profile")

    def run(self, inputs: Arrays, calls: int) -> None:
        for _ in range(calls):
            self._runner(inputs)

    def kernels(self, by_operator: bool) -> list[tuple[str, float]]:
        with self._folder:
            events = json.loads(Path(self._runner.session.end_profiling()).read_bytes())
        times = defaultdict(list)
        for event in events:
            if event["cat"] == "Node" and event["args"]["op_name"] not in ("If", "Loop"):
                times[event["name"], event["args"]["op_name"]].append(event["dur"] / 1e6)
        return [(names[by_operator], median(each)) for names, each in times.items()]
