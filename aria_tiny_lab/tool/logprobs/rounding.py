"""Which rounding may two runs differ by, and is an error that exceeds it a precision defect or a logic bug?

Logits that were rounded to 16 bits lie on a grid, which shows in their logprobs. That grid is the one rounding that
outputs can prove. So an error is a precision defect only if the values lie on a coarser grid than the declared dtype
has, and that grid's rounding covers the error.

Quantised weights move every position, by an amount that outputs cannot predict. For them, the typical position's error
becomes the yardstick. What stands out from it, or leaves no likeness to the reference, is still a fault.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from aria_tiny_lab.tool.findings import Gravity, doubt, logic_bug, precision_defect
from aria_tiny_lab.tool.logprobs.evidence import Blame, Evidence, least_likely, nats
from aria_tiny_lab.tool.logprobs.positions import Alignment
from aria_tiny_lab.tool.logprobs.thresholds import (
    ENOUGH_POSITIONS,
    FEW_AGREE,
    FLOAT32_STEP,
    IMPOSSIBLE,
    SUSPECT,
    UNRELATED,
)

_BFLOAT16_ROUNDOFF = 2**-8  # logits near zero have a fine grid, and are no less noisy for that
_FLOAT16_STEP = 1 / 8  # of bfloat16's, since it has three more bits


class Steps(NamedTuple):
    own: float  # of the dtype that should have run
    widest: float  # what any 16-bit dtype could excuse
    shows_lost_bits: bool  # the values lie on a coarser grid than the declared dtype has


def steps_of(alignment: Alignment, dtype: str | None) -> Steps:
    positions = alignment.positions
    grid = float(np.quantile([each.grid for each in positions], 0.5, method="lower"))
    assumed = float(np.median([each.assumed_step for each in positions]))
    least = float(np.median([each.spread for each in positions])) * _BFLOAT16_ROUNDOFF
    if alignment.dtype:  # arrays show the logits' whole height, and their assumed step is twice its roundoff
        least = max(least, assumed / 2)
    step = max(grid, least) if grid else assumed
    if dtype == "float32" or not (dtype or grid):
        return Steps(FLOAT32_STEP, max(step, FLOAT32_STEP), shows_lost_bits=bool(grid))
    if dtype != "float16":
        return Steps(max(step, FLOAT32_STEP), max(step, FLOAT32_STEP), shows_lost_bits=False)
    is_bfloat16 = alignment.dtype == "bfloat16"
    is_its_own_grid = grid and not alignment.hides_grid and not is_bfloat16
    own = max(grid, least * _FLOAT16_STEP) if is_its_own_grid else step * _FLOAT16_STEP
    return Steps(max(own, FLOAT32_STEP), max(step, assumed), shows_lost_bits=is_bfloat16)


def _proves_float32(evidence: Evidence) -> bool:
    """A 16-bit model disturbs every position, so close agreement in one part shows that the whole run is float32.

    Float32 arrays need only one such position. Replies need most of their prefill, and it must not be identical, as
    that of two equal 16-bit servers is.
    """
    if evidence.alignment.dtype == "float32":
        return bool((evidence.column("scatter") <= FLOAT32_STEP).any())
    in_prefill = evidence.errors[~evidence.column("is_decoded") & (evidence.column("entries") > 1)]
    return len(in_prefill) >= ENOUGH_POSITIONS and bool(0 < np.median(in_prefill) <= FLOAT32_STEP / SUSPECT)


def _beyond_its_dtype(blame: Blame, evidence: Evidence, steps: Steps, dtype: str | None) -> Blame:
    """`blame` is for an error that is too large for the run's own dtype, and no fault in bfloat16."""
    found = str(blame.cause.sentence)
    if not dtype and not _proves_float32(evidence):
        sentence = f"{evidence.in_nats}, and the worst by {evidence.errors.max():.2g}: too much for float32, and "
        sentence += "possible in 16 bits. Say which dtype ran, with --dtype or dtype=."
        return Blame(doubt("unknown dtype", sentence), blame.blamed)
    if blame.cause.gravity == Gravity.DOUBT:
        return blame
    too_much = f"That is too much for {dtype or 'float32'}"
    if steps.shows_lost_bits:
        sentence = f"{found} {too_much}. The logits lie on the grid of a narrower dtype, whose rounding is that large."
        return Blame(precision_defect("too few bits", sentence, typical=evidence.typical), blame.blamed)
    sentence = f"{found} {too_much}, and the logits lie on no coarser grid that would explain it."
    return Blame(replace(blame.cause, sentence=sentence), blame.blamed)


