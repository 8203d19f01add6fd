"""Could quantised weights explain an error? They move every position, by an amount that outputs cannot predict.

So the typical position's error becomes the yardstick. What stands out from it, or leaves no likeness, is still a fault.
"""

import numpy as np

from aria_tiny_lab.diagnosis.findings import logic_bug
from aria_tiny_lab.servers.evidence import IMPOSSIBLE, LARGE, Blame, Evidence, nats
from aria_tiny_lab.servers.stretches import least_likely

_UNRELATED = 3  # nats at the typical position; llama.cpp's Q4_0 of a 135M model gives about 1
_FEW_AGREE = 0.2  # of the first choices
_MOSTLY = 0.5  # of the positions


def _unrelated(evidence: Evidence) -> Blame | None:
    agreeing = np.mean([each.reference_top == each.candidate_top for each in evidence.alignment.positions])
    if evidence.typical <= _UNRELATED or agreeing >= _FEW_AGREE or evidence.is_short:
        return None
    sentence = f"{evidence.in_nats}, and {agreeing:.0%} of the first choices agree. No usable quantisation does that."
    return Blame(logic_bug("most positions", sentence, typical=evidence.typical), evidence.errors > _UNRELATED)


def _rescaled(evidence: Evidence) -> Blame | None:
    rescaled = evidence.column("is_rescaled") & (evidence.errors > evidence.step)
    if rescaled.mean() <= _MOSTLY or evidence.is_short:
        return None
    sentence = (
        f"{evidence.in_nats}, and the logits are a multiple of the reference's, which quantisation does not give."
    )
    return Blame(logic_bug("most positions", sentence, typical=evidence.typical), rescaled)


def _stretch(evidence: Evidence) -> Blame | None:
    limit = LARGE * max(evidence.typical, evidence.step)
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
    return evidence.not_a_number() or _unrelated(evidence) or _rescaled(evidence) or _stretch(evidence)


def doubt(evidence: Evidence) -> str:
    return (
        f"{evidence.in_nats}, and the worst by {nats(evidence.errors.max())}. Quantised weights could explain that, "
        "and so could a fault. To settle it, run the same engine on unquantised weights, or give the reference the "
        "same weights dequantised, and compare again without --quantised. For vLLM, run `aria-lab check`."
    )


def reminder(evidence: Evidence) -> str:
    """For a fault's report, when nobody said that a side is quantised."""
    if fault_beyond(evidence):
        return "Quantised weights would not explain this, so --quantised gives a fault too."
    return "If one side has quantised weights, they could explain this: say so with --quantised, or quantised=True."
