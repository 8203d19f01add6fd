"""Judge two runs by one logprob for each sampled token, which is all that a reinforcement-learning trainer keeps.

`sampled_arrays.py` reads the two sides, `sampled_gaps.py` asks whether rounding explains their gap, and
`sampled_causes.py` names a gap that it does not explain. This file turns their answers into findings.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from aria_tiny_lab.core.dtypes import known_dtype
from aria_tiny_lab.tool.findings import Coverage, Finding, Verdict, doubt, logic_bug, precision_defect
from aria_tiny_lab.tool.logprobs.evidence import nats
from aria_tiny_lab.tool.logprobs.sampled_arrays import Tokens, read_tokens
from aria_tiny_lab.tool.logprobs.sampled_causes import bad_sequences, cause_of, sequence_fault
from aria_tiny_lab.tool.logprobs.sampled_gaps import MEAN_GAP, UNCERTAIN, WRONG_TOKEN, Excess, Gaps
from aria_tiny_lab.tool.report import Report, Row

if TYPE_CHECKING:
    import torch

# A clean verdict in 16 bits needs this many uncertain tokens.
ENOUGH_TOKENS = 40
_RULED_OUT = -1000  # servers write -9999 for minus infinity, and models write their dtype's lowest number
_ABOVE_ZERO = 0.125  # one step of bfloat16 logits, by which a logit minus a rounded total may exceed 0
_MOST_ROWS = 256
_UNNAMED = ("size", "lean", "single tokens", "odds")
_SETTLE = (
    "To settle it, score the same tokens on both sides in float32, with unquantised weights, and pass "
    'dtype="float32". Rounding then shrinks a thousandfold, and a fault stays.'
)


def _place(tokens: Tokens, chosen: np.ndarray) -> str:
    first = chosen.argmax()
    return f"sequence {tokens.sequence[first]}, position {tokens.position[first]}"


def _impossible_values(tokens: Tokens) -> Iterator[Finding]:
    sides = {"reference": tokens.reference, "candidate": tokens.candidate}
    on_both_sides = np.maximum(tokens.reference, tokens.candidate) < _RULED_OUT
    for name, values in sides.items():
        checks = (
            (precision_defect, "NaN", ~(values < np.inf), "are NaN, missing or infinite, as after an overflow"),
            (logic_bug, "masked token", (values < _RULED_OUT) & ~on_both_sides, "rule the token out, as a top-p can"),
            (logic_bug, "above zero", (values > _ABOVE_ZERO) & (values < np.inf), "are above 0, which none can be"),
            (doubt, "not compared", on_both_sides, "are minus infinity, as on the other side, so they have no gap"),
        )
        for finding, kind, chosen, what in checks:
            if chosen.any():
                sentence = f"{chosen.sum()} of the {name}'s logprobs {what}. If that is padding, give a mask."
                yield finding(kind, sentence, tokens=int(chosen.sum())).at(_place(tokens, chosen))


def _unnamed(gaps: Gaps, excess: Excess) -> Finding:
    chosen = excess.chosen
    share, size = f"{chosen.sum()} of the {len(chosen)} tokens", float(gaps.size[chosen].mean())
    sentences = {
        "size": f"{share} are off by {nats(size)} on average, which is more than we have seen from {gaps.dtype}.",
        "lean": f"at {share} the gap leans one way, by {nats(gaps.gap[chosen].mean())}. Rounding favours neither side.",
        "odds": f"the odds of {share} move further than those of the other sequences.",
        "single tokens": f"{share} are far off, by up to {nats(gaps.size.max())}.",
    }
    if excess.is_fault:
        return logic_bug(excess.kind, sentences[excess.kind], gap=size)
    sentence = f"From {_place(gaps.tokens, chosen)} on, {sentences[excess.kind]} {_SETTLE}"
    return doubt(excess.kind, sentence, gap=size)


def _is_stored_in_16_bits(tokens: Tokens) -> bool:
    """Both 16-bit dtypes leave the last 13 bits of a float32 empty."""
    sides = tokens.reference, tokens.candidate
    return any(not np.any(side.astype(np.float32).view(np.uint32) & 0x1FFF) for side in sides)


def _whole_run(gaps: Gaps) -> Finding:
    gravest = max(gaps.excesses, key=lambda excess: excess.is_fault)
    cause = cause_of(gaps)
    finding = cause or _unnamed(gaps, gravest)
    if finding.is_fault and _is_stored_in_16_bits(gaps.tokens) and not Gaps(gaps.tokens, "bfloat16", False).excesses:
        sentence = f"one side's logprobs were rounded to 16 bits, and the gap is too large for {gaps.dtype}."
        finding = precision_defect("too few bits", sentence, gap=gaps.typical)
    return finding.at("the sampled tokens" if cause else _place(gaps.tokens, gravest.chosen))


def _beyond_rounding(gaps: Gaps) -> Iterator[Finding]:
    """The other sequences are judged without the bad ones, which would hide their pattern."""
    bad = bad_sequences(gaps)
    others = gaps.only(~bad) if bad.any() else gaps
    if others.excesses:
        yield _whole_run(others)
    if bad.any():
        yield sequence_fault(gaps, bad)


def _too_few_tokens(gaps: Gaps) -> Iterator[Finding]:
    if gaps.size.max() <= MEAN_GAP["float32"] and np.any(gaps.level < UNCERTAIN):
        return
    if len(np.unique(gaps.level[gaps.level < UNCERTAIN])) < ENOUGH_TOKENS:  # copies and padding count once
        sentence = (
            "Too few tokens were compared. A fault hardly moves a token that is almost certain, "
            f"so give {ENOUGH_TOKENS} or more whose probability is under 80%."
        )
        yield doubt("too few tokens", sentence)


def _wider_dtype(gaps: Gaps) -> Iterator[Finding]:
    """For a run whose dtype was not given. If it looks finer than bfloat16, that dtype's limits would hide a fault."""
    sizes = gaps.size[gaps.is_telling]
    if not len(sizes) or _is_stored_in_16_bits(gaps.tokens):
        return
    dtype = next((name for name in ("float32", "float16") if np.median(sizes) < MEAN_GAP[name] / 2), None)
    if dtype and Gaps(gaps.tokens, dtype, gaps.moe).excesses:
        sentence = f"Most tokens agree as closely as in {dtype}, but that would not explain the whole gap."
        yield doubt("unknown dtype", f"{sentence} Say which dtype ran, with dtype=.")


