"""GPTQ: codes packed along the inputs, zero points along the outputs, and each input's group in `g_idx`."""

import re

import torch
from torch import Tensor

from aria_tiny_lab.quantisation.declared import Scheme, Settings, usual_scheme
from aria_tiny_lab.quantisation.formats import base
from aria_tiny_lab.quantisation.formats.base import Format, Stored, Unsupported
from aria_tiny_lab.quantisation.grid import Grid

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero point less one


def _wrapped(codes: Tensor, bits: int) -> Tensor:
    half = 2 ** (bits - 1)
    return (codes.int() + half) % (2 * half) - half


class Gptq(Format):
    markers = ("qweight",)
    quantises_towers = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if layout not in _ZERO_OFFSETS or settings.get("is_marlin_format"):
            raise Unsupported(f"GPTQ that was repacked for one kernel ({layout})")
        if settings.get("bits", 4) not in (2, 4, 8):
            raise Unsupported(f"GPTQ of {settings['bits']} bits")
        self.zero_offset = _ZERO_OFFSETS[layout]

    def _settings_for(self, module: str) -> Settings | None:
        for pattern, overrides in (self.settings.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), module):
                return None if pattern.startswith("-:") else self.settings | overrides
        return self.settings

    def scheme(self, module: str) -> Scheme | None:
        settings = self._settings_for(module)
        if settings is None or (module.endswith("lm_head") and not settings.get("lm_head")):
            return None
        return usual_scheme(settings)

    def read(self, stored: Stored, grid: Grid) -> Tensor:
        codes = base.unpacked(stored["qweight"], grid.bits, axis=0)
        zeros = _wrapped(base.unpacked(stored["qzeros"], grid.bits, axis=1).int() + self.zero_offset, grid.bits)
        return base.dequantised(grid, codes.T, stored["scales"].T, zeros.T, stored.get("g_idx"))

    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        rounded = grid.quantise(weight)
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // rounded.blocks.width
        if (self._settings_for(module) or {}).get("desc_act"):
            rounded, groups = base.in_shuffled_groups(weight, grid)
        return {
            "qweight": base.packed(rounded.codes.T, grid.bits, axis=0),
            "qzeros": base.packed(_wrapped(rounded.zeros.T - self.zero_offset, grid.bits), grid.bits, axis=1),
            "scales": rounded.scales.T.half(),
            "g_idx": groups,
        }

    def with_groups(self, largest: int) -> Settings:
        return self.settings | {"group_size": min(self.settings.get("group_size", 128), largest)}
