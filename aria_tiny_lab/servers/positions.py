"""How two runs differ at one position, from whichever logprobs each of them lists there."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from aria_tiny_lab.diagnosis.findings import Finding
from aria_tiny_lab.servers.replies import Known, Token

_GRIDS = 2.0 ** np.arange(0, -13, -1)  # the steps that 16-bit logits can have, coarsest first
_ON_THE_GRID = 1e-5  # nats: float32's error in a difference of two logprobs
_TOKENS_FOR_A_SCALE = 10
_ALONG_THE_LOGITS = 0.97  # of the error's energy


@dataclass
class Position:
    sequence: int
    position: int
    assumed_step: float  # of 16-bit rounding, for when no grid shows
    sure: bool  # false where a list may have lost a token
    error: float  # the rms difference over both sides' tokens, in nats
    reference_top: Token
    candidate_top: Token
    margin: float  # between those two, in the reference
    gap_moved: float  # how far the candidate moves that margin
    grid: float  # 0 if the logits lie on none
    spread: float  # of the reference's logprobs
    is_rescaled: bool  # the candidate's logits are one multiple of the reference's, as with another temperature
    largest_error: float = 0.0  # in the whole vocabulary, which only arrays have

    @property
    def place(self) -> str:
        return f"sequence {self.sequence}, position {self.position}"


@dataclass
class Alignment:
    positions: list[Position] = field(default_factory=list)
    handed_in: int = 0  # positions, on the longer side
    left_out: Counter[str] = field(default_factory=Counter)  # how many of those, for each reason
    # What only replies can show:
    names: dict[Token, str] = field(default_factory=dict)  # the text of token ids
    prompt_fault: Finding | None = None
    prompt_doubt: str | None = None
    # What only arrays can show:
    dtype: str | None = None  # the narrowest that holds one side's values
    hides_grid: bool = False  # the logprobs themselves were rounded, so `grid` is assumed
    wrong_tokens: dict[int, list[int]] = field(default_factory=dict)  # by sequence


def _grid(known: Known) -> float:
    """The coarsest power of two that all gaps between the logprobs are multiples of; 0 if there is none."""
    values = [value for value in known.values() if math.isfinite(value)]
    gaps = np.array([value - values[0] for value in values if value != values[0]])[:, None]
    if not len(gaps):
        return 0.0
    distances = np.abs(gaps - np.round(gaps / _GRIDS) * _GRIDS).max(0)
    return float(max(_GRIDS[distances < _ON_THE_GRID], default=0))


def _unlisted_at_most(known: Known) -> float:
    """A bound for a token that is not listed. The lowest entry may be the text's own token, from outside the top k."""
    return sorted(known.values())[1] if len(known) > 1 else 0.0


def _differences(reference: Known, candidate: Known) -> list[float]:
    """For a token that only one side lists, the least that it can differ by."""
    differences = []
    for token in reference.keys() & candidate.keys():
        is_equal = reference[token] == candidate[token]  # both may be minus infinity
        differences.append(0.0 if is_equal else reference[token] - candidate[token])
    for listing, other in ((reference, candidate), (candidate, reference)):
        least = [listing[token] - _unlisted_at_most(other) for token in listing.keys() - other.keys()]
        differences += [gap for gap in least if gap > 0]
    return differences


def _lead(known: Known, best: Token, rival: Token) -> float:
    return known[best] - known.get(rival, _unlisted_at_most(known))


def _spread(known: Known) -> float:
    finite = sorted(value for value in known.values() if math.isfinite(value)) or [0.0]
    lowest_of_the_top = finite[1] if len(finite) > 2 else finite[0]
    return finite[-1] - lowest_of_the_top


def _is_rescaled(reference: Known, candidate: Known) -> bool:
    pairs = np.array([(reference[token], candidate[token]) for token in reference.keys() & candidate.keys()])
    if len(pairs) < _TOKENS_FOR_A_SCALE or not np.isfinite(pairs).all():
        return False
    expected, got = (pairs - pairs.mean(0)).T
    error = got - expected
    return bool((error @ expected) ** 2 >= _ALONG_THE_LOGITS * (error @ error) * (expected @ expected) > 0)


def measure(
    sequence: int, position: int, reference: Known, candidate: Known, assumed_step: float, sure: bool = True
) -> Position | None:
    """None if the two lists say nothing about each other."""
    differences = _differences(reference, candidate)
    if not differences:
        return None
    expected = max(reference, key=reference.__getitem__)
    chosen = max(candidate, key=candidate.__getitem__)
    gap_moved = 0.0
    if chosen != expected:
        gap_moved = _lead(reference, expected, chosen) + _lead(candidate, chosen, expected)
    is_tie = candidate.get(expected) == candidate[chosen]
    return Position(
        sequence,
        position,
        assumed_step,
        sure,
        error=math.hypot(*differences) / math.sqrt(len(differences)),
        reference_top=expected,
        candidate_top=expected if is_tie else chosen,
        margin=reference[expected] - reference.get(chosen, -math.inf),
        gap_moved=gap_moved,
        grid=max(_grid(reference), _grid(candidate)),
        spread=_spread(reference),
        is_rescaled=_is_rescaled(reference, candidate),
    )
