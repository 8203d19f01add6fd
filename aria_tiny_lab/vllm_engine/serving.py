"""`vllm serve` on loopback."""

import json
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

import httpx

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.processes.ranks import Ranks
from aria_tiny_lab.core.progress import phase

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.25


def flag(name: str, value: object) -> list[str]:
    """An argument of `vllm.LLM`, as the words of a command line."""
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    words = [
        each if isinstance(each, str) else json.dumps(each) for each in (value if isinstance(value, list) else [value])
    ]
    return [f"--{name}", *words] if isinstance(value, list) else [f"--{name}={words[0]}"]


def free_port(port: int) -> int:
    """That port, or any for 0."""
    try:
        with socket.create_server((LOOPBACK, port)) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise LabError(f"Cannot listen on port {port} ({one_line(error)}). Choose another with --port.") from error


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    ranks: Ranks

    def require_alive(self) -> None:
        status = self.ranks.call("exit_status")[0]
        if status is not None:
            cause = self.ranks.call("crash")[0] or "It raised no exception."
            raise self.ranks.host.failure(f"vllm serve exited with status {status}. {cause}")

    def require_no_crash(self) -> None:
        """A server outlives its engine for a moment, and tells its clients only that the engine is dead."""
        if (cause := self.ranks.call("crash")[0]) and not self._answers():
            raise self.ranks.host.failure(f"vllm serve crashed. {cause}")

    def _answers(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", timeout=1, trust_env=False).is_success
        return False

    def wait_until_ready(self) -> None:
        with phase("Starting vllm serve"):
            while not self._answers():
                self.require_alive()
                time.sleep(_POLL_SECONDS)
