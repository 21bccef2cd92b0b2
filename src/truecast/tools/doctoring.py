"""`doctor`."""

import platform
import shutil
from importlib import import_module

import psutil
import torch

from truecast import memory
from truecast.extras import OPTIONAL, install_command, is_installed, version_of
from truecast.targets.hardware import Hardware
from truecast.tools.results import Diagnosis, Finding

_REQUIRED = {"torch": "capture", "onnx": "ONNX files", "onnxruntime": "the target onnx"}
_FEATURES = ("avx2", "avx512", "vnni", "bf16", "amx", "neon", "dot", "i8mm", "sve", "fp16")


def doctor() -> Diagnosis:
    """The runtimes, devices and CPU of this machine, and how to install what is missing."""
    cpu = torch.cpu.get_capabilities()
    hardware = Hardware.here()
    purposes = _REQUIRED | {module: purpose for module, (_, purpose) in OPTIONAL.items()}
    libraries = [
        Finding(name=name, purpose=purpose, version=version_of(name), install=None)
        if is_installed(name)
        else Finding(name=name, purpose=purpose, version=None, install=install_command(name))
        for name, purpose in purposes.items()
    ]
    devices = {
        "PyTorch": [
            "cpu",
            *(
                f"cuda:{k} {torch.cuda.get_device_name(k)}"
                for k in range(torch.cuda.device_count())
            ),
        ],
        "ONNX Runtime": import_module("onnxruntime").get_available_providers(),
    }
    if is_installed("openvino"):
        devices["OpenVINO"] = import_module("openvino").Core().available_devices
    notes = []
    if hardware.int8_saturates:
        notes.append("This CPU has no VNNI, so it must not run files made with --full-range-int8.")
    if not any(map(shutil.which, ("g++", "clang++", "cl"))):
        notes.append("The target aoti needs a C++ compiler, and none is on the path.")
    if torch.cuda.is_available() and "CUDAExecutionProvider" not in devices["ONNX Runtime"]:
        notes.append(
            "For ONNX on the GPU: pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )
    return Diagnosis(
        python=platform.python_version(),
        cpu=hardware.cpu,
        cores=psutil.cpu_count() or 1,
        cpu_features=sorted(
            k for k, has in cpu.items() if has is True and any(f in k for f in _FEATURES)
        ),
        free_memory_bytes=memory.available(),
        libraries=libraries,
        devices=devices,
        notes=notes,
    )
