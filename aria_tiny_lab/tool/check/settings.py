"""What a check is asked for. Whatever can be refused without the model, torch or vLLM is refused here."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.tool.check.workloads import RECIPES
from aria_tiny_lab.vllm_engine.arguments import require_usable

if TYPE_CHECKING:
    import torch

KERNELS = ("torch", "triton")


@dataclass(frozen=True)
class Settings:
    """`check` says what each means."""

    model: str | Path
    tp: int = 1
    _: KW_ONLY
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
    requests: Sequence[dict[str, Any]] = ()  # the user's own, as they would be sent
    server_args: dict[str, Any] = field(default_factory=dict)  # those of `vllm serve` that `vllm.LLM` does not have
    adapter_name: str | None = None  # by which a request asks for `lora`. With none, every request gets it

    def __post_init__(self) -> None:
        require_usable(self.engine_args)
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
            if name not in RECIPES:
                raise LabError(f"Unknown workload {name!r}. Use one of {', '.join(RECIPES)}.")
            if RECIPES[name].needs_a_request and not self.requests:
                raise LabError(f"The workload {name} needs --request FILE.")
            if conflict := self.conflict(name):
                raise LabError(f"The workload {name} cannot run: {conflict}.")

    @property
    def asked(self) -> list[str]:
        """The workloads that were named."""
        return [*self.workloads, *["request"] * bool(self.requests), *["lora"] * (self.lora is not None)]

    @property
    def required(self) -> list[str]:
        """The workloads that must happen."""
        return [name for name in self.wanted if name in self.asked or self.engine_args.get(RECIPES[name].turned_on_by)]

    @property
    def wanted(self) -> list[str]:
        """By default, all that need neither a request nor naming. With a request, only what was asked for."""
        by_default = not (self.workloads or self.requests)
        return [
            name
            for name, recipe in RECIPES.items()
            if name in self.asked or (by_default and not (recipe.needs_a_request or recipe.only_if_named))
        ]

    @property
    def could_be_refused(self) -> bool:
        """Whether the model's config, or vLLM's source, may yet rule these settings out."""
        needs_a_tower = any(RECIPES[name].needs_a_tower for name in self.asked)
        return bool(self.original or self.ep or self.pp > 1 or self.engine_args or self.lora or needs_a_tower)

    def conflict(self, workload: str) -> str | None:
        for argument, value in RECIPES[workload].conflicts.items():
            if argument in self.engine_args and self.engine_args[argument] == value:
                return f"it conflicts with {argument}={value}"
        return None
