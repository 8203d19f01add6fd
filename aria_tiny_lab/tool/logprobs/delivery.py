"""Judge what a reply delivers, against another reply or against a model's own tokenizer and EOS.

The same tokens must give the same text, the same stop and the same tool calls. No rounding can change these, so each
difference is a logic bug. Its place is the stage that made it: the sampler picks the tokens, the text stage spells them
and decides when to stop, and the parser splits off reasoning and tool calls.
"""

import os
import re
from collections.abc import Iterator, Sequence

from aria_tiny_lab.core.reply import UNSTATED, Answer, Reply
from aria_tiny_lab.tool.findings import Finding, doubt, logic_bug
from aria_tiny_lab.tool.logprobs import sampler
from aria_tiny_lab.tool.logprobs.alignment import first_difference
from aria_tiny_lab.tool.logprobs.side import Readback
from aria_tiny_lab.tool.logprobs.spelling import PART_OF_A_CHARACTER
from aria_tiny_lab.tool.logprobs.thresholds import CONFIDENT_LEAD
from aria_tiny_lab.tool.prompt import SPECIAL

TEXT, PARSER = "text", "parser"
_SHOWN = 30  # characters on each side of a difference
# What a token's own text does not show reliably: special tokens, line endings, and parts of a character.
_UNRELIABLE = re.compile(rf"{SPECIAL.pattern}|\\x[0-9a-f]{{2}}|[^ -~]")
_WORD_AFTER_A_SPACE = re.compile(r"\w \w")

_CHANNELS = ("analysis", "assistant", "final")  # gpt-oss writes these words between its markers


def contrast(expected: str, got: str) -> str:
    """Both texts around the first character at which they differ."""
    at = len(os.path.commonprefix([expected, got]))
    shown = slice(max(at - _SHOWN, 0), at + _SHOWN)
    return f"{got[shown]!r} for {expected[shown]!r}"


def wrong_stop(sentence: str) -> Finding:
    return logic_bug("stop", sentence).at(TEXT)


def _text_of(answer: Answer) -> str:
    """Parsers differ in how much of the white space around reasoning and tool calls they keep."""
    text = answer.text or ""
    if answer.finish_reason == "length":  # which may cut a character in two
        text = text.removesuffix(PART_OF_A_CHARACTER)
    if answer.reasoning:
        text = text.lstrip("\n")
    return text.rstrip() if answer.tool_calls else text


def _calls_of(answer: Answer) -> str:
    return "; ".join(f"{call.name}({call.arguments})" for call in answer.tool_calls) or "no call"


def _differences(a: Answer, b: Answer, is_echo: bool, what: str) -> Iterator[Finding]:
    """Between the answers of two replies that have the same tokens."""
    same = f"both sides generate the same tokens in {what}, but"
    if a.tool_calls != b.tool_calls:
        sentence = f"{same} the tool calls differ. The candidate has {contrast(_calls_of(a), _calls_of(b))}."
        yield logic_bug("tool call", sentence).at(PARSER)
    if a.reasoning.strip() != b.reasoning.strip():
        sentence = f"{same} the reasoning differs. The candidate has {contrast(a.reasoning, b.reasoning)}."
        yield logic_bug("reasoning", sentence).at(PARSER)

    expected, got = _text_of(a), _text_of(b)
    if is_echo and bool(a.token_ids) != bool(b.token_ids):  # with the ids, vLLM leaves the prompt out of the text
        length = min(len(expected), len(got))
        expected, got = expected[len(expected) - length :], got[len(got) - length :]
    if expected != got and None in (a.text, b.text):
        yield doubt("not compared", f"Only one side holds the text of {what}. Save both replies whole.")
    elif expected != got:
        yield logic_bug("text", f"{same} the text differs. The candidate has {contrast(expected, got)}.").at(TEXT)

    reasons = a.finish_reason, b.finish_reason
    if reasons[0] != reasons[1] and UNSTATED not in reasons:
        if None in reasons:
            yield doubt("not compared", f"One side never says why {what} ended, as when a stream breaks off.")
        else:
            yield wrong_stop(f"{same} the candidate's finish reason is {reasons[1]!r}, for {reasons[0]!r}.")
    elif a.stop_reason != b.stop_reason and UNSTATED not in (a.stop_reason, b.stop_reason):
        yield wrong_stop(f"{same} the candidate's stop reason is {b.stop_reason!r}, for {a.stop_reason!r}.")


