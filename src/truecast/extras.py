"""Optional dependencies, and the command that installs each."""

import site
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from truecast.errors import UsageError

LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parent),
)
OPTIONAL = {
    "openvino": ("openvino", "the target openvino"),
    "nncf": ("openvino", "quantizing for OpenVINO"),
    "executorch": ("executorch", "the ExecuTorch targets"),
    "tensorrt": ("tensorrt", "TensorRT engines"),
    "polygraphy": ("tensorrt", "TensorRT engines"),
    "timm": ("timm", "timm: sources"),
    "torchvision": ("timm", "torchvision: sources"),
    "transformers": ("hf", "hf: sources"),
    "sentence_transformers": ("hf", "sentence embedders"),
    "tokenizers": ("hf", "text"),
    "soundfile": ("hf", "sound"),
    "ray": ("ray", "--ray"),
    "skimage": ("sample", "--data sample"),
}
"""Each module's extra, and what it is for."""


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def version_of(module: str) -> str:
    """It may come from a package of another name, as onnxruntime does from onnxruntime-gpu."""
    try:
        return metadata.version(module)
    except metadata.PackageNotFoundError:  # only now, since this reads every package's files
        packages = metadata.packages_distributions().get(module)
        return metadata.version(packages[0]) if packages else "unknown"


def install_command(module: str) -> str:
    return f'pip install ".[{OPTIONAL[module][0]}]"' if module in OPTIONAL else "pip install ."


def install_hint(module: str) -> str:
    return f"in your truecast checkout, run: {install_command(module)}"


def require(module: str, purpose: str | None = None) -> None:
    if not is_installed(module):
        purpose = purpose or OPTIONAL[module][1]
        raise UsageError(f"{purpose} needs {module}, which is missing; {install_hint(module)}")


def is_own(module: ModuleType | None) -> bool:
    """Not an installed library's, whose version stands for its code."""
    space = vars(module) if isinstance(module, ModuleType) else {}
    place = space.get("__file__") or next(iter(space.get("__path__") or ()), None)
    return isinstance(place, str) and Path(place).is_absolute() and not place.startswith(LIBRARIES)
