"""The host process that imports vLLM. That takes most of a check's time, so a command starts it before all else."""

import glob
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from aria_tiny_lab.core.processes import early_hosts
from aria_tiny_lab.core.processes.ranks import Host
from aria_tiny_lab.vllm_engine import cpu
from aria_tiny_lab.vllm_engine.runtime import Runtime, choose_runtime

DRIVER = "aria_tiny_lab.vllm_engine.driver"
_GPU_DEVICES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")


def new_host(runtime: Runtime, environment: dict[str, str], preload: tuple[str, ...] = (), local: bool = True) -> Host:
    is_plain = environment == cpu.ENVIRONMENT and local and not preload
    if is_plain and (waiting := early_hosts.take(runtime)):
        return waiting
    return Host([DRIVER, *preload], environment, local, runtime.interpreter)


def importing_early(vllm: str | None, python: str | Path | None) -> AbstractContextManager[None]:
    """Only where there can be no GPU: torch would take seconds to say whether there is one."""
    if any(map(glob.glob, _GPU_DEVICES)):
        return nullcontext()
    runtime = choose_runtime(vllm, python)
    if not runtime.version:
        return nullcontext()
    return early_hosts.offer(runtime, new_host(runtime, cpu.ENVIRONMENT))
