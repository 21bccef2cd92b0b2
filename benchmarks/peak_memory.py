"""Peak anonymous memory, summed over all of a run's processes.

    uv run python benchmarks/peak_memory.py encoder IMAGES WORK   9.7 GB, to fp32 and int8
    uv run python benchmarks/peak_memory.py images IMAGES WORK    600 images against 6,000

IMAGES is a folder of photos. The first needs 25 GB of disk in WORK. Linux only.
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
from PIL import Image

ENCODER = Path(__file__).parents[1] / "examples" / "encoder"


def anonymous_bytes(process):
    with suppress(psutil.Error):
        memory = process.memory_info()
        return memory.rss - memory.shared
    return 0


def peak_of(*arguments):
    start, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-m", "truecast", *map(str, arguments)])
    while process.poll() is None:
        peak = max(peak, sum(map(anonymous_bytes, [process, *process.children(True)])))
        time.sleep(0.1)
    print(f"peak {peak / 1e9:.2f} GB in {time.monotonic() - start:.0f} s", flush=True)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def write_crops(photos, folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    for number, path in enumerate(islice(cycle(paths), count)):
        shift, image = number // len(paths), Image.open(path)
        image.crop((shift, shift, *image.size)).save(folder / f"{number}.jpg")
    return folder


def encoder(photos, work):
    checkpoint = work / "checkpoint.pt"
    if not checkpoint.exists():
        command = [sys.executable, ENCODER / "prepare.py", "--full", "--folder", work]
        subprocess.run(command, check=True)
    peak = peak_of(
        *("export", f"{ENCODER / 'model.py'}:Encoder", "-c", checkpoint, "-o", work / "bundle"),
        *("--config", f"{work / 'config.yaml'}:encoder", "--input", "x:batch=1..16,3,448,448"),
        *("--opset", 17, "--precision", "fp32,int8", "--allow-unverified"),
        *("--data", write_crops(photos, work / "few", 3)),
    )
    print(f"{peak / checkpoint.stat().st_size:.2f}× the weights")


def images(photos, work):
    command = ("export", "timm:resnet18.a1_in1k", "--precision", "int8-dynamic", "-o", work / "out")
    few, many = (
        peak_of(*command, "--data", write_crops(photos, work / str(n), n)) for n in (600, 6000)
    )
    print(f"6,000 images take {many / few:.2f}× the memory of 600")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["encoder", "images"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    given = parser.parse_args()
    {"encoder": encoder, "images": images}[given.what](given.photos, given.work)
