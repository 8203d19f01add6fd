"""How two runs differ at one position, from whichever logprobs each of them lists there."""

import math
from collections import Counter
from dataclasses import dataclass, field
from statistics import NormalDist, median

import numpy as np

from aria_tiny_lab.core.reply import Known, Reply, Token
from aria_tiny_lab.tool.findings import Finding
from aria_tiny_lab.tool.logprobs.thresholds import ALONG_THE_LOGITS, ENOUGH_ENTRIES

# Below this logprob a probability is zero in float32, so no sampler can choose the token. Lower ones count as this.
LEAST_LOGPROB = math.log(np.finfo(np.float32).tiny)
MEDIAN_DEVIATION = NormalDist().inv_cdf(0.75)  # of normal errors, in standard deviations
_GRIDS = 2.0 ** np.arange(0, -13, -1)  # the steps that 16-bit logits can have, coarsest first
_ON_THE_GRID = 1e-5  # nats: float32's error in a difference of two logprobs


@dataclass(frozen=True)
class Position:
    """Errors are in nats. The *listed* tokens are those that either side has among its best."""

    sequence: int
    position: int
    assumed_step: float  # of 16-bit rounding, for when no grid shows
    sure: bool  # false where a list may have lost a token
    entries: int  # how many tokens were compared
    error: float  # the rms error of the listed tokens
    largest_error: float  # of any one of them, as a logprob or as a logit
    scatter: float  # the standard deviation of the errors, measured so that a few wrong entries cannot raise it
    outlier: float  # how far the most unusual token's error is from the median error
    outlier_token: Token
    reference_top: Token
    candidate_top: Token
    top_probability: float  # of the reference's first choice
    margin: float  # between the two first choices, in the reference
    lead: float  # the least that the margin can be, where the first choices differ
    gap_moved: float  # how far the candidate moves that margin
    grid: float  # 0 if the logits lie on none
    spread: float  # of the reference's logprobs
    is_rescaled: bool  # the candidate's logits are one multiple of the reference's, as with another temperature
    masked: int = 0  # how many tokens only one side rules out. Only arrays show this
    is_decoded: bool = False  # a live server computed it in a one-token step, from its cache

    @property
    def place(self) -> str:
        place = f"sequence {self.sequence}, position {self.position}"
        return f"{place}, in decoding" if self.is_decoded else place


@dataclass
class Alignment:
    positions: list[Position] = field(default_factory=list)
    handed_in: int = 0  # positions, on the longer side
    left_out: Counter[str] = field(default_factory=Counter)  # how many of those, for each reason
    # What only replies can show:
    pairs: list[tuple[Reply, Reply]] = field(default_factory=list)
    names: dict[Token, str] = field(default_factory=dict)  # the text of token ids
    prompt_fault: Finding | None = None
    prompt_doubt: str | None = None
    # What only arrays can show:
    dtype: str | None = None  # the narrowest that holds one side's values
    hides_grid: bool = False  # the logprobs themselves were rounded, so `grid` is assumed
    wrong_tokens: list[int] = field(default_factory=list)  # those that are far off at most positions


def _possible(known: Known) -> list[float]:
    return [value for value in known.values() if LEAST_LOGPROB < value < math.inf]


def _grid(known: Known) -> float:
    """The coarsest power of two that all gaps between the logprobs are multiples of; 0 if there is none."""
    values = _possible(known)
    gaps = np.array([value - values[0] for value in values if value != values[0]])[:, None]
    if not len(gaps):
        return 0.0
    distances = np.abs(gaps - np.round(gaps / _GRIDS) * _GRIDS).max(0)
    return float(max(_GRIDS[distances < _ON_THE_GRID], default=0))


def _unlisted_at_most(known: Known) -> float:
    """A bound for a token that is not listed. The lowest entry may be the text's own token, from outside the top k."""
    return sorted(known.values())[1] if len(known) > 1 else 0.0


def _errors(reference: Known, candidate: Known) -> dict[Token, float]:
    """The candidate's logprob minus the reference's. For a token that only one side lists, the least that it can be."""
    errors = {}
    for token in reference.keys() & candidate.keys():
        expected, got = max(reference[token], LEAST_LOGPROB), max(candidate[token], LEAST_LOGPROB)
        if not expected == got == LEAST_LOGPROB:
            errors[token] = got - expected
    for sign, listing, other in ((-1, reference, candidate), (1, candidate, reference)):
        for token in listing.keys() - other.keys():
            least = listing[token] - _unlisted_at_most(other)
            if least > 0:
                errors[token] = sign * least
    return errors


def _lead(known: Known, best: Token, rival: Token) -> float:
    return known[best] - known.get(rival, _unlisted_at_most(known))


def _spread(known: Known) -> float:
    values = sorted(_possible(known)) or [0.0]
    lowest_of_the_top = values[1] if len(values) > 2 else values[0]
    return values[-1] - lowest_of_the_top


def _is_rescaled(reference: Known, candidate: Known) -> bool:
    pairs = np.array([(reference[token], candidate[token]) for token in reference.keys() & candidate.keys()])
    if len(pairs) < ENOUGH_ENTRIES or not np.isfinite(pairs).all():
        return False
    expected, got = (pairs - pairs.mean(0)).T
    error = got - expected
    return bool((error @ expected) ** 2 >= ALONG_THE_LOGITS * (error @ error) * (expected @ expected) > 0)


def measure(
    sequence: int, position: int, reference: Known, candidate: Known, assumed_step: float, sure: bool = True
) -> Position | None:
    """None if the two lists say nothing about each other."""
    errors = _errors(reference, candidate)
    if not errors:
        return None
    centre = median(errors.values())
    deviations = {token: abs(error - centre) for token, error in errors.items()}
    outlier_token = max(deviations, key=deviations.__getitem__)
    expected = max(reference, key=reference.__getitem__)
    chosen = max(candidate, key=candidate.__getitem__)
    lead = _lead(reference, expected, chosen)
    is_tie = candidate.get(expected) == candidate[chosen]
    return Position(
        sequence,
        position,
        assumed_step,
        sure,
        entries=len(errors),
        error=math.hypot(*errors.values()) / math.sqrt(len(errors)),
        largest_error=max(*map(abs, errors.values()), deviations[outlier_token]),
        scatter=median(deviations.values()) / MEDIAN_DEVIATION,
        outlier=deviations[outlier_token],
        outlier_token=outlier_token,
        reference_top=expected,
        candidate_top=expected if is_tie else chosen,
        top_probability=math.exp(min(reference[expected], 0)),
        margin=reference[expected] - reference.get(chosen, -math.inf),
        lead=lead,
        gap_moved=lead + _lead(candidate, chosen, expected),
        grid=max(_grid(reference), _grid(candidate)),
        spread=_spread(reference),
        is_rescaled=_is_rescaled(reference, candidate),
    )
