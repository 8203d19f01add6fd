"""Triton's random number generator in NumPy. It gives the same bits, and interpreting it was half of a sampled step.

The generator is Philox4x32, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.language import random
from triton.runtime.interpreter import TensorHandle

Triton = Any  # one of Triton's objects
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
tritons_own = random.philox_impl


def _high_and_low(words: np.ndarray, multiplier: np.uint64) -> tuple[np.ndarray, np.ndarray]:
    product = words.astype(np.uint64) * multiplier
    return (product >> np.uint64(32)).astype(np.uint32), product.astype(np.uint32)


def philox(*arguments: Triton) -> tuple[Triton, ...]:
    """The arguments are four words of a counter, two of a key, and the number of rounds."""
    *words, rounds = arguments
    widest = max(words, key=lambda word: word.handle.data.size)
    if widest.dtype != tl.uint32 or len({word.type.name for word in words if word.type.is_block()}) > 1:
        return tuple(tritons_own(*arguments))
    counter, key = [word.handle.data for word in words[:4]], [word.handle.data for word in words[4:]]
    for _ in range(rounds.value if isinstance(rounds, tl.constexpr) else rounds):
        first_high, first_low = _high_and_low(counter[0], _MULTIPLIERS[0])
        third_high, third_low = _high_and_low(counter[2], _MULTIPLIERS[1])
        counter = [third_high ^ counter[1] ^ key[0], third_low, first_high ^ counter[3] ^ key[1], first_low]
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    shape = widest.handle.data.shape
    return tuple(
        tl.tensor(TensorHandle(np.broadcast_to(word, shape).copy(), tl.uint32), widest.type) for word in counter
    )


def install() -> None:
    random.philox_impl = philox
