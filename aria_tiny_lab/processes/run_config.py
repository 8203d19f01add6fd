"""Everything that decides how an engine is started."""

from dataclasses import dataclass, field
from typing import Any

import torch

from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.models.checkpoint import Checkpoint

EngineArguments = dict[str, Any]  # as `vllm.LLM` takes them
_SECRETS = ("hf_token", "api_key")


@dataclass(frozen=True)
class RunConfig:
    checkpoint: Checkpoint
    dtype: torch.dtype
    tp: int = 1
    device: str = "cpu"
    max_tokens: int = 128  # in one sequence
    engine_args: EngineArguments = field(default_factory=dict)

    def as_json(self) -> dict[str, object]:
        """For a trace, which people pass on. So it has no local path of the model, and no key."""
        arguments = {}
        for name, value in self.engine_args.items():
            if name not in _SECRETS:
                arguments[name] = value if isinstance(value, bool | int | float | str | None) else repr(value)
        return {
            "model": self.checkpoint.label,
            "tiny_seed": self.checkpoint.tiny_seed,
            "dtype": dtype_name(self.dtype),
            "tp": self.tp,
            "device": self.device,
            "max_tokens": self.max_tokens,
            "engine_args": arguments,
        }
