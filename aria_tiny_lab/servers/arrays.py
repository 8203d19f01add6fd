"""Line up two arrays of logits or logprobs for the same tokens."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.servers.positions import Position, measure

TOP = 20  # tokens of each side that are compared at a position
_LOGPROBS_TOTAL = (-3, 0.05)  # nats: the log of what a position's probabilities add up to, unless they are logits
_MASKED = -1e3  # a logprob below this is a mask, and no score
_BFLOAT16_EPS = 2**-7
_LEAST_STEP = 1e-3  # nats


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


def _as_logprobs(array: np.ndarray) -> np.ndarray:
    """Logprobs stay as they are, since a wrong normalisation is a fault too."""
    best = array.max(-1, keepdims=True)
    shifted = array - best
    log_total = np.log([np.exp(sequence).sum(-1, keepdims=True) for sequence in shifted])
    total, (least, most) = best + log_total, _LOGPROBS_TOTAL
    if np.all((least < total) & (total < most) | np.isnan(best)):
        return array
    shifted -= log_total
    return shifted


def _fits_in_16_bits(array: np.ndarray) -> bool:
    rows = array.reshape(-1, array.shape[-1])
    in_bfloat16 = not any((row.view(np.uint32) & 0xFFFF).any() for row in rows)
    return in_bfloat16 or all(np.array_equal(row, row.astype(np.float16)) for row in rows)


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


def align_arrays(reference: ArrayLike, candidate: ArrayLike) -> list[Position]:
    a, b = _as_array(reference, "reference"), _as_array(candidate, "candidate")
    if a.shape != b.shape:
        raise LabError(f"The shapes differ, {list(a.shape)} and {list(b.shape)}. Score the same tokens on both sides.")
    with np.errstate(all="ignore"):  # a value that is not finite is a finding
        a, b = _as_logprobs(a), _as_logprobs(b)
        if np.isnan(a).any():
            raise LabError("The reference's logprobs hold NaN, so nothing can be judged against them.")
        positions = [each for index in range(len(a)) for each in _positions_of(index, a[index], b[index])]
        # Logprobs that were themselves rounded to 16 bits hide the logits' grid, but show that 16 bits were used.
        if _fits_in_16_bits(a) or _fits_in_16_bits(b):
            for each in positions:
                each.grid = max(each.grid, each.assumed_step)
    return positions
