"""Line up two arrays of logits or logprobs for the same tokens. Every token of the vocabulary is measured."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.tool.logprobs.positions import LEAST_LOGPROB, MEDIAN_DEVIATION, Alignment, Position, measure
from aria_tiny_lab.tool.logprobs.side import TOP
from aria_tiny_lab.tool.logprobs.thresholds import ENOUGH_POSITIONS, FLOAT32_STEP, entry_limit

# The log of what a row's probabilities add up to. Rounding logprobs to bfloat16 moves it by up to 0.03 nats.
_ADDS_UP = 0.05
_LEAST_TOTAL = -3  # a row that adds up to less than 5% holds logits, and not the logprobs of a part of the vocabulary
# GPT-2's logits are all negative too, but its best ones are near -80. A token drawn blindly from a million has -14.
_LEAST_SAMPLED = -20

_BFLOAT16_EPS = 2**-7
_SAMPLE = 1024  # tokens, evenly spaced, from which the medians of a larger vocabulary are taken


def as_floats(values: ArrayLike, side: str) -> np.ndarray:
    """In float32, and in the shape that it was given in."""
    if hasattr(values, "detach"):  # a tensor; NumPy has no bfloat16
        tensor = values.detach().cpu()
        values = tensor.float() if tensor.is_floating_point() else tensor
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"The {side} is neither an array of logprobs nor a reply: {one_line(error)}") from error
    if "float" not in array.dtype.name or not array.size or not array.ndim or array.shape[-1] < 2:
        raise LabError(f"The {side} must be floats of shape [..., vocabulary], not {array.dtype} {list(array.shape)}.")
    return array.astype(np.float32, copy=False)


def by_sequence(array: np.ndarray) -> np.ndarray:
    """[sequences, positions, vocabulary]."""
    array = np.atleast_2d(array)
    return array.reshape(-1, *array.shape[-2:])


def _log_total(shifted: np.ndarray) -> np.ndarray:
    return np.log(np.exp(shifted).sum(-1, keepdims=True))


def normalised(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - _log_total(shifted)


class _Rows:
    """What decides an array's form. Rows of NaN and rows of padding, which hold one constant, say nothing about it."""

    def __init__(self, array: np.ndarray) -> None:
        sequences = by_sequence(array)
        best, least = sequences.max(-1), sequences.min(-1)
        totals = best + np.stack([_log_total(rows - rows.max(-1, keepdims=True))[:, 0] for rows in sequences])
        counts = best > least
        best, totals = best[counts], totals[counts]
        self.add_up_to_one = bool(counts.any() and np.all(np.abs(totals) < _ADDS_UP))
        self.are_logprobs = bool(counts.any() and np.all((totals > _LEAST_TOTAL) & (totals < _ADDS_UP)))
        self.could_be_sampled = bool(counts.any() and best.max() < _ADDS_UP and np.median(best) > _LEAST_SAMPLED)
        self.are_probabilities = bool(least.min() >= 0 and np.all(np.abs(sequences.sum(-1) - 1) < _ADDS_UP))


def which_are_logprobs(reference: np.ndarray, candidate: np.ndarray) -> list[bool]:
    """For each side, whether it is compared as it is. Logits are normalised first, which hides a shift of a whole row.

    So values that could be the logprobs of sampled tokens are never taken for logits.
    """
    sides = [_Rows(reference), _Rows(candidate)]
    if any(side.are_probabilities for side in sides):
        raise LabError("The values are probabilities, since each row adds up to 1. Give their logs, or the logits.")
    if any(side.add_up_to_one for side in sides) or not any(side.could_be_sampled for side in sides):
        return [side.are_logprobs for side in sides]
    if reference.ndim > 2:
        return [side.are_logprobs or side.could_be_sampled for side in sides]
    raise LabError(
        f"The last axis of {list(reference.shape)} seems to be tokens, and not a vocabulary: no value is above 0, "
        "and the rows' probabilities do not add up to 1. For the logprobs of the sampled tokens alone, use "
        "assert_sampled_logprobs_agree. Here, give the logits or the logprobs as [..., vocabulary]."
    )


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
