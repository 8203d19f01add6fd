"""Real vLLM as an engine: stock on CUDA or ROCm, and through the lab's platform plugin on a CPU.

vLLM itself is imported only in child processes: it can abort the interpreter at exit.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from packaging.version import Version

from aria_tiny_lab.core.devices import device_for
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models import hub
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Model
from aria_tiny_lab.core.models.named_models import BUILT_IN
from aria_tiny_lab.core.processes import capacity
from aria_tiny_lab.core.processes.engine import Engine, LiveEngine, RunConfig
from aria_tiny_lab.core.processes.ranks import Host, RankFailure, Ranks, Remote, loopback_environment
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.core.traces.contents import identity
from aria_tiny_lab.core.versions import version_of
from aria_tiny_lab.core.workload import EngineArguments
from aria_tiny_lab.vllm_engine import launcher, platforms, releases
from aria_tiny_lab.vllm_engine.arguments import require_usable
from aria_tiny_lab.vllm_engine.hosts import DRIVER, new_host
from aria_tiny_lab.vllm_engine.platforms import BLOCK_TOKENS, SEQUENCES, kv_cache_bytes, needed_bytes
from aria_tiny_lab.vllm_engine.probe import ON_LOAD
from aria_tiny_lab.vllm_engine.runtime import Runtime, choose_runtime
from aria_tiny_lab.vllm_engine.serving import LOOPBACK, Server, flag, free_port

TESTED = "0.24.0"  # the release that the book installs, and tells of
_MIN_STEP_TOKENS = 256


def why_not(device: str | None = None) -> str | None:
    """Why the installed vLLM cannot run here, with how to get one that can; None when it can."""
    installed = version_of("vllm")
    if installed is None:
        return f"vLLM is not installed. On Linux: `make book LIGHT=0` for .venv, or `pip install vllm=={TESTED}`."
    if (device or device_for()) == "cpu" and Version(Version(installed).base_version) < releases.OLDEST:
        advice = f"Use --vllm {releases.OLDEST}, or a GPU for each rank."
        return f"The CPU plugin needs vLLM {releases.OLDEST} or later, and {installed} is installed. {advice}"
    return None


def llm_arguments(config: RunConfig) -> EngineArguments:
    """The lab's defaults, under the user's own."""
    is_mistrals = bool(hub.mistral_files(config.checkpoint.folder))  # vLLM's own default then prefers those files
    arguments = {
        "tensor_parallel_size": config.tp,
        "dtype": dtype_name(config.dtype),
        "load_format": "mistral" if is_mistrals else "safetensors",
        "enforce_eager": True,  # hooks and live changes do not reach a compiled graph
        "enable_prefix_caching": False,  # a cached prefix would outlive a change
        "max_model_len": config.max_tokens,
        "max_num_batched_tokens": max(config.max_tokens, _MIN_STEP_TOKENS),
        "max_num_seqs": min(SEQUENCES, config.engine_args.get("max_num_batched_tokens") or SEQUENCES),
        "kv_cache_memory_bytes": kv_cache_bytes(config),
        "block_size": BLOCK_TOKENS,
        "seed": 0,
    }
    if config.ep:
        arguments["enable_expert_parallel"] = True
    if config.pp > 1:
        arguments["pipeline_parallel_size"] = config.pp
    if config.checkpoint.config is not config.checkpoint.text_config:
        arguments["language_model_only"] = True
    return arguments | platforms.arguments(config) | config.engine_args


class LiveVllm(LiveEngine):
    def replies(self, prompts: list[list[int]], new_tokens: int, top: int = 5) -> list[Reply]:
        """Greedy tokens with their top logprobs, from vLLM's public API."""
        return self.ranks.call("replies", prompts, new_tokens, top)[0]

    def block_tokens(self) -> int:
        return int(self.ranks.call("block_tokens")[0])


