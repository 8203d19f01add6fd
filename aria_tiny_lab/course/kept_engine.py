"""Engines that last for several cells. Each new engine imports its libraries again, which takes up to ten seconds."""

import atexit
import functools
from contextlib import suppress
from typing import Any

import torch
from IPython import get_ipython

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.processes.engine import Engine
from aria_tiny_lab.incidents.aria.experiment import new_engine


@functools.cache
def chapter_engine(name: str) -> Engine:
    """The engine "lab" or "vllm". A chapter's last use of it should be in a `with` block, which ends its process.

    The process also ends when a cell fails or is interrupted, and when the kernel stops. It starts again when needed.
    """
    engine = new_engine(name)

    def close_after_failure(result: Any) -> None:
        if result is not None and not result.success:
            engine.close()

    atexit.register(engine.close)
    if shell := get_ipython():
        shell.events.register("post_run_cell", close_after_failure)
    return engine


def import_vllm_meanwhile(tp: int, dtype: torch.dtype) -> None:
    """Let another process import vLLM while the reader goes on. The largest TP size and the dtype choose its settings.

    Where there is no vLLM this does nothing, and the cell that needs it says so.
    """
    with suppress(LabError):
        engine = chapter_engine("vllm")
        engine.host(engine.device(tp), dtype)