def _could_end_at(reply: Reply, position: int) -> bool:
    """Whether a special token is nearly the best there. llama.cpp spells those as empty texts."""
    known = reply.logprobs[position]
    least = max(known.values(), default=0) - CONFIDENT_LEAD
    rivals = [str(reply.names.get(token, token)) for token, logprob in known.items() if logprob >= least]
    return any(not name or SPECIAL.fullmatch(name) for name in rivals)


def _one_stops_sooner(a: Reply, b: Reply, what: str) -> Iterator[Finding]:
    """Some servers list no logprobs for an EOS or a stop string, so a shorter list alone shows nothing."""
    short, long = sorted((a, b), key=lambda reply: len(reply.tokens))
    assert short.answer and long.answer
    if short.answer.finish_reason not in ("stop", "tool_calls") or not short.tokens:
        return
    if (_text_of(short.answer), short.answer.tool_calls) == (_text_of(long.answer), long.answer.tool_calls):
        return
    if not _could_end_at(long, len(short.tokens)):
        stops, goes_on = ("reference", "candidate") if short is a else ("candidate", "reference")
        yield wrong_stop(
            f"the {stops} stops {what} after {len(short.generated)} tokens, and the {goes_on} goes on after the same "
            "tokens. Compare their stop tokens and stop strings."
        )


def is_spelt_by_its_tokens(reply: Reply) -> bool:
    """Whether the text has what the tokens' own texts show reliably, in order. A stop string may be cut off."""
    assert reply.answer
    texts = ["".join(reply.pieces), reply.answer.text or "", reply.answer.reasoning]
    spelt, delivered, reasoning = (_UNRELIABLE.sub("", text).strip() for text in texts)
    if not _WORD_AFTER_A_SPACE.search(texts[0]) or not all(piece.isascii() and piece for piece in reply.pieces[:-1]):
        # SentencePiece drops the space of a token that is decoded alone, and a part of a character may lose its own.
        spelt, delivered, reasoning = (text.replace(" ", "") for text in (spelt, delivered, reasoning))
    if reply.answer.reasoning:  # the tokens also hold the markers that part it from the text
        return reasoning in spelt and delivered in spelt
    return delivered == spelt or (reply.answer.finish_reason == "stop" and spelt.startswith(delivered))


def misspelt(reply: Reply, spelt: str, what: str) -> Finding:
    assert reply.answer
    difference = contrast(spelt, reply.answer.text or "")
    return logic_bug("text", f"the text of {what} is not what its tokens spell. It has {difference}.").at(TEXT)


def _after_parting(a: Reply, b: Reply, what: str) -> Iterator[Finding]:
    """Each text can still be held to its own tokens, if the reference shows that this server spells them plainly."""
    assert a.answer and b.answer
    if a.spells_its_tokens and b.spells_its_tokens and is_spelt_by_its_tokens(a):
        if not is_spelt_by_its_tokens(b):
            yield misspelt(b, "".join(b.pieces), f"the candidate's {what}")
    elif any(_differences(a.answer, b.answer, a.holds_prompt, what)):
        yield doubt("not compared", f"The two sides generate other tokens in {what}, so its text was not compared.")


def judge_answers(a: Reply, b: Reply, what: str) -> Iterator[Finding]:
    """`a` and `b` answer the same request, and name their tokens alike."""
    if not (a.answer and b.answer):
        return
    ids = a.answer.token_ids, b.answer.token_ids
    lists_its_tokens = len(a.tokens) > a.given
    if first_difference(a, b) is not None:
        yield from _after_parting(a, b, what)
    elif len(a.tokens) != len(b.tokens):
        yield from _one_stops_sooner(a, b, what)
    elif lists_its_tokens or (all(ids) and ids[0] == ids[1]):
        yield from _differences(a.answer, b.answer, a.holds_prompt, what)
    elif any(_differences(a.answer, b.answer, a.holds_prompt, what)):
        yield doubt("not compared", f'The answers differ after {what}, and have no logprobs. Ask with "logprobs" too.')


