"""Line up two arrays of logits or logprobs for the same tokens."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.servers.positions import Alignment, Position, measure

TOP = 20  # tokens of each side that are compared at a position
_LOGPROBS_TOTAL = (-3, 0.05)  # nats: the log of what a position's probabilities add up to, unless they are logits
_MASKED = -1e3  # a logprob below this is a mask, and no score
_BFLOAT16_EPS = 2**-7
_LEAST_STEP = 1e-3  # nats
_WRONG_TOKEN = 8  # steps, at over half of the positions
_POSITIONS_FOR_A_TOKEN = 16


def _as_array(values: ArrayLike, side: str) -> np.ndarray:
    """[sequences, positions, vocabulary], in float32."""
    if hasattr(values, "detach"):  # a tensor; NumPy has no bfloat16
        tensor = values.detach().cpu()
        values = tensor.float() if tensor.is_floating_point() else tensor
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"The {side} is neither an array of logprobs nor a reply: {one_line(error)}") from error
    if "float" not in array.dtype.name or not array.size or not array.ndim or array.shape[-1] < 2:
        raise LabError(f"The {side} must be floats of shape [..., vocabulary], not {array.dtype} {list(array.shape)}.")
    array = np.atleast_2d(array).astype(np.float32, copy=False)
    return array.reshape(-1, *array.shape[-2:])


def _log_total(shifted: np.ndarray) -> np.ndarray:
    return np.log(np.exp(shifted).sum(-1, keepdims=True))


def _are_logprobs(array: np.ndarray) -> bool:
    least, most = _LOGPROBS_TOTAL
    for sequence in array:
        best = sequence.max(-1, keepdims=True)
        total = best + _log_total(sequence - best)
        if not np.all((least < total) & (total < most) | np.isnan(best)):
            return False
    return True


def _normalised(sequence: np.ndarray, is_logprobs: bool) -> np.ndarray:
    """Logprobs stay as they are, since a wrong normalisation is a fault too."""
    if is_logprobs:
        return sequence
    shifted = sequence - sequence.max(-1, keepdims=True)
    return shifted - _log_total(shifted)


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
    typical = logprobs.mean(-1, where=logprobs >= _MASKED)
    return np.fmax((logprobs.max(-1) - typical) * _BFLOAT16_EPS, _LEAST_STEP)


def _best_tokens(logprobs: np.ndarray) -> np.ndarray:
    top = min(TOP, logprobs.shape[-1])
    return np.sort(np.argpartition(logprobs, -top)[:, -top:])


def _positions_of(sequence: int, reference: np.ndarray, candidate: np.ndarray) -> Iterator[Position]:
    tokens = np.concatenate([_best_tokens(reference), _best_tokens(candidate)], -1)
    for position, step in enumerate(_assumed_steps(reference).tolist()):
        ids = tokens[position].tolist()
        expected = dict(zip(ids, reference[position, ids].tolist(), strict=True))
        got = dict(zip(ids, candidate[position, ids].tolist(), strict=True))
        measured = measure(sequence, position, expected, got, step)
        assert measured, "both sides list the same tokens"
        yield measured


def _measure_vocabulary(reference: np.ndarray, candidate: np.ndarray, positions: list[Position]) -> np.ndarray:
    """Sets each position's largest error. Returns, for each token, the number of positions at which it is far off."""
    errors = np.where(np.maximum(reference, candidate) > _MASKED, np.abs(candidate - reference), 0)
    for position, largest in zip(positions, errors.max(-1).tolist(), strict=True):
        position.largest_error = largest
    steps = np.array([max(each.grid, each.assumed_step) for each in positions], np.float32)
    return (errors > _WRONG_TOKEN * steps[:, None]).sum(0)


def _is_padding(position: Position) -> bool:
    """Both sides hold one constant, as after `logits * mask`. Such rows would spoil the estimate of the step."""
    return position.spread == position.error == position.largest_error == 0


def _wrong_tokens(counts: list[np.ndarray], length: int) -> dict[int, list[int]]:
    """By sequence. Short sequences are taken together."""
    if length < _POSITIONS_FOR_A_TOKEN:
        counts, length = [np.sum(counts, 0)], length * len(counts)
    if length < _POSITIONS_FOR_A_TOKEN:
        return {}
    wrong = {sequence: np.flatnonzero(count > length / 2).tolist() for sequence, count in enumerate(counts)}
    return {sequence: tokens for sequence, tokens in wrong.items() if tokens}


def align_arrays(reference: ArrayLike, candidate: ArrayLike) -> Alignment:
    """It works on one sequence at a time, so that its time grows only in step with their number."""
    a, b = _as_array(reference, "reference"), _as_array(candidate, "candidate")
    if a.shape != b.shape:
        raise LabError(f"The shapes differ, {list(a.shape)} and {list(b.shape)}. Score the same tokens on both sides.")
    alignment, counts = Alignment(handed_in=a.shape[0] * a.shape[1]), []
    with np.errstate(all="ignore"):  # a value that is not finite is a finding
        are_logprobs = _are_logprobs(a), _are_logprobs(b)
        alignment.dtype = _narrowest_dtype(a, b)
        # Logprobs that were themselves rounded to 16 bits hide the logits' grid, but show that 16 bits were used.
        given_logprobs = [side for side, is_given in zip((a, b), are_logprobs, strict=True) if is_given]
        alignment.hides_grid = _narrowest_dtype(*given_logprobs) != "float32"
        for sequence, sides in enumerate(zip(a, b, strict=True)):
            expected, got = map(_normalised, sides, are_logprobs)
            if np.isnan(expected).any():
                raise LabError("The reference's logprobs hold NaN, so nothing can be judged against them.")
            positions = list(_positions_of(sequence, expected, got))
            counts.append(_measure_vocabulary(expected, got, positions))
            alignment.positions += [each for each in positions if not _is_padding(each)]
    if alignment.hides_grid:
        for each in alignment.positions:
            each.grid = max(each.grid, each.assumed_step)
    alignment.wrong_tokens = _wrong_tokens(counts, a.shape[1])
    return alignment
