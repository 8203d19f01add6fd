"""A platform plugin that runs the official vLLM wheel, built for CUDA, on a plain CPU.

It supplies only the compiled ops that the wheel lacks. Model files, the MoE runner, routers, linear layers and the
communicator stay vLLM's own. Every program that imports vLLM calls `register`, so this file imports nothing heavy.
"""

import os

SWITCH = "ARIA_LAB_VLLM_CPU"


def register() -> str | None:
    """Opt-in: only the lab's own child processes set the switch."""
    return f"{__name__}.platform.EagerCpuPlatform" if os.environ.get(SWITCH) == "1" else None
