"""A report as a command's result, the files that `--text` names, and `compare`.

`compare` on two files must start quickly, so this imports no torch.
"""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.core.errors import LabError, positive_seconds
from aria_tiny_lab.core.files import read_text
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.logprobs.documents import Json, json_values
from aria_tiny_lab.tool.prompt import Chat, SavedText, is_chat
from aria_tiny_lab.tool.report import Report

_MAX_BYTES = 2**20
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# These fields of a request change the prompt's tokens, so its messages alone would give another prompt.
_TEMPLATE_FIELDS = ("tools", "documents", "chat_template", "chat_template_kwargs", "continue_final_message")

STATUS = {Verdict.NOISE: 0, Verdict.PRECISION: 1, Verdict.LOGIC: 1, Verdict.INCONCLUSIVE: 3}


def _prompt_in(value: Json, path: Path) -> str | Chat:
    """`value` is a text, a list of messages, or a request that holds either."""
    if isinstance(value, dict):
        for name in _TEMPLATE_FIELDS:
            if value.get(name):
                raise LabError(f'{path} has "{name}", which changes the prompt. --text reads only the messages.')
        value = value.get("messages", value.get("prompt"))
    if isinstance(value, str) and value.strip():
        return value
    if is_chat(value) and all(message.get("content") is not None or message.get("tool_calls") for message in value):
        return value
    raise LabError(
        f'{path} holds no prompt. Write a chat as a list of messages with a "role" and a "content", '
        "or save a plain text as a .txt file."
    )


def _prompts_in_json(text: str, path: Path) -> list[str | Chat]:
    values = list(json_values(text, str(path)))
    if is_chat(values):  # each line is one message
        return [_prompt_in(values, path)]
    return [_prompt_in(value, path) for value in values]


def _holds_a_chat(text: str, path: Path) -> bool:
    try:
        return any(map(is_chat, _prompts_in_json(text, path)))
    except LabError:
        return False


def _prompts_in_file(path: Path) -> list[str | Chat]:
    text = read_text(path, _MAX_BYTES)
    if not text.strip():
        raise LabError(f"{path} is empty.")
    if path.suffix.lower() in _JSON_SUFFIXES:
        return _prompts_in_json(text, path)
    if _holds_a_chat(text, path):
        raise LabError(f"{path} holds a chat as JSON, but is named as a plain text. Give it the suffix .json.")
    return [SavedText(text)]


def read_prompts(paths: Iterable[Path]) -> list[str | Chat]:
    """The prompts of all the files, in order. A JSON Lines file may hold several."""
    return [prompt for path in paths for prompt in _prompts_in_file(path)]


def result_of(report: Report, saving: bool) -> Result:
    data = {
        "verdict": report.verdict,
        "location": report.location,
        "site": report.site,
        "cause": report.cause,
        "cause_kind": report.cause_kind,
        "cause_numbers": report.cause_numbers,
        "trigger": report.trigger,
        "notes": report.notes,
        "workloads": list(map(asdict, report.workloads)),
        "stages": report.stages,
        "coverage": asdict(report.coverage),
        "provenance": report.provenance,
    }
    result = Result(repr(report).split("\n"), data, status=STATUS[report.verdict])
    if saving:
        result.tables = {"table": report.table}
        result.markdown = report.markdown
        result.figure = None if report.table.empty else report.figure
    return result


def compare(options: Namespace) -> Result:
    from aria_tiny_lab.tool.compare import compare

    timeout = positive_seconds(options.timeout, "--timeout")
    text = read_prompts([options.text]) if options.text else None
    report = compare(
        options.a,
        options.b,
        text,
        options.model,
        options.dtype,
        timeout,
        quantised=options.quantised,
        moe=options.moe,
        request=options.request,
    )
    return result_of(report, bool(options.out))
