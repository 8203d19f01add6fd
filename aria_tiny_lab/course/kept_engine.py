"""One vLLM engine for all of a chapter's cells. Importing vLLM takes ten seconds, and each new engine does it again."""

import atexit
import functools
from contextlib import suppress
from typing import Any

import torch
from IPython import get_ipython

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.vllm_engine.engine import VllmEngine


@functools.cache
def chapter_vllm() -> VllmEngine:
    """The chapter's last use of it should be in a `with` block, which ends its process. It starts again when needed.

    The process also ends when a cell fails or is interrupted, and when the kernel stops.
    """
    engine = VllmEngine()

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
        engine = chapter_vllm()
        engine.host(engine.device(tp), dtype)
