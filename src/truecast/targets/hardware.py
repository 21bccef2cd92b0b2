"""The CPU, and the names of devices."""

import platform
import re
from importlib import import_module

from truecast.spec import Record

CPU = "cpu"


class Hardware(Record):
    cpu: str
    int8_saturates: bool
    """It sums 8-bit products in 16 bits, so that full-range weights overflow."""
    has_bf16: bool

    @classmethod
    def here(cls) -> Hardware:
        features = import_module("torch").cpu.get_capabilities()
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        return cls(
            cpu=f"{features['cpu_name']} ({platform.machine()})",
            int8_saturates=is_x86 and not any(map(features.get, ("avx512_vnni", "avx_vnni"))),
            has_bf16=any(map(features.get, ("avx512_bf16", "amx_bf16"))),
        )


def device_kind(device: str) -> str:
    """Of `cuda:1` or `gpu.0`."""
    return re.sub(r"[:.][0-9]+$", "", device)
