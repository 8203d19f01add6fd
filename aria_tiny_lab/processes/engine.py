"""The interface that every engine has, so that experiments do not know which one ran."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from aria_tiny_lab.devices import device_for
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint
from aria_tiny_lab.processes.capacity import require_division
from aria_tiny_lab.processes.ranks import Host, Ranks
from aria_tiny_lab.processes.rendezvous import Collective
from aria_tiny_lab.processes.run_config import RunConfig
from aria_tiny_lab.processes.workload import Workload
from aria_tiny_lab.tracing.merge import collect
from aria_tiny_lab.tracing.trace import Trace

Answer = TypeVar("Answer")


class LiveEngine:
    """One started engine, which runs any number of workloads. Each rank's worker has a method for each of these."""

    def __init__(self, ranks: Ranks, config: RunConfig) -> None:
        self.ranks, self.config = ranks, config

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        """Exactly `new_tokens` greedy tokens after each prompt."""
        if new_tokens < 1:
            raise LabError(f"The number of new tokens must be at least 1, not {new_tokens}.")
        return self.ranks.call("generate", prompts, new_tokens)[0]

    def score(self, ids: list[int]) -> Tensor:
        """Teacher-forced logprobs, [tokens - 1, vocabulary]: row t is the prediction of token t + 1."""
        return self.score_all([ids])[0]

    def score_all(self, passages: list[list[int]]) -> list[Tensor]:
        return [torch.from_numpy(logits).log_softmax(-1) for logits in self.ranks.call("logits", passages)[0]]

    def record(self, *workloads: Workload) -> Trace:
        """One trace of them all. Each rank hands its rows over as a trace file."""
        files = self.ranks.call("record", workloads)
        trace = collect([Path(file) for of_one_process in files for file in of_one_process])
        trace.run = self.config.as_json()
        return trace

    def trace(self, ids: list[int], decode_steps: int = 0) -> Trace:
        """Record one prompt and some greedy steps."""
        return self.record(Workload("single", [ids], decode_steps))

    def apply(self, function: Callable[..., Answer], **options: object) -> Answer:
        """Call `function(model, **options)` on every rank, and return rank 0's answer. Ranks import it by name."""
        return self.ranks.call("apply", partial(function, **options))[0]

    def collectives(self) -> list[Collective]:
        return self.ranks.collectives()


Live = TypeVar("Live", bound=LiveEngine)


class Engine(ABC, Generic[Live]):
    """Starts models. As a context manager it keeps its host process, so that only the first start imports anything."""

    name: ClassVar[str]
    live: type[Live]

    def __init__(self) -> None:
        self._hosts: dict[tuple[tuple[str, str], ...], Host] = {}  # by their environment
        self._largest_tp = 1
        self._stack = ExitStack()
        self.notes: list[str] = []
        self.kernels: dict[str, str] = {}  # each is "real" or "emulated"
        self.versions: dict[str, str | None] = {}  # of what it runs in place of the installed packages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hosts.clear()
        self._stack.close()

    def device(self, tp: int) -> str:
        return device_for(max(tp, self._largest_tp))

    @contextmanager
    def on_one_device(self, tps: Iterable[int]) -> Iterator[None]:
        """Run these sizes where the largest can run. A control on another device would change two things at once."""
        before, self._largest_tp = self._largest_tp, max([self._largest_tp, *tps])
        try:
            yield
        finally:
            self._largest_tp = before

    def host(self, device: str, dtype: torch.dtype = torch.bfloat16) -> Host:
        """Asking for it early lets it import while the caller does other work."""
        environment = self._environment(device, dtype)
        key = tuple(environment.items())
        if key not in self._hosts or self._hosts[key].process.poll() is not None:
            self._hosts[key] = self._stack.enter_context(self._new_host(device, environment))
        return self._hosts[key]

    def configure(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype | None, tokens: int = 128) -> RunConfig:
        """`tokens` is the longest sequence that the model will see."""
        device = self.device(tp)
        return RunConfig(checkpoint, dtype or checkpoint.default_dtype(device), tp, device, tokens)

    @contextmanager
    def launch(self, config: RunConfig) -> Iterator[Live]:
        self.require_fit(config)
        with self._start_ranks(self.host(config.device, config.dtype), config) as ranks:
            yield self.live(ranks, config)

    def start(
        self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int = 128
    ) -> AbstractContextManager[Live]:
        return self.launch(self.configure(checkpoint, tp, dtype, tokens))

    def require_division(self, checkpoint: Checkpoint, *tps: int) -> None:
        require_division(checkpoint.name, self.sizes(checkpoint), tps)

    @abstractmethod
    def sizes(self, checkpoint: Checkpoint) -> list[int]:
        """The TP sizes that divide the model. Needs only its config; raises if this engine cannot run it."""

    @abstractmethod
    def require_fit(self, config: RunConfig) -> None:
        """Raise, without starting anything, unless that can run on this machine."""

    def _environment(self, device: str, dtype: torch.dtype) -> dict[str, str]:
        return {}

    @abstractmethod
    def _new_host(self, device: str, environment: dict[str, str]) -> Host: ...

    @abstractmethod
    def _start_ranks(self, host: Host, config: RunConfig) -> AbstractContextManager[Ranks]: ...
