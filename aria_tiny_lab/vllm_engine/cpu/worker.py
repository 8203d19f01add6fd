"""vLLM's CPU worker, with the stand-ins put in place and the lab's probes."""

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker

from aria_tiny_lab.core.processes.capacity import share_cores
from aria_tiny_lab.vllm_engine.cpu import compat
from aria_tiny_lab.vllm_engine.probe import Probe


class CpuWorker(Probe, CPUWorker):
    def __init__(self, vllm_config: compat.Vllm, **settings: object) -> None:
        compat.install()
        if vllm_config.quant_config:  # this rank may be in another process than the one that read the config
            current_platform.verify_quantization(vllm_config.model_config.quantization)
        torch.set_num_threads(share_cores(vllm_config.parallel_config.world_size))
        super().__init__(vllm_config, **settings)

    def init_device(self) -> None:
        super().init_device()
        compat.prepare_runner(self)

    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)
        compat.after_loading(self.model_runner)
