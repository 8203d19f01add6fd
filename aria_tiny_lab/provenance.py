"""What this machine has, and the record of it that goes with every result."""

import platform
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from aria_tiny_lab.errors import LabError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_PACKAGES = ("aria-tiny-lab", "torch", "transformers", "vllm", "triton")


def parse_dtype(name: str | torch.dtype) -> torch.dtype:
    name = str(name).removeprefix("torch.")
    if name not in DTYPES:
        raise LabError(f"Unknown dtype {name!r}. Use one of {', '.join(DTYPES)}.")
    return DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def has_aiter() -> bool:
    """Whether `import aiter` gives AMD's library, and not the unrelated package of that name."""
    spec = find_spec("aiter")
    return bool(spec and spec.origin and Path(spec.origin).with_name("jit").is_dir())


def aiter_version() -> str | None:
    """Builds from before December 2025 are installed as "aiter"."""
    return version_of("amd-aiter") or (version_of("aiter") if has_aiter() else None)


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


def provenance(
    device: str,
    model: str | None = None,
    dtype: str | None = None,
    seed: int | None = None,
    kernels: dict[str, str] | None = None,
    **more: Any,
) -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {name: version_of(name) for name in _PACKAGES}
    versions["amd-aiter"] = aiter_version()
    known = {"versions": versions, "device": device, "model": model, "dtype": dtype, "seed": seed}
    return known | {"kernels": kernels or {}} | more
