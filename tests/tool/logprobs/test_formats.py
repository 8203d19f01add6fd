"""One generation, written as each server writes it, must read the same."""

import json
import random

import pytest
from hypothesis import given, settings, strategies as st

from aria_tiny_lab import LabError
from aria_tiny_lab.tool.logprobs.documents import documents
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs
from aria_tiny_lab.tool.logprobs.replies import parse_all

WORDS = [" the", " cat", "é", " 日本", "\n", " data:", ' "x"', "s", " on", " mat", "[DONE]", " a"]


def generation(seed=0, length=12, error=0.0):
    """For each position, the five best ids with their logprobs. The first was chosen."""
    rng, noise = random.Random(seed), random.Random(seed + 1)
    positions = []
    for _ in range(length):
        ids = rng.sample(range(len(WORDS)), 5)
        values = [-2 - 3 * rank - rng.random() + error * noise.choice((-1, 1)) for rank in range(5)]
        positions.append(list(zip(ids, values, strict=True)))
    return positions


def entries(positions, spell=lambda token: {}):
    def entry(token, logprob):
        return {"token": WORDS[token], "bytes": list(WORDS[token].encode()), "logprob": logprob} | spell(token)

    return [entry(*top[0]) | {"top_logprobs": [entry(*each) for each in top]} for top in positions]


def with_id(token):
    return {"id": token}


def events(bodies, end="data: [DONE]\n\n"):
    return "".join(f"data: {json.dumps(body, ensure_ascii=False)}\n\n" for body in bodies) + end


def chat(positions, spell=lambda token: {}, **fields):
    choice = {"index": 0, "message": {}, "logprobs": {"content": entries(positions, spell)}, "finish_reason": "length"}
    return {"id": "a", "choices": [choice]} | fields


def completion(positions, finish="length", spell=WORDS.__getitem__):
    logprobs = {
        "tokens": [spell(top[0][0]) for top in positions],
        "token_logprobs": [top[0][1] for top in positions],
        "top_logprobs": [{spell(token): value for token, value in top} for top in positions],
    }
    return {"id": "a", "choices": [{"index": 0, "logprobs": logprobs, "finish_reason": finish}]}


def chat_stream(positions):
    choices = [{"delta": {"role": "assistant"}, "finish_reason": None}]
    choices += [{"delta": {}, "logprobs": {"content": [each]}, "finish_reason": None} for each in entries(positions)]
    choices += [{"delta": {}, "logprobs": None, "finish_reason": "length"}]
    usage = {"id": "a", "choices": [], "usage": {"prompt_tokens": 7}}
    return ": keep-alive\n\n" + events([*({"id": "a", "choices": [choice]} for choice in choices), usage])


def response(positions):
    part = {"type": "output_text", "logprobs": entries(positions)}
    return {"object": "response", "error": None, "output": [{"type": "message", "content": [part]}]}


def response_stream(positions):
    bodies = [{"type": "response.created", "response": {"output": []}}]
    bodies += [{"type": "response.output_text.delta", "logprobs": [each]} for each in entries(positions)]
    bodies += [{"type": "response.completed", "response": response(positions)}]
    return "".join(f"event: {body['type']}\n{events([body], '')}" for body in bodies)


def llama_cpp(positions, stop=True):
    return {"index": 0, "content": "", "stop": stop, "completion_probabilities": entries(positions, with_id)}


def ollama(positions, done=True):
    return {"message": {"role": "assistant"}, "done": done, "logprobs": entries(positions)}


def batch(positions, name="request-1"):
    return {"custom_id": name, "response": {"status_code": 200, "body": chat(positions)}, "error": None}


def lines(*bodies):
    return "\n".join(map(json.dumps, bodies))


HEADERS = (
    "HTTP/1.1 100 Continue\n\nHTTP/2 200 \ncontent-type: application/json\ndate: Mon, 05 Jan 2026 10:00:00 GMT\n\n"
)
FORMATS = {
    "completion": lambda g: lines(completion(g)),
    "completion stream": lambda g: events([*(completion([top], None) for top in g[:-1]), completion(g[-1:])]),
    "chat stream": chat_stream,
    "curl -i": lambda g: HEADERS + lines(chat(g)),
    "curl -i of a stream": lambda g: HEADERS + chat_stream(g),
    "llama.cpp chat": lambda g: lines(chat(g, with_id)),
    "llama.cpp": lambda g: lines(llama_cpp(g)),
    "llama.cpp stream": lambda g: events([*(llama_cpp([top], False) for top in g), {"content": "", "stop": True}], ""),
    "Ollama": lambda g: lines(ollama(g)),
    "Ollama stream": lambda g: lines(*(ollama([top], False) for top in g), {"done": True}),
    "Responses": lambda g: lines(response(g)),
    "Responses stream": response_stream,
    "Batch": lambda g: lines(batch(g)),
    "vocabulary's spelling": lambda g: lines(completion(g, spell=lambda token: WORDS[token].replace(" ", "Ġ"))),
}


