"""A fresh interpreter that performs tasks, and is replaced if it dies."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

import psutil

from truecast.errors import WorkerError
from truecast.workers.protocol import CALLER_PID_VARIABLE, serialize_task
from truecast.workers.tasks import Task


def _forward(stream: IO[str], lines: SimpleQueue[str]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put("")


class Worker:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._process: subprocess.Popen[str] | None = None

    def start(self, *imports: str) -> subprocess.Popen[str]:
        """It imports these modules while it waits for its first task."""
        if self._process is None:
            utf8_mode = f"-Xutf8={sys.flags.utf8_mode}"  # so that both encode file names alike
            self._process = subprocess.Popen(
                [sys.executable, utf8_mode, "-P", "-m", "truecast.workers", *imports],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                encoding="utf-8",
                env=os.environ
                | {"TMPDIR": str(self._scratch), CALLER_PID_VARIABLE: str(os.getpid())},
            )
            self._lines: SimpleQueue[str] = SimpleQueue()
            arguments = (self._process.stdout, self._lines)
            threading.Thread(target=_forward, args=arguments, daemon=True).start()
        return self._process

    def call(self, task: Task, patience: float) -> Any:
        """`patience` is how many seconds it may go without a sign of progress."""
        process = self.start()
        assert process.stdin is not None
        with suppress(BrokenPipeError):  # its death is found below
            print(serialize_task(task), file=process.stdin, flush=True)
        reply: dict[str, Any] = {}
        while not reply:
            try:
                line = self._lines.get(timeout=patience)
            except Empty:
                self.close()
                raise WorkerError(f"hung, and was stopped after {patience:.0f} s") from None
            if not line:
                status = process.wait()
                self.close()
                raise WorkerError(_fate(status))
            reply = json.loads(line)
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["result"]

    def close(self) -> None:
        if process := self._process:
            self._process = None
            if process.poll() is None:  # or its number may be another's by now
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()  # such as a compiler
            process.kill()
            process.wait()
            with suppress(BrokenPipeError):
                process.stdin.close()  # type: ignore[union-attr]


def _fate(status: int) -> str:
    if status >= 0:
        return f"crashed with exit status {status}"
    name = signal.Signals(-status).name
    return (
        "was killed, most likely for lack of memory" if name == "SIGKILL" else f"crashed ({name})"
    )
