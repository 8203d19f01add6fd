"""What vLLM is told on a CPU, on CUDA and on ROCm, so that a sound model looks sound and a faulty kernel is run.

That includes how much memory to take, since vLLM would otherwise take most of the machine.
The GPU settings follow the source of vLLM 0.24.0 and 0.35.0, AITER and Triton. They have not run on a GPU.
A variable or an engine argument that the user has set wins over ours.
"""

import math
import os

import torch

from aria_tiny_lab.core.devices import rocm_architecture
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.models.features import attention_heads, has_latent_attention, is_hybrid
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.core.processes.rendezvous import timeout_seconds
from aria_tiny_lab.core.workload import EngineArguments
from aria_tiny_lab.vllm_engine import cpu

SEQUENCES, BLOCK_TOKENS = 8, 16
_STATE_SIZES = ("state_size", "ssm_state_size", "mamba_d_state", "linear_key_head_dim")
_LEAST_STATE, _STATE_CHANNELS = 16, 8  # the second as a multiple of the hidden size, with room for drafts
_SPARE_BLOCKS = 6  # for each sequence
_SPARE_CACHE_BYTES = 2**22
_ENGINE_BYTES, _RANK_BYTES = 2**30, 2**28  # what vLLM takes besides
_LOGITS_IN_CALLER, _LOGITS_IN_RANK = 5, 3  # copies

_START_SECONDS = 60  # on a CPU, one rank may still be loading while another waits for it
_LARGEST_GPU_SHARE = 0.9
_NO_AITER_NORM = "gfx90a"  # vLLM 0.35.0 keeps AITER's norm from this chip, where it crashes
_NORM_OPS = ("rms_norm", "fused_add_rms_norm")


def _state_bytes(config: RunConfig) -> int:
    """A generous bound on one sequence's recurrent states, in float32."""
    text = config.checkpoint.text_config
    if not is_hybrid(text):
        return 0
    size = max(getattr(text, name, None) or _LEAST_STATE for name in _STATE_SIZES)
    return 4 * _STATE_CHANNELS * text.hidden_size * size * text.num_hidden_layers


