"""The instructions that move data: between registers and memory, and from one lane to another.

They differ in how they find an address. A *global* access is given a pointer. A *buffer* access is given an offset into
a range, and does nothing past its end. A *shared* access reaches the small memory that the waves of one block share.
"""

from collections.abc import Callable

import numpy as np

from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import Instruction, NotModelled, Operand
from aria_tiny_lab.incidents.rms_norm.machine_code.forms import Opcode
from aria_tiny_lab.incidents.rms_norm.machine_code.waves import I64, LANES, U32, Waves

_WORD = 4  # bytes
_STRIDE_AND_SWIZZLE = U32(0xFFFF_0000)  # in the second word of a buffer's description
_ADDS_LANE_NUMBER = U32(1 << 23)  # in the fourth

# Given the operands that hold an address and a further offset: each lane's address, and the lanes that take part.
Addressing = Callable[[Waves, Instruction, list[Operand], int], tuple[np.ndarray, np.ndarray]]


def _offset(instruction: Instruction, name: str = "offset") -> int:
    return int(instruction.modifiers.get(name, "0"), 0)


def _global(waves: Waves, _: Instruction, operands: list[Operand], offset: int) -> tuple[np.ndarray, np.ndarray]:
    address, base = operands
    if base.kind == "off":
        return waves.read(address, I64) + offset, waves.active
    return waves.read(base, I64) + waves.read(address, U32) + offset, waves.active


def _buffer(
    waves: Waves, instruction: Instruction, operands: list[Operand], offset: int
) -> tuple[np.ndarray, np.ndarray]:
    """Four scalar registers describe the buffer: two for where it starts, one for its size, and one of flags."""
    lane_offset, description, wave_offset = operands
    low, high, size, flags = (waves.word(description, index) for index in range(4))
    if (high & _STRIDE_AND_SWIZZLE).any() or (flags & _ADDS_LANE_NUMBER).any():
        raise NotModelled("Only a buffer of plain bytes is modelled.")
    within = np.full((1, 1), offset, I64)
    if "offen" in instruction.modifiers:
        within = within + waves.read(lane_offset, U32)
    start = high.astype(I64) << 32 | low
    in_range = within < size  # as the manual has it, the wave's offset does not count toward this check
    return start + waves.read(wave_offset, U32) + within, waves.active & in_range


def _shared(waves: Waves, _: Instruction, operands: list[Operand], offset: int) -> tuple[np.ndarray, np.ndarray]:
    within = (waves.read(operands[0], U32) + U32(offset)).astype(I64)
    if (waves.active & (within + _WORD > waves.shared_size)).any():
        raise NotModelled(f"An address is past the block's {waves.shared_size} bytes of shared memory.")
    return waves.shared_start + within, waves.active


def _modifiers(addressing: Addressing) -> frozenset[str]:
    """`offset` is a constant to add. `offen` says that each lane has an offset of its own into a buffer."""
    return frozenset({"offset", "offen"} if addressing is _buffer else {"offset"})


def _fetch(waves: Waves, addresses: np.ndarray, lanes: np.ndarray, size: int) -> np.ndarray:
    """What is at each address, and 0 for a lane that takes no part."""
    if lanes.all():
        return waves.memory.load(addresses, size)
    addresses, lanes = np.broadcast_arrays(addresses, lanes)
    values = np.zeros(lanes.shape, U32)
    values[lanes] = waves.memory.load(addresses[lanes], size)
    return values


def _load(addressing: Addressing, size: int, operands: int) -> Opcode:
    """The first operand is the destination, and the rest give the address."""

    def execute(waves: Waves, instruction: Instruction) -> None:
        destination, *address = instruction.operands
        words = []  # all are read before any is written, since the address may be in one of those registers
        for start in range(0, size, _WORD):
            addresses, lanes = addressing(waves, instruction, address, _offset(instruction) + start)
            words.append(_fetch(waves, addresses, lanes, min(size, _WORD)))
        for index, bits in enumerate(words):
            waves.write_word(destination, index, bits)

    return Opcode(operands, execute, _modifiers(addressing))


