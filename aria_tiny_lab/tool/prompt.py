"""Do two sides make the same tokens of one prompt? A replay cannot tell, since it feeds both the same tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any, cast

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.tool.findings import Finding, doubt, logic_bug
from aria_tiny_lab.tool.report import Report

Token = int | str  # its id, or its text
Chat = list[dict[str, str]]
Text = str | Chat | Sequence[str | Chat]  # one prompt, or several
Names = Mapping[Token, str]  # the text of ids, where it is known
PLACE = "prompt"
BOS_KINDS = ("doubled BOS", "added BOS", "missing BOS")
SPECIAL = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]")  # how tokenizers spell their special tokens
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = re.compile(rf"\d\d?{_MONTH}\d{{4}}|{_MONTH}\d\d?,\d{{4}}|\d{{4}}-\d\d-\d\d")  # with no spaces
_SHOWN = 8  # tokens, of a longer stretch


class SavedText(str):
    """A prompt from a text file, where an editor may have changed the line endings and added a last one."""


def is_chat(prompt: object) -> bool:
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return all(isinstance(message, dict) and "role" in message for message in prompt)


def as_prompts(text: Text) -> list[str | Chat]:
    prompts = list(text) if isinstance(text, list | tuple) and not is_chat(text) else [text]
    if not all(isinstance(prompt, str) or is_chat(prompt) for prompt in prompts):
        raise LabError('Give the text as a string, or as a chat: a list of messages with a "role" and a "content".')
    return cast(list[str | Chat], prompts)


def tokens_of(tokenizer: Any, prompt: str | Chat) -> list[int]:
    """What a transformers tokenizer makes of a text, or of a chat that awaits its answer."""
    if isinstance(prompt, str):
        return tokenizer(prompt, verbose=False)["input_ids"]
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]


def _spelt(tokens: Sequence[Token], names: Names) -> str:
    words = []
    for token in tokens[:_SHOWN]:
        name = token if isinstance(token, str) else names.get(token)
        words.append(f"id {token}" if name is None else repr(name))
    if len(tokens) > _SHOWN:
        words.append(f"and {len(tokens) - _SHOWN} more")
    return " ".join(words)


def _could_be_bos(tokens: Sequence[Token], names: Names) -> bool:
    """One token that is special, or whose text is not known."""
    if len(tokens) != 1:
        return False
    name = tokens[0] if isinstance(tokens[0], str) else names.get(tokens[0])
    return not name or bool(SPECIAL.fullmatch(name))


def _first_change(expected: list[Token], got: list[Token]) -> tuple[int, list[Token], list[Token]]:
    """Where they part, and what is lost and added there before they agree again."""
    pairs = enumerate(zip(expected, got, strict=False))
    at = next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(expected), len(got)))
    expected, got = expected[at:], got[at:]
    _, _, lost, _, added = SequenceMatcher(None, expected, got, autojunk=False).get_opcodes()[0]
    return at, expected[:lost], got[:added]


def _at_the_start(at: int, lost: list[Token], added: list[Token], first: Token, names: Names) -> tuple[str, str] | None:
    """The kind and the words, if the change is one BOS more or fewer."""
    changed = lost + added
    if not _could_be_bos(changed, names):
        return None
    bos = _spelt(changed, names)
    if at == 1 and changed == [first]:
        side, other = ("candidate", "reference") if added else ("reference", "candidate")
        return "doubled BOS", f"a doubled BOS: the {side} starts with {bos} twice, and the {other} once"
    if at == 0 and added:
        return "added BOS", f"the candidate adds a BOS, {bos}, so a prompt that has its own would get it doubled"
    if at == 0:
        return "missing BOS", f"the candidate lacks the reference's BOS, {bos}"
    return None


def _differ_only_in_a_date(expected: Sequence[Token], got: Sequence[Token], names: Names) -> bool:
    """Some chat templates write today's date, and the two sides may have read different clocks."""
    texts = ["".join(str(names.get(token, token)) for token in tokens) for tokens in (expected, got)]
    ours, theirs = (text.replace(" ", "") for text in texts)
    return ours != theirs and _DATE.sub("a date", ours) == _DATE.sub("a date", theirs)


def token_difference(
    expected: Sequence[Token], got: Sequence[Token], names: Names, what: str, of_a_chat: bool = False
) -> Finding | None:
    """None if they are the same. `what` names the prompt, as in "the text"."""
    if list(expected) == list(got):
        return None
    if of_a_chat and _differ_only_in_a_date(expected, got, names):
        return doubt(
            "date", f"The tokens of {what} differ only in a date. Run both sides on one day, in one time zone."
        )
    at, lost, added = _first_change(list(expected), list(got))
    kind = "chat template" if of_a_chat else "tokens"
    if expected and (at_the_start := _at_the_start(at, lost, added, expected[0], names)):
        kind, change = at_the_start
    elif lost and added:
        change = f"the candidate has {_spelt(added, names)} for the reference's {_spelt(lost, names)}"
    elif added:
        change = f"the candidate adds {_spelt(added, names)}"
    else:
        change = f"the candidate lacks {_spelt(lost, names)}"
    sentence = f"{change}. The tokens of {what} part at position {at}, and number {len(got)} against {len(expected)}."
    if kind == "chat template":
        sentence += " Compare the two chat templates."
    return logic_bug(kind, sentence, position=at, added=len(added), lost=len(lost))


def with_prompt_fault(report: Report, fault: Finding) -> Report:
    """The prompt comes first, so it becomes the report's fault. What the same tokens showed is kept as a note."""
    if report.coverage.comparisons:
        place = f" at {report.location}" if report.location else ""
        same_tokens = f"Given the same tokens on both sides, the verdict is: {report.verdict}{place}."
        report = replace(report, remarks=[same_tokens, *report.remarks])
    return report.preceded_by(fault.at(PLACE))
