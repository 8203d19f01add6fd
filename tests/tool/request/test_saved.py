"""Saved replies, written by a small server of the tests' own, which can be told to make mistakes."""

import base64
import io
import json

import pytest
import talking
import torch
from PIL import Image
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from aria_tiny_lab import LabError
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.reply import Answer, ToolCall
from aria_tiny_lab.tool.compare import compare
from aria_tiny_lab.tool.request.parser import judge_parsed
from aria_tiny_lab.tool.request.reading import read_requests, request_of

TEXT = {"prompt": "The ferry left the harbour", "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return resolve(talking.write_model(tmp_path_factory.mktemp("model"), temperature=0.7))


@pytest.fixture(scope="module")
def serve(checkpoint):
    """It samples with transformers' own processors, which share no code with the judge."""
    model, words = checkpoint.load(), checkpoint.tokenizer

    @torch.no_grad()
    def reply(seed=0, temperature=0.7, top_k=999, top_p=1.0, min_p=0.0, repetition_penalty=1.0, max_tokens=40, **_):
        steps = [
            RepetitionPenaltyLogitsProcessor(repetition_penalty),
            TemperatureLogitsWarper(float(temperature or 1e-4)),
        ]
        process = LogitsProcessorList(
            [*steps, MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)]
        )
        prompt, tokens, tops, draw = words.encode(TEXT["prompt"]), [], [], torch.Generator().manual_seed(seed)
        for _ in range(max_tokens):
            ids = torch.tensor([prompt + tokens])
            logits = model(ids).logits[:, -1]
            tokens.append(torch.multinomial(process(ids, logits.clone()).softmax(-1), 1, generator=draw).item())
            logprobs = logits[0].log_softmax(-1)
            tops.append(
                {f"token_id:{each}": logprobs[each].item() for each in [*logprobs.topk(5).indices.tolist(), tokens[-1]]}
            )
        names = [f"token_id:{token}" for token in tokens]
        listed = {
            "tokens": names,
            "top_logprobs": tops,
            "token_logprobs": [top[name] for top, name in zip(tops, names, strict=True)],
        }
        text = words.decode(tokens, skip_special_tokens=True)
        return {
            "text": text,
            "logprobs": listed,
            "finish_reason": "length",
            "token_ids": tokens,
            "prompt_token_ids": prompt,
        }

    return reply


@pytest.fixture
def judge(checkpoint, tmp_path):
    def judged(request, choice):
        (tmp_path / "request.json").write_text(json.dumps(TEXT | request))
        (tmp_path / "reply.json").write_text(json.dumps({"choices": [choice]}))
        return compare(checkpoint.folder, tmp_path / "reply.json", request=tmp_path / "request.json")

    return judged


@pytest.mark.parametrize("seed", range(12))
def test_sound_sampling_is_clean(serve, judge, seed):
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    settings = {name: value for name, value in talking.random_request(seed).items() if name in names}
    report = judge(settings, serve(seed, **settings))
    assert report.verdict == "rounding noise", report


@pytest.mark.parametrize(
    ("asked", "served", "kind"),
    [
        ({"temperature": 0}, {"temperature": 1.0}, "wrong token"),
        ({"temperature": 1.5}, {"temperature": 0}, "temperature"),
        ({"temperature": 0.5}, {"temperature": 1.5}, "temperature"),
        ({"top_k": 2}, {}, "token not allowed"),
        ({"top_p": 0.3}, {}, "token not allowed"),
        ({"min_p": 0.5}, {}, "token not allowed"),
        ({"temperature": 2.0}, {"temperature": 2.0, "top_k": 5}, "server defaults"),
        ({}, {"temperature": 2.0}, "server defaults"),
        ({"temperature": 0, "repetition_penalty": 2.0}, {"temperature": 0}, "penalty"),
        ({"allowed_token_ids": [5, 6]}, {}, "banned token"),
    ],
)
def test_a_sampler_that_does_something_else_is_named(serve, judge, asked, served, kind):
    report = judge(asked, serve(**served))
    assert (report.location, report.cause_kind) == ("sampler", kind), report


def test_the_text_must_be_spelt_by_its_tokens_and_end_at_the_first_stop(serve, judge):
    choice = serve(temperature=0)
    request, text = {"temperature": 0}, choice["text"]
    assert judge(request, choice | {"text": text[:-3] + "!!!"}).cause_kind == "text"
    assert judge(request, choice | {"finish_reason": "stop"}).cause_kind == "stop"
    assert judge(request | {"max_tokens": 39}, choice).cause_kind == "stop"
    first, second = next(filter(str.isascii, text)), text[-1]
    stops, stopped = request | {"stop": [second, first]}, choice | {"finish_reason": "stop"}
    assert judge(stops, choice).cause_kind == "stop"
    assert judge(stops, stopped | {"text": text[: text.index(first) + 1]}).cause_kind == "stop"
    assert judge(request | {"stop": first}, stopped | {"text": text[: text.index(first)]}).verdict == "rounding noise"


