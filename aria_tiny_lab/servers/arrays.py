"""Line up two arrays of logits or logprobs for the same tokens. Every token of the vocabulary is measured."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.servers.array_forms import as_floats, by_sequence, normalised, which_are_logprobs
from aria_tiny_lab.servers.positions import LEAST_LOGPROB, MEDIAN_DEVIATION, Alignment, Position, measure
from aria_tiny_lab.servers.side import TOP
from aria_tiny_lab.servers.thresholds import ENOUGH_POSITIONS, FLOAT32_STEP, entry_limit

_BFLOAT16_EPS = 2**-7
_SAMPLE = 1024  # tokens, evenly spaced, from which the medians of a larger vocabulary are taken


def _narrowest_dtype(*arrays: np.ndarray) -> str:
    """By their values, since 16-bit logits are often cast up."""
    sides = [array.reshape(-1, array.shape[-1]) for array in arrays]
    if any(not any((row.view(np.uint32) & 0xFFFF).any() for row in rows) for rows in sides):
        return "bfloat16"
    if any(all(np.array_equal(row, row.astype(np.float16)) for row in rows) for rows in sides):
        return "float16"
    return "float32"


def _assumed_steps(logprobs: np.ndarray) -> np.ndarray:
    """For each position, the step that bfloat16 would have if the typical logit were zero."""
    typical = logprobs.mean(-1, where=logprobs > LEAST_LOGPROB)
    return np.fmax((logprobs.max(-1) - typical) * _BFLOAT16_EPS, FLOAT32_STEP)


def _best_tokens(logprobs: np.ndarray) -> np.ndarray:
    top = min(TOP, logprobs.shape[-1])
    return np.sort(np.argpartition(logprobs, -top)[:, -top:])


def _listed_positions(sequence: int, reference: np.ndarray, candidate: np.ndarray) -> Iterator[Position]:
    """Each position as it would be measured from two servers' lists of their best tokens."""
    tokens = np.concatenate([_best_tokens(reference), _best_tokens(candidate)], -1)
    for position, step in enumerate(_assumed_steps(reference).tolist()):
        ids = tokens[position].tolist()
        expected = dict(zip(ids, reference[position, ids].tolist(), strict=True))
        got = dict(zip(ids, candidate[position, ids].tolist(), strict=True))
        measured = measure(sequence, position, expected, got, step)
        assert measured, "both sides list the same tokens"
        yield measured


def _with_vocabulary(listed: Position, reference: np.ndarray, candidate: np.ndarray) -> tuple[Position, np.ndarray]:
    """The position measured over all its tokens, and the ids of those that are suspect there."""
    likelier = np.maximum(reference, candidate)
    possible = np.flatnonzero(likelier > LEAST_LOGPROB)
    if np.isnan(listed.error):
        return listed, possible[:0]
    errors = (np.maximum(candidate, LEAST_LOGPROB) - np.maximum(reference, LEAST_LOGPROB))[possible]
    stride = len(errors) // _SAMPLE + 1
    centre = float(np.median(errors[::stride]))
    deviations = np.abs(errors - centre)
    # A mask is minus infinity or a huge negative number, and no score lies that far below a token that is possible.
    is_masked = np.minimum(reference, candidate)[possible] < 2 * LEAST_LOGPROB
    position = replace(
        listed,
        entries=len(errors),
        largest_error=max(listed.largest_error, abs(centre)),
        scatter=float(np.median(deviations[::stride])) / MEDIAN_DEVIATION,
        outlier=float(deviations.max()),
        outlier_token=int(possible[np.argmax(is_masked if is_masked.any() else deviations)]),
        masked=int(is_masked.sum()),
    )
    return position, possible[deviations > entry_limit(max(listed.grid, listed.assumed_step))]


def _is_padding(position: Position) -> bool:
    """Both sides hold one constant, as after `logits * mask`. Such rows would spoil the estimate of the step."""
    return position.spread == position.largest_error == position.outlier == 0


def align_arrays(reference: ArrayLike, candidate: ArrayLike) -> Alignment:
    """It works on one sequence at a time, so that its time grows only in step with their number."""
    given = as_floats(reference, "reference"), as_floats(candidate, "candidate")
    a, b = map(by_sequence, given)
    if a.shape != b.shape:
        raise LabError(f"The shapes differ, {list(a.shape)} and {list(b.shape)}. Score the same tokens on both sides.")
    alignment = Alignment(handed_in=a.shape[0] * a.shape[1])
    times_suspect = np.zeros(a.shape[-1], int)
    with np.errstate(all="ignore"):  # a value that is not finite is a finding
        are_logprobs = which_are_logprobs(*given)
        alignment.dtype = _narrowest_dtype(a, b)
        # Logprobs that were themselves rounded to 16 bits hide the logits' grid, but show that 16 bits were used.
        given_logprobs = [side for side, is_given in zip((a, b), are_logprobs, strict=True) if is_given]
        alignment.hides_grid = _narrowest_dtype(*given_logprobs) != "float32"
        for sequence, sides in enumerate(zip(a, b, strict=True)):
            # Logprobs stay as they are, since a wrong normalisation is a fault too.
            expected, got = (rows if keep else normalised(rows) for rows, keep in zip(sides, are_logprobs, strict=True))
            if np.isnan(expected).any():
                raise LabError("The reference's logprobs hold NaN, so nothing can be judged against them.")
            for listed in _listed_positions(sequence, expected, got):
                position, suspects = _with_vocabulary(listed, expected[listed.position], got[listed.position])
                times_suspect[suspects] += 1
                if alignment.hides_grid:
                    position = replace(position, grid=max(position.grid, position.assumed_step))
                if not _is_padding(position):
                    alignment.positions.append(position)
    most_positions = max(len(alignment.positions) / 2, ENOUGH_POSITIONS)
    alignment.wrong_tokens = np.flatnonzero(times_suspect > most_positions).tolist()
    return alignment
