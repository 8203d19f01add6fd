"""The arithmetic of those instructions that need more than one line. Each function works on whole registers."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import NotModelled
from aria_tiny_lab.incidents.rms_norm.machine_code.waves import F32, I32, I64, LANE, U32, U64, flush

_SMALLEST_NORMAL = 2.0**-126
_SELECT_ZERO = 12  # in a selector of v_perm_b32; anything higher gives 0xFF
_DIVISION_SCALE = 2.0**64


def join(high: ndarray, low: ndarray) -> ndarray:
    return high.astype(U64) << U64(32) | low


def permute_bytes(high: ndarray, low: ndarray, selector: ndarray) -> ndarray:
    """Build a word from any four of the eight bytes of two words. `low` has bytes 0 to 3, and `high` bytes 4 to 7.

    Each byte of the selector names the source of the same byte of the result. So 0x07060302 takes bytes 7, 6, 3 and 2,
    which are the upper halves of both words: two floats become two bfloat16s, and their lower halves are dropped.
    """
    source = join(high, low)
    result = np.zeros((1, 1), U32)
    for shift in (0, 8, 16, 24):
        choice = selector >> shift & 0xFF
        if ((choice >= 8) & (choice < _SELECT_ZERO)).any():
            raise NotModelled("Selectors 8 to 11, which copy a sign bit, are not modelled.")
        byte = (source >> (8 * (choice & 7)).astype(U64)).astype(U32) & 0xFF
        if (choice >= _SELECT_ZERO).any():
            byte = np.select([choice == _SELECT_ZERO, choice > _SELECT_ZERO], [U32(0), U32(0xFF)], byte)
        result = result | byte << shift
    return result


def nearest_bfloat16(value: ndarray) -> ndarray:
    """The 16 bits of the nearest bfloat16. A tie goes to the even one."""
    bits = value.view(U32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(value), U32(0x7FC0), rounded)


def short_shift(value: ndarray, count: ndarray) -> ndarray:
    """The shift in v_lshl_add_u64, which treats a count above 4 as none."""
    count = count & 7
    return value << np.where(count <= 4, count, U32(0))


def bit_field(value: ndarray, start: ndarray, length: ndarray) -> ndarray:
    mask = (U64(1) << length.astype(U64)) - U64(1)
    return value >> start & mask.astype(U32)


def _bits(words: ndarray) -> ndarray:
    """A further axis, with the 32 bits of each word from the lowest up."""
    return words[..., None] >> np.arange(32, dtype=U32) & 1


def reverse_bits(words: ndarray) -> ndarray:
    return (_bits(words) << np.arange(32, dtype=U32)[::-1]).sum(-1, dtype=U32)


def count_lower_lanes(flags: ndarray, first_lane: int) -> ndarray:
    """`flags` has a bit for each of 32 lanes. Each lane counts the set bits that belong to lanes below itself."""
    is_lower = first_lane + np.arange(32) < LANE[..., None]
    return (_bits(flags) * is_lower).sum(-1, dtype=U32)


def with_carry(*terms: ndarray) -> tuple[ndarray, ndarray]:
    """An unsigned sum, and whether it needed a 33rd bit."""
    total = sum((term.astype(U64) for term in terms), np.zeros((1, 1), U64))
    return total.astype(U32), total >= 2**32


def with_overflow(exact: ndarray) -> tuple[ndarray, ndarray]:
    """A signed result cut to 32 bits, and whether that changed it."""
    return exact.astype(I32), exact.astype(I32) != exact


def multiply_add_unsigned(a: ndarray, b: ndarray, c: ndarray) -> tuple[ndarray, ndarray]:
    """a·b + c in 64 bits, and the carry."""
    total = a.astype(U64) * b + c
    return total, total < c


def multiply_add_signed(a: ndarray, b: ndarray, c: ndarray) -> tuple[ndarray, ndarray]:
    """a·b + c in 64 bits, and the 65th bit, which is the sign of the exact sum."""
    product = a.astype(I64) * b
    total = product + c
    same_signs = (product < 0) == (c < 0)
    return total, np.where(same_signs, c < 0, total < 0)


def _exact_enough_multiply_add(a: ndarray, b: ndarray, c: ndarray) -> ndarray:
    """a·b + c as a float64 that rounds to the same float32 as the exact result does.

    The product of two float32s is exact in float64, but the sum is not, and rounding twice can differ from rounding
    once. So an inexact sum is moved to its neighbour with an odd last bit, which is never a tie for the next rounding.
    """
    product = a.astype(np.float64) * b
    total = product + c
    c_as_added = total - product
    lost = (product - (total - c_as_added)) + (c - c_as_added)  # Knuth's two-sum: what the addition rounded away
    must_move = (lost != 0) & np.isfinite(total) & (total.view(I64) & 1 == 0)
    total[must_move] = np.nextafter(total[must_move], np.copysign(np.inf, lost[must_move]))
    return total


def fused_multiply_add(a: ndarray, b: ndarray, c: ndarray) -> ndarray:
    """a·b + c with a single rounding."""
    return _exact_enough_multiply_add(a, b, c).astype(F32)


def approximately(function: Callable[[ndarray], ndarray]) -> Callable[[ndarray], ndarray]:
    """The chip promises these functions only to within the last bit. Here they are rounded correctly.

    Whatever the kernel's mode, they treat denormals as zero.
    """
    return lambda value: flush(function(flush(value).astype(np.float64)).astype(F32))


def is_in_class(bits: ndarray, classes: ndarray) -> ndarray:
    """`classes` has ten bits: two kinds of NaN, then -inf, -normal, -denormal, -0, +0, +denormal, +normal and +inf."""
    value = bits.view(F32)
    size = np.select([np.isinf(value), abs(value) >= _SMALLEST_NORMAL, value != 0], [3, 2, 1], 0)
    of_number = np.where(np.signbit(value), 5 - size, 6 + size)
    is_quiet = bits >> 22 & 1
    return classes >> np.where(np.isnan(value), is_quiet, of_number) & 1 == 1


# The chip has no instruction that divides. A compiler scales both numbers away from the ends of float32's range,
# refines a reciprocal with multiply-adds, scales the quotient back, and mends special cases such as 0/0.
# AMD's pseudocode gives 2^32 for scaling back, and scales a huge denominator up. Neither would give the quotient, so
# here they are the factors that do. A test holds the whole sequence to IEEE division.


def _exponent(value: ndarray) -> ndarray:
    return (value.view(U32) >> 23 & 0xFF).astype(I32)


def _is_denormal(value: ndarray) -> ndarray:
    return (value != 0) & (abs(value) < _SMALLEST_NORMAL)


def scale_for_division(value: ndarray, denominator: ndarray, numerator: ndarray) -> tuple[ndarray, ndarray]:
    """`value` is one of the other two. Returns it scaled, and whether the quotient will need scaling back."""
    value, denominator, numerator = (bits.view(F32) for bits in (value, denominator, numerator))
    up, down = value * F32(_DIVISION_SCALE), value / F32(_DIVISION_SCALE)
    huge_denominator = _is_denormal(1 / denominator.astype(np.float64))
    tiny_quotient = _is_denormal(numerator.astype(np.float64) / denominator)
    cases = [  # when, the result, whether to scale back; the first that applies counts
        ((numerator == 0) | (denominator == 0), F32("nan"), False),
        (_exponent(numerator) - _exponent(denominator) >= 96, np.where(value == denominator, up, value), True),
        (_is_denormal(denominator), up, False),
        (huge_denominator & tiny_quotient, np.where(value == denominator, down, value), True),
        (huge_denominator, down, False),
        (tiny_quotient, np.where(value == numerator, up, value), True),
        (_exponent(numerator) <= 23, up, False),
    ]
    conditions, results, flags = zip(*cases, strict=True)
    return np.select(conditions, results, value).view(U32), np.select(conditions, flags, False)


def finish_division(a: ndarray, b: ndarray, quotient: ndarray, scale_back: ndarray) -> ndarray:
    """The last refinement, a·b + quotient. Its inputs are never flushed, so they come as bits."""
    refined = _exact_enough_multiply_add(a.view(F32), b.view(F32), quotient.view(F32))
    factor = np.where(abs(refined) >= 1, _DIVISION_SCALE, 1 / _DIVISION_SCALE)
    return np.where(scale_back, refined * factor, refined).astype(F32)


def mend_division(quotient: ndarray, denominator: ndarray, numerator: ndarray) -> ndarray:
    ieee = numerator / denominator
    special = (numerator == 0) | (denominator == 0) | ~np.isfinite(numerator) | ~np.isfinite(denominator)
    underflows = _exponent(numerator) - _exponent(denominator) < -150
    overflowed = np.isnan(quotient)
    return np.where(special | underflows | overflowed, ieee, np.copysign(quotient, ieee))
