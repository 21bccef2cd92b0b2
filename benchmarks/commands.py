"""Every command and its Python twin: wall time, peak memory, and the wait for a first sign of life.

    uv run python benchmarks/commands.py IMAGES WORK [CASE...]

IMAGES has a folder of photos for each ImageNet synset. Linux only.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from peak_memory import anonymous_bytes, write_crops

SMALL, LARGE = "timm:mobilenetv3_large_100.ra_in1k", "hf:google/vit-base-patch16-224"
IN_PYTHON = """
import json, sys, truecast
command, arguments, settings = json.loads(sys.argv[1])
if command in ("export", "optimize", "build", "verify", "bench", "eval"):
    settings["progress"] = lambda step: print(step, flush=True)
result = getattr(truecast, command)(*arguments, **settings)
print("done", flush=True)
"""


def measure(line):
    start, peak, signs = time.monotonic(), 0, []
    process = psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def listen():
        signs.extend((time.monotonic(), each) for each in process.stdout)

    (listener := threading.Thread(target=listen)).start()
    while process.poll() is None:
        peak = max(peak, sum(map(anonymous_bytes, [process, *process.children(True)])))
        time.sleep(0.05)
    listener.join()
    if process.returncode:
        sys.exit("".join(text for _, text in signs))
    times = [start, *(when for when, _ in signs), time.monotonic()]
    silence = max(b - a for a, b in itertools.pairwise(times))
    return f"{times[-1] - start:.1f} | {peak / 1e9:.2f} | {times[1] - start:.1f} | {silence:.0f}"


def steps(source, photos, work):
    out, photo = str(work / "bundle"), str(next(photos.rglob("*.[jJ][pP]*")))
    recipe, data = f"{out}/recipe.json", {"data": str(photos)}
    yield "export", [source], {"out": out}
    yield "verify", [out], {}
    yield "verify", [out], {"against": source}
    yield "bench", [out], {}
    yield "inspect", [out], {}
    yield "run", [out, photo], {}
    yield "eval", [out], data
    yield "build", [recipe], {}
    yield "export", [source], {"out": str(work / "lossy"), "precision": "w8"} | data
    yield "optimize", [source], {"out": str(work / "best")} | data


def ten_times(photos, work):
    for folder in filter(Path.is_dir, photos.iterdir()):
        write_crops(folder, work / "many" / folder.name, 10)
    return work / "many"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", default=["small", "small-many", "large", "large-many"])
    given = parser.parse_args()
    print("| case | command | way | s | GB | first sign, s | longest silence, s |")
    for case in given.cases:
        shutil.rmtree(work := given.work / case, ignore_errors=True)
        work.mkdir(parents=True)
        is_many = case.endswith("many")
        photos = ten_times(given.photos, work) if is_many else given.photos
        todo = list(steps(LARGE if case.startswith("large") else SMALL, photos, work))
        if is_many:
            todo = [todo[0], *(each for each in todo if "data" in each[2])]
        for command, arguments, settings in todo + [("doctor", [], {})] * (case == "small"):
            names = {"out": "output"}
            flags = [f"--{names.get(key, key)}={value}" for key, value in settings.items()]
            label = " ".join([command, *(f"--{key}" for key in settings if key != "out")])
            ways = {"command": ["-m", "truecast", command, *arguments, *flags]}
            if not is_many:
                ways["Python"] = ["-c", IN_PYTHON, json.dumps([command, arguments, settings])]
            for way, line in ways.items():
                print(
                    f"| {case} | {label} | {way} | {measure([sys.executable, *line])} |", flush=True
                )


if __name__ == "__main__":
    main()
