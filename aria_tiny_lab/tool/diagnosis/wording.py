"""The sentences that say what a replay compared, how large its fault is, and how small a one it could have seen."""

import math
import statistics
from collections.abc import Sequence

from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.traces.torch_modes import COMPILED_LOGITS
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.evidence import FAULT, Evidence
from aria_tiny_lab.tool.findings import Coverage
from aria_tiny_lab.tool.report import Row


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 1 else f"{share:.0%}"


def listed(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def what_was_compared(trace: Trace, rows: Sequence[Row], coverage: Coverage) -> list[str]:
    batch, tokens = trace.input_ids.shape
    size = f"{batch} x {tokens} tokens"
    if coverage.decoded_tokens:
        size += f", {coverage.decoded_tokens // batch} of them decoded,"
    notes = [f"Compared {len(rows)} values on {size} in {dtype_name(trace.dtype)}."]
    for reason in dict.fromkeys(coverage.dropped.values()):
        labels = [label for label, why in coverage.dropped.items() if why == reason]
        notes.append(f"Not compared, since {reason}: {', '.join(labels)}.")
    if coverage.cached_tokens:
        notes.append(f"{coverage.cached_tokens} tokens came from the prefix cache, and are judged through later ones.")
    if tied := sum(row["tied_tokens"] for row in rows if row["status"] != FAULT):
        notes.append(
            f"In {tied} of its routing decisions, the candidate picked other experts than an exact run does. "
            "The reference was given the same experts, so those tokens were compared like any other."
        )
    if COMPILED_LOGITS in trace.attachments:
        notes.append("The model is compiled. Its modules were judged in eager mode, and its graph by its logits.")
    return notes


def sensitivity(rows: Sequence[Row]) -> str:
    """benchmarks/sensitivity.py holds it to its word."""
    rows = [row for row in rows if not math.isnan(row["gain_limit"])]
    gain, floor = (statistics.median(row[column] for row in rows) for column in ("gain_limit", "floor"))
    token_gain, token_error = (max(row[column] for row in rows) for column in ("token_gain_limit", "token_error_limit"))
    return (
        f"If a fault affected every token of a typical module, this run would have seen a wrong scale of "
        f"{percent(gain)}, or any other error of {percent(t.TOO_LARGE * floor)}. If it affected only one token, "
        f"in any module, those figures are {percent(token_gain)} and {percent(token_error)}."
    )


def size_of_fault(evidence: Evidence, rows: Sequence[Row]) -> str:
    subject = "The logits are" if evidence.point.what == "logits" else f"The {evidence.point.what} is"
    size = f"off by {percent(evidence.error)}"
    if not math.isfinite(evidence.error):
        first = evidence.errors.isfinite().int().argmin()
        size = f"not finite, first at sequence {evidence.request[first]}, position {evidence.position[first]}"
    places = len({row["place"] for row in rows if row["status"] == FAULT})
    others = "No other place is faulty." if places == 1 else f"This is the first of {places} faulty places."
    if not evidence.values_are_wrong:
        return f"The values are right for the experts that the candidate chose. {others}"
    return f"{subject} {size}, where rounding gives {percent(evidence.floor)}. {others}"