def weigh(alignment: Alignment, dtype: str | None, moe: bool) -> tuple[Evidence, Blame | None]:
    """The evidence at the run's own rounding, and the fault or doubt that it gives, if any."""
    steps = steps_of(alignment, dtype)
    evidence = Evidence(alignment, steps.own, moe)
    blame = evidence.fault() or evidence.doubt()
    if blame is None or steps.own == steps.widest:
        return evidence, blame
    if beyond_any_dtype := Evidence(alignment, steps.widest, moe).fault():
        return evidence, beyond_any_dtype
    return evidence, _beyond_its_dtype(blame, evidence, steps, dtype)


def _unrelated(evidence: Evidence) -> Blame | None:
    agreeing = np.mean([each.reference_top == each.candidate_top for each in evidence.alignment.positions])
    if evidence.typical <= UNRELATED or agreeing >= FEW_AGREE or evidence.is_short:
        return None
    sentence = f"{evidence.in_nats}, and {agreeing:.0%} of the first choices agree. No usable quantisation does that."
    return Blame(logic_bug("most positions", sentence, typical=evidence.typical), evidence.errors > UNRELATED)


def _rescaled(evidence: Evidence) -> Blame | None:
    rescaled = evidence.column("is_rescaled") & (evidence.errors > evidence.step)
    if not np.median(rescaled) or evidence.is_short:
        return None
    sentence = (
        f"{evidence.in_nats}, and the logits are a multiple of the reference's, which quantisation does not give."
    )
    return Blame(logic_bug("most positions", sentence, typical=evidence.typical), rescaled)


def _stretch(evidence: Evidence) -> Blame | None:
    limit = SUSPECT * max(evidence.typical, evidence.step)
    large = evidence.errors > limit
    stretch = least_likely(large, evidence.sequences, evidence.column("position"))
    if stretch.chance >= IMPOSSIBLE:
        return None
    count = int(large.sum())
    sentence = (
        f"{count} of {len(large)} positions differ by more than {nats(limit)}, and they lie together. "
        f"Quantisation does not do that: {evidence.in_nats}."
    )
    return Blame(logic_bug("stretch", sentence, positions=count), large & stretch.chosen)


def fault_beyond(evidence: Evidence) -> Blame | None:
    """A fault that quantised weights cannot explain."""
    impossible_values = evidence.not_a_number() or evidence.masked_token()
    return impossible_values or _unrelated(evidence) or _rescaled(evidence) or _stretch(evidence)


def unsettled(evidence: Evidence) -> Blame:
    sentence = (
        f"{evidence.in_nats}, and the worst by {nats(evidence.errors.max())}. Quantised weights could explain that, "
        "and so could a fault. To settle it, run the same engine on unquantised weights, or give the reference the "
        "same weights dequantised, and compare again without --quantised. For vLLM, run `aria-lab check`."
    )
    return Blame(doubt("quantised", sentence), evidence.suspect)


def reminder(evidence: Evidence) -> str:
    """For a fault's report, when nobody said that a side is quantised."""
    if fault_beyond(evidence):
        return "Quantised weights would not explain this, so --quantised gives a fault too."
    return "If one side has quantised weights, they could explain this: say so with --quantised, or quantised=True."
