"""A worker: reads tasks from stdin and answers on stdout, a line of JSON each."""

import ctypes
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

from truecast.memory import fewer_collections
from truecast.workers.protocol import CALLER_PID_VARIABLE, parse_task
from truecast.workers.tasks import reply_to

_SIGNAL_ON_PARENTS_DEATH = 1


def _exit_with_caller() -> None:
    """Watch the process, not stdin: on Windows a pending read deadlocks a DLL that is loading."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int(os.environ.get(CALLER_PID_VARIABLE, os.getppid()))).wait()
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what Ctrl-C means
    with suppress(OSError):  # when memory runs out, Linux ends this process and not the caller
        Path("/proc/self/oom_score_adj").write_text("1000")
    if sys.platform == "linux":  # no thread can act while a hung library holds the interpreter
        ctypes.CDLL(None).prctl(_SIGNAL_ON_PARENTS_DEATH, signal.SIGKILL)
    replies = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)  # whatever the libraries print
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    with suppress(Exception), fewer_collections():  # the task that needs one will say what is wrong
        for module in sys.argv[1:]:
            import_module(module)
    for line in sys.stdin.buffer:
        task = parse_task(line.decode("utf-8"))
        print(json.dumps(reply_to(task, lambda: print("{}", file=replies))), file=replies)
    os._exit(0)  # without waiting for threads that a runtime started


main()
