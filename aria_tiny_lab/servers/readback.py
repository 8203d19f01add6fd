"""Judge a generated reply against a model, which has a tokenizer and an EOS, but no answer of its own."""

from collections.abc import Iterator

from aria_tiny_lab.diagnosis.findings import Finding, doubt
from aria_tiny_lab.diagnosis.prompt import SPECIAL
from aria_tiny_lab.servers import sampler
from aria_tiny_lab.servers.answers import Answer
from aria_tiny_lab.servers.delivery import misspelt, wrong_stop
from aria_tiny_lab.servers.replies import Reply
from aria_tiny_lab.servers.side import Readback
from aria_tiny_lab.servers.spelling import PART_OF_A_CHARACTER

_CHANNELS = ("analysis", "assistant", "final")  # gpt-oss writes these words between its markers


def _without_markup(text: str) -> str:
    """A parser takes out the markers around the reasoning, and the white space beside them."""
    parts = [part.strip() for part in SPECIAL.split(text)]
    return "".join(part for part in parts if part not in _CHANNELS)


def _is_a_spelling(answer: Answer, spelt: str, may_be_cut: bool) -> bool:
    """A server holds back a character that is not complete yet, and cuts off a stop string."""
    text = answer.text or ""
    may_be_cut = may_be_cut or spelt.endswith(PART_OF_A_CHARACTER)
    if answer.reasoning or SPECIAL.match(spelt):
        text, spelt = _without_markup(answer.reasoning) + _without_markup(text), _without_markup(spelt)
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
