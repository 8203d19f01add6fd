"""How an engine is started, and the interface that every engine has, so that experiments do not know which one ran."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar, Generic, Self, TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from aria_tiny_lab.core.devices import device_for
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.core.processes.capacity import require_division
from aria_tiny_lab.core.processes.ranks import Host, Ranks
from aria_tiny_lab.core.processes.rendezvous import Collective, Rendezvous
from aria_tiny_lab.core.traces.merge import collect
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import EngineArguments, Workload

SECRETS = ("hf_token", "api_key")

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class RunConfig:
    checkpoint: Checkpoint
    dtype: torch.dtype
    tp: int = 1
    device: str = "cpu"
    max_tokens: int = 128  # in one sequence
    engine_args: EngineArguments = field(default_factory=dict)
    kernels: str = "torch"  # on a CPU; or "triton", for vLLM's own
    ep: bool = False  # whether each rank holds whole experts, and not a shard of each
    pp: int = 1  # pipeline stages

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def as_json(self) -> dict[str, object]:
        """For a trace, which people pass on. So it has no local path of the model, and no key."""
        public = {name: value for name, value in self.engine_args.items() if name not in SECRETS}
        shrunken = self.checkpoint.shrunken
        return {
            "model": self.checkpoint.label,
            "tiny_seed": self.checkpoint.tiny_seed,
            "tiny_version": shrunken and shrunken.version,
            "tiny_gains": shrunken and shrunken.gains,
            "tiny_tokenizer": shrunken and shrunken.has_own_tokenizer,
            "dtype": dtype_name(self.dtype),
            "tp": self.tp,
            "ep": self.ep,
            "pp": self.pp,
            "kernels": self.kernels,
            "device": self.device,
            "max_tokens": self.max_tokens,
            "engine_args": json.loads(json.dumps(public, default=repr)),
        }


def save_logits(passages: list[Tensor], rendezvous: Rendezvous) -> None:
    """How the first rank hands them over. They run to 100 MB, which two pipes would copy several times."""
    save_file({str(number): logits.contiguous() for number, logits in enumerate(passages)}, rendezvous.logits_file)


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
        self.ranks.call("logits", passages)
        file = self.ranks.rendezvous.logits_file
        logits = load_file(file)
        file.unlink()
        return [logits[str(number)].float().log_softmax(-1) for number in range(len(passages))]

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
        self.close()

    def close(self) -> None:
        """End its processes. It can still be used, and then starts new ones."""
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
