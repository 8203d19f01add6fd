"""Compare two servers, or two saved replies."""

from aria_tiny_lab.diagnosis.logprobs import compare_logprobs
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.engines import replies
from aria_tiny_lab.engines.client import Client, score_both
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.prompts import PASSAGES
from aria_tiny_lab.provenance import provenance


def compare(
    a: str, b: str, text: str | None = None, model: str | None = None, dtype: str | None = None, timeout: float = 60
) -> Report:
    """`a` is the reference. Servers are teacher-forced on `text`, or on the book's own passages."""
    live = {side.lower().startswith(("http://", "https://")) for side in (a, b)}
    if len(live) > 1:
        raise LabError("Give two server addresses (http://...) or two files, not one of each.")
    if live.pop():
        if text is not None and not text.strip():
            raise LabError("The text is empty.")
        first, second = Client(a, "A", timeout, model), Client(b, "B", timeout, model)
        report = compare_logprobs(*score_both(first, second, [text.strip()] if text else PASSAGES), dtype)
        a, b, model = first.name, second.name, first.model
    elif text is not None or model is not None:
        raise LabError("--text and --model are for servers. Saved replies are compared as they are.")
    else:
        ours = replies.load(a)
        report = compare_logprobs(ours, replies.load(b), dtype)
        if report.verdict.is_fault and not any(reply.given or not all(reply.logprobs) for reply in ours):
            report.notes.append("These replies do not hold their prompts. Make sure that both had the same ones.")
    report.provenance = provenance("unknown: only outputs were seen", model, dtype, reference=a, candidate=b)
    return report
