"""What a Ray cluster costs beside the work itself.

uv run python benchmarks/cluster.py ADDRESS IMAGES WORK
"""

import argparse
import time
from pathlib import Path

import truecast

# isort: split
from truecast.workers.cluster import connected, ray
from truecast.workers.transfer import Sender

RECIPE = "{source: 'torchvision:resnet18', random_weights: true, threads: 1}"


def timed(what, call):
    start = time.perf_counter()
    call()
    print(f"{what}: {time.perf_counter() - start:.2f} s", flush=True)


def send(file):
    """To another node than this one."""
    node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    count = ray.remote(
        lambda parcels: sum(len(ray.get(p)) for each in parcels.values() for p in each)
    )
    own = ray.get_runtime_context().get_node_id()
    other = next(each["NodeID"] for each in ray.nodes() if each["NodeID"] != own)
    task = count.options(scheduling_strategy=node(other, soft=False))
    ray.get(task.remote(Sender().parcels([file], file.parent)))


def main(address, images, work):
    work.mkdir(parents=True, exist_ok=True)
    (recipe := work / "recipe.yaml").write_text(RECIPE)
    bundle = work / "recipe.truecast"
    with connected(address):
        for megabytes in (0, 0, 100):
            (work / "bytes").write_bytes(bytes(megabytes * 10**6))
            timed(f"a task that reads {megabytes} MB on another node", lambda: send(work / "bytes"))
        for place in (None, address):
            where = "on the cluster" if place else "here"
            timed(
                f"a ResNet-18 job {where}",
                lambda p=place: truecast.build(recipe, force=True, ray=p),
            )
            timed(
                f"its eval {where}", lambda p=place: truecast.eval(bundle, images, ray=p, threads=1)
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("images", type=Path)
    parser.add_argument("work", type=Path)
    main(**vars(parser.parse_args()))
