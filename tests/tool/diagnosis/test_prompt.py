import json

import pytest
from hypothesis import given, strategies as st
from support import WORDS, small_model, word_tokenizer

from aria_tiny_lab import LabError, diagnose, record
from aria_tiny_lab.cli import run
from aria_tiny_lab.cli.judging import read_prompts
from aria_tiny_lab.tool.diagnose import text_fault
from aria_tiny_lab.tool.prompt import token_difference, tokens_of

TEXT = " ".join(["<s>", *WORDS[:12]])
CHAT = [{"role": "user", "content": " ".join(WORDS[20:30])}]
TOKENS = st.lists(st.integers(0, 4), max_size=8)


@pytest.fixture(scope="module")
def model():
    return small_model()


@pytest.fixture(scope="module")
def tokenizer():
    return word_tokenizer()


@given(TOKENS, TOKENS)
def test_any_difference_is_found_where_the_tokens_first_part(expected, got):
    cause = token_difference(expected, got, {}, "the text")
    assert (cause is None) == (expected == got)
    if cause:
        at = cause.numbers["position"]
        assert expected[:at] == got[:at] and expected[at : at + 1] != got[at : at + 1]
        assert cause.numbers["added"] + cause.numbers["lost"] > 0


@pytest.mark.parametrize(
    ("prompt", "change", "kind", "words"),
    [
        (TEXT, lambda ids: [ids[0], *ids], "doubled BOS", "candidate starts with '<s>' twice"),
        (TEXT, lambda ids: ids[1:], "missing BOS", "lacks the reference's BOS"),
        (TEXT, lambda ids: ids[:-2], "tokens", "lacks 'w10' 'w11'"),
        (CHAT, lambda ids: ids[:-1], "chat template", "lacks '<bot>'"),
    ],
)
def test_a_wrong_prompt_is_a_fault_once_the_text_is_given(model, tokenizer, prompt, change, kind, words):
    trace = record(model, [change(tokens_of(tokenizer, prompt))])
    assert diagnose(model, trace).verdict == "rounding noise"
    report = diagnose(model, trace, text=prompt, tokenizer=tokenizer)
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", "prompt", kind)
    assert words in report.cause


def test_padding_and_decoded_tokens_are_not_the_prompts(model, tokenizer):
    texts = [TEXT, "w5 w6 w7"]
    long, short = (tokens_of(tokenizer, text) for text in texts)
    padding = [0] * (len(long) - len(short))
    mask = [[1] * len(long), padding + [1] * len(short)]
    trace = record(model, [long, padding + short], attention_mask=mask, decode_steps=2)
    assert diagnose(model, trace, text=texts, tokenizer=tokenizer).verdict == "rounding noise"
    assert "sequence 1" in diagnose(model, trace, text=[TEXT, "w5 w7"], tokenizer=tokenizer).cause
    with pytest.raises(LabError, match="it has 2, and you gave 1"):
        diagnose(model, trace, text=TEXT, tokenizer=tokenizer)
    with pytest.raises(LabError, match="tokenizer too"):
        diagnose(model, trace, text=texts)


def test_the_command_reads_a_text_or_a_chat(model, tokenizer, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    record(model, [tokens_of(tokenizer, CHAT)]).save(tmp_path / "trace")
    files = {"chat.json": json.dumps({"messages": CHAT}), "text.txt": TEXT + "\r\n", "bad.json": "[1]", "cut.json": "["}
    statuses = []
    for name, content in files.items():
        (tmp_path / name).write_text(content, "utf-8-sig")
        statuses.append(run(["diagnose", str(tmp_path), str(tmp_path / "trace"), "--text", str(tmp_path / name)]))
    out, err = capsys.readouterr()
    assert statuses == [0, 1, 2, 2]
    assert "logic bug at prompt" in out and "a list of messages" in err and "is not JSON" in err


class Characters:
    """A tokenizer with a token for each character, so that every line ending counts."""

    def __call__(self, text, verbose):
        return {"input_ids": list(text.encode())}

    def decode(self, ids):
        return bytes(ids).decode()


@pytest.mark.parametrize(
    ("asked", "saved", "is_blamed"),
    [
        ("one\ntwo", "one\ntwo\n", False),
        ("one\ntwo", "one\r\ntwo\r\n", False),
        ("one\ntwo\n", "one\ntwo\n", False),
        ("one\ntwo\n", "one\ntwo\n\n", False),
        ("one\r\ntwo", "one\r\ntwo", False),
        ("one\r\ntwo\r\n", "one\r\ntwo\r\n", False),
        ("one\r\ntwo\nthree\r", "one\r\ntwo\nthree\r", False),
        ("one\ntwo\n", "one\ntwo", True),
        ("one\ntwo", "one\ntwo\n\n", True),
        ("one\ntwo", "one two\n", True),
        ("one two", "one\ntwo", True),
    ],
)
def test_a_files_line_endings_are_not_blamed_and_a_lost_line_is(model, tmp_path, asked, saved, is_blamed):
    (tmp_path / "prompt.txt").write_bytes(saved.encode())
    trace = record(model, [list(asked.encode())])
    assert bool(text_fault(trace, read_prompts([tmp_path / "prompt.txt"]), Characters())) == is_blamed


def test_a_string_in_python_is_taken_exactly(model):
    assert text_fault(record(model, [list(b"one")]), "one\n", Characters()).kind == "tokens"


@pytest.mark.parametrize(
    ("name", "values", "prompts"),
    [
        ("chat.json", [CHAT], [CHAT]),
        ("chat.JSONL", [CHAT[0], CHAT[0]], [CHAT * 2]),
        ("chats.jsonl", [{"messages": CHAT}, CHAT], [CHAT, CHAT]),
        ("request.json", [{"prompt": "one\n", "max_tokens": 1}], ["one\n"]),
        ("numbers.txt", [[1, 2]], ["[1, 2]"]),
    ],
)
def test_json_files_give_their_prompts(tmp_path, name, values, prompts):
    (tmp_path / name).write_text("\r\n".join(map(json.dumps, values)), "utf-16")
    assert read_prompts([tmp_path / name]) == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", "", "is empty"),
        ("blank.jsonl", " \r\n", "is empty"),
        ("none.json", '{"messages": []}', "holds no prompt"),
        ("mute.jsonl", '{"role": "user"}', "holds no prompt"),
        ("tools.json", json.dumps({"messages": CHAT, "tools": [{}]}), 'has "tools"'),
        ("chat.txt", json.dumps(CHAT), "Give it the suffix .json"),
    ],
)
def test_a_file_with_no_clear_prompt_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(LabError, match=message):
        read_prompts([tmp_path / name])


@pytest.mark.parametrize(
    ("ours", "theirs", "is_fault"),
    [
        ("Date: 31 Dec 2026", "Date: 01 Jan 2027", False),
        ("It is December 31, 2026.", "It is January 1, 2027.", False),
        ("2026-12-31", "2027-01-01", False),
        ("Date: 31 Dec 2026", "Date: ", True),
        ("Date: 31 Dec 2026", "Date:  31 Dec 2026", True),
    ],
)
def test_a_templates_date_alone_is_no_fault(ours, theirs, is_fault):
    assert token_difference(list(ours), list(theirs), {}, "a chat", True).is_fault == is_fault
