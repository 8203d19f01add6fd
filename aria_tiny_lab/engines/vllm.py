"""Real vLLM as an engine: stock on CUDA or ROCm, and through the lab's platform plugin on a CPU.

vLLM itself is imported only in child processes: it can abort the interpreter at exit.
"""

import json
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import torch
from packaging.version import Version

from aria_tiny_lab.engines import vllm_platforms
from aria_tiny_lab.engines.base import Engine, Running
from aria_tiny_lab.engines.replies import Reply
from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.models.aria_layout import check_weights
from aria_tiny_lab.models.checkpoint import Checkpoint
from aria_tiny_lab.parallel import capacity
from aria_tiny_lab.parallel.ranks import Host, Ranks, Remote
from aria_tiny_lab.progress import progress
from aria_tiny_lab.provenance import device_for, dtype_name, version_of
from aria_tiny_lab.tracing.trace import identity

TESTED = "0.24.0"
_DRIVER = "aria_tiny_lab.engines.vllm_driver"
_SEQUENCES, _BLOCK = 8, 32
_OURS = ("model", "tensor_parallel_size", "dtype", "worker_cls", "host", "port")


def why_not(device: str | None = None) -> str | None:
    """Why vLLM cannot run here, with how to get it; None when it can."""
    installed = version_of("vllm")
    if installed is None:
        return f"vLLM is not installed. On Linux: `make book LIGHT=0` for .venv, or `pip install vllm=={TESTED}`."
    if (device or device_for()) == "cpu" and Version(installed).base_version != TESTED:
        mend = "Use that, or a GPU for each rank."
        return f"The CPU plugin works with vLLM {TESTED} alone, and {installed} is installed. {mend}"
    return None


class VllmRunning(Running):
    def replies(self, prompts: list[list[int]], new_tokens: int, top: int = 5) -> list[Reply]:
        """Greedy tokens with their top logprobs, from vLLM's public API."""
        return self.ranks.call("replies", prompts, new_tokens, top)[0]

    def set_norms(self, plain: str, fused: str) -> None:
        self.ranks.call("probe", "set_norms", plain, fused)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        """Call a module-level function on every rank's model. Returns rank 0's answer."""
        return self.ranks.call("probe", "apply", function)[0]

    def norm_calls(self) -> dict[str, int]:
        """How often vLLM has dispatched to each of the lab's kernels since `set_norms`."""
        return self.ranks.call("probe", "norm_calls")[0]


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    ranks: Ranks

    def require_alive(self) -> None:
        if (status := self.ranks.call("exit_status")[0]) is not None:
            errors = re.findall(r"\b(\w*(?:Error|error): .+)", self.ranks.host.log.read_text(errors="replace"))
            raise self.ranks.host.failure(f"vllm serve exited with status {status}. {one_line(''.join(errors[:1]))}")


