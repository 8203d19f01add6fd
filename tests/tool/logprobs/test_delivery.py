"""What a saved reply delivers is judged too: its tokens, its text, its stop and its tool calls."""

import copy
import json
import math
import random

import pytest
from hypothesis import given, strategies as st

from aria_tiny_lab.tool.logprobs import delivery as readback, replies
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs
from aria_tiny_lab.tool.logprobs.side import Readback

WORDS = ["The", " sky", " is", " blue", " in", " 日本", ",", " and", " so", " is", " the", " sea"]
RIVALS = [" cat", " dog", " red", " hot"]
ARGUMENTS = {"line": "    pass\n", "count": 1}


def entry(text, logprob):
    return {"token": text, "bytes": list(text.encode()), "logprob": logprob}


def chat(words=WORDS, finish="length", **message):
    content = []
    for position, word in enumerate(words):
        top = [entry(text, -0.613 - (1.07 + position / 97) * rank) for rank, text in enumerate([word, *RIVALS])]
        content.append(top[0] | {"top_logprobs": top})
    message = {"role": "assistant", "content": "".join(words)} | message
    return {"choices": [{"message": message, "logprobs": {"content": content}, "finish_reason": finish}]}


def call(arguments=ARGUMENTS, name="put", finish="tool_calls", **spelling):
    function = {"name": name, "arguments": json.dumps(arguments, **spelling)}
    return chat(finish=finish, content=None, tool_calls=[{"id": f"call {spelling}", "function": function}])


def taking(rank, position, reply=None):
    """The reply with another of its listed tokens at that position, and the text to match."""
    reply = copy.deepcopy(reply or chat())
    (choice,) = reply["choices"]
    entries = choice["logprobs"]["content"]
    entries[position] |= entries[position]["top_logprobs"][rank]
    choice["message"]["content"] = "".join(each["token"] for each in entries)
    return reply


def with_fields(reply, **fields):
    return {"choices": [reply["choices"][0] | fields]}


def streamed(reply):
    """The text in halves, and each call's arguments a character at a time."""
    (choice,) = reply["choices"]
    text = choice["message"]["content"] or ""
    deltas = [{"content": text[:9]}, {"content": text[9:]}]
    for index, each in enumerate(choice["message"].get("tool_calls", ())):
        parts = [{"name": each["function"]["name"]}, *({"arguments": c} for c in each["function"]["arguments"])]
        deltas += [{"tool_calls": [{"index": index, "function": part}]} for part in parts]
    chunks = [{"delta": delta, "finish_reason": None} for delta in deltas]
    chunks.append({"delta": {}, "logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]})
    return [{"id": "a", "choices": [chunk]} for chunk in chunks]


def from_ollama(reply):
    (choice,) = reply["choices"]
    calls = [{"function": {"name": "put", "arguments": ARGUMENTS}} for _ in choice["message"].get("tool_calls", ())]
    message = {"content": choice["message"]["content"] or "", "tool_calls": calls}
    return {"message": message, "done": True, "done_reason": "stop", "logprobs": choice["logprobs"]["content"]}


THINKING = {"reasoning": "The sky is", "content": "blue"}
STOPPED = chat(WORDS[:9], "stop")


@pytest.mark.parametrize(
    ("reference", "candidate", "place", "kind"),
    [
        (chat(), taking(4, -1), "sampler", "wrong token"),
        (chat(), taking(4, 9), "sampler", "wrong token"),
        (chat(), chat(content="!!!!"), "text", "text"),
        (chat(), chat(content=None), "text", "text"),
        (chat(), chat(content="".join(WORDS).replace("日本", "\ufffd")), "text", "text"),
        (chat(), chat(content="".join(WORDS) + "<|im_end|>"), "text", "text"),
        (chat(), chat(content=" " + "".join(WORDS)), "text", "text"),
        (chat(), streamed(chat(content="".join(WORDS[1:]))), "text", "text"),
        (chat(), chat(finish="stop"), "text", "stop"),
        (chat(), STOPPED, "text", "stop"),
        (with_fields(STOPPED, stop_reason=None), with_fields(STOPPED, stop_reason="so"), "text", "stop"),
        (call(), call(finish="stop"), "text", "stop"),
        (call(), call(ARGUMENTS | {"line": "pass"}), "parser", "tool call"),
        (call(), call(ARGUMENTS | {"count": "1"}), "parser", "tool call"),
        (call(), call(ARGUMENTS | {"count": True}), "parser", "tool call"),
        (call(), call(name="get"), "parser", "tool call"),
        (call(), chat(), "parser", "tool call"),
        (call(), streamed(call({"line": "pass"})), "parser", "tool call"),
        (chat(**THINKING), chat(content="blue"), "parser", "reasoning"),
    ],
)
def test_a_wrong_delivery_is_a_logic_bug_at_its_stage(reference, candidate, place, kind):
    for sides in ((reference, candidate), (candidate, reference)):
        report = compare_logprobs(*sides)
        assert (report.verdict, report.location, report.cause_kind) == ("logic bug", place, kind), report


def test_the_report_shows_the_argument_that_lost_its_white_space():
    cause = compare_logprobs(call({"line": "    pass"}), call({"line": "pass"})).cause
    assert """'put({"line": "pass"})' for 'put({"line": "    pass"})'""" in cause


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (call(), call(indent=2, sort_keys=True)),
        (call(), call(ARGUMENTS | {"count": 1.0})),
        (call(), streamed(call())),
        (call(), from_ollama(call())),
        (STOPPED, from_ollama(STOPPED)),
        (chat(), streamed(chat())),
        (chat(**THINKING), chat(reasoning_content="\nThe sky is\n", content="\n\nblue")),
        (
            chat(finish="stop", content="The sky"),
            with_fields(chat(finish="stop", content="The sky"), stop_reason=" is"),
        ),
        (taking(2, 3), taking(2, 3)),
    ],
)
def test_the_same_delivery_in_another_spelling_is_clean(reference, candidate):
    assert compare_logprobs(reference, candidate).verdict == "rounding noise"


