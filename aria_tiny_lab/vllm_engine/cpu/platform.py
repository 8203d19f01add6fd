"""vLLM's CPU platform, in eager PyTorch, refusing what it has no op for."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform


class EagerCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has no CPU extension to import."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        model = vllm_config.model_config
        unsupported = {
            "quantisation": model and model.quantization,
            "compilation (enforce_eager=False)": model and not model.enforce_eager,
            "state-space or linear-attention layers": model and (model.is_hybrid or model.is_attention_free),
            "a quantised KV cache": vllm_config.cache_config.cache_dtype != "auto",
            "LoRA": vllm_config.lora_config,
            "speculative decoding": vllm_config.speculative_config,
            "expert parallelism": vllm_config.parallel_config.enable_expert_parallel,
            "pipeline parallelism": vllm_config.parallel_config.pipeline_parallel_size > 1,
        }
        if asked := [feature for feature, wanted in unsupported.items() if wanted]:
            raise NotImplementedError(f"The lab's CPU plugin does not implement {' or '.join(asked)}. Use a GPU.")
        vllm_config.compilation_config.custom_ops = ["none"]  # every layer takes its own plain PyTorch path
        # vLLM insists on spawning here. The lab asks for fork: it is safe without thread pools, and saves imports.
        method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(vllm_config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method
