"""AWQ's GEMM layout: codes and zero points are packed along the outputs, the even ones first."""

from torch import Tensor

from aria_tiny_lab.quantisation.declared import Scheme, Settings
from aria_tiny_lab.quantisation.formats import base
from aria_tiny_lab.quantisation.formats.base import Format, Stored, Unsupported
from aria_tiny_lab.quantisation.grid import Grid

_BITS = 4
ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _packed(codes: Tensor) -> Tensor:
    return base.packed(codes.T.unflatten(1, (-1, len(ORDER)))[..., ORDER].flatten(1), _BITS, axis=1)


class Awq(Format):
    markers = ("qweight",)
    quantises_towers = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        layout, bits = str(settings.get("version") or settings.get("format") or "gemm").lower(), settings.get("bits", 4)
        if layout != "gemm" or bits != _BITS:
            raise Unsupported(f"AWQ of {bits} bits in the {layout} layout")
        self.ignored = settings.get("modules_to_not_convert") or []

    def scheme(self, module: str) -> Scheme | None:
        return None if any(name in module for name in [*self.ignored, "lm_head"]) else self.usual

    def read(self, stored: Stored, grid: Grid) -> Tensor:
        from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter as Converter

        nibbles = Converter.reverse_awq_order(*Converter.unpack_awq(stored["qweight"], stored["qzeros"], _BITS), _BITS)
        codes, zeros = (each.T % 2**_BITS for each in nibbles)
        return base.dequantised(grid, codes, stored["scales"].T, zeros, None)

    def write(self, weight: Tensor, grid: Grid, module: str) -> Stored:
        rounded = grid.quantise(weight)
        return {"qweight": _packed(rounded.codes), "qzeros": _packed(rounded.zeros), "scales": rounded.scales.T.half()}

    def with_groups(self, largest: int) -> Settings:
        return self.settings | {"group_size": min(self.settings.get("group_size", 128), largest)}
