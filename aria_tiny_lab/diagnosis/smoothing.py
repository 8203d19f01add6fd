"""AWQ and SmoothQuant rescale channels before they round. Rescale the originals alike, so that they can be compared.

A channel is scaled up in the matrices that read it, and down in the module that makes it, so the model computes what
it did. Only such pairs are followed: a rescaling that nothing undoes stays an error.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis import thresholds as t

Weights = dict[str, Tensor]
# In a layer: what makes the channels, and what reads them. The norms come first, since their factors are exact.
_PAIRS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.qkv_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj", "mlp.gate_up_proj"),
    "self_attn.v_proj": ("self_attn.o_proj",),
    "mlp.up_proj": ("mlp.down_proj",),
}


class Rescaled:
    """The original's weights, with the factors that were found. No matrix is held twice."""

    def __init__(self, original: Weights, own: Weights) -> None:
        self._original, self._own = original, own
        self._rows: Weights = {}
        self._columns: Weights = {}
        for maker, readers in self._pairs():
            self._follow(maker, readers)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __getitem__(self, name: str) -> Tensor:
        weight = self._original[name].detach().float()
        if name in self._rows:
            weight = weight * self._rows[name].view(-1, *[1] * (weight.dim() - 1))
        return weight * self._columns[name] if name in self._columns else weight

    def own(self, name: str) -> Tensor:
        return self._own[name].detach().to(self._original[name].device, torch.float32)

    def _pairs(self) -> Iterator[tuple[str, list[str]]]:
        for maker, readers in _PAIRS.items():
            for name in [name for name in self._own if name.endswith(f".{maker}.weight")]:
                layer = name.removesuffix(f"{maker}.weight")
                present = [f"{layer}{reader}.weight" for reader in readers if f"{layer}{reader}.weight" in self._own]
                if present and all(self._own[reader].shape[-1] == len(self._own[name]) for reader in present):
                    yield name, present

    def _follow(self, maker: str, readers: list[str]) -> None:
        made, original = self.own(maker).view(len(self._own[maker]), -1), self[maker]
        original = original.view_as(made)
        factors = (made * original).sum(-1) / original.square().sum(-1)
        factors = factors.where(factors.isfinite() & (factors > 0), 1)
        before = sum(torch.dist(self.own(reader), self[reader]) for reader in readers)
        after = sum(torch.dist(self.own(reader), self[reader] / factors) for reader in readers)
        if after < t.SMOOTHING_HELPS * before:
            self._rows |= {maker: factors, maker.removesuffix("weight") + "bias": factors}
            self._columns |= dict.fromkeys(readers, 1 / factors)
