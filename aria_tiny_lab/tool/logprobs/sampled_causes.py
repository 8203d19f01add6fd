"""Name the pattern in a gap that is already known to be more than rounding. Either side may be the one at fault."""

import numpy as np

from aria_tiny_lab.core.errors import one_line
from aria_tiny_lab.tool.findings import Finding, logic_bug
from aria_tiny_lab.tool.logprobs.evidence import nats
from aria_tiny_lab.tool.logprobs.sampled_gaps import LEAST_GROUP, Gaps
from aria_tiny_lab.tool.logprobs.thresholds import UNRELATED

# A shift or a scale is the cause if undoing it leaves under this share of the gap. Other faults keep nearly all of it.
UNDONE = 0.4
# Sequences, or late tokens, stand out at this many times the others' gap. SmolLM2's reach 2.0 and 1.6.
STANDS_OUT, GROWS = 3, 2
# An offset moves the likeliest tokens as far as the rest, to within this share. A top-p moves them far less.
SAME_OFFSET = 0.3
# One side is the higher if the gaps in its favour outweigh the others by this share of their sum.
MOSTLY = 0.5
# A temperature of 0.7 or lower shrinks a likely token's logprob to under this share. A top-p of 0.8 leaves half, or 0.
SQUEEZED = 0.35
# A pattern is named only if it is this many standard deviations beyond chance.
CLEAR = 3
# A ratio of temperatures is given from here up. Below, it comes out too low: as 0.56 for Granite at 0.7.
LEAST_RATIO = 0.8
_SAMPLE = 50_000  # tokens, on which each shift is tried


def _median(values: np.ndarray) -> float:
    return float(np.median(values)) if len(values) >= LEAST_GROUP else np.nan


def _scatter(values: np.ndarray) -> float:
    return _median(np.abs(values - _median(values)))


def _names(direction: float) -> tuple[str, str]:
    """The side that is higher when the gap has this sign, and then the other."""
    return ("candidate", "reference") if direction > 0 else ("reference", "candidate")


def shift(gaps: Gaps) -> Finding | None:
    reference, candidate, sequence, _ = gaps.tokens
    for by in (1, -1, 2, -2, 3, -3):
        has_partner = (gaps.step >= by) & (gaps.steps_left >= -by)
        pairs = np.flatnonzero(has_partner & (gaps.is_telling | np.roll(gaps.is_telling, by)))[:_SAMPLE]
        if _scatter(candidate[pairs] - reference[pairs - by]) < UNDONE * _scatter(gaps.gap[pairs]):
            tokens = "one token" if abs(by) == 1 else f"{abs(by)} tokens"
            sentence = (
                f"the two sides are shifted by {tokens}: the candidate's come {'later' if by > 0 else 'earlier'}."
            )
            return logic_bug("shift", sentence, tokens=by)
    return None


def bad_sequences(gaps: Gaps) -> np.ndarray:
    """The tokens of those sequences that are too far off, and much further than the usual sequence."""
    sequence = gaps.tokens.sequence
    counts = np.maximum(np.bincount(sequence, gaps.is_telling), 1)
    means = np.bincount(sequence, gaps.size * gaps.is_telling) / counts
    far = STANDS_OUT * np.quantile(means[np.bincount(sequence) > 0], 0.5, method="lower")
    # One wild token raises a sequence's mean too, and does not make the sequence bad.
    is_spread = np.bincount(sequence, gaps.size > max(far, gaps.limit)) >= np.maximum(counts / 4, LEAST_GROUP)
    return (is_spread & (means > far) & (gaps.too_large(sequence) > 1))[sequence]


def sequence_fault(gaps: Gaps, chosen: np.ndarray) -> Finding:
    bad = np.unique(gaps.tokens.sequence[chosen]).tolist()
    size, others = gaps.mean_size(chosen), gaps.mean_size(~chosen)
    which = "a single sequence is" if len(bad) == 1 else f"{len(bad)} sequences, {one_line(str(bad), 60)}, are"
    sentence = f"{which} off by {nats(size)} a token, and the others by {nats(others)}."
    return logic_bug("sequence", sentence, sequence=bad[0], sequences=len(bad), gap=size).at(f"sequence {bad[0]}")


def growth(gaps: Gaps) -> Finding | None:
    chosen = gaps.is_telling & gaps.is_original
    steps, sizes = gaps.step[chosen], gaps.size[chosen]
    if len(steps) < LEAST_GROUP or steps.min() == steps.max():
        return None
    first_cut, last_cut = np.quantile(steps, [0.2, 0.8])
    early, late = _median(sizes[steps <= first_cut]), _median(sizes[steps >= last_cut])
    trend = np.corrcoef(steps, sizes.argsort().argsort())[0, 1] * np.sqrt(len(steps))
    if not (late > max(GROWS * early, gaps.limit / 2) and trend > CLEAR):
        return None
    sentence = f"the gap grows with position, from {nats(early)} in the first tokens to {nats(late)} in the last."
    return logic_bug("growth", sentence, early=early, late=late)


