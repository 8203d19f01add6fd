"""Where the stand-ins go in vLLM. These are private names: each use tests for a feature, and never for a version.

Only a host process or a rank imports this file. No installed file is touched.
"""

import functools
import importlib
import importlib.metadata
import inspect
import sys
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import torch
from vllm import _custom_ops

from aria_tiny_lab.vllm_engine.cpu import HOPPER, NoStandIn, ledger, ops, stand_ins, wants_triton

Vllm = Any  # one of vLLM's objects
_NAP_SECONDS = 0.001
# Layers look these up when they are built, and never call them on the plain PyTorch path.
_UNUSED_ACTIVATIONS = "gelu_new gelu_fast gelu_quick mul_and_silu fatrelu_and_mul relu_squared situ_and_mul"
# These assert that a tensor is on a GPU, and then launch a Triton kernel.
_ASSERT_CUDA = ("mamba.ops.scatter_states", "mamba.ops.gather_initial_states", "worker.mamba_utils")
_DELTA_RULE = ("vllm.model_executor.layers.fla.ops.chunk", "vllm.third_party.flash_linear_attention.ops.chunk")
_IMPORTED_AT_EVERY_START = (
    "distributed.device_communicators.cpu_communicator",
    "distributed.elastic_ep.elastic_execute",
    "entrypoints.common.cli_args",
    "entrypoints.openai.cli_args",
    "model_executor.layers.quantization.online.base",
    "model_executor.models.llama",
    "plugins.lora_resolvers.hf_hub_resolver",
    "v1.core.sched.scheduler",
    "v1.engine.core",
)


def _module(name: str) -> Vllm:
    return importlib.import_module(f"vllm.{name}")


def _refuse(name: str, *_: object) -> NoReturn:
    raise NoStandIn(name)


def _install_cuda_ops() -> None:
    compiled: Vllm = torch.ops._C
    compiled.init_cpu_memory_env = lambda nodes: None  # NUMA binding
    compiled.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)  # the first model runner's own line for a GPU
    for name in _UNUSED_ACTIVATIONS.split():
        setattr(compiled, name, functools.partial(_refuse, name))
    for name, activation in ops.ACTIVATIONS.items():
        setattr(compiled, name, ledger.stand_in(name, activation))
    others: dict[str, Callable[..., None]] = {
        "topk_softmax": ops.top_k(lambda logits: logits.softmax(-1)),
        "topk_sigmoid": ops.top_k(torch.sigmoid),
        "moe_align_block_size": ops.moe_align_block_size,
        "moe_lora_align_block_size": ops.moe_lora_align_block_size,
        "fused_qk_norm_rope": ops.fused_qk_norm_rope,
        "moe_sum": ops.moe_sum,
        "concat_and_cache_mla": ops.concat_and_cache_mla,
        "gather_and_maybe_dequant_cache": ops.gather_and_maybe_dequant_cache,
        "selective_scan_fwd": ops.selective_scan_fwd,
    }
    for name, stand_in in others.items():
        setattr(_custom_ops, name, ledger.stand_in(name, stand_in))


