"""vLLM's CPU worker with the missing ops put in place, in memory. No installed file is touched."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import cpu_fused_moe
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.v1.worker.cpu_worker import CPUWorker

from aria_tiny_lab.engines.vllm_cpu import ops
from aria_tiny_lab.engines.vllm_probe import Probe
from aria_tiny_lab.parallel.collectives import share_cores

# Layers look these up when they are built, and never call them on the plain PyTorch path.
_LOOKED_UP = "gelu_new gelu_fast gelu_quick gelu_and_mul gelu_tanh_and_mul silu_and_mul mul_and_silu fatrelu_and_mul"


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError("The lab's CPU plugin has no compiled activation kernels.")


def _experts(method: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
    options = layer.activation, layer.global_num_experts, layer.apply_router_weight_on_input
    return method.cpu_fused_moe.forward_torch(layer, x.clone(), topk_weights, topk_ids, *options)


def install() -> None:
    compiled: Any = torch.ops._C
    compiled.init_cpu_memory_env = lambda nodes: None  # NUMA binding
    compiled.compute_slot_mapping_kernel_impl = ops.slot_mapping
    for name in _LOOKED_UP.split():
        setattr(compiled, name, _refuse)
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = ops.write_kv
    _custom_ops.cpu_attention_with_kv_cache = ops.attention
    _custom_ops.topk_softmax = ops.top_k(lambda logits: logits.softmax(-1))
    _custom_ops.topk_sigmoid = ops.top_k(torch.sigmoid)
    torch.compiler.set_stance("force_eager")  # helpers under @torch.compile would call a C++ compiler

    # vLLM's own PyTorch experts build this op during the forward pass, when there is no config to build it from.
    cpu_fused_moe._CPU_MOE_ACT_FN[cpu_fused_moe.MoEActivation.SILU] = SiluAndMul.forward_native
    # The CPU backend has a copy of MoE routing. Use the routers that GPUs use, so that a verdict is about those.
    UnquantizedFusedMoEMethod.is_monolithic = False
    UnquantizedFusedMoEMethod.apply = _experts


class CpuWorker(Probe, CPUWorker):
    def __init__(self, vllm_config: Any, **settings: Any) -> None:
        install()
        torch.set_num_threads(share_cores(vllm_config.parallel_config.world_size))
        super().__init__(vllm_config, **settings)
