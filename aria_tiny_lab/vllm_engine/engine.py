"""Real vLLM as an engine: stock on CUDA or ROCm, and through the lab's platform plugin on a CPU.

vLLM itself is imported only in child processes: it can abort the interpreter at exit.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch
from packaging.version import Version

from aria_tiny_lab.devices import device_for
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.built_in import BUILT_IN
from aria_tiny_lab.models.checkpoint import Checkpoint, Model
from aria_tiny_lab.processes import capacity
from aria_tiny_lab.processes.engine import Engine, LiveEngine
from aria_tiny_lab.processes.ranks import Host, Ranks, Remote
from aria_tiny_lab.processes.run_config import EngineArguments, RunConfig
from aria_tiny_lab.servers.replies import Reply
from aria_tiny_lab.tracing.contents import identity
from aria_tiny_lab.versions import version_of
from aria_tiny_lab.vllm_engine import memory, platforms
from aria_tiny_lab.vllm_engine.serving import LOOPBACK, Server, flag, free_port

TESTED = "0.24.0"
_DRIVER = "aria_tiny_lab.vllm_engine.driver"
_SET_BY_THE_LAB = ("model", "tensor_parallel_size", "dtype", "worker_cls", "host", "port")
_MIN_STEP_TOKENS = 256


def why_not(device: str | None = None) -> str | None:
    """Why vLLM cannot run here, with how to get it; None when it can."""
    installed = version_of("vllm")
    if installed is None:
        return f"vLLM is not installed. On Linux: `make book LIGHT=0` for .venv, or `pip install vllm=={TESTED}`."
    if (device or device_for()) == "cpu" and Version(installed).base_version != TESTED:
        advice = "Use that, or a GPU for each rank."
        return f"The CPU plugin works with vLLM {TESTED} alone, and {installed} is installed. {advice}"
    return None


def llm_arguments(config: RunConfig) -> EngineArguments:
    """The lab's defaults, under the user's own."""
    arguments = {
        "tensor_parallel_size": config.tp,
        "dtype": dtype_name(config.dtype),
        "load_format": "safetensors",
        "enforce_eager": True,  # hooks and live changes do not reach a compiled graph
        "enable_prefix_caching": False,  # a cached prefix would outlive a change
        "max_model_len": config.max_tokens,
        "max_num_batched_tokens": max(config.max_tokens, _MIN_STEP_TOKENS),
        "max_num_seqs": min(memory.SEQUENCES, config.engine_args.get("max_num_batched_tokens") or memory.SEQUENCES),
        "kv_cache_memory_bytes": memory.kv_cache_bytes(config),
        "block_size": memory.BLOCK_TOKENS,
        "seed": 0,
    }
    if config.checkpoint.config is not config.checkpoint.text_config:
        arguments["language_model_only"] = True
    return arguments | platforms.arguments(config) | config.engine_args


class LiveVllm(LiveEngine):
    def replies(self, prompts: list[list[int]], new_tokens: int, top: int = 5) -> list[Reply]:
        """Greedy tokens with their top logprobs, from vLLM's public API."""
        return self.ranks.call("replies", prompts, new_tokens, top)[0]


class VllmEngine(Engine[LiveVllm]):
    """`arguments` go to vLLM over the lab's defaults. `preload` names modules to import once for all starts."""

    name = "vllm"
    live = LiveVllm

    def __init__(self, arguments: EngineArguments | None = None, preload: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.arguments, self.preload = arguments or {}, preload
        if reason := why_not("cuda"):
            raise LabError(reason)
        for name in _SET_BY_THE_LAB:
            if name in self.arguments:
                raise LabError(f"The engine argument {name} is set by the lab. Use the command's own option.")
        if not isinstance(self.arguments.get("max_num_batched_tokens") or 0, int):
            raise LabError("The engine argument max_num_batched_tokens must be a whole number.")
        # Ranks on other machines need real addresses, so the loopback rule is lifted only for those back ends.
        on_ray = self.arguments.get("distributed_executor_backend") == "ray"
        self.local = not on_ray and self.arguments.get("nnodes", 1) == 1
        installed = version_of("vllm") or ""
        if Version(installed).base_version != TESTED:
            self.notes.append(f"vLLM {installed} is untested: the lab was tested with {TESTED}.")

    def device(self, tp: int) -> str:
        return super().device(tp) if self.local else device_for()

    def configure(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype | None, tokens: int = 128) -> RunConfig:
        return replace(super().configure(checkpoint, tp, dtype, tokens), engine_args=dict(self.arguments))

    def sizes(self, checkpoint: Checkpoint) -> list[int]:
        return capacity.dividing_sizes(checkpoint.text_config)

    def require_fit(self, config: RunConfig) -> None:
        if reason := why_not(config.device):
            raise LabError(reason)
        self.require_division(config.checkpoint, config.tp)
        needed = memory.needed_bytes(config)
        if self.local:
            capacity.require_memory(config.checkpoint.name, config.tp, config.device, *needed)

    def _environment(self, device: str, dtype: torch.dtype) -> dict[str, str]:
        return platforms.environment(device, dtype, self.local)

    def _new_host(self, device: str, environment: dict[str, str]) -> Host:
        if device == "cpu":
            self.kernels["vllm's attention and top-k ops, by the CPU plugin"] = "emulated"
        self.kernels["vllm"] = "real"
        return Host([_DRIVER, *self.preload], environment, self.local)

    def _start_ranks(self, host: Host, config: RunConfig) -> AbstractContextManager[Ranks]:
        arguments = {"model": str(config.checkpoint.folder), "skip_tokenizer_init": True} | llm_arguments(config)
        if config.device == "cpu":
            arguments.setdefault("distributed_executor_backend", "external_launcher")
        drivers = config.tp if arguments.get("distributed_executor_backend") == "external_launcher" else 1
        return host.ranks(drivers, Remote(_DRIVER, "Driver"), arguments, self.local, identity(config.checkpoint.config))

    @contextmanager
    def serve(
        self,
        checkpoint: Checkpoint,
        tp: int,
        dtype: torch.dtype,
        on_load: Callable[[Model], object] | None = None,
        port: int = 0,
        tokens: int = 512,
    ) -> Iterator[Server]:
        """`vllm serve` on loopback, from the moment it answers. `on_load` is applied to every rank's model."""
        tokens = min(tokens, getattr(checkpoint.text_config, "max_position_embeddings", tokens))
        config = self.configure(checkpoint, tp, dtype, tokens)
        self.require_fit(config)
        arguments: EngineArguments = {
            "host": LOOPBACK,
            "port": free_port(port),
            "served_model_name": checkpoint.name if checkpoint.name in BUILT_IN else checkpoint.label,
            "skip_tokenizer_init": checkpoint.tokenizer is None,
        }
        arguments |= llm_arguments(config)
        command = ["serve", str(checkpoint.folder), *(flag(name, value) for name, value in arguments.items())]
        hook = f"{on_load.__module__}:{on_load.__name__}" if on_load else ""
        host = self.host(config.device, dtype)
        with host.ranks(1, Remote(_DRIVER, "ServerProcess"), command, self.local, hook) as ranks:
            server = Server(f"http://{LOOPBACK}:{arguments['port']}", str(arguments["served_model_name"]), ranks)
            server.wait_until_ready()
            yield server
