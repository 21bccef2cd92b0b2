"""What `truecast.load` adds to a call of the stock runtime, on MobileNetV3.

uv run python benchmarks/loading.py WORK
"""

import sys
import time

import truecast

# isort: split
import numpy as np

PAIRS = 1500

bundle = truecast.export(
    "timm:mobilenetv3_large_100.ra_in1k", out=sys.argv[1], target="onnx,openvino"
)
x = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
for artifact in bundle.manifest.artifacts:
    ours = truecast.load(bundle, artifact.id)
    # The same session or request, so that nothing else differs.
    runner = ours._runner
    if artifact.runtime == "openvino":
        stock = lambda x, r=runner: r._request.infer([x], share_inputs=True)  # noqa: E731
    else:
        stock = lambda x, r=runner: r.session.run(None, {"x": x})  # noqa: E731
    times = np.zeros((PAIRS, 2))
    for row in times:
        for k, call in enumerate((ours, stock)):
            start = time.perf_counter()
            call(x)
            row[k] = time.perf_counter() - start
    ratio = np.median(times[:, 0] / times[:, 1])
    print(f"{artifact.id}: {1e3 * np.median(times[:, 1]):.2f} ms, and load adds {ratio - 1:.1%}")
