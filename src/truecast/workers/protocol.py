"""Tasks as JSON, and how a worker learns which process it serves."""

import json

from truecast.workers.tasks import TASKS, Task

CALLER_PID_VARIABLE = "TRUECAST_CALLER_PID"
"""In a virtual environment on Windows, a worker's parent is a launcher and not its caller."""


def serialize_task(task: Task) -> str:
    """Pydantic's own JSON rejects the surrogate escapes of file names that are not UTF-8."""
    return json.dumps(task.model_dump(mode="json"))


def parse_task(text: str) -> Task:
    return TASKS.validate_python(json.loads(text))
