"""The registers of many waves at once.

An AMD GPU runs threads in groups of 64. The group is a *wave*, and each thread in it a *lane*. All lanes of a wave run
the same instruction. A *vector* register holds 32 bits for each lane, and a *scalar* register 32 bits for the wave.

Here a register is a NumPy array of shape [waves, lanes], so one NumPy call runs an instruction for every wave. An axis
along which the value cannot differ has length 1: a scalar register is [waves, 1], and a constant is [1, 1].
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import EXEC, NotModelled, Operand
from aria_tiny_lab.incidents.rms_norm.machine_code.memory import Memory

LANES = 64
LANE = np.arange(LANES, dtype=np.uint32)[None]  # each lane's own number

# The types as which an instruction can read its registers. A MASK is 64 scalar bits, read as one flag for each lane.
U32, I32, F32, U64, I64, MASK = np.uint32, np.int32, np.float32, np.uint64, np.int64, np.bool_

_SIGN, _EXPONENT = U32(0x8000_0000), U32(0x7F80_0000)
_UNWRITTEN = np.full((1, 1), 0x7FDE_ADBF, U32)  # a NaN, so that it shows in any result that depends on it
_WIDE_CONSTANTS = range(-16, 2**29)  # others might be floats, or be extended to 64 bits with or without their sign


def flush(values: np.ndarray) -> np.ndarray:
    """Turn each *denormal*, a float below 2^-126, into a zero of the same sign."""
    bits = values.view(U32)
    return np.where(bits & _EXPONENT, bits, bits & _SIGN).view(F32)


@dataclass
class Waves:
    """Waves that have taken the same branches so far, and so are at the same instruction."""

    memory: Memory
    shared_start: np.ndarray  # [waves, 1]: where the memory that each wave shares with its block begins
    shared_size: int
    keeps_denormals: bool
    next_instruction: int = 0
    steps: int = 0  # how many instructions they have run
    registers: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)  # replaced, never changed in place
    active: np.ndarray = field(default_factory=lambda: np.ones((1, LANES), MASK))  # EXEC, as flags

    def __len__(self) -> int:
        return len(self.shared_start)

    def only(self, chosen: np.ndarray) -> Self:
        """The waves that a flag for each wave picks out."""

        def rows(values: np.ndarray) -> np.ndarray:
            return values if len(values) == 1 else values[chosen]

        registers = {name: rows(values) for name, values in self.registers.items()}
        return replace(self, shared_start=self.shared_start[chosen], registers=registers, active=rows(self.active))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """The same values with both axes at full length."""
        return np.broadcast_to(values, (len(self), LANES))

    def word(self, operand: Operand, index: int = 0) -> np.ndarray:
        """The bits in one of an operand's registers."""
        if operand.kind == "off" or index >= operand.words:
            raise NotModelled("An operand is narrower than the instruction needs.")
        if operand.kind == "constant":
            return np.array([[operand.number % 2**32]], U32)
        return self.registers.get((operand.kind, operand.number + index), _UNWRITTEN)

    def read(self, operand: Operand, dtype: type) -> np.ndarray:
        if (operand.negated or operand.absolute) and dtype is not F32:
            raise NotModelled("A sign modifier is modelled only on a float.")
        if dtype is MASK:
            return np.unpackbits(self._read_wide(operand).view(np.uint8), axis=1, bitorder="little").view(MASK)
        if dtype in (U64, I64):
            return self._read_wide(operand).view(dtype)
        if operand.words != 1:
            raise NotModelled("An operand is wider than the instruction needs.")
        bits = self.word(operand)
        if operand.absolute:
            bits = bits & ~_SIGN
        if operand.negated:
            bits = bits ^ _SIGN
        return self.in_float_mode(bits.view(dtype))

    def _read_wide(self, operand: Operand) -> np.ndarray:
        if operand.kind != "constant":
            return self.word(operand, 1).astype(U64) << U64(32) | self.word(operand, 0)
        if operand.number not in _WIDE_CONSTANTS:
            raise NotModelled("This constant is not modelled as a 64-bit operand.")
        return np.array([[operand.number]], I64).view(U64)

    def in_float_mode(self, values: np.ndarray) -> np.ndarray:
        """A kernel may ask for denormals to count as zero, in the inputs and results of float arithmetic."""
        return flush(values) if values.dtype == F32 and not self.keeps_denormals else values

    def write(self, operand: Operand, values: np.ndarray, lanes: np.ndarray | None = None) -> None:
        """Write a result of any type. Only the active lanes of a vector register change, or only `lanes`."""
        if values.dtype == MASK and operand.words == 2:
            flags = np.ascontiguousarray(values & self.active)  # an inactive lane's bit becomes 0
            values = np.packbits(flags, axis=1, bitorder="little").view(U64)
        elif values.dtype == MASK:
            values = values.astype(U32)
        if values.itemsize != 4 * operand.words:
            raise NotModelled("The destination is not as wide as the result.")
        if operand.words == 1:
            self.write_word(operand, 0, self.in_float_mode(values).view(U32), lanes)
        else:
            self.write_word(operand, 0, values.astype(U32), lanes)
            self.write_word(operand, 1, (values.view(U64) >> U64(32)).astype(U32), lanes)

    def write_word(self, operand: Operand, index: int, bits: np.ndarray, lanes: np.ndarray | None = None) -> None:
        if operand.kind not in ("scalar", "vector") or index >= operand.words or operand.negated or operand.absolute:
            raise NotModelled("The destination is not a register that can hold the result.")
        if operand.kind == "scalar" and bits.shape[1] != 1:
            raise NotModelled("A scalar register cannot hold a value for each lane.")
        lanes = self.active if lanes is None else lanes
        if operand.kind == "vector" and not lanes.all():
            bits = np.where(lanes, bits, self.word(operand, index))
        self.registers[operand.kind, operand.number + index] = bits
        if operand.kind == "scalar" and operand.number + index in (EXEC.number, EXEC.number + 1):
            self.active = self.read(EXEC, MASK)