def scale(gaps: Gaps) -> Finding | None:
    reference, candidate, _, _ = gaps.tokens.only(gaps.is_telling & (gaps.tokens.reference < 0))
    factor = _median(candidate / reference)
    before, after = _median(np.abs(candidate - reference)), _median(np.abs(candidate - factor * reference))
    # Among likely tokens alone, as greedy decoding picks them, a temperature before the softmax looks the same.
    if not (after < UNDONE * before and factor > 0 and np.sum(reference < -4) >= LEAST_GROUP):
        return None
    sentence = (
        f"the candidate's logprobs are {factor:.3g} times the reference's, as when one side divides by a "
        "temperature after its softmax, or takes logarithms to another base."
    )
    return logic_bug("scale", sentence, factor=factor)


def offset(gaps: Gaps) -> Finding | None:
    moved = np.flatnonzero(gaps.size > 0)
    constant = _median(gaps.gap[moved])
    if not (abs(constant) > gaps.negligible and _scatter(gaps.gap[moved]) < gaps.limit + abs(constant) / 10):
        return None
    # The likeliest tokens have the least noise, so they show best whether the gap is the same everywhere.
    by_level = moved[np.argsort(-gaps.level[moved])]
    likeliest, likely = (
        by_level[: max(len(moved) // 16, LEAST_GROUP)],
        by_level[: max(len(moved) // 4, 2 * LEAST_GROUP)],
    )
    early, late = np.array_split(gaps.gap[likely[np.argsort(gaps.step[likely])]], 2)
    changes = _median(gaps.gap[likeliest]) - constant, _median(late) - _median(early)
    if not np.max(np.abs(changes)) < SAME_OFFSET * abs(constant):
        return None
    higher, lower = _names(constant)
    sentence = f"there is a constant offset: the {higher}'s logprobs are {nats(abs(constant))} above the {lower}'s."
    return logic_bug("offset", sentence, offset=constant)


def unrelated(gaps: Gaps) -> Finding | None:
    typical = _median(gaps.size[gaps.size > 0])
    if not typical > UNRELATED:
        return None
    sentence = (
        f"the typical gap is {nats(typical)}, so the two sides seem to score different tokens. "
        "A shift by one token between one side's logits and its labels does that."
    )
    return logic_bug("other tokens", sentence, gap=typical)


def _direction(sides: np.ndarray, least_deviations: float = CLEAR) -> int:
    """1 if the candidate is mostly the higher, -1 if the reference is, and otherwise 0."""
    needed = max(MOSTLY * np.abs(sides).sum(), least_deviations * np.linalg.norm(sides))
    return int(np.sign(sides.sum())) if abs(sides.sum()) > needed else 0


@np.errstate(all="ignore")  # a side that is constant gives no ratio
def _temperature_ratio(colder: np.ndarray, warmer: np.ndarray) -> float:
    """The gain is a multiple of logprob + entropy. On the side that drew the tokens, that is unrelated to entropy."""
    gain = colder - warmer
    if gain.mean() > 0:  # the side that drew the tokens finds them likelier
        return float(1 - gain.var(ddof=1) / np.cov(gain, colder)[0, 1])
    return float(1 / (1 + gain.var(ddof=1) / np.cov(gain, warmer)[0, 1]))


def temperature(gaps: Gaps) -> Finding | None:
    """A lower temperature raises the likely tokens, and lowers the unlikely ones."""
    direction = _direction(gaps.side[gaps.level > -1])
    if not direction:
        return None
    reference, candidate, _, _ = gaps.tokens.only(gaps.size > 0)
    colder, warmer = (candidate, reference) if direction > 0 else (reference, candidate)
    rarest = np.argsort(colder)[: max(gaps.is_telling.sum() // 16, LEAST_GROUP)]
    lowers_the_rarest = _direction((colder - warmer)[rarest], least_deviations=1) < 0
    likely = (colder < 0) & (warmer > -1) & (warmer < -gaps.negligible)
    if not (lowers_the_rarest or _median(colder[likely] / warmer[likely]) < SQUEEZED):
        return None
    sentence = "the {} has a lower temperature than the {}, so its likely tokens are likelier.".format(
        *_names(direction)
    )
    if not (lowers_the_rarest and LEAST_RATIO < (ratio := _temperature_ratio(colder, warmer)) < 1):
        return logic_bug("temperature", sentence)
    ratio **= direction
    sentence += f" The candidate's temperature is roughly {ratio:.2f} times the reference's."
    return logic_bug("temperature", sentence, ratio=ratio)


def processed(gaps: Gaps) -> Finding | None:
    """Cutting off the unlikely tokens raises all the others."""
    likely, unlikely = gaps.side[gaps.level > -1], gaps.side[gaps.level <= -1]
    direction = _direction(likely) or _direction(unlikely)
    if not direction or _direction(likely, 1) == -direction or direction * unlikely.sum() < 0:
        return None
    higher, lower = _names(direction)
    gain = float(gaps.gap.mean())
    sentence = (
        f"the {higher}'s logprobs look processed, and the {lower}'s raw: they are {nats(abs(gain))} higher on average. "
        "Top-p, top-k and min-p do that, and so does a lower temperature if only likely tokens were drawn."
    )
    return logic_bug("processed", sentence, gain=gain)


def cause_of(gaps: Gaps) -> Finding | None:
    """The first pattern that fits."""
    patterns = (shift, offset, growth, unrelated, scale, temperature, processed)
    return next(filter(None, (pattern(gaps) for pattern in patterns)), None)