def kv_cache_bytes(config: RunConfig) -> int:
    """One rank's, with room to spare."""
    text = config.checkpoint.text_config
    fields = text.to_dict()
    layers = [fields, *(fields.get("per_layer_config") or {}).values()]
    largest_head = max(layer.get(name) or 0 for layer in layers for name in ("head_dim", "qk_head_dim"))
    head_dim = largest_head or text.hidden_size // attention_heads(text)
    kv_heads = max(1, (fields.get("num_key_value_heads") or attention_heads(text)) // config.tp)
    per_token = 2 * text.num_hidden_layers * kv_heads * head_dim * config.dtype.itemsize
    # vLLM does not start unless the longest sequence that it allows would fit, and a state for each that may run.
    arguments = config.engine_args
    longest = max(2 * config.max_tokens, arguments.get("max_model_len") or 0)
    sequences = max(SEQUENCES, arguments.get("max_num_seqs") or 0)
    tokens = longest + SEQUENCES * _SPARE_BLOCKS * max(BLOCK_TOKENS, arguments.get("block_size") or 0)
    if has_latent_attention(text):  # every rank holds the whole of it
        per_token = max(per_token, 2 * text.num_hidden_layers * text.kv_lora_rank * config.dtype.itemsize)
    return per_token * tokens + sequences * _state_bytes(config) + _SPARE_CACHE_BYTES


def needed_bytes(config: RunConfig) -> tuple[int, int]:
    """Those that the ranks share out, and those that each needs besides."""
    weights = config.checkpoint.parameters * config.dtype.itemsize
    logits = 4 * config.max_tokens * config.checkpoint.text_config.vocab_size
    shared_out = weights + _LOGITS_IN_CALLER * logits + _ENGINE_BYTES
    return shared_out, kv_cache_bytes(config) + _LOGITS_IN_RANK * logits + _RANK_BYTES


def _is_on(variable: str, default: str) -> bool:
    return os.environ.get(variable, default).lower() in ("1", "true")


def _uses_aiter() -> bool:
    return bool(rocm_architecture()) and _is_on("VLLM_ROCM_USE_AITER", "0")


def _serves_with_aiter_norm() -> bool:
    """Whether stock vLLM, started in this environment, would choose AITER's norm."""
    return _uses_aiter() and _is_on("VLLM_ROCM_USE_AITER_RMSNORM", "1") and rocm_architecture() != _NO_AITER_NORM


def _chooses_norm(user_arguments: EngineArguments) -> bool:
    """Whether the user's arguments settle the norm's kernel. With `enforce_eager`, that is how they serve."""
    chosen = [*user_arguments, *user_arguments.get("kernel_config", ())]
    return "ir_op_priority" in chosen or "enforce_eager" in chosen


def _gpu_defaults(dtype: torch.dtype, local: bool) -> dict[str, str]:
    # Triton's matrix products otherwise round float32 inputs to TF32, which keeps 11 significant bits.
    defaults = {"TRITON_F32_DEFAULT": "ieee"}
    if _uses_aiter() and dtype == torch.float32:
        defaults["VLLM_ROCM_USE_AITER_MOE"] = "0"  # it rejects float32
    if _uses_aiter() and local:
        defaults["VLLM_ROCM_USE_AITER_CUSTOM_AR"] = "0"  # it needs a TCP store, and our ranks meet through a file
    return {name: value for name, value in defaults.items() if name not in os.environ}


def environment(device: str, dtype: torch.dtype, local: bool) -> dict[str, str]:
    """The variables to add. vLLM reads some of them as it is imported."""
    if device == "cpu":
        return cpu.ENVIRONMENT
    fixed = {cpu.SWITCH: "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    return fixed | _gpu_defaults(dtype, local)


def start_environment(config: RunConfig) -> dict[str, str]:
    """Those that may differ between the starts of one host."""
    if config.device != "cpu":
        return {}
    no_latent_cache = {"VLLM_MLA_DISABLE": "1"} if config.kernels == "torch" else {}
    return {cpu.KERNELS: config.kernels} | no_latent_cache


def arguments(config: RunConfig) -> EngineArguments:
    """The arguments of `vllm.LLM` that depend on the platform."""
    if config.device == "cpu":
        timeout = int(timeout_seconds()) + _START_SECONDS
        return {
            "worker_cls": "aria_tiny_lab.vllm_engine.cpu.worker.CpuWorker",
            "cpu_distributed_timeout_seconds": timeout,
            "distributed_timeout_seconds": timeout,
        }
    chosen: EngineArguments = {"worker_cls": "aria_tiny_lab.vllm_engine.gpu_worker.GpuWorker"}
    # vLLM refuses to start unless this share is free, even when the cache's size is given. Without that size, the
    # share decides it, and vLLM's own default stands.
    if config.engine_args.get("kv_cache_memory_bytes", True):
        shared_out, each = needed_bytes(config)
        rank_bytes = shared_out / config.tp + each
        percent = math.ceil(100 * rank_bytes / torch.cuda.get_device_properties(0).total_memory)
        chosen["gpu_memory_utilization"] = min(percent / 100, _LARGEST_GPU_SHARE)
    # vLLM drops AITER's norm under `enforce_eager`, which our hooks need. Ask for it again.
    if _serves_with_aiter_norm() and not _chooses_norm(config.engine_args):
        chosen["ir_op_priority"] = {op: ["aiter"] for op in _NORM_OPS}
    return chosen


def not_exercised(config: RunConfig, local: bool) -> list[str]:
    """What production may run on this platform, and a run with these settings does not."""
    if config.device == "cpu":
        return ["GPU kernels", "asynchronous scheduling"]
    ours, in_float32 = _gpu_defaults(config.dtype, local), config.dtype == torch.float32
    left_out = []
    if in_float32 and "TRITON_F32_DEFAULT" in ours:
        left_out.append("TF32 in Triton's kernels")
    if rocm_architecture() and not _uses_aiter():
        left_out.append("AITER (VLLM_ROCM_USE_AITER=1 turns it on)")
    if _uses_aiter() and in_float32:
        left_out.append("AITER's norm and MoE, which need a 16-bit dtype")
    elif _uses_aiter() and not _serves_with_aiter_norm():
        left_out.append("AITER's norm")
    if config.tp > 1 and "VLLM_ROCM_USE_AITER_CUSTOM_AR" in ours:
        left_out.append("AITER's all-reduce")
    return left_out


def other_kernels(config: RunConfig, served_in: torch.dtype) -> list[str]:
    """Sentences on how this run may have led a GPU to other kernels than production's, which runs in `served_in`."""
    if config.device == "cpu":
        return []
    sentences = []
    if config.dtype == torch.float32:
        advice = dtype_name(torch.bfloat16 if served_in == torch.float32 else served_in)  # vLLM serves in 16 bits
        sentences.append(
            "FlashAttention, FlashInfer and DeepGEMM take only 16 bits, so in float32 vLLM chooses other kernels than "
            f"it does in production. Check with --dtype {advice} too."
        )
    if shrunken := config.checkpoint.shrunken:
        changes = ", ".join(f"{name} from {real} to {small}" for name, (real, small) in shrunken.resized.items())
        attention = f" It also cut {changes}, so attention may have had another backend." if changes else ""
        sentences.append(
            f"vLLM chooses kernels by size, and --tiny narrowed the matrices.{attention} "
            "Check without --tiny to run production's kernels."
        )
    return sentences
