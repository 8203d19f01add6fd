"""vLLM's CPU worker, with the missing ops put in place and the lab's probes."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from aria_tiny_lab.processes.capacity import share_cores
from aria_tiny_lab.vllm_engine import compat
from aria_tiny_lab.vllm_engine.probe import Probe


class CpuWorker(Probe, CPUWorker):
    def __init__(self, vllm_config: compat.Vllm, **settings: object) -> None:
        compat.install_cpu_ops()
        torch.set_num_threads(share_cores(vllm_config.parallel_config.world_size))
        super().__init__(vllm_config, **settings)