class VllmEngine(Engine[LiveVllm]):
    """`arguments` go to vLLM over the lab's defaults. `preload` names modules to import once for all starts.

    The installed vLLM runs, unless `vllm` names a release or `python` another interpreter.
    """

    name = "vllm"
    live = LiveVllm

    def __init__(
        self,
        arguments: EngineArguments | None = None,
        preload: tuple[str, ...] = (),
        *,
        vllm: str | None = None,
        python: str | Path | None = None,
        kernels: str = "torch",
    ) -> None:
        super().__init__()
        self.arguments, self.preload, self.kernel_kind = arguments or {}, preload, kernels
        require_usable(self.arguments)
        # Ranks on other machines need real addresses, so the loopback rule is lifted only for those back ends.
        on_ray = self.arguments.get("distributed_executor_backend") == "ray"
        self.local = not on_ray and self.arguments.get("nnodes", 1) == 1 and not launcher.is_one_rank()
        self.runtime = choose_runtime(vllm, python, on_gpu=device_for() != "cpu")
        self._require_vllm("cuda")
        self.notes += self.runtime.notes()
        self.versions["vllm"] = self.runtime.version

    def _require_vllm(self, device: str) -> None:
        if self.runtime == Runtime() and (reason := why_not(device)):
            raise LabError(reason)

    def device(self, tp: int) -> str:
        return super().device(tp) if self.local else device_for()

    def configure(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype | None, tokens: int = 128) -> RunConfig:
        config = super().configure(checkpoint, tp, dtype, tokens)
        return replace(config, engine_args=dict(self.arguments), kernels=self.kernel_kind)

    def sizes(self, checkpoint: Checkpoint) -> list[int]:
        return capacity.dividing_sizes(checkpoint.text_config)

    def require_fit(self, config: RunConfig) -> None:
        self._require_vllm(config.device)
        self.require_division(config.checkpoint, config.tp)
        needed = needed_bytes(config)
        if self.local:
            capacity.require_memory(config.checkpoint.name, config.ranks, config.device, *needed)

    def _environment(self, device: str, dtype: torch.dtype) -> dict[str, str]:
        on_loopback = loopback_environment() if launcher.stays_on_loopback() else {}
        return platforms.environment(device, dtype, self.local) | on_loopback

    def _new_host(self, device: str, environment: dict[str, str]) -> Host:
        if device == "cpu" and self.kernel_kind == "torch":
            self.kernels["vllm's attention and top-k ops, by the CPU plugin"] = "emulated"
        self.kernels["vllm"] = "real"
        return new_host(self.runtime, environment, self.preload, self.local)

    def _start_ranks(self, host: Host, config: RunConfig) -> AbstractContextManager[Ranks]:
        arguments = {"model": str(config.checkpoint.folder), "skip_tokenizer_init": True} | llm_arguments(config)
        if launcher.is_one_rank():
            arguments["distributed_executor_backend"] = "external_launcher"
        if config.device == "cpu":  # vLLM's second model runner refuses stages under the external launcher
            arguments.setdefault("distributed_executor_backend", "external_launcher" if config.pp == 1 else "mp")
        forks_each = self.local and arguments.get("distributed_executor_backend") == "external_launcher"
        drivers = config.ranks if forks_each else 1
        environment, which = platforms.start_environment(config), identity(config.checkpoint.config)
        return host.ranks(drivers, Remote(DRIVER, "Driver"), arguments, environment, self.local, which)

    def read_flags(self, flags: Sequence[str]) -> tuple[EngineArguments, EngineArguments]:
        """The flags of a `vllm serve` line: those for the engine, and those for the server around it."""
        with self.host(self.device(1)).ranks(1, Remote(DRIVER, "FlagReader"), self.runtime.server_path()) as ranks:
            try:
                return ranks.call("read", list(flags))[0]
            except RankFailure as error:
                raise LabError(error.reason) from None

    @contextmanager
    def serving(
        self,
        config: RunConfig,
        server_args: EngineArguments,
        on_load: Callable[[Model], object] | None = None,
        port: int = 0,
    ) -> Iterator[Server]:
        """`vllm serve` on loopback, from the moment it answers. `on_load` is applied to every rank's model."""
        self.require_fit(config)
        checkpoint = config.checkpoint
        arguments: EngineArguments = {
            "served_model_name": checkpoint.name if checkpoint.name in BUILT_IN else checkpoint.label,
            "skip_tokenizer_init": checkpoint.tokenizer is None,
        }
        arguments |= llm_arguments(config) | server_args | {"host": LOOPBACK, "port": free_port(port)}
        command = ["serve", str(checkpoint.folder), *(word for each in arguments.items() for word in flag(*each))]
        hook = f"{on_load.__module__}:{on_load.__name__}" if on_load else ""
        host = self.host(config.device, config.dtype)
        environment = platforms.start_environment(config) | {ON_LOAD: hook}
        path = self.runtime.server_path()
        with host.ranks(1, Remote(DRIVER, "ServerProcess"), command, environment, self.local, path) as ranks:
            server = Server(f"http://{LOOPBACK}:{arguments['port']}", str(arguments["served_model_name"]), ranks)
            server.wait_until_ready()
            try:
                yield server
            except LabError:
                server.require_no_crash()
                raise
            server.require_no_crash()

    def serve(
        self,
        checkpoint: Checkpoint,
        tp: int,
        dtype: torch.dtype,
        on_load: Callable[[Model], object] | None = None,
        port: int = 0,
        tokens: int = 512,
    ) -> AbstractContextManager[Server]:
        tokens = min(tokens, getattr(checkpoint.text_config, "max_position_embeddings", tokens))
        return self.serving(self.configure(checkpoint, tp, dtype, tokens), {}, on_load, port)