def _store(addressing: Addressing, size: int, operands: int, data_at: int, shift: int = 0) -> Opcode:
    """The operand at `data_at` holds the data, and the rest give the address."""

    def execute(waves: Waves, instruction: Instruction) -> None:
        address = list(instruction.operands)
        data = address.pop(data_at)
        for index, start in enumerate(range(0, size, _WORD)):
            addresses, lanes = addressing(waves, instruction, address, _offset(instruction) + start)
            addresses, lanes, bits = np.broadcast_arrays(addresses, lanes, waves.word(data, index) >> shift)
            waves.memory.store(addresses[lanes], min(size, _WORD), bits[lanes])

    return Opcode(operands, execute, _modifiers(addressing))


def global_load(size: int) -> Opcode:
    return _load(_global, size, operands=3)


def global_store(size: int, shift: int = 0) -> Opcode:
    """With a `shift` of 16, it stores the upper half of the register."""
    return _store(_global, size, operands=3, data_at=1, shift=shift)


def buffer_load(size: int) -> Opcode:
    return _load(_buffer, size, operands=4)


def buffer_store(size: int) -> Opcode:
    return _store(_buffer, size, operands=4, data_at=0)


def shared_load(size: int) -> Opcode:
    return _load(_shared, size, operands=2)


def shared_store(size: int) -> Opcode:
    return _store(_shared, size, operands=2, data_at=1)


def shared_load_two(size: int) -> Opcode:
    """Two loads from one address. Each has an offset of its own, which is counted in units of `size`."""

    def execute(waves: Waves, instruction: Instruction) -> None:
        destination, *address = instruction.operands
        words = []
        for name in ("offset0", "offset1"):
            for start in range(0, size, _WORD):
                addresses, lanes = _shared(waves, instruction, address, size * _offset(instruction, name) + start)
                words.append(_fetch(waves, addresses, lanes, _WORD))
        for index, bits in enumerate(words):
            waves.write_word(destination, index, bits)

    return Opcode(2, execute, frozenset({"offset0", "offset1"}))


def scalar_load(size: int) -> Opcode:
    """A load for the whole wave, which is how a kernel reads its arguments."""

    def execute(waves: Waves, instruction: Instruction) -> None:
        destination, base, offset = instruction.operands
        address = waves.read(base, I64) + waves.read(offset, U32) + _offset(instruction)
        aligned = address & ~(_WORD - 1)  # the hardware ignores the two lowest bits
        for index in range(size // _WORD):
            waves.write_word(destination, index, waves.memory.load(aligned + _WORD * index, _WORD))

    return Opcode(3, execute, frozenset({"offset"}))


def _at_lanes(waves: Waves, values: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    return np.take_along_axis(waves.spread(values), lanes.astype(np.intp), axis=1)


def pull_from_lanes(waves: Waves, instruction: Instruction) -> None:
    """Each lane names another, as a byte address, and receives its value. An inactive lane gives 0."""
    destination, address, data = instruction.operands
    source = (waves.read(address, U32) + U32(_offset(instruction))) // _WORD % LANES
    offered = np.where(waves.active, waves.read(data, U32), U32(0))
    waves.write(destination, _at_lanes(waves, offered, waves.spread(source)))


def read_lane(waves: Waves, instruction: Instruction) -> None:
    destination, data, lane = instruction.operands
    waves.write(destination, _at_lanes(waves, waves.read(data, U32), waves.read(lane, U32) % LANES))


def read_first_lane(waves: Waves, instruction: Instruction) -> None:
    """The lowest active lane, or lane 0 if none is active."""
    destination, data = instruction.operands
    waves.write(destination, _at_lanes(waves, waves.read(data, U32), waves.active.argmax(1, keepdims=True)))
