"""An ONNX file in stock ONNX Runtime."""

from pathlib import Path
from typing import Any

import onnxruntime

from truecast.errors import UsageError
from truecast.spec import Array, Arrays
from truecast.targets.hardware import CPU, device_kind
from truecast.targets.runnable import Runnable
from truecast.targets.snippets import SnippetScope

_CUDA = "CUDAExecutionProvider"


def require_device(device: str) -> None:
    if device != CPU and (
        device_kind(device) != "cuda" or _CUDA not in onnxruntime.get_available_providers()
    ):
        raise UsageError(
            f"this ONNX Runtime cannot run on {device}; cuda needs onnxruntime-gpu in its place"
        )


def _provider(device: str) -> tuple[str, dict[str, Any]]:
    if device == CPU:
        return "CPUExecutionProvider", {}
    return _CUDA, {"device_id": int(device.partition(":")[2] or 0), "use_tf32": 0}


def _get_path_entries(path: Path) -> list[tuple[str, bytes]]:
    """It opens only UTF-8 paths. Any other model goes in as bytes, with these config entries."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        return [("session.model_external_initializers_file_folder_path", bytes(path.parent))]
    return []


class Runner:
    def __init__(
        self, file: Runnable, profile_to: Path | None = None, settings: Any = None
    ) -> None:
        require_device(file.device)
        settings = settings or onnxruntime.SessionOptions()
        settings.intra_op_num_threads = file.threads or 0
        settings.log_severity_level = 4  # its errors are raised too
        if profile_to:
            settings.enable_profiling, settings.profile_file_prefix = True, str(profile_to)
        path_entries = _get_path_entries(file.path)
        for key, value in (*file.options, *path_entries):
            settings.add_session_config_entry(key, value)
        provider = _provider(file.device)
        if file.device != CPU:
            onnxruntime.preload_dlls()  # the CUDA libraries that came with PyTorch
        model = file.path.read_bytes() if path_entries else file.path
        self.session = onnxruntime.InferenceSession(model, settings, [provider], enable_fallback=0)
        if self.session.get_providers()[0] != provider[0]:
            raise UsageError(f"ONNX Runtime could not start on {file.device}")
        self._names = [each.name for each in self.session.get_inputs()]

    def __call__(self, inputs: Arrays) -> list[Array]:
        return self.session.run(None, dict(zip(self._names, inputs, strict=True)))  # type: ignore[no-any-return]


def snippet(file: Runnable, inputs: list[str]) -> str:
    scope = SnippetScope(inputs)
    module, imported = scope.allocate_import("onnxruntime")
    options, session = map(scope.allocate_variable, ("options", "session"))
    providers = "" if file.device == CPU else f", [{_provider(file.device)!r}]"
    lines = [f"import {imported}", f"{options} = {module}.SessionOptions()"]
    model, path_entries = repr(str(file.path)), _get_path_entries(file.path)
    if path_entries:
        path_type, imported_path_type = scope.allocate_import("Path")
        lines.insert(0, f"from pathlib import {imported_path_type}")
        model = f"{path_type}({model}).read_bytes()"
    entries = (*file.options, *path_entries)
    lines += [f"{options}.add_session_config_entry{entry!r}" for entry in entries]
    lines.append(f"{session} = {module}.InferenceSession({model}, {options}{providers})")
    return "\n".join([*lines, f"outputs = {session}.run(None, {scope.format_feed()})"])
