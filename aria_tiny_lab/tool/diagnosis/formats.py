"""The number formats that a kernel may round to. One formula covers floats of any width, fp8 and integers.

A float with m mantissa bits has levels 2^-m apart between 1 and 2, twice as far apart between 2 and 4, and so on.
Below its smallest normal value the levels are evenly spaced. An integer format is a float that is all of that kind.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor

_FLOAT32_TINY = torch.finfo(torch.float32).tiny
_EXPONENT_BITS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}
_MOST_BITS = 18  # the error of a finer format lies under float32's noise floor
_STATIC_SCALES = 32  # between 1 and 2. The nearest is within 1.1% of any scale, which fp8's coarse levels tolerate


class Mode(StrEnum):
    NEAREST = "nearest"
    TRUNCATED = "truncated"  # toward zero
    AWAY = "away"  # from zero. A random rounding gives either this or the truncated value
    FLUSHED = "flushed"  # to nearest, but what lies below the smallest normal value becomes zero


class Sharing(StrEnum):
    """Which values share a scale that is computed from them."""

    TENSOR = "tensor"
    MATRIX = "matrix"  # such as one head's keys
    ROW = "row"  # such as one token
    COLUMN = "column"
    GROUP_128 = "group of 128"
    GROUP_32 = "group of 32"


_AXES = {Sharing.TENSOR: (), Sharing.MATRIX: (-2, -1), Sharing.ROW: (-1,), Sharing.COLUMN: (-2,)}
_GROUPS = {Sharing.GROUP_128: 128, Sharing.GROUP_32: 32}


def shared_maximum(values: Tensor, sharing: Sharing) -> Tensor:
    """The largest of the values that share each scale, in a shape that broadcasts to theirs."""
    if sharing in _AXES:
        return torch.atleast_2d(values).amax(_AXES[sharing], keepdim=True)
    width, size = values.shape[-1], _GROUPS[sharing]
    groups = F.pad(values, (0, -width % size), value=-math.inf).unflatten(-1, (-1, size))
    return groups.amax(-1).repeat_interleave(size, -1)[..., :width]


def is_mask(values: Tensor) -> Tensor:
    """Attention hides a score by adding the dtype's least value to it, or minus infinity."""
    return ~(values.abs() < torch.finfo(values.dtype).max / 2)


def has_mask(values: Tensor) -> bool:
    """Few operands have one, and this finds that out in a single pass."""
    return bool(values.numel() and is_mask(torch.stack(values.aminmax())).any())


def _power_of_two_below(values: Tensor) -> Tensor:
    """For each magnitude. It is what is left of a float once its sign and its mantissa are cleared."""
    integers, exponent_bits = _EXPONENT_BITS[values.dtype]
    return (values.view(integers) & exponent_bits).view(values.dtype)


def to_levels(values: Tensor, bits: Tensor | int, smallest: Tensor | float, mode: Mode) -> Tensor:
    """`smallest` is a power of two. It and `bits` may be columns, which rounds each row to a format of its own."""
    step = _power_of_two_below(values).clamp_min_(smallest).mul_(2.0**-bits)
    steps = values / step
    if mode == Mode.TRUNCATED:
        return steps.trunc_().mul_(step)
    if mode == Mode.AWAY:
        return steps.abs().ceil() * steps.sign() * step
    levels = steps.round_().mul_(step)
    return levels * (values.abs() >= smallest) if mode == Mode.FLUSHED else levels


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # of the mantissa, without the leading 1
    smallest: float = _FLOAT32_TINY  # normal value
    largest: float = math.inf
    saturates: bool = True  # or else a larger value becomes infinite
    mode: Mode = Mode.NEAREST
    scale: float = 1.0  # a fixed one, or a factor on one that is computed
    sharing: Sharing | None = None
    has_offset: bool = False  # its levels span a block from the least value to the greatest

    def __str__(self) -> str:
        scale = f" with a scale for each {self.sharing}" if self.sharing else " with a fixed scale" * (self.scale != 1)
        return self.name + scale

    def scaling(self, values: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The scale and the offset, at each value."""
        if self.sharing is None:
            return self.scale, 0.0
        if not self.has_offset:
            largest = shared_maximum(values.abs(), self.sharing).clamp_min(_FLOAT32_TINY)
            return largest * (self.scale / self.largest), 0.0
        least, greatest = -shared_maximum(-values, self.sharing), shared_maximum(values, self.sharing)
        scale = (greatest - least).clamp_min(_FLOAT32_TINY) * (self.scale / (2 * self.largest + 1))
        return scale, least + (self.largest + 1) * scale

    def round(self, values: Tensor) -> Tensor:
        """What a kernel would compute with, in the dtype that the values came in."""
        if has_mask(values):
            is_masked = is_mask(values)
            return torch.where(is_masked, values, self.round(values.masked_fill(is_masked, 0)))
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        scale, offset = self.scaling(wide)
        levels = to_levels((wide - offset) / scale, self.bits, self.smallest, self.mode)
        if not self.saturates:
            levels = torch.where(levels.abs() > self.largest, levels * math.inf, levels)
        elif self.sharing is None:
            levels.clamp_(-self.largest, self.largest)
        return levels.mul_(scale).add_(offset).view(values.shape).to(values.dtype)


def _float(name: str, dtype: torch.dtype) -> Format:
    limits = torch.finfo(dtype)
    return Format(name, round(-math.log2(limits.eps)), limits.tiny, limits.max)


def _integer(bits: int) -> Format:
    return Format(f"int{bits}", bits - 1, 2.0 ** (bits - 1), 2 ** (bits - 1) - 1)


BFLOAT16, TF32 = Format("bfloat16", 7), Format("TF32", 10)
FLOAT16 = replace(_float("float16", torch.float16), saturates=False)
E4M3, E5M2 = _float("fp8 (e4m3)", torch.float8_e4m3fn), _float("fp8 (e5m2)", torch.float8_e5m2)
INT8 = _integer(8)
OF_DTYPE = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
# Those that a value can outgrow. Some kernels clamp it, and others let it become infinite or NaN.
BOUNDED = [replace(each, saturates=choice) for each in (FLOAT16, E4M3) for choice in (False, True)]
SHALLOW = [FLOAT16, replace(FLOAT16, mode=Mode.FLUSHED)]  # those that a value can be too small for


def _all_formats() -> Iterator[Format]:
    """Where two give the same values, the one with a name comes first."""
    plain = [Format(f"{bits + 1} significant bits", bits) for bits in range(1, _MOST_BITS + 1) if bits not in (7, 10)]
    for each in (BFLOAT16, FLOAT16, TF32, E4M3, E5M2, *plain):
        yield each
        yield replace(each, mode=Mode.TRUNCATED)
    for each in (FLOAT16, E4M3, E5M2, Format("float16's range", 23, FLOAT16.smallest)):
        yield replace(each, mode=Mode.FLUSHED)
    for number in range(1, _STATIC_SCALES):
        yield Format(E4M3.name, E4M3.bits, scale=2 ** (number / _STATIC_SCALES))
    for sharing in Sharing:
        yield from (replace(each, sharing=sharing) for each in (INT8, E4M3, _integer(4)))
    for sharing in (Sharing.TENSOR, Sharing.ROW):
        yield replace(INT8, sharing=sharing, mode=Mode.TRUNCATED)
        yield replace(INT8, sharing=sharing, has_offset=True)


FORMATS = list(_all_formats())
