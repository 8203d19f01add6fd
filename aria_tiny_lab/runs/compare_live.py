"""Compare sides that have to be run: first the tokens that they make of a prompt, then their logprobs."""

from typing import TYPE_CHECKING

from aria_tiny_lab.diagnosis.prompt import blame_prompt, token_difference
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.texts import PASSAGES
from aria_tiny_lab.servers import replies
from aria_tiny_lab.servers.client import Client
from aria_tiny_lab.servers.live import Pair, PromptCheck, check_prompts, score_both
from aria_tiny_lab.servers.logprobs import add_doubt, compare_logprobs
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
        report.notes.append(f"{side.name} lists weights of {bits:.1f} bits each.")
    return report


def _listed(prompts: list[str]) -> str:
    passages = [name for name in prompts if name.startswith("passage ")]
    if len(passages) == len(PASSAGES):
        prompts = ["the passages", *prompts[len(passages) :]]
    return "; ".join(prompts)


def _add_prompts(report: Report, check: PromptCheck) -> None:
    if check.same:
        report.notes.append(f"Both sides make the same tokens of: {_listed(check.same)}.")
    if check.same_length:
        report.notes.append(f"Only the number of tokens is known, and is the same, for: {_listed(check.same_length)}.")
    if check.unknown:
        report.notes.append(f"Not compared, since a side does not give them: the tokens of {_listed(check.unknown)}.")
    report.coverage.not_exercised.extend(f"the tokens of {what}" for what in check.same_length + check.unknown)
    if check.doubts:
        add_doubt(report, check.doubts[0])
    if check.faults:
        first_of_each_kind = {cause.kind: cause for cause in reversed(check.faults)}
        cause = first_of_each_kind.get("doubled BOS", check.faults[0])
        report.notes[:0] = [f"Also, {other.sentence}" for other in first_of_each_kind.values() if other is not cause]
        blame_prompt(report, cause)


def two_sides(reference: Side, candidate: Side, text: str | None, dtype: str | None, quantised: bool) -> Report:
    texts = {"the text": text} if text else {f"passage {number}": each for number, each in enumerate(PASSAGES)}
    check = check_prompts(reference, candidate, texts)
    ids = [check.ids[name] for name in texts]
    if not text and not any(ids):
        ids = reference.random_ids(len(texts)) or candidate.random_ids(len(texts)) or ids
    try:
        pairs, notes = score_both(reference, candidate, list(texts.values()), ids)
        report = _judge(pairs, [reference, candidate], dtype, quantised)
        report.notes += notes
    except LabError as error:
        if not check.faults:
            raise
        report = Report(Verdict.INCONCLUSIVE, None, None, [f"No logprobs were compared. {error}"], [])
    _add_prompts(report, check)
    return report


def file_and_model(
    a: str, b: str, file_is_first: bool, dtype: str | None, quantised: bool
) -> tuple[Report, dict[str, str]]:
    """The model is given the saved replies' own tokens. Returns the report, and the names for its provenance."""
    saved = replies.load(a if file_is_first else b)
    model = _open_model(b, dtype or "float32") if file_is_first else _open_model(a, "float32")
    replayed = [model.replay(reply) for reply in saved]
    sides = (saved, replayed) if file_is_first else (replayed, saved)
    report = compare_logprobs(*sides, dtype, quantised)
    report.notes += [
        *model.notes,
        "It was given the replies' own tokens, so their prompts were checked only for a doubled BOS.",
    ]
    for sequence, reply in enumerate(saved):
        ids = model.ids_of(reply)
        right = model.with_one_bos(ids)
        expected, got = (ids, right) if file_is_first else (right, ids)
        if cause := token_difference(expected, got, model.names_of({*ids[:2], *right[:2]}), f"sequence {sequence}"):
            blame_prompt(report, cause)
            break
    names = (a, model.name) if file_is_first else (model.name, b)
    return report, {"model": model.name, "reference": names[0], "candidate": names[1]}
