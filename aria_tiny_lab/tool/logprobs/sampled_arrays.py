"""Read one logprob for each token, as trainers hold them: padded with a mask, or as rows of different lengths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aria_tiny_lab.core.errors import LabError, one_line

_SLACK = 0.05  # rounding logprobs to bfloat16 moves the total of a row's probabilities by up to 0.03
_LEAST_BEST = -20  # GPT-2's best logits are near -80. A token drawn blindly from a million has a logprob of -14.
_LEAST_VOCABULARY = 16  # the probabilities of fewer sampled tokens can add up to 1 by chance
_WHOLE_VOCABULARY = "For logits, or the logprobs of a whole vocabulary, use assert_logprobs_agree."


class Tokens(NamedTuple):
    """The tokens to compare, in order. Each array is [tokens]."""

    reference: np.ndarray
    candidate: np.ndarray
    sequence: np.ndarray
    position: np.ndarray  # the column that the token was handed in at

    def only(self, chosen: np.ndarray) -> "Tokens":
        return Tokens(*(column[chosen] for column in self))


class _Rows(NamedTuple):
    values: np.ndarray  # all the rows, end to end
    lengths: list[int]

    @property
    def shape(self) -> str:
        if len(set(self.lengths)) == 1:
            return f"[{len(self.lengths)}, {self.lengths[0]}]"
        return f"rows of the lengths {one_line(str(self.lengths), 60)}"


def _floats(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor; NumPy has no bfloat16
        return values.detach().cpu().double().numpy()
    if isinstance(values, Sequence) and values and hasattr(values[-1], "detach"):
        values = [_floats(each) for each in values]
    return np.asarray(values, dtype=np.float64)


def _rows(values: Any, name: str) -> _Rows:
    try:
        is_listed = isinstance(values, Sequence) or getattr(values, "dtype", None) == np.dtype(object)
        if is_listed and len(values) and _floats(values[0]).ndim == 1:
            rows = [_floats(row) for row in values]
            return _Rows(np.concatenate(rows), [len(row) for row in rows])
        array = _floats(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"The {name} is not an array of numbers, nor a list of rows: {one_line(error)}") from error
    if array.ndim == 3 and array.shape[-1] == 1:  # as `gather` leaves it
        array = array[..., 0]
    if array.ndim not in (1, 2):
        raise LabError(f"The {name} must be [batch, tokens] or [tokens], not {list(array.shape)}. {_WHOLE_VOCABULARY}")
    array = np.atleast_2d(array)
    return _Rows(array.ravel(), [array.shape[1]] * len(array))


def _is_a_vocabulary(side: _Rows) -> bool:
    if len(set(side.lengths)) != 1 or side.lengths[0] < _LEAST_VOCABULARY:
        return False
    totals = np.exp(side.values).reshape(len(side.lengths), -1).sum(-1)
    return bool(np.all(np.abs(totals - 1) < _SLACK))


def _refuse_other_numbers(tokens: Tokens) -> None:
    sides = {"reference": tokens.reference, "candidate": tokens.candidate}
    finite = {name: values[np.isfinite(values)] for name, values in sides.items()}
    for name, values in finite.items():
        if np.any(values > _SLACK) and not np.any(values < -_SLACK):
            raise LabError(
                f"The {name}'s values are positive, and a logprob never is. "
                "If they are losses, negate them. If they are probabilities, give their logs."
            )
    if all(len(values) and not _LEAST_BEST < values.max() < 1 for values in finite.values()):
        raise LabError(
            "Neither side's values can be the logprobs of sampled tokens, which lie a little below 0. "
            f"If some of them are padding, give a mask. {_WHOLE_VOCABULARY}"
        )


def read_tokens(reference: Any, candidate: Any, mask: Any) -> Tokens:
    """A side has the mask's shape, or else it lists in each row only the tokens that the mask keeps."""
    sides = {"reference": _rows(reference, "reference"), "candidate": _rows(candidate, "candidate")}
    if all(map(_is_a_vocabulary, sides.values())):
        raise LabError(f"Each row's probabilities add up to 1, so its axis is not one of tokens. {_WHOLE_VOCABULARY}")
    first = sides["reference"]
    flags = _Rows(np.ones_like(first.values), first.lengths) if mask is None else _rows(mask, "mask")
    kept = flags.values == 1
    if not np.all(kept | (flags.values == 0)):
        raise LabError("The mask must hold 1 or True for each token to compare, and 0 or False for the rest.")
    sequence = np.repeat(np.arange(len(flags.lengths)), flags.lengths)
    position = np.arange(len(sequence)) - np.searchsorted(sequence, sequence)
    counts = np.bincount(sequence[kept], minlength=len(flags.lengths)).tolist()

    def kept_values(name: str) -> np.ndarray:
        side = sides[name]
        if side.lengths not in (flags.lengths, counts):
            other = "reference" if mask is None else "mask"
            raise LabError(
                f"The shapes differ: the {name} has {side.shape}, and the {other} has {flags.shape}. "
                "Give one logprob for each of the same tokens on both sides, and a mask for any padding."
            )
        return side.values[kept] if side.lengths == flags.lengths else side.values

    tokens = Tokens(kept_values("reference"), kept_values("candidate"), sequence[kept], position[kept])
    _refuse_other_numbers(tokens)
    return tokens
