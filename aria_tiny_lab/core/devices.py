"""torch's dtypes, and the devices that this machine has."""

import platform

import torch

from aria_tiny_lab.core.dtypes import DTYPE_NAMES, known_dtype

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPE_NAMES}


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    return DTYPES[known_dtype(dtype)]


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def rocm_architecture() -> str | None:
    """Such as "gfx942". None without an AMD GPU."""
    if not (torch.version.hip and gpu_count()):
        return None
    return torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0]


def device_for(ranks: int = 1) -> str:
    """GPUs when every rank can have its own. torch calls ROCm devices "cuda" too."""
    return "cuda" if gpu_count() >= ranks else "cpu"


def device_name(device: str) -> str:
    return f"CPU ({platform.machine()})" if device == "cpu" else torch.cuda.get_device_name()
