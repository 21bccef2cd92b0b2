"""Where in the user's model a node came from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@dataclass(frozen=True)
class Origin:
    where: str | None = None
    """The innermost line outside torch and truecast, as `file.py:12`."""
    module: str = ""

    @classmethod
    def of_meta(cls, meta: Mapping[str, Any]) -> Origin:
        from truecast.capture.frames import is_model_file  # workers do without torch

        lines = [
            f"{Path(path).name}:{line}"
            for path, line in _FRAME.findall(meta.get("stack_trace") or "")
            if is_model_file(path)
        ]
        modules = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
        return cls(
            lines[-1] if lines else None,
            re.sub(r"^model(\.|$)", "", modules[-1]) if modules else "",
        )

    @classmethod
    def of_node(cls, node: ir.Node) -> Origin:
        if source := node.meta.get("node"):
            return cls.of_meta(source.meta)
        return cls.of_meta({"stack_trace": node.metadata_props.get("pkg.torch.onnx.stack_trace")})

    def __str__(self) -> str:
        """A phrase to follow an operator's name in a message."""
        at = f" at {self.where}" if self.where else ""
        return at + (f" in module {self.module!r}" if self.module else "")