def _judge_parting(a: Reply, b: Reply, sequence: int) -> Iterator[Finding]:
    """Where two greedy replies part, each has taken its own first choice, and their logprobs show the rest."""
    parting = first_difference(a, b)
    if parting is None:
        return
    for side, reply, witness in (("candidate", b, a), ("reference", a, b)):
        if sampler.shortfall(reply, parting):
            yield sampler.judge_worse_token(reply, parting, witness, f"the {side}'s sequence {sequence}")
            return


def judge_saved_answers(pairs: Sequence[tuple[Reply, Reply]]) -> Iterator[Finding]:
    for sequence, (a, b) in enumerate(pairs):
        if not (a.answer and b.answer):
            continue
        yield from _judge_parting(a, b, sequence)
        for side, reply in (("candidate", b), ("reference", a)):
            if wrong_id := sampler.judge_returned_ids(reply, f"the {side}'s sequence {sequence}"):
                yield wrong_id
        yield from judge_answers(a, b, f"sequence {sequence}")


def without_markup(text: str) -> str:
    """A parser takes out the markers around the reasoning, and the white space beside them."""
    parts = [part.strip() for part in SPECIAL.split(text)]
    return "".join(part for part in parts if part not in _CHANNELS)


def _is_a_spelling(answer: Answer, spelt: str, may_be_cut: bool) -> bool:
    """A server holds back a character that is not complete yet, and cuts off a stop string."""
    text = answer.text or ""
    may_be_cut = may_be_cut or spelt.endswith(PART_OF_A_CHARACTER)
    if answer.reasoning or SPECIAL.match(spelt):
        text, spelt = without_markup(answer.reasoning) + without_markup(text), without_markup(spelt)
    text, spelt = (each.replace(PART_OF_A_CHARACTER, "") for each in (text, spelt))
    return text == spelt or (may_be_cut and spelt.startswith(text))


def _judge_text(reply: Reply, readback: Readback, may_be_cut: bool, what: str) -> Iterator[Finding]:
    assert reply.answer
    if reply.answer.tool_calls:
        advice = "To judge them, compare with the reply of a server that you trust."
        yield doubt("not compared", f"The tool calls of {what} were not compared, since a model parses none. {advice}")
        return
    spellings = readback.spellings + (readback.echoes if reply.holds_prompt else [])
    is_spelt = any(_is_a_spelling(reply.answer, spelt, may_be_cut) for spelt in spellings)
    if spellings and reply.answer.text is not None and not is_spelt:
        yield misspelt(reply, spellings[0], what)


def _past_the_end(reply: Reply, readback: Readback, what: str) -> str | None:
    """The sentence for a reply that is not stopped by an EOS that it holds."""
    assert reply.answer
    if readback.first_eos is None:
        return None
    is_last = readback.first_eos == len(reply.generated) - 1
    if is_last and reply.answer.finish_reason != "length":
        return None
    return f"token {readback.first_eos} of {what} is the model's EOS, and the server does not stop for it."


def _early_stop(reply: Reply, readback: Readback, what: str) -> Iterator[Finding]:
    assert reply.answer
    if reply.answer.finish_reason == "stop" and not readback.could_end:
        yield wrong_stop(
            f"{what} is said to have stopped after {len(reply.generated)} tokens, but the model has no EOS there."
        )


def judge_live(reply: Reply, readback: Readback, what: str) -> Iterator[Finding]:
    """For a reply to our own request, which had no stop string."""
    yield from _judge_text(reply, readback, False, what)
    if sentence := _past_the_end(reply, readback, what):
        yield wrong_stop(sentence)
    yield from _early_stop(reply, readback, what)


def judge_saved(reply: Reply, readback: Readback, what: str) -> Iterator[Finding]:
    """For a reply whose request is not known. It may have had a temperature, a stop string or `ignore_eos`."""
    if not (reply.answer and reply.generated):
        return
    if worse := sampler.not_first_choices(reply):
        yield sampler.judge_worse_token(reply, worse[0], reply, what)
    if wrong_id := sampler.judge_returned_ids(reply, what):
        yield wrong_id
    may_have_a_stop_string = reply.answer.finish_reason == "stop" and reply.answer.stop_reason is not None
    yield from _judge_text(reply, readback, may_have_a_stop_string, what)
    if sentence := _past_the_end(reply, readback, what):
        yield doubt("past the EOS", f'The reply is right only if it was asked with "ignore_eos": {sentence}')
    if not may_have_a_stop_string:
        yield from _early_stop(reply, readback, what)
