"""Compare sides that have to be run: first the tokens that they make of a prompt, then their logprobs."""

from dataclasses import replace
from typing import TYPE_CHECKING

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.findings import doubt
from aria_tiny_lab.diagnosis.prompt import PLACE, token_difference, with_prompt_fault
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.texts import PASSAGES
from aria_tiny_lab.servers import replies
from aria_tiny_lab.servers.client import Client
from aria_tiny_lab.servers.live import Pair, PromptCheck, check_prompts, score_both
from aria_tiny_lab.servers.logprobs import compare_logprobs
from aria_tiny_lab.servers.server import Server
from aria_tiny_lab.servers.side import Side
from aria_tiny_lab.verdict import Verdict

if TYPE_CHECKING:
    from aria_tiny_lab.runs.scored_model import ScoredModel

_QUANTISED_BELOW, _WIDE_ABOVE = 15, 17  # bits for each weight; 16-bit files keep their norms in float32


def _open_model(name: str, dtype: str) -> "ScoredModel":
    from aria_tiny_lab.runs.scored_model import ScoredModel  # two servers need no torch

    return ScoredModel(name, dtype)


def open_side(name: str, letter: str, is_server: bool, model: str | None, dtype: str, timeout: float) -> Side:
    if is_server:
        return Server(Client(name, letter, timeout, model))
    return _open_model(name, dtype)


def _judge(pairs: list[Pair], sides: list[Side], dtype: str | None, quantised: bool) -> Report:
    """A server that lists 16-bit weights has said its dtype. It is held to float16, the stricter one."""
    reference, candidate = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    report = compare_logprobs(reference, candidate, dtype, quantised)
    for side in sides:
        bits = side.bits_per_weight
        if bits is None or bits > _WIDE_ABOVE or report.verdict == Verdict.NOISE:
            continue
        if bits >= _QUANTISED_BELOW and dtype is None and report.verdict == Verdict.INCONCLUSIVE:
            in_float16 = compare_logprobs(reference, candidate, "float16", quantised)
            report = in_float16 if in_float16.verdict == Verdict.NOISE else report
        report = report.adding(remarks=[f"{side.name} lists weights of {bits:.1f} bits each."])
    return report


def _listed(prompts: list[str]) -> str:
    passages = [name for name in prompts if name.startswith("passage ")]
    if len(passages) == len(PASSAGES):
        prompts = ["the passages", *prompts[len(passages) :]]
    return "; ".join(prompts)


def _with_prompts(report: Report, check: PromptCheck) -> Report:
    remarks = []
    if check.same:
        remarks.append(f"Both sides make the same tokens of: {_listed(check.same)}.")
    if check.same_length:
        remarks.append(f"Only the number of tokens is known, and is the same, for: {_listed(check.same_length)}.")
    if check.unknown:
        remarks.append(f"Not compared, since a side does not give them: the tokens of {_listed(check.unknown)}.")
    unchecked = Coverage(not_exercised=[f"the tokens of {what}" for what in check.same_length + check.unknown])
    report = replace(report, coverage=report.coverage + unchecked).adding(remarks=remarks)
    if check.doubts:
        report = report.preceded_by(doubt("prompt", check.doubts[0]))
    if not check.faults:
        return report
    first_of_each_kind = {fault.kind: fault for fault in reversed(check.faults)}
    lead = first_of_each_kind.get("doubled BOS", check.faults[0])
    others = [fault.at(PLACE) for fault in first_of_each_kind.values() if fault is not lead]
    return with_prompt_fault(report, lead).adding(*others)


def two_sides(reference: Side, candidate: Side, text: str | None, dtype: str | None, quantised: bool) -> Report:
    texts = {"the text": text} if text else {f"passage {number}": each for number, each in enumerate(PASSAGES)}
    check = check_prompts(reference, candidate, texts)
    ids = [check.ids[name] for name in texts]
    if not text and not any(ids):
        ids = reference.random_ids(len(texts)) or candidate.random_ids(len(texts)) or ids
    try:
        pairs, notes = score_both(reference, candidate, list(texts.values()), ids)
        report = _judge(pairs, [reference, candidate], dtype, quantised).adding(remarks=notes)
    except LabError as error:
        if not check.faults:
            raise
        report = Report(remarks=[f"No logprobs were compared. {error}"])
    return _with_prompts(report, check)


def file_and_model(
    a: str, b: str, file_is_first: bool, dtype: str | None, quantised: bool
) -> tuple[Report, dict[str, str]]:
    """The model is given the saved replies' own tokens. Returns the report, and the names for its provenance."""
    saved = replies.load(a if file_is_first else b)
    model = _open_model(b, dtype or "float32") if file_is_first else _open_model(a, "float32")
    replayed = [model.replay(reply) for reply in saved]
    sides = (saved, replayed) if file_is_first else (replayed, saved)
    report = compare_logprobs(*sides, dtype, quantised)
    own_tokens = "It was given the replies' own tokens, so their prompts were checked only for a doubled BOS."
    report = report.adding(remarks=[*model.notes, own_tokens])
    for sequence, reply in enumerate(saved):
        ids = model.ids_of(reply)
        right = model.with_one_bos(ids)
        expected, got = (ids, right) if file_is_first else (right, ids)
        if cause := token_difference(expected, got, model.names_of({*ids[:2], *right[:2]}), f"sequence {sequence}"):
            report = with_prompt_fault(report, cause)
            break
    names = (a, model.name) if file_is_first else (model.name, b)
    return report, {"model": model.name, "reference": names[0], "candidate": names[1]}
