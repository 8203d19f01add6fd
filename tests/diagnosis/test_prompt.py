import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import WORDS, small_model, word_tokenizer

from aria_tiny_lab import LabError, diagnose, record
from aria_tiny_lab.cli import run
from aria_tiny_lab.diagnosis.prompt import token_difference, tokens_of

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
