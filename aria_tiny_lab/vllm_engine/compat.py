"""Every use of a name that vLLM does not promise to keep. Each tests for a feature, and never for a version.

vLLM is imported inside the functions, so that a process without it can import this file.
"""

import functools
import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.processes.rendezvous import Log
from aria_tiny_lab.vllm_engine.cpu import ops

Vllm = Any  # one of vLLM's objects
# Layers look these up when they are built, and never call them on the plain PyTorch path.
_ACTIVATIONS = "gelu_new gelu_fast gelu_quick gelu_and_mul gelu_tanh_and_mul silu_and_mul mul_and_silu fatrelu_and_mul"
_IMPORTED_AT_EVERY_START = (
    "distributed.device_communicators.cpu_communicator",
    "distributed.device_communicators.shm_broadcast",
    "distributed.elastic_ep.elastic_execute",
    "entrypoints.openai.cli_args",
    "model_executor.layers.fused_moe.cpu_fused_moe",
    "model_executor.models.llama",
    "plugins.lora_resolvers.hf_hub_resolver",
    "v1.attention.backends.cpu_attn",
    "v1.core.sched.scheduler",
    "v1.engine.core",
)


def prepare_to_fork() -> None:
    """On a CPU, do once what each rank would otherwise do at every start."""
    from vllm.model_executor.models import registry

    # vLLM inspects each model class in a fresh process, to keep CUDA out of this one. A CPU can save those 10 s.
    registry._run_in_subprocess = lambda inspect: inspect()
    importlib.import_module("aria_tiny_lab.vllm_engine.cpu.worker")
    for module in _IMPORTED_AT_EVERY_START:
        with suppress(ModuleNotFoundError):
            importlib.import_module(f"vllm.{module}")
    # Each rank would read every installed package's entry points three times: a third of a small model's start.
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)  # type: ignore[assignment]
    for group in ("vllm.general_plugins", "vllm.logits_processors"):
        importlib.metadata.entry_points(group=group)


def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError("The lab's CPU plugin has no compiled activation kernels.")


def _experts(method: Vllm, layer: Vllm, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: object) -> Tensor:
    options = layer.activation, layer.global_num_experts, layer.apply_router_weight_on_input
    return method.cpu_fused_moe.forward_torch(layer, x.clone(), topk_weights, topk_ids, *options)


def install_cpu_ops() -> None:
    """Put plain PyTorch in place of the compiled ops that the CUDA wheel lacks. No installed file is touched."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    compiled: Vllm = torch.ops._C
    compiled.init_cpu_memory_env = lambda nodes: None  # NUMA binding
    compiled.compute_slot_mapping_kernel_impl = ops.slot_mapping
    for name in _ACTIVATIONS.split():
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


class Step(NamedTuple):
    """What a forward pass holds, by the model runner's own record."""

    request_ids: list[str]  # one for each row
    positions: Tensor


def _step(request_ids: list[str], query_start_loc: Vllm, positions: Tensor) -> Step:
    rows: list[str] = []
    for index, request_id in enumerate(request_ids):
        public_id = request_id.partition("-")[0]  # the engine adds a random suffix to LLM's number
        rows += [public_id] * int(query_start_loc[index + 1] - query_start_loc[index])
    return Step(rows, positions[: len(rows)].clone())


@contextmanager
def reading_steps(worker: Vllm) -> Iterator[Callable[[], Step]]:
    """Yields a function that describes the forward pass that is running."""
    runner = worker.model_runner
    if not hasattr(runner, "prepare_inputs"):  # the first model runner keeps its batch
        yield lambda: _step(runner.input_batch.req_ids, runner.query_start_loc.np, runner.positions)
        return
    steps, prepare_inputs = [], runner.prepare_inputs

    def keep_step(*args: object, **kwargs: object) -> object:
        batch = prepare_inputs(*args, **kwargs)
        steps.append(_step(batch.req_ids, batch.query_start_loc_np, batch.positions))
        return batch

    with patch.object(runner, "prepare_inputs", keep_step):
        yield lambda: steps[-1]


@contextmanager
def limiting_steps(llm: Vllm, tokens: int | None) -> Iterator[None]:
    """Have the scheduler put at most that many tokens in a step, so that no new engine is needed for it."""
    if tokens is None:
        yield
        return
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    with patch.object(scheduler, "max_num_scheduled_tokens", min(tokens, scheduler.max_num_scheduled_tokens)):
        yield


def _caller(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals["__name__"].startswith("vllm.distributed"):
        frame = frame.f_back
    return frame


def log_collectives(model: torch.nn.Module, folder: Path, rank: int) -> None:
    """From now on, with the module and the function that make each call."""
    from vllm.distributed import get_tp_group

    group, log = get_tp_group(), Log(folder, rank)
    names = {id(module): name for name, module in model.named_modules()}

    def logged(op: str, collective: Callable[..., Tensor], tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        frame = _caller(sys._getframe(1))
        owner = frame.f_locals.get("self")
        module = names.get(id(owner)) or getattr(owner, "layer_name", None) or type(owner).__name__
        log.add(op, module, tensor.numel(), frame.f_code.co_qualname)
        return collective(tensor, *args, **kwargs)

    if group.world_size > 1:
        for op in ("all_reduce", "all_gather"):
            setattr(group, op, functools.partial(logged, op, getattr(group, op)))


def choose_kernel(op_name: str, provider: str, kernel: Callable[..., object] | None = None) -> None:
    """Make vLLM's own dispatch call that provider for an op. A `kernel` is registered under its name first."""
    from vllm import ir

    op = getattr(ir.ops, op_name)
    if kernel and provider not in op.impls:
        op.register_impl(provider)(kernel)
    if not op.impls[provider].supported:
        raise LabError(f"vLLM cannot use its {provider} implementation of {op_name} here.")
    op.set_default([provider, "native"])


def run_command(arguments: list[str]) -> None:
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    main()
