"""Do the positions with large errors lie together? Router flips are scattered, and a fault usually is not."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aria_tiny_lab.servers.thresholds import LEAST_FLIP_RATE, MANY_FLIPS


class Stretch(NamedTuple):
    chosen: np.ndarray  # which positions
    chance: float  # how many like it chance would give, in a run of this size


def _runs(large: np.ndarray, sequences: np.ndarray) -> Iterator[np.ndarray]:
    """The longest unbroken run within a sequence."""
    starts = large & (~np.roll(large, 1) | (np.diff(sequences, prepend=-1) != 0))
    run_numbers = np.cumsum(starts) * large
    yield run_numbers == np.bincount(run_numbers[large]).argmax()


def _groups(large: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """The sequence, or the position across sequences, that has most large errors among those that have little else."""
    counts, sizes = np.bincount(labels, large), np.bincount(labels)
    counts[counts < (1 - MANY_FLIPS) * sizes] = 0
    if counts.any():
        yield labels == counts.argmax()


def _chance(chosen: np.ndarray, large: np.ndarray) -> float:
    size, hits = int(chosen.sum()), int(large[chosen].sum())
    rate = max(large[~chosen].sum() / max(len(large) - size, 1), LEAST_FLIP_RATE)
    log_ways = math.lgamma(size + 1) - math.lgamma(hits + 1) - math.lgamma(size - hits + 1)
    return len(large) * math.exp(min(log_ways + hits * math.log(rate), 0))


def least_likely(large: np.ndarray, sequences: np.ndarray, positions: np.ndarray) -> Stretch:
    """Each argument has a value for each compared position, in order."""
    if not large.any():
        return Stretch(large, math.inf)
    candidates = [*_runs(large, sequences), *_groups(large, sequences), *_groups(large, positions)]
    return min((Stretch(chosen, _chance(chosen, large)) for chosen in candidates), key=lambda each: each.chance)