def _rows(gaps: Gaps, status: str) -> list[Row]:
    """One row for each position, over all sequences. In long sequences, neighbouring positions share a row."""
    blamed = np.any([np.zeros_like(gaps.is_telling), *(excess.chosen for excess in gaps.excesses)], axis=0)
    width = int(gaps.tokens.position.max()) // _MOST_ROWS + 1
    rows = gaps.tokens.position // width
    counts, sizes, blames = np.bincount(rows), np.bincount(rows, gaps.size), np.bincount(rows, blamed)
    return [
        {
            "place": f"position {row * width}",
            "what": "sampled logprobs",
            "error": sizes[row] / counts[row],
            "floor": gaps.mean_limit,
            "status": status if blames[row] else "noise",
        }
        for row in np.flatnonzero(counts)
    ]


def compare_sampled_logprobs(
    reference: Any, candidate: Any, *, mask: Any = None, dtype: "str | torch.dtype | None" = None, moe: bool = False
) -> Report:
    """The report that `assert_sampled_logprobs_agree` acts on."""
    assumed = "bfloat16" if dtype is None else known_dtype(dtype)
    with np.errstate(all="ignore"):  # anything may lie under the mask
        tokens = read_tokens(reference, candidate, mask)
    findings = list(_impossible_values(tokens))
    tokens = tokens.only((np.abs(tokens.reference) <= -_RULED_OUT) & (np.abs(tokens.candidate) <= -_RULED_OUT))
    count, sequences = len(tokens.sequence), np.count_nonzero(np.bincount(tokens.sequence))
    coverage = Coverage(comparisons=count, requests=int(sequences), tokens=count)
    if not count:
        return Report(findings, coverage)

    gaps = Gaps(tokens, assumed, moe)
    measured = (
        f"Compared {count} tokens in {sequences} sequence{'s' * int(sequences > 1)}. The mean gap is "
        f"{nats(gaps.size.mean())}, and the largest {nats(gaps.size.max())}."
    )
    if gaps.excesses:
        # A pattern can explain an impossible value, and an impossible value can explain a gap that has no pattern.
        findings = sorted([*_beyond_rounding(gaps), *findings], key=lambda finding: finding.kind in _UNNAMED)
    else:
        findings += [*_too_few_tokens(gaps), *(_wider_dtype(gaps) if dtype is None else ())]
    report = Report(findings, coverage, [measured])
    if report.verdict == Verdict.NOISE:
        limits = (
            f"This allows for {assumed}. A fault could go unseen if it favours neither side, and moves tokens by about "
            f"{nats(gaps.mean_limit)} or less, or only a few of them by up to {nats(WRONG_TOKEN * gaps.limit, 1)}."
        )
        report = report.adding(remarks=[limits])
    return replace(report, rows=_rows(gaps, "fault" if report.fault else "doubtful"))


def assert_sampled_logprobs_agree(
    reference: Any, candidate: Any, *, mask: Any = None, dtype: "str | torch.dtype | None" = None, moe: bool = False
) -> Report:
    """Raise AssertionError unless two runs' logprobs of the same sampled tokens differ only by rounding.

    Give each side as [batch, tokens] or [tokens], or as a list of rows of any lengths. `mask` is 1 for each token to
    compare. `dtype` is the one that the narrower side computed in, and `moe` says that the model has routers.
    An inconclusive comparison raises too, and says which run would settle it.
    """
    __tracebackhide__ = True
    report = compare_sampled_logprobs(reference, candidate, mask=mask, dtype=dtype, moe=moe)
    if report.verdict != Verdict.NOISE:
        raise AssertionError(repr(report))
    return report
