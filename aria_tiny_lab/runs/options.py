"""What a check is asked for. Whatever can be refused without the model, torch or vLLM is refused here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aria_tiny_lab.errors import LabError

if TYPE_CHECKING:
    import torch

KERNELS = ("torch", "triton")
# The simplest comes first. Each has the engine arguments under which it cannot run.
WORKLOADS: dict[str, dict[str, object]] = {
    "single": {},
    "batch": {"max_num_seqs": 1},
    "chunked": {"enable_chunked_prefill": False},
    "prefix": {"enable_prefix_caching": False},
    "reuse": {},
    "long": {},
    "speculative": {"speculative_config": None},
    "image": {"language_model_only": True, "skip_tokenizer_init": True},
    "lora": {"enable_lora": False, "max_num_seqs": 1, "max_loras": 1},
}

# A user who turns one of these on wants it checked, so its workload must happen.
_TURNED_ON_BY = {
    "chunked": "enable_chunked_prefill",
    "prefix": "enable_prefix_caching",
    "speculative": "speculative_config",
    "lora": "enable_lora",
}


@dataclass(frozen=True)
class Options:
    """`check` says what each means."""

    model: str | Path
    tp: int = 1
    dtype: "str | torch.dtype | None" = None
    tiny: bool = False
    engine_args: dict[str, Any] = field(default_factory=dict)
    workloads: Sequence[str] = ()
    vllm: str | None = None
    python: str | Path | None = None
    kernels: str = "torch"
    ep: bool = False
    pp: int = 1
    lora: str | Path | None = None
    original: str | Path | None = None

    def __post_init__(self) -> None:
        if self.kernels not in KERNELS:
            raise LabError(f"Unknown kernels {self.kernels!r}. Use {' or '.join(KERNELS)}.")
        if self.pp < 1:
            raise LabError(f"The number of pipeline stages must be at least 1, not {self.pp}.")
        if self.ep and self.tp < 2:
            raise LabError("--ep shares the experts out among the TP ranks, so it needs --tp 2 or more.")
        if self.lora is not None and self.tiny:
            raise LabError("An adapter does not fit a shrunken model. Leave out --tiny, or --lora for random adapters.")
        if self.original is not None and self.tiny:
            raise LabError("A shrunken model's random weights have no original. Leave out --tiny or --original.")
        for name in self.asked:
            if name not in WORKLOADS:
                raise LabError(f"Unknown workload {name!r}. Use one of {', '.join(WORKLOADS)}.")
            if conflict := self.conflict(name):
                raise LabError(f"The workload {name} cannot run: {conflict}.")

    @property
    def asked(self) -> list[str]:
        """The workloads that were named."""
        return [*self.workloads, *(["lora"] if self.lora is not None else [])]

    @property
    def required(self) -> list[str]:
        """The workloads that must happen."""
        return [name for name in self.wanted if name in self.asked or self.engine_args.get(_TURNED_ON_BY.get(name, ""))]

    @property
    def wanted(self) -> list[str]:
        return [name for name in WORKLOADS if name in self.asked or not self.workloads]

    def conflict(self, workload: str) -> str | None:
        for argument, value in WORKLOADS[workload].items():
            if argument in self.engine_args and self.engine_args[argument] == value:
                return f"it conflicts with {argument}={value}"
        return None