def _stand_in_or_own(own: Callable[..., None], stand_in: Callable[..., None], ignored: Collection[str]) -> Callable:
    """The stand-in takes a call only if it knows every argument that is not at its default."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(own).parameters.items()}
    known = inspect.signature(stand_in).parameters

    def is_default(name: str, value: object) -> bool:
        return not isinstance(value, torch.Tensor) and value == defaults.get(name, inspect.Parameter.empty)

    @functools.wraps(own)
    def either(*args: object, **kwargs: object) -> None:
        given = dict(zip(defaults, args, strict=False)) | kwargs
        used = {name: value for name, value in given.items() if name not in ignored and not is_default(name, value)}
        if not wants_triton() and used.keys() <= known.keys():
            with suppress(stand_ins.NeedsTheKernel):
                stand_in(**used)
                ledger.stood_in.add(own.__name__.lstrip("_"))
                return
        own(*args, **kwargs)

    return either


def _install_kernel_stand_ins() -> None:
    attention = _module("v1.attention.backends.triton_attn")
    attention.unified_attention = _stand_in_or_own(
        attention.unified_attention, stand_ins.attention, stand_ins.ATTENTION_IGNORES
    )
    write_kv = attention.triton_reshape_and_cache_flash
    attention.triton_reshape_and_cache_flash = _stand_in_or_own(write_kv, stand_ins.write_kv, ())
    experts = _module("model_executor.layers.fused_moe.experts.triton_moe")
    products = experts.invoke_fused_moe_triton_kernel
    experts.invoke_fused_moe_triton_kernel = _stand_in_or_own(
        products, stand_ins.expert_products, stand_ins.EXPERTS_IGNORE
    )


def _adapter_of_each_row(given: dict[str, Vllm]) -> torch.Tensor:
    """As the kernels read it, from lists of rows. `token_lora_mapping` is stale wherever those lists do not reach."""
    adapters = torch.full_like(given["token_lora_mapping"], -1)
    if not given["no_lora_flag_cpu"].item():
        lists = (given[name].tolist() for name in ("lora_ids", "lora_token_start_loc", "num_tokens_per_lora"))
        for adapter, start, count in zip(*lists, strict=False):
            adapters[given["token_indices_sorted_by_lora_ids"][start : start + count].long()] = adapter
    return adapters


def _lora_or_own(own: Callable[..., None], stand_in: Callable[..., None]) -> Callable[..., None]:
    """vLLM's LoRA kernels take only 16-bit weights, so float32 always gets the stand-in."""
    signature, wanted = inspect.signature(own), inspect.signature(stand_in).parameters

    def either(*args: Vllm, **kwargs: object) -> None:
        given = signature.bind(*args, **kwargs).arguments
        if wants_triton() and args[1][0].dtype != torch.float32:
            own(*args, **kwargs)
        else:
            given["token_lora_mapping"] = _adapter_of_each_row(given)
            ledger.stand_in(stand_in.__name__, stand_in)(**{name: given[name] for name in wanted if name in given})

    return either


def _install_lora() -> None:
    wrapper = _module("lora.punica_wrapper.punica_gpu")
    for stand_in in (stand_ins.lora_shrink, stand_ins.lora_expand):
        name = stand_in.__name__
        setattr(wrapper, name, _lora_or_own(getattr(_module(f"lora.ops.triton_ops.{name}_op"), f"_{name}"), stand_in))
    for_experts = _module("lora.ops.triton_ops.fused_moe_lora_op")._fused_moe_lora
    wrapper.fused_moe_lora = _stand_in_or_own(for_experts, stand_ins.expert_adapters, stand_ins.ADAPTERS_IGNORE)


@functools.cache
def _latent_prefill() -> type:
    """Latent attention reads a prompt with FlashAttention, and only decodes with a Triton kernel."""
    _module("v1.attention.backends.fa_utils").compile_flash_attn_varlen_func_from_specs = None  # only GPUs define it
    base = _module("v1.attention.backends.mla.prefill.base").MLAPrefillBackend
    flash = _module("v1.attention.backends.mla.prefill.flash_attn").FlashAttnPrefillBackend
    attention = ledger.stand_in("flash_attn_varlen_func", ops.flash_attn_varlen)
    wanted = inspect.signature(attention).parameters

    def attend(_: Vllm, return_softmax_lse: bool = False, **given: object) -> object:
        output, log_sums = attention(**{name: given[name] for name in wanted})  # type: ignore[arg-type]
        return (output, log_sums) if return_softmax_lse else output

    methods = {name: getattr(flash, name) for name in ("run_prefill_new_tokens", "run_prefill_context_chunk")}
    methods |= {"get_name": staticmethod(lambda: "LAB_STAND_IN"), "_flash_attn_varlen_diff_headdims": attend}
    return type("LatentPrefill", (base,), methods)


class _TorchUnpinned:
    """torch, for a module that asks for pinned memory, which only a GPU's driver can give."""

    def __getattr__(self, name: str) -> Any:
        own = getattr(torch, name)
        if name in ("empty", "zeros"):
            return lambda *args, pin_memory=False, **kwargs: own(*args, **kwargs)
        return own


def _install_latent_prefill() -> None:
    _module("model_executor.layers.attention.mla_attention").torch = _TorchUnpinned()
    for name in ("v1.attention.backends.mla.prefill", "model_executor.layers.attention.mla_attention"):
        _module(name).get_mla_prefill_backend = lambda *_, **__: _latent_prefill()


def _keep_weights_unpacked() -> None:
    """On a CPU with bfloat16 instructions, vLLM would pack them for kernels that only its CPU build has."""

    def use_plain_product(layer: Vllm, remove_weight: bool) -> None:
        layer.cpu_linear = torch.nn.functional.linear

    _module("model_executor.layers.utils").dispatch_cpu_unquantized_gemm = use_plain_product


