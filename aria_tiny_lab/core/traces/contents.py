"""Everything that a trace holds. Its file, the recorders and the diagnosis work on this; users see `Trace`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Config
from aria_tiny_lab.core.traces.rows import Key, Rows
from aria_tiny_lab.core.traces.sites import Pairing, Site
from aria_tiny_lab.core.workload import Request

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 8, 32


def identity(config: Config) -> dict[str, object]:
    """What must match for two models to be the same model. Settings that a fault might change are left out."""
    text = config.get_text_config()
    return {name: getattr(text, name, None) for name in ("model_type", "hidden_size", "num_hidden_layers")}


def sampled_block(weight: Tensor) -> Tensor:
    """A corner of a weight, [rows, columns]: enough to tell how it differs from another."""
    matrix = torch.atleast_2d(weight.detach())
    return matrix[(0,) * (matrix.dim() - 2)][:_SAMPLED_ROWS, :_SAMPLED_COLUMNS]


def sample(weight: Tensor) -> list[list[float]]:
    return sampled_block(weight).tolist()


@dataclass(frozen=True)
class Weight:
    """What the run saw of one weight or buffer."""

    dtype: str | None = None
    sample: list[list[float]] | None = None


@dataclass(repr=False, eq=False)
class Contents:
    input_ids: Tensor  # [batch, tokens]: a row for each request, decoded tokens included
    attention_mask: Tensor
    dtype: torch.dtype
    provenance: dict[str, Any]
    model: dict[str, object]  # see `identity`
    requests: list[Request]
    pairing: Pairing
    sites: list[Site]
    rows: dict[Key, list[Rows]]  # in the order of execution; each rank's if the value is sharded, or else rank 0's
    weights: dict[str, Weight] = field(default_factory=dict)
    rank_gaps: dict[Key, float] = field(default_factory=dict)  # the largest relative distance from rank 0
    uneven: list[str] = field(default_factory=list)  # sites whose output was left out, since it has no one shape
    run: dict[str, Any] | None = None  # an engine's RunConfig
    attachments: dict[str, Tensor] = field(default_factory=dict)  # inputs and values that are not tokens
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)  # peft's config of each; its weights are attached
    own_weights: dict[str, Tensor] = field(default_factory=dict)  # all those of a quantised model, dequantised
    quantisation: dict[str, Any] | None = None  # the method and the schemes, as the file has them
    names: dict[str, str] = field(default_factory=dict)  # pairs of modules that the user gave for a port

    def as_batch(self, key: Key) -> tuple[Tensor, Tensor | None]:
        """Rank 0's value as [batch, tokens, ...], and which of those places have a row (None: all)."""
        return self.rows[key][0].as_batch(*self.input_ids.shape)
