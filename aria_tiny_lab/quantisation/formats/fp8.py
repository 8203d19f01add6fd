"""`quant_method: fp8`: one scale for a matrix, or one for each block as in DeepSeek-V3."""

import torch
from torch import Tensor

from aria_tiny_lab.quantisation.declared import Scheme, Settings
from aria_tiny_lab.quantisation.formats.base import Format, Stored, Unsupported, dequantised
from aria_tiny_lab.quantisation.grid import PER_TENSOR, Grid


class Fp8(Format):
    markers = ("weight_scale", "weight_scale_inv")  # both are multiplied by

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.get("store_dtype"):
            raise Unsupported(f"fp8 with experts in {settings['store_dtype']}")
        self.ignored = settings.get("ignored_layers") or settings.get("modules_to_not_convert") or []

    def scheme(self, module: str) -> Scheme | None:
        is_ignored = any(f".{name}." in f".{module}." for name in [*self.ignored, "lm_head"])
        return None if is_ignored else self.usual

    def read(self, stored: Stored, grid: Grid) -> Tensor:
        scales = next(stored[name] for name in self.markers if name in stored)
        if stored["weight"].dtype != torch.float8_e4m3fn or not scales.is_floating_point():
            raise Unsupported(f"fp8 stored as {stored['weight'].dtype} with scales in {scales.dtype}")
        return dequantised(grid, stored["weight"], scales, None, None)

    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        rounded = grid.quantise(weight)
        codes = {"weight": rounded.codes.to(torch.float8_e4m3fn)}
        if grid.block == PER_TENSOR:
            return codes | {"weight_scale": rounded.scales.squeeze()}
        return codes | {"weight_scale_inv": rounded.scales}

    def with_groups(self, largest: int) -> Settings:
        block = self.settings.get("weight_block_size")
        return self.settings | ({"weight_block_size": [min(side, largest) for side in block]} if block else {})
