"""Could quantised weights explain an error? They move every position, by an amount that outputs cannot predict.

So the typical position's error becomes the yardstick. What stands out from it, or leaves no likeness, is still a fault.
"""

import numpy as np

from aria_tiny_lab.diagnosis.findings import doubt, logic_bug
from aria_tiny_lab.servers.evidence import Blame, Evidence, nats
from aria_tiny_lab.servers.stretches import least_likely
from aria_tiny_lab.servers.thresholds import FEW_AGREE, IMPOSSIBLE, SUSPECT, UNRELATED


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