class VllmEngine(Engine[VllmRunning]):
    """`arguments` go to vLLM over the lab's defaults. `preload` names modules to import once for all starts."""

    name = "vllm"
    running = VllmRunning

    def __init__(self, arguments: dict[str, Any] | None = None, preload: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.arguments, self.preload = arguments or {}, preload
        if reason := why_not("cuda"):
            raise LabError(reason)
        if taken := [key for key in _OURS if key in self.arguments]:
            raise LabError(f"The engine argument {taken[0]} is set by the lab. Use the command's own option.")
        # Ranks on other machines need real addresses, so the loopback rule is lifted only for those back ends.
        self.local = (
            self.arguments.get("distributed_executor_backend") != "ray" and self.arguments.get("nnodes", 1) == 1
        )
        if Version(installed := version_of("vllm") or "").base_version != TESTED:
            self.notes.append(f"vLLM {installed} is untested: the lab was tested with {TESTED}.")

    def device(self, tp: int) -> str:
        return super().device(tp) if self.local else device_for()

    def sizes(self, checkpoint: Checkpoint) -> list[int]:
        return capacity.dividing_sizes(checkpoint.text_config)

    def require_fit(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> None:
        if reason := why_not(self.device(tp)):
            raise LabError(reason)
        self.require_division(checkpoint, tp)
        if checkpoint.config.model_type == "aria":
            check_weights(checkpoint)
        if self.local:
            capacity.require_memory(checkpoint.name, tp, self.device(tp), *_memory(checkpoint, tp, dtype, tokens))

    def _environment(self, device: str, dtype: torch.dtype) -> dict[str, str]:
        return vllm_platforms.environment(device, dtype, self.local)

    def _new_host(self, device: str, environment: dict[str, str]) -> Host:
        if device == "cpu":
            self.kernels["vllm's attention and top-k ops, by the CPU plugin"] = "emulated"
        self.kernels["vllm"] = "real"
        return Host([_DRIVER, *self.preload], environment, self.local)

    def _arguments(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "tensor_parallel_size": tp,
            "dtype": dtype_name(dtype),
            "load_format": "safetensors",
            "enforce_eager": True,  # hooks and switches do not reach a compiled graph
            "enable_prefix_caching": False,  # a cached prefix would outlive a switch
            "max_model_len": tokens,
            "max_num_batched_tokens": max(tokens, 256),
            "max_num_seqs": _SEQUENCES,
            "kv_cache_memory_bytes": _kv_bytes(checkpoint, tp, dtype, tokens),
            "block_size": _BLOCK,
            "seed": 0,
        }
        if checkpoint.config is not checkpoint.text_config:
            arguments["language_model_only"] = True
        shared_out, each = _memory(checkpoint, tp, dtype, tokens)
        arguments |= vllm_platforms.arguments(self.device(tp), shared_out / tp + each, self.arguments)
        return arguments | self.arguments

    def _plan(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> tuple[Any, ...]:
        arguments = {"model": str(checkpoint.folder), "skip_tokenizer_init": True}
        arguments |= self._arguments(checkpoint, tp, dtype, tokens)
        if self.device(tp) == "cpu":
            arguments.setdefault("distributed_executor_backend", "external_launcher")
        drivers = tp if arguments.get("distributed_executor_backend") == "external_launcher" else 1
        return drivers, Remote(_DRIVER, "Driver"), arguments, self.local, identity(checkpoint.config)

    @contextmanager
    def serve(
        self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, fixed: bool = False, port: int = 0, tokens: int = 512
    ) -> Iterator[Server]:
        """`vllm serve` on loopback, from the moment it answers. Port 0 is any free port."""
        tokens = min(tokens, getattr(checkpoint.text_config, "max_position_embeddings", tokens))
        self.require_fit(checkpoint, tp, dtype, tokens)
        port, model = _free_port(port), checkpoint.name if checkpoint.label.endswith("(stand-in)") else checkpoint.label
        arguments = {"host": "127.0.0.1", "port": port, "served_model_name": model}
        arguments |= {"skip_tokenizer_init": checkpoint.tokenizer is None} | self._arguments(
            checkpoint, tp, dtype, tokens
        )
        command = ["serve", str(checkpoint.folder), *(_flag(*item) for item in arguments.items())]
        host = self.host(self.device(tp), dtype)
        with host.ranks(1, Remote(_DRIVER, "ServerProcess"), command, self.local, fixed) as ranks:
            server = Server(f"http://127.0.0.1:{port}", str(arguments["served_model_name"]), ranks)
            with progress(None, "Starting vllm serve") as bar:
                while not _answers(server.url):
                    server.require_alive()
                    bar.update()
                    time.sleep(0.25)
            yield server


def _memory(checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> tuple[int, int]:
    """The bytes that the ranks share out, and those that each needs besides."""
    weights, logits = checkpoint.parameters * dtype.itemsize, 4 * tokens * checkpoint.text_config.vocab_size
    return weights + 5 * logits + 2**30, _kv_bytes(checkpoint, tp, dtype, tokens) + 3 * logits + 2**28


def _kv_bytes(checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> int:
    """One rank's KV cache, with room to spare: vLLM would otherwise take most of the machine."""
    config = checkpoint.text_config
    heads, fields = config.num_attention_heads, config.to_dict()
    parts = [fields, *(fields.get("per_layer_config") or {}).values()]
    head_dim = max(part.get(key) or 0 for part in parts for key in ("head_dim", "qk_head_dim"))
    head_dim = head_dim or config.hidden_size // heads
    kv_heads = max(1, (fields.get("num_key_value_heads") or heads) // tp)
    per_token = 2 * config.num_hidden_layers * kv_heads * head_dim * dtype.itemsize
    return per_token * (2 * tokens + _SEQUENCES * 3 * _BLOCK) + 2**22


def _flag(key: str, value: Any) -> str:
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def _free_port(port: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise LabError(f"Cannot listen on port {port} ({one_line(error)}). Choose another with --port.") from error
        return probe.getsockname()[1]


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", timeout=1, trust_env=False).is_success
    return False
