import json
import math
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from aria_tiny_lab import LabError
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.tool.logprobs import replies
from aria_tiny_lab.tool.logprobs.replies import load, parse

TOPS = [None, {" b": -2.0, " c": -0.5, " gone": -9999.0}]
COMPLETION = {"choices": [{"logprobs": {"tokens": ["é", " b"], "token_logprobs": [None, -2.0], "top_logprobs": TOPS}}]}
PARSED = Reply(["é", " b"], [{}, {" b": -2.0, " c": -0.5, " gone": -math.inf}])
KEYS = st.sampled_from(
    [
        "choices",
        "logprobs",
        "tokens",
        "token_logprobs",
        "top_logprobs",
        "content",
        "token",
        "logprob",
        "prompt_logprobs",
        "7",
    ]
)
JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


def test_an_echoed_completion_has_no_first_entry_and_marks_missing_values():
    assert parse(COMPLETION, "x") == [PARSED]


def test_a_prompt_that_is_given_in_both_forms_counts_once():
    both = COMPLETION["choices"][0] | {"prompt_logprobs": [None, {"3": {"logprob": -2.0}}]}
    assert parse({"choices": [both]}, "x") == [Reply(PARSED.tokens, PARSED.logprobs, given=2)]


def test_chat_tokens_that_decode_alike_are_told_apart_by_their_bytes():
    halves = [{"token": "\ufffd", "bytes": [byte], "logprob": value} for byte, value in ((230, -1.0), (231, -2.0))]
    (reply,) = parse({"choices": [{"logprobs": {"content": [halves[0] | {"top_logprobs": halves}]}}]}, "x")
    assert reply.logprobs == [{"\\xe6": -1.0, "\\xe7": -2.0}]


@pytest.mark.parametrize("chat", [False, True])
def test_prompt_logprobs_find_the_prompts_token_even_with_sorted_keys(chat):
    best = {"3": {"logprob": -0.1, "rank": 1}}
    entries = {"prompt_logprobs": [None, best | {"9": {"logprob": -8.0, "rank": 2}}, best]}
    (reply,) = parse({"choices": [{}]} | entries if chat else {"choices": [entries]}, "x")
    assert (reply.tokens[1], reply.logprobs[1], reply.given) == (9, {3: -0.1, 9: -8.0}, 3)


def test_shuffled_keys_never_name_the_wrong_token():
    entry = {key: {"logprob": -rank, "rank": rank} for key, rank in (("5", 2), ("9", 3), ("7", 1))}
    assert parse({"choices": [{"prompt_logprobs": [None, entry]}]}, "x")[0].tokens == [replies.UNKNOWN] * 2


def test_token_ids_are_read_as_ids():
    body = {"choices": [{"logprobs": {"tokens": ["token_id:12"], "token_logprobs": [-1]}}]}
    assert parse(body, "x")[0].tokens == [12]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["{0}\r\n\r\n{0}\r\n", "[{0}, {0}]"])
@pytest.mark.parametrize("indent", [None, 2])
def test_files_are_read_as_people_save_them(tmp_path, encoding, layout, indent):
    text = layout.format(json.dumps(COMPLETION, indent=indent, ensure_ascii=False))
    (tmp_path / "r").write_bytes(text.encode(encoding))
    assert load(tmp_path / "r") == [PARSED, PARSED]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('{"choices": [', "not JSON"),
        pytest.param("[" * 100_000, "nested more deeply", id="deep"),
        ('{"error": {"message": "busy"}}', "server's error.*busy"),
        ('{"choices": [{"text": "a", "logprobs": null}]}', "holds no logprobs"),
        (json.dumps(COMPLETION).replace("-0.5", "17.5"), "they are logits"),
    ],
)
def test_a_file_that_is_no_reply_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "r").write_text(text)
    with pytest.raises(LabError, match=message):
        load(tmp_path / "r")


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "r").open("wb") as file:
        file.truncate(replies.MAX_BYTES + 1)
    with pytest.raises(LabError, match="limit is 64 MiB"):
        load(tmp_path / "r")


@given(JSON, JSON, JSON)
def test_any_json_gives_aligned_replies_or_a_clear_error(tokens, own, other):
    for choice in (other, {"logprobs": {"tokens": tokens, "token_logprobs": own}}, {"prompt_logprobs": other}):
        with suppress(LabError):
            assert all(len(reply.tokens) == len(reply.logprobs) for reply in parse({"choices": [choice]}, "x"))
