"""A platform plugin that runs the official vLLM wheel, built for CUDA, on a plain CPU, along its GPU code path.

vLLM's Triton kernels run under Triton's interpreter, and its CUDA-only ops have stand-ins in plain PyTorch. Model
files, the scheduler, the model runner, routers, linear layers and the communicator stay vLLM's own.
Every program that imports vLLM calls `register`, so this file imports nothing heavy.
"""

import os

SWITCH = "ARIA_LAB_VLLM_CPU"
KERNELS = "ARIA_LAB_KERNELS"  # "torch" or "triton"
HOPPER = (9, 0)  # the capability that is claimed where a kernel's settings depend on one
# vLLM and Triton read these as they are imported.
ENVIRONMENT = {
    SWITCH: "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # with any other value, vLLM finds no Triton driver and turns Triton off
    "HIP_VISIBLE_DEVICES": "-1",
    "NUMBA_DISABLE_JIT": "1",  # compiling the n-gram drafter takes longer than any run of it here
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_KIMI_K3_GEMM_AR": "0",  # a fused product and all-reduce, whose module only a GPU can import
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


class NoStandIn(NotImplementedError):
    """The fault is the plugin's and not vLLM's, so a workload that meets it counts as skipped, not as crashed."""

    def __init__(self, missing: str) -> None:
        super().__init__(f"The lab's CPU plugin has no stand-in for {missing}.")


def register() -> str | None:
    """Opt-in: only the lab's own child processes set the switch."""
    return f"{__name__}.platform.EagerCpuPlatform" if os.environ.get(SWITCH) == "1" else None


def wants_triton() -> bool:
    return os.environ.get(KERNELS) == "triton"
