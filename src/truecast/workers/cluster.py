"""The same tasks on a Ray cluster. Ray schedules them, retries them and moves their files."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

# Under `uv run`, Ray would upload the whole current folder.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from truecast.errors import UsageError, WorkerError, summarize
from truecast.scratch import scratch
from truecast.targets.runnable import with_companions
from truecast.workers.protocol import parse_task, serialize_task
from truecast.workers.tasks import Task, reply_to
from truecast.workers.transfer import Parcels, Sender, contents, restore, unpack

__all__ = ["RETRIES", "Node", "connected", "ray", "result_of", "whole_node"]

RETRIES = 3
_ROOT = "<root>"
_STARTING_SECONDS = 120
_GOODBYE_SECONDS = 5


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller has made already is used as it is."""
    if ray.is_initialized():
        yield
        return
    if address == "local":
        raise UsageError("--ray takes the address of a running cluster, or auto")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot reach Ray at {address}: {summarize(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def whole_node(resource: str | None) -> dict[str, float]:
    """A demand that only an idle node meets: all the CPUs of the largest with the resource."""
    nodes = [each["Resources"] for each in ray.nodes() if each["Alive"]]
    fitting = [each for each in nodes if each.get("CPU") and (not resource or resource in each)]
    if not fitting:
        raise UsageError(
            f"no node of the cluster has CPUs{f' and the resource {resource!r}' * bool(resource)}"
        )
    largest = max(fitting, key=lambda each: each["CPU"])
    return {name: largest[name] for name in ("CPU", resource) if name}


def result_of(pending: Any, seconds: float | None = None) -> Any:
    try:
        return ray.get(pending, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise WorkerError(f"hung, and was stopped after {seconds:.0f} s") from None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, UsageError):
            raise cause from None
        raise WorkerError(f"failed on the cluster: {summarize(cause)}") from None


class _Mirror:
    """Holds copies of the files that its tasks have read, and the file that it has loaded."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._root = self._stack.enter_context(scratch())

    def perform(self, text: str, parcels: Parcels) -> tuple[dict[str, Any], dict[str, bytes]]:
        unpack(parcels, self._root)
        task = parse_task(text.replace(_ROOT, json.dumps(str(self._root))[1:-1]))
        if not (folder := task.writes):
            return reply_to(task, lambda: None), {}
        folder.mkdir(parents=True, exist_ok=True)
        reply, made = reply_to(task, lambda: None), contents(folder)
        for name in made:
            (folder / name).unlink()
        return reply, made

    def close(self) -> None:
        self._stack.close()


def _perform_once(text: str, parcels: Parcels) -> Any:
    mirror = _Mirror()
    try:
        return mirror.perform(text, parcels)
    finally:
        mirror.close()


class Node:
    """One node, held whole, on which all of a run's files are checked and timed."""

    def __init__(self, root: Path, resource: str | None) -> None:
        demand = whole_node(resource)
        self.cpus = int(demand["CPU"])
        self._root = root
        self._sender = Sender()
        self._group = ray.util.placement_group([demand])
        self.strategy = PlacementGroupSchedulingStrategy(self._group)
        self.has_others = ray.cluster_resources()["CPU"] > self.cpus
        self._begun: list[Any] = []

    def wait(self) -> str:
        """Until it is free. Gives its name."""
        ray.get(self._group.ready())
        (place,) = ray.util.placement_group_table(self._group)["bundles_to_node_id"].values()
        host = next(each["NodeManagerHostname"] for each in ray.nodes() if each["NodeID"] == place)
        return f"{host} {place[:8]}"

    def worker(self) -> RemoteWorker:
        return RemoteWorker(self)

    def packed(self, task: Task) -> tuple[str, Parcels]:
        files = (each for file in task.reads for each in with_companions(file))
        text = serialize_task(task).replace(json.dumps(str(self._root))[1:-1], _ROOT)
        return text, self._sender.parcels(files, self._root)

    def begin_elsewhere(self, task: Task) -> Callable[[float], Any]:
        """Gives a function that waits for its result."""
        pending = ray.remote(_perform_once).options(max_retries=RETRIES).remote(*self.packed(task))
        self._begun.append(pending)
        return lambda patience: received(task, pending, patience)

    def close(self) -> None:
        for pending in self._begun:
            ray.cancel(pending, force=True)
        ray.util.remove_placement_group(self._group)


def received(task: Task, pending: Any, patience: float) -> Any:
    reply, made = result_of(pending, _STARTING_SECONDS + patience * task.steps)
    if "error" in reply:
        raise WorkerError(reply["error"])
    if task.writes:
        restore(made, task.writes)
    return reply["result"]


class RemoteWorker:
    """Every call brings all that it needs, so one that Ray restarts loses nothing."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._actor: Any = None

    def start(self, *imports: str) -> Any:
        if self._actor is None:
            kind: Any = ray.remote(_Mirror)
            retries = {"max_restarts": RETRIES, "max_task_retries": RETRIES}
            threads = {"env_vars": {"OMP_NUM_THREADS": str(self._node.cpus)}}
            self._actor = kind.options(
                num_cpus=0, scheduling_strategy=self._node.strategy, runtime_env=threads, **retries
            ).remote()
        return self._actor

    def call(self, task: Task, patience: float) -> Any:
        try:
            return received(task, self.start().perform.remote(*self._node.packed(task)), patience)
        except WorkerError:
            self.close()
            raise

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            with suppress(WorkerError):
                result_of(actor.close.remote(), _GOODBYE_SECONDS)
            ray.kill(actor)
