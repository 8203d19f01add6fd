"""Compare sides that have to be run: the tokens that they make of a prompt, their logprobs, and what they generate."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.tool.findings import Coverage, Verdict, doubt
from aria_tiny_lab.tool.logprobs import replies
from aria_tiny_lab.tool.logprobs.client import QUANTISED_BELOW, Client
from aria_tiny_lab.tool.logprobs.delivery import judge_saved
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs
from aria_tiny_lab.tool.logprobs.live import CHATS, SHORT_CHAT, Generation, Pair, PromptCheck, check_prompts, score_both
from aria_tiny_lab.tool.logprobs.server import Server
from aria_tiny_lab.tool.logprobs.side import Side
from aria_tiny_lab.tool.prompt import PLACE, Chat, token_difference, with_prompt_fault
from aria_tiny_lab.tool.report import Report

if TYPE_CHECKING:
    from aria_tiny_lab.tool.logprobs.scored_model import ScoredModel

_WIDE_ABOVE = 17  # bits for each weight; 16-bit files keep their norms in float32
_PASSAGES: dict[str, str | Chat] = {f"passage {number}": text for number, text in enumerate(PASSAGES)}
_CONTINUED = 2  # of the texts, which a server also generates from


def _open_model(name: str, dtype: str) -> "ScoredModel":
    from aria_tiny_lab.tool.logprobs.scored_model import ScoredModel  # two servers need no torch

    return ScoredModel(name, dtype)


def open_side(name: str, letter: str, is_server: bool, model: str | None, dtype: str, timeout: float) -> Side:
    if is_server:
        return Server(Client(name, letter, timeout, model))
    return _open_model(name, dtype)


def _lists_an_excuse(pairs: list[Pair], sides: list[Side], dtype: str | None, moe: bool) -> bool:
    """Whether a server lists quantised weights that could explain an error.

    Two servers with the same weights must agree in prefill. Their decoding is scored by a prefill, though, and
    llama.cpp's two ways through Q4_0 weights differ by 0.4 nats.
    """
    sizes = {side.bits_per_weight for side in sides}
    if not any(bits is not None and bits < QUANTISED_BELOW for bits in sizes):
        return False
    if len(sizes) > 1:
        return True
    reference, candidate = zip(*(pair for pair in pairs if not any(reply.is_decoded for reply in pair)), strict=True)
    return not compare_logprobs(reference, candidate, dtype, moe=moe).verdict.is_fault


def _judge(pairs: list[Pair], sides: list[Side], dtype: str | None, quantised: bool, moe: bool) -> Report:
    """A server that lists the size of its weights has said whether they are quantised, or else that they have 16 bits.

    Then it is held to float16, the stricter of the two 16-bit dtypes.
    """
    reference, candidate = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    moe = moe or any(side.has_routers for side in sides)
    quantised = quantised or _lists_an_excuse(pairs, sides, dtype, moe)
    report = compare_logprobs(reference, candidate, dtype, quantised, moe)
    for side in sides:
        bits = side.bits_per_weight
        if bits is None or bits > _WIDE_ABOVE or report.verdict == Verdict.NOISE:
            continue
        if bits >= QUANTISED_BELOW and dtype is None:
            in_float16 = compare_logprobs(reference, candidate, "float16", quantised, moe)
            report = in_float16 if in_float16.verdict == Verdict.NOISE else report
        report = report.adding(remarks=[f"{side.name} lists weights of {bits:.1f} bits each."])
    return report


def _listed(prompts: list[str]) -> str:
    if _PASSAGES.keys() <= set(prompts):
        prompts = ["the passages", *(name for name in prompts if name not in _PASSAGES)]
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


def _generate(
    reference: Side, candidate: Side, texts: dict[str, str | Chat], ids: list[list[int]], check: PromptCheck
) -> Generation | None:
    """The candidate generates if it is a server, and else the reference. Two models have no decoding of their own."""
    if isinstance(candidate, Server):
        generation = Generation(candidate, reference, server_is_candidate=True)
    elif isinstance(reference, Server):
        generation = Generation(reference, candidate, server_is_candidate=False)
    else:
        return None
    prompts_agree = not (check.faults or check.doubts)  # if they do not, only ids give both sides the same context
    prompts = [*zip(texts, texts.values(), ids, strict=True)][:_CONTINUED]
    for what, prompt, tokens in [*prompts, (SHORT_CHAT, CHATS[SHORT_CHAT], check.ids[SHORT_CHAT])]:
        if isinstance(prompt, str):
            generation.continue_text(prompt if prompts_agree else "", tokens, f"the reply to {what}")
        elif prompts_agree:
            generation.answer_chat(prompt, tokens, f"the reply to {what}", is_checked=what in check.same)
    with suppress(
        LabError
    ):  # a slow server may time out on this longest reply, and the report says it was not compared
        generation.call_a_tool()
    return generation


def _with_generation(report: Report, generation: Generation) -> Report:
    """The report already holds the logprobs of the generated tokens."""
    name, decoded = generation.server.name, report.coverage.decoded_tokens
    if decoded:
        remark = f"{name} also generated, and {decoded} positions of its decoding were scored on the other side."
        report = report.adding(remarks=[remark])
    else:
        sentence = f"Decoding was not tested, since {name} generated no second token that the other side could score."
        report = report.adding(doubt("decoding not tested", f"{sentence} Try another --text."))
    if isinstance(generation.other, Server) and not generation.tool_call_was_compared:
        report = replace(report, coverage=report.coverage + Coverage(not_exercised=["tool calls"]))
        report = report.adding(
            remarks=["No tool call was compared, since the two servers did not both make the same one."]
        )
    return report.adding(*generation.findings)


def _named(prompts: list[str | Chat]) -> dict[str, str | Chat]:
    if len(prompts) == 1:
        return {"the text": prompts[0]}
    return {f"text {number}": prompt for number, prompt in enumerate(prompts)} or _PASSAGES


def two_sides(
    reference: Side, candidate: Side, prompts: list[str | Chat], dtype: str | None, quantised: bool, moe: bool
) -> Report:
    """With no `prompts`, the built-in passages are scored."""
    texts = _named(prompts)
    check = check_prompts(reference, candidate, texts)
    ids = [check.ids[name] for name in texts]
    if not prompts and not any(ids):
        ids = reference.random_ids(len(texts)) or candidate.random_ids(len(texts)) or ids
    try:
        pairs, notes = score_both(reference, candidate, list(texts.values()), ids)
        generation = _generate(reference, candidate, texts, ids, check)
        pairs += generation.pairs if generation else []
        report = _judge(pairs, [reference, candidate], dtype, quantised, moe).adding(remarks=notes)
    except LabError as error:
        if not check.faults:
            raise
        return _with_prompts(Report(remarks=[f"No logprobs were compared. {error}"]), check)
    return _with_prompts(_with_generation(report, generation) if generation else report, check)


def file_and_model(
    a: str, b: str, file_is_first: bool, dtype: str | None, quantised: bool, moe: bool
) -> tuple[Report, dict[str, str]]:
    """The model is given the saved replies' own tokens. Returns the report, and the names for its provenance."""
    saved = replies.load(a if file_is_first else b)
    model = _open_model(b, dtype or "float32") if file_is_first else _open_model(a, "float32")
    replayed = [model.replay(reply) for reply in saved]
    sides = (saved, replayed) if file_is_first else (replayed, saved)
    report = compare_logprobs(*sides, dtype, quantised, moe or model.has_routers)
    own_tokens = "It was given the replies' own tokens, so their prompts were checked only for a doubled BOS."
    report = report.adding(remarks=[*model.notes, own_tokens])
    for sequence, reply in enumerate(saved):
        ids = model.ids_of(reply)
        if count := len(reply.generated):
            read = model.read_back(ids[:-count], ids[-count:])
            report = report.adding(*judge_saved(reply, read, f"sequence {sequence}"))
        right = model.with_one_bos(ids)
        expected, got = (ids, right) if file_is_first else (right, ids)
        if cause := token_difference(expected, got, model.names_of({*ids[:2], *right[:2]}), f"sequence {sequence}"):
            report = with_prompt_fault(report, cause)
            break
    names = (a, model.name) if file_is_first else (model.name, b)
    return report, {"model": model.name, "reference": names[0], "candidate": names[1]}
