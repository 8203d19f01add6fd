"""vLLM's stock CUDA and ROCm worker, with the lab's probes. This file has not run on a GPU."""

from vllm.v1.worker.gpu_worker import Worker

from aria_tiny_lab.vllm_engine.probe import Probe


class GpuWorker(Probe, Worker):
    pass
