"""The record of versions, device and model that goes with every result. It imports none of what it names."""

import platform
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PACKAGES = ("aria-tiny-lab", "torch", "transformers", "vllm", "triton")


@cache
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
    if not has_aiter():
        return None
    return version_of("amd-aiter") or version_of("aiter")


def provenance(
    device: str,
    model: str | None = None,
    dtype: str | None = None,
    seed: int | None = None,
    kernels: dict[str, str] | None = None,
    **more: object,
) -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {name: version_of(name) for name in _PACKAGES}
    versions["amd-aiter"] = aiter_version()
    known = {"versions": versions, "device": device, "model": model, "dtype": dtype, "seed": seed}
    return known | {"kernels": kernels or {}} | more
