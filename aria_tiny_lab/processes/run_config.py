"""Everything that decides how an engine is started."""

from dataclasses import dataclass, field
from typing import Any

import torch

from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.models.checkpoint import Checkpoint

EngineArguments = dict[str, Any]  # as `vllm.LLM` takes them
SECRETS = ("hf_token", "api_key")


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
        arguments = {}
        for name, value in self.engine_args.items():
            if name not in SECRETS:
                arguments[name] = value if isinstance(value, bool | int | float | str | None) else repr(value)
        shrunken = self.checkpoint.shrunken
        return {
            "model": self.checkpoint.label,
            "tiny_seed": self.checkpoint.tiny_seed,
            "tiny_version": shrunken and shrunken.version,
            "tiny_gains": shrunken and shrunken.gains,
            "dtype": dtype_name(self.dtype),
            "tp": self.tp,
            "ep": self.ep,
            "pp": self.pp,
            "kernels": self.kernels,
            "device": self.device,
            "max_tokens": self.max_tokens,
            "engine_args": arguments,
        }
