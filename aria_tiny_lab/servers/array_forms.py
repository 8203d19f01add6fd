"""What an array holds: logits, logprobs, or values that are not over a vocabulary at all."""

import numpy as np
from numpy.typing import ArrayLike

from aria_tiny_lab.errors import LabError, one_line

# The log of what a row's probabilities add up to. Rounding logprobs to bfloat16 moves it by up to 0.03 nats.
_ADDS_UP = 0.05
_LEAST_TOTAL = -3  # a row that adds up to less than 5% holds logits, and not the logprobs of a part of the vocabulary
# GPT-2's logits are all negative too, but its best ones are near -80. A token drawn blindly from a million has -14.
_LEAST_SAMPLED = -20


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
        "and the rows' probabilities do not add up to 1. The logprobs of the sampled tokens alone cannot be judged "
        "here. Give the logits, or the logprobs of the whole vocabulary, as [..., vocabulary]."
    )
