"""The host process that imports vLLM. That takes most of a check's time, so a command starts it before all else."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aria_tiny_lab.core.processes.ranks import Host
from aria_tiny_lab.vllm_engine import cpu
from aria_tiny_lab.vllm_engine.runtime import Runtime, choose_runtime

DRIVER = "aria_tiny_lab.vllm_engine.driver"
_GPU_DEVICES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")
_waiting: dict[Runtime, Host] = {}


def new_host(runtime: Runtime, environment: dict[str, str], preload: tuple[str, ...] = (), local: bool = True) -> Host:
    if runtime in _waiting and environment == cpu.ENVIRONMENT and local and not preload:
        return _waiting.pop(runtime)
    return Host([DRIVER, *preload], environment, local, runtime.interpreter)


@contextmanager
def importing_early(vllm: str | None, python: str | Path | None) -> Iterator[None]:
    """Only where there can be no GPU: torch would take seconds to say whether there is one."""
    if any(map(glob.glob, _GPU_DEVICES)):
        yield
        return
    runtime = choose_runtime(vllm, python)
    if runtime.version:
        _waiting[runtime] = new_host(runtime, cpu.ENVIRONMENT)
    try:
        yield
    finally:
        if runtime in _waiting:
            _waiting.pop(runtime).close()
