"""The GPU's memory: separate buffers, each at an address of its own. An access outside them raises."""

import numpy as np

from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import NotModelled

_FIRST_ADDRESS = 0x7F12_0000_0000  # large, so that code which drops the upper half of a pointer is caught
_SPACING = 2**32  # from the start of one buffer to the start of the next


class Memory:
    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []

    def add(self, data: np.ndarray) -> int:
        """Make a contiguous array part of the memory, and return its address. A store changes that very array."""
        self._buffers.append(data.reshape(-1).view(np.uint8))
        return _FIRST_ADDRESS + _SPACING * (len(self._buffers) - 1)

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """The unsigned number of `size` bytes at each address."""
        if not addresses.size:
            return np.zeros(addresses.shape, np.uint32)
        numbers, offsets = self._locate(addresses, size)
        return numbers[offsets].astype(np.uint32, copy=False)

    def store(self, addresses: np.ndarray, size: int, values: np.ndarray) -> None:
        """Write the lowest `size` bytes of each value."""
        if addresses.size:
            numbers, offsets = self._locate(addresses, size)
            numbers[offsets] = values.astype(numbers.dtype, copy=False)

    def _locate(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The buffer that holds them all, seen as a number that starts at every byte, and their offsets in it."""
        lowest, highest = int(addresses.min()), int(addresses.max())
        index = (lowest - _FIRST_ADDRESS) // _SPACING
        if not 0 <= index < len(self._buffers):
            raise NotModelled(f"The address {lowest:#x} is outside every buffer.")
        buffer = self._buffers[index]
        start = _FIRST_ADDRESS + _SPACING * index
        if highest + size > start + len(buffer):
            raise NotModelled(f"The address {highest:#x} is past the end of a buffer of {len(buffer)} bytes.")
        numbers: np.ndarray = np.ndarray(len(buffer) - size + 1, f"<u{size}", buffer.data, strides=1)
        return numbers, addresses - start
