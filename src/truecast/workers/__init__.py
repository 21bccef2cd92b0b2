"""Tasks that run in other processes, so that a crash costs one candidate."""

from contextlib import AbstractContextManager

from truecast.extras import require


def on_cluster(address: str) -> AbstractContextManager[None]:
    """Ray is optional, so the modules that import it may be imported only within this."""
    require("ray")
    from truecast.workers.cluster import connected

    return connected(address)