def test_returned_ids_must_be_those_of_the_logprobs():
    reply = chat()
    for position, each in enumerate(reply["choices"][0]["logprobs"]["content"]):
        each.update(token=f"token_id:{position}", top_logprobs=[])
    right, wrong = (with_fields(reply, token_ids=[*range(11), last]) for last in (11, 99))
    assert compare_logprobs(right, right).verdict == "rounding noise"
    assert compare_logprobs(right, wrong).location == "sampler"


def test_a_text_is_held_to_its_own_tokens_after_a_tie():
    tied = chat()
    tied["choices"][0]["logprobs"]["content"][-1]["top_logprobs"][1]["logprob"] = -0.613
    other = taking(1, -1, tied)
    assert compare_logprobs(tied, other).verdict == "rounding noise"
    other["choices"][0]["message"]["content"] = "!!!!"
    assert compare_logprobs(tied, other).location == "text"


@given(st.integers(0, 999), st.sampled_from([0.7, 1.0]))
def test_two_sampled_replies_are_no_fault(seed, temperature):
    draw, sides = random.Random(seed), [chat(), chat()]
    for side in range(2):
        for position, each in enumerate(chat()["choices"][0]["logprobs"]["content"]):
            weights = [math.exp(listed["logprob"] / temperature) for listed in each["top_logprobs"]]
            sides[side] = taking(draw.choices(range(5), weights)[0], position, sides[side])
    assert not compare_logprobs(*sides).verdict.is_fault


@pytest.mark.parametrize(
    ("spelt", "message", "is_right"),
    [
        ("<think>\nHm.\n</think>\n\nParis", {"reasoning": "\nHm.\n", "content": "\n\nParis"}, True),
        ("<think>\n\n</think>\n\nParis", {"reasoning": "\n\n", "content": "Paris"}, True),
        ("<think>\n\n</think>\n\nParis", {"content": "Paris"}, True),
        ("Hm, so", {"reasoning": "Hm, so", "content": None}, True),
        ("<|channel|>analysis<|message|>Hm.", {"reasoning": "Hm.", "content": None}, True),
        ("日本 \ufffd", {"content": "日本"}, True),
        ("<think>Hm.</think>Paris", {"reasoning": "Hm.", "content": None}, False),
        ("<think>Hm.</think>Paris", {"content": "Paris"}, False),
        ("日本語", {"content": "日\ufffd語"}, False),
    ],
)
def test_a_models_tokenizer_knows_what_a_parser_may_take_out(spelt, message, is_right):
    (reply,) = replies.parse(chat(**message), "The reply")
    findings = list(readback.judge_live(reply, Readback([spelt], [], None, False), "the reply"))
    assert [finding.place for finding in findings] == ([] if is_right else ["text"])
