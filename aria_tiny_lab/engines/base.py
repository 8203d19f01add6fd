"""The interface that every engine has, so that experiments and plots do not know which one ran."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint
from aria_tiny_lab.parallel.collectives import Collective
from aria_tiny_lab.parallel.ranks import Host, Ranks
from aria_tiny_lab.provenance import device_for
from aria_tiny_lab.tracing.trace import Trace, merge_ranks


class Running:
    """A model loaded at one TP size. Each rank's worker has a method for each of these."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        """Exactly `new_tokens` greedy tokens after each prompt."""
        return self.ranks.call("generate", prompts, new_tokens)[0]

    def score(self, ids: list[int]) -> Tensor:
        """Teacher-forced logprobs, [tokens - 1, vocabulary]: row t is the prediction of token t + 1."""
        return torch.from_numpy(self.ranks.call("logits", ids)[0]).log_softmax(-1)

    def trace(self, ids: list[int], decode_steps: int = 0) -> Trace:
        """Rank 0's record of a prefill and some greedy steps, with where the other ranks differ from it."""
        return merge_ranks([trace for traces in self.ranks.call("trace", ids, decode_steps) for trace in traces])

    def set_fixed(self, fixed: bool) -> bool:
        """Switch Aria's one-line fix. Returns whether this engine has that bug to fix in this model."""
        return self.ranks.call("set_fixed", fixed)[0]

    def collectives(self) -> list[Collective]:
        return self.ranks.collectives()


R = TypeVar("R", bound=Running)


class Engine(ABC, Generic[R]):
    """Starts models. As a context manager it keeps its host process, so that only the first start imports anything."""

    name: ClassVar[str]
    running: type[R]

    def __init__(self) -> None:
        self._hosts: dict[tuple[tuple[str, str], ...], Host] = {}  # by their environment
        self._widest = 1
        self._stack = ExitStack()
        self.notes: list[str] = []
        self.kernels: dict[str, str] = {}  # each is "real" or "emulated"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hosts.clear()
        self._stack.close()

    def device(self, tp: int) -> str:
        return device_for(max(tp, self._widest))

    @contextmanager
    def on_one_device(self, tps: Iterable[int]) -> Iterator[None]:
        """Run these sizes where the largest can run. A control on another device would change two things at once."""
        before, self._widest = self._widest, max([self._widest, *tps])
        try:
            yield
        finally:
            self._widest = before

    def host(self, device: str, dtype: torch.dtype = torch.bfloat16) -> Host:
        environment = self._environment(device, dtype)
        key = tuple(environment.items())
        if key not in self._hosts or self._hosts[key].process.poll() is not None:
            self._hosts[key] = self._stack.enter_context(self._new_host(device, environment))
        return self._hosts[key]

    @contextmanager
    def start(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int = 128) -> Iterator[R]:
        """`tokens` is the longest sequence that the model will see."""
        self.require_fit(checkpoint, tp, dtype, tokens)
        size, *worker = self._plan(checkpoint, tp, dtype, tokens)
        with self.host(self.device(tp), dtype).ranks(size, *worker) as ranks:
            yield self.running(ranks)

    def require_division(self, checkpoint: Checkpoint, *tps: int) -> None:
        sizes = self.sizes(checkpoint)
        for tp in tps:
            if tp not in sizes:
                dividing = ", ".join(map(str, sizes))
                raise LabError(f"TP={tp} does not divide {checkpoint.name}. These sizes do: {dividing}.")

    @abstractmethod
    def sizes(self, checkpoint: Checkpoint) -> list[int]:
        """The TP sizes that divide the model. Needs only its config; raises if this engine cannot run it."""

    @abstractmethod
    def require_fit(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> None:
        """Raise, without starting anything, unless the model can run at this TP on this machine."""

    def _environment(self, device: str, dtype: torch.dtype) -> dict[str, str]:
        return {}

    @abstractmethod
    def _new_host(self, device: str, environment: dict[str, str]) -> Host: ...

    @abstractmethod
    def _plan(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> tuple[Any, ...]:
        """The number of processes to fork, their worker class, and its arguments."""