def read(text):
    return parse_all(list(documents(text, "x")), "x")


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=5)
@given(st.integers(0, 10**6), st.integers(1, 9))
def test_each_format_reads_as_the_chat_does_alone_or_appended_to_another(name, seed, length):
    first, second = generation(seed, length), generation(seed + 7, length)
    saved = FORMATS[name](first) + "\n" + FORMATS[name](second)
    report = compare_logprobs([chat(first), chat(second)], read(saved))
    assert report.verdict == "rounding noise" and report.coverage.comparisons == 2 * length


@pytest.mark.parametrize("name", FORMATS)
def test_a_fault_shows_in_each_format(name):
    assert compare_logprobs(chat(generation()), read(FORMATS[name](generation(error=1)))).verdict == "logic bug"


def test_a_stream_that_broke_off_is_never_clean():
    cut = chat_stream(generation()).split("\n\n")[:11]
    report = compare_logprobs(chat(generation()), read("\n\n".join(cut)))
    assert report.verdict == "inconclusive" and "3 of 12 positions" in str(report)


def test_ids_align_whatever_their_text():
    by_id = chat(generation(), lambda token: {"token": f"token_id:{token}"})
    respelt = chat(generation(), lambda token: {"id": token, "token": "?", "bytes": [63]})
    assert compare_logprobs(by_id, respelt).verdict == "rounding noise"
    with pytest.raises(LabError, match="by id alone, and the other by text alone"):
        compare_logprobs(by_id, chat(generation()))


def test_a_batch_is_paired_by_name_and_not_by_order():
    a, b = batch(generation(0), "one"), batch(generation(5), "two")
    assert compare_logprobs([a, b], [b, a]).verdict == "rounding noise"
    with pytest.raises(LabError, match="Only one side answers the request 'two'"):
        compare_logprobs([a, b], [a])


def echo(positions):
    body = completion(positions)
    logprobs = body["choices"][0]["logprobs"]
    logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
    return body


def test_a_server_that_ignored_echo_is_said_to_have():
    with pytest.raises(LabError, match="candidate has no logprobs of its prompt.*ignored `echo`"):
        compare_logprobs(echo(generation()), chat(generation()[-1:], with_id))


def test_saved_prompts_show_a_doubled_bos_and_their_lengths_a_doubt():
    once, twice = (chat(generation(), prompt_token_ids=ids) for ids in ([1, 8, 9], [1, 1, 8, 9]))
    assert compare_logprobs(once, twice).cause_kind == "doubled BOS"
    report = compare_logprobs(*(chat(generation(), usage={"prompt_tokens": count}) for count in (3, 4)))
    assert report.verdict == "inconclusive" and "doubled or missing BOS" in report.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("HTTP/1.1 503 Service Unavailable\nserver: x\n\n<html>", "server's error.*503"),
        (events([{"error": {"message": "out of memory"}}]), "server's error.*out of memory"),
        (lines({"custom_id": "a", "response": None, "error": {"code": "expired"}}), "server's error.*expired"),
        (lines({"content": "", "completion_probabilities": [{"prob": 1}]}), "post_sampling_probs"),
        (lines({"response": "a", "done": True}), "holds no logprobs"),
        (lines({"output": [{"type": "reasoning"}]}), "Turn reasoning off"),
        (chat_stream(generation())[:300], "not JSON"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(text, message):
    with pytest.raises(LabError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("error", "dtype", "undeclared", "declared"),
    [
        (0, None, "rounding noise", "rounding noise"),
        (0.12, "float16", "logic bug", "inconclusive"),
        (0.9, None, "logic bug", "inconclusive"),
    ],
)
def test_quantised_excuses_only_as_far_as_inconclusive(error, dtype, undeclared, declared):
    sides = chat(generation()), chat(generation(error=error))
    report = compare_logprobs(*sides, dtype)
    assert report.verdict == undeclared and ("--quantised" in str(report)) == report.verdict.is_fault
    assert compare_logprobs(*sides, dtype, quantised=True).verdict == declared


def test_quantised_does_not_excuse_a_stretch_that_stands_out_or_a_nan():
    sound, coarse = generation(length=80), generation(length=80, error=0.1)
    broken = coarse[:60] + generation(length=80, error=1.4)[60:]
    report = compare_logprobs(chat(sound), chat(broken), quantised=True)
    assert (report.verdict, report.location) == ("logic bug", "sequence 0, position 60")
    coarse[5] = [(token, float("nan")) for token, _ in coarse[5]]
    assert compare_logprobs(chat(sound), chat(coarse), quantised=True).verdict == "precision defect"