def _choose_triton() -> None:
    oracle = _module("model_executor.layers.fused_moe.oracle.unquantized")
    oracle._get_priority_backends = lambda config: [oracle.UnquantizedMoeBackend.TRITON]
    # The CUDA kernels take only a few latent widths. Triton's takes any.
    latent = _module("model_executor.layers.attention.mla_attention").MLACommonBackend
    latent.get_supported_head_sizes = classmethod(lambda _: [])
    # For top-k and top-p, vLLM has its own sort too, which a GPU uses for small batches. The kernel takes 10 s a token.
    _module("v1.sample.ops.topk_topp_sampler").HAS_TRITON = False
    # The fp8 cache asks for a recent GPU.
    _module("v1.attention.ops.triton_reshape_and_cache_flash")._is_supported_kv_cache_dtype = lambda dtype: True
    # So do experts with no gate, although Triton's kernel runs them like any others.
    settings = _module("model_executor.layers.fused_moe.config")
    settings.current_platform = type(settings.current_platform)()
    settings.current_platform.is_cuda_alike = lambda: True


def _allow_float32_delta_rule() -> None:
    """Its launcher asserts a 16-bit dtype, which its kernels do not need. So it is compiled again, as by python -O."""
    for module in filter(None, map(sys.modules.get, _DELTA_RULE)):
        launcher = inspect.unwrap(module.chunk_gated_delta_rule)
        file = compile(inspect.getsource(module), launcher.__code__.co_filename, "exec", optimize=1)
        launcher.__code__ = next(code for code in file.co_consts if getattr(code, "co_name", "") == launcher.__name__)


def after_loading(runner: Vllm) -> None:
    _allow_float32_delta_rule()  # only some models import it
    is_later_stage = not _module("distributed").get_pp_group().is_first_rank
    if is_later_stage and runner.intermediate_tensors is None:  # the first model runner makes them as it warms up
        size, dtype = runner.max_num_tokens, runner.model_config.dtype
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(size, dtype, runner.device)


def _answer_for_a_gpu() -> None:
    cuda: Vllm = torch.cuda
    accelerator: Vllm = torch.accelerator
    cuda.get_device_capability = lambda device=None: HOPPER
    cuda.device = cuda.stream = accelerator.device_index = nullcontext
    accelerator.current_device_index = lambda: 0
    tensor: Vllm = torch.Tensor
    tensor.is_cuda = property(lambda _: sys._getframe(1).f_globals["__name__"].endswith(_ASSERT_CUDA))
    torch.compiler.set_stance("force_eager")  # helpers under @torch.compile would call a C++ compiler


def _sleep_between_messages() -> None:
    """A process that waits for another spins for the first second, which would take a core from the ranks."""
    _module("distributed.device_communicators.shm_broadcast").sched_yield = functools.partial(time.sleep, _NAP_SECONDS)


@functools.cache
def install() -> None:
    _install_cuda_ops()
    _install_kernel_stand_ins()
    _install_lora()
    _install_latent_prefill()
    _keep_weights_unpacked()
    _choose_triton()
    _answer_for_a_gpu()
    _sleep_between_messages()


def prepare_runner(worker: Vllm) -> None:
    """Warming up sizes the cache and fills compilers' caches. Here the size is given, and nothing is compiled."""
    _module("v1.worker.workspace").init_workspace_manager(torch.device("cpu"))
    worker.vllm_config.kernel_config.enable_jit_warmup = False
    if worker.cache_config.kv_cache_memory_bytes:
        worker.model_runner.warming_up_model = lambda: None


def prepare_to_fork() -> None:
    """Do once what each rank would otherwise do at every start."""
    # vLLM inspects each model class in a fresh process, to keep CUDA out of this one. A CPU can save those 10 s.
    _module("model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
    install()
    importlib.import_module(f"{__package__}.worker")
    for name in _IMPORTED_AT_EVERY_START:
        with suppress(ModuleNotFoundError):
            _module(name)
    with suppress(ImportError):
        importlib.import_module("triton.experimental.gluon")  # Triton imports it at a process's first launch
    # Each rank would read every installed package's entry points three times: a third of a small model's start.
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)  # type: ignore[assignment]
    for group in ("vllm.general_plugins", "vllm.logits_processors"):
        importlib.metadata.entry_points(group=group)