def test_a_wrong_prompt_is_blamed_and_the_later_stages_are_judged_on_what_they_got(serve, judge):
    report = judge({"prompt": "The ferry left the harbour!"}, serve())
    assert report.location == "prompt" and report.stages["model"] == report.stages["sampler"] == "sound"


@pytest.mark.parametrize(
    ("request_", "lost", "stage"),
    [
        ({}, ["logprobs"], "model"),
        ({}, ["logprobs", "token_ids"], "text"),
        ({}, ["prompt_token_ids"], "prompt"),
        ({"response_format": {"type": "json_object"}}, [], "sampler"),
    ],
)
def test_a_stage_that_cannot_be_judged_is_named_and_is_not_clean(serve, judge, request_, lost, stage):
    report = judge(request_, {name: value for name, value in serve().items() if name not in lost})
    assert report.verdict == "inconclusive" and report.stages[stage] == "not judged"
    assert f"The {stage} stage" in str(report)


CALLS = [
    '<tool_call>\n{"name": "put", "arguments": {"line": " a ", "count": 2}}\n</tool_call>',
    '<|python_tag|>{"name": "put", "parameters": {"line": " a ", "count": 2}}',
    '[TOOL_CALLS]put[ARGS]{"line": " a ", "count": 2}',
    "<tool_call>\n<function=put>\n<parameter=line>\n a \n</parameter>\n<parameter=count>\n2\n</parameter>\n</function>",
    "<tool_call>put\n<arg_key>line</arg_key><arg_value> a </arg_value>"
    "<arg_key>count</arg_key><arg_value>2</arg_value></tool_call>",
    '<|python_start|>[put(line=" a ", count=2)]<|python_end|>',
]


def parsed(raw, text="", reasoning="", **calls):
    answer = Answer(
        text, reasoning, tuple(ToolCall(name, json.dumps(each)) for name, each in calls.items()), "stop", None, ()
    )
    finding = judge_parsed(raw, answer, request_of({"messages": talking.CHAT, "tools": talking.TOOLS}), "it")
    return finding and finding.kind


@pytest.mark.parametrize("raw", CALLS)
def test_a_call_is_read_in_each_common_syntax(raw):
    right = {"line": " a ", "count": 2}
    assert parsed(raw, put=right) is None
    for wrong in (right | {"line": "a"}, right | {"count": 3}, {"line": " a "}, right | {"more": 1}):
        assert parsed(raw, put=wrong) == "tool call"
    assert parsed(raw, other=right) == "tool call"


def test_reasoning_and_the_text_after_it_must_be_whole():
    raw = "<think>\nTwo and two.\n</think>\n\nFour."
    assert parsed(raw, "Four.", "Two and two.\n") is None
    assert parsed(raw, "Four.", "Two and") == parsed(raw, "our.", "Two and two.") == parsed(raw, "Four.") == "reasoning"
    assert parsed("<think>Cut o", "", "Cut o") is None
    assert parsed(f"<think>Hm.</think>{CALLS[0]}", CALLS[0], "Hm.") == "tool call"


def with_image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"max_tokens": 3}, 'either "prompt" or "messages"'),
        (TEXT | {"top_p": 7}, "top_p"),
        (TEXT | {"temperature": "hot"}, "temperature"),
        ({"messages": [{"content": "Hello"}]}, "role"),
        ([], "0 requests"),
        ("text", "not a JSON object"),
        (with_image("http://127.0.0.1:9/cat.png"), "never fetched"),
        (with_image("../cat.png"), "own folder"),
        (with_image("data:image/png;base64,AAAA"), "cannot be read"),
    ],
)
def test_a_malformed_request_gets_one_clear_line(tmp_path, request_, words):
    (tmp_path / "request.json").write_text(json.dumps(request_))
    with pytest.raises(LabError, match=words) as raised:
        read_requests(tmp_path / "request.json")
    assert "\n" not in str(raised.value)


def test_a_request_is_read_as_people_save_it(tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "my cat.png")
    lines = [TEXT | {"stop": None}, {"custom_id": "a", "body": TEXT}, {"extra_body": TEXT}, with_image("my cat.png")]
    (tmp_path / "requests.jsonl").write_bytes("\r\n".join(map(json.dumps, lines)).encode("utf-16"))
    *texts, chat = read_requests(tmp_path / "requests.jsonl")
    assert list(map(request_of, texts)) == [request_of(TEXT)] * 3
    encoded = chat["messages"][0]["content"][0]["image_url"]["url"].removeprefix("data:image/png;base64,")
    assert Image.open(io.BytesIO(base64.b64decode(encoded))).size == (3, 2)
