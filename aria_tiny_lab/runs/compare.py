"""Compare two servers, or two files of saved replies."""

from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.texts import PASSAGES
from aria_tiny_lab.servers import replies
from aria_tiny_lab.servers.logprobs import compare_logprobs
from aria_tiny_lab.versions import provenance

_DEVICE = "unknown: only outputs were seen"


def _is_address(side: str) -> bool:
    return side.lower().startswith(("http://", "https://"))


def _compare_servers(a: str, b: str, text: str | None, model: str | None, dtype: str | None, timeout: float) -> Report:
    from aria_tiny_lab.servers.client import (
        Client,
        score_both,  # files need no HTTP library
    )

    if text is not None and not text.strip():
        raise LabError("The text is empty.")
    reference, candidate = Client(a, "A", timeout, model), Client(b, "B", timeout, model)
    report = compare_logprobs(*score_both(reference, candidate, [text.strip()] if text else PASSAGES), dtype)
    report.provenance = provenance(_DEVICE, reference.model, dtype, reference=reference.name, candidate=candidate.name)
    return report


def _compare_files(a: str, b: str, dtype: str | None) -> Report:
    reference = replies.load(a)
    report = compare_logprobs(reference, replies.load(b), dtype)
    holds_prompts = any(reply.given or not all(reply.logprobs) for reply in reference)
    if report.verdict.is_fault and not holds_prompts:
        report.notes.append("These replies do not hold their prompts. Make sure that both had the same ones.")
    report.provenance = provenance(_DEVICE, None, dtype, reference=a, candidate=b)
    return report


def compare(
    a: str, b: str, text: str | None = None, model: str | None = None, dtype: str | None = None, timeout: float = 60
) -> Report:
    """`a` is the reference. Servers are teacher-forced on `text`, or on the built-in passages."""
    if _is_address(a) != _is_address(b):
        raise LabError("Give two server addresses (http://...) or two files, not one of each.")
    if _is_address(a):
        return _compare_servers(a, b, text, model, dtype, timeout)
    if text is not None or model is not None:
        raise LabError("--text and --model are for servers. Saved replies are compared as they are.")
    return _compare_files(a, b, dtype)
