"""Compare two sides by their outputs. Each is a server, a model, or a file of saved replies.

Two files need neither torch nor an HTTP library, so those are imported only where a side calls for them.
"""

import os
import re
from dataclasses import replace
from enum import Enum
from pathlib import Path

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.named_models import BUILT_IN
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.tool.logprobs import replies
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs
from aria_tiny_lab.tool.prompt import Chat, Text, as_prompts
from aria_tiny_lab.tool.report import Report

_DEVICE = "unknown: only outputs were seen"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/.*)?")
_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".sse", ".txt", ".log")


class _Kind(Enum):
    SERVER = "server"
    MODEL = "model"
    FILE = "file"


def _kind(side: str, other: str) -> _Kind:
    """A name that is not on the disk is a hub id, unless it looks like a file's."""
    if side.lower().startswith(("http://", "https://")):
        return _Kind.SERVER
    if os.path.isdir(os.path.expanduser(side)):
        return _Kind.MODEL
    if os.path.exists(side):
        return _Kind.FILE
    if _HOST_AND_PORT.fullmatch(side):
        raise LabError(f"Write a server's address with its scheme, as http://{side}.")
    is_beside_a_file = os.path.isfile(other) and os.path.dirname(side) == os.path.dirname(other)
    could_be_a_file = side.lower().endswith(_FILE_SUFFIXES) or is_beside_a_file
    if side in BUILT_IN or (_HUB_ID.fullmatch(side) and not could_be_a_file):
        return _Kind.MODEL
    return _Kind.FILE


def _stripped(prompts: list[str | Chat]) -> list[str | Chat]:
    prompts = [prompt.strip() if isinstance(prompt, str) else prompt for prompt in prompts]
    if not (prompts and all(prompts)):
        raise LabError("The text is empty.")
    return prompts


def _compare_files(a: str, b: str, dtype: str | None, quantised: bool, moe: bool) -> Report:
    reference = replies.load(a)
    report = compare_logprobs(reference, replies.load(b), dtype, quantised, moe)
    if report.verdict.is_fault and not any(reply.holds_prompt or reply.prompt_ids for reply in reference):
        return report.adding(
            remarks=["These replies do not hold their prompts. Make sure that both had the same ones."]
        )
    return report


def _shown(side: str) -> str:
    """An address may hold a password or a key."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", side) if "://" in side else side


def _compare_requests(
    sides: list[str],
    kinds: list[_Kind],
    path: str | Path,
    model: str | None,
    dtype: str | None,
    timeout: float,
    quantised: bool,
    moe: bool,
) -> Report:
    from aria_tiny_lab.tool.logprobs.client import Client
    from aria_tiny_lab.tool.request.reading import read_requests

    bodies = read_requests(path)
    if kinds.count(_Kind.MODEL) != 1:
        raise LabError(
            "A request is judged against the model itself. Give the model as A, and a server or its saved replies as B."
        )
    reference = kinds.index(_Kind.MODEL)
    other: Client | str = sides[1 - reference]
    if _Kind.SERVER in kinds:
        other = Client(sides[1 - reference], "BA"[reference], timeout, model, preferred=bodies[0].get("model"))
        quantised = quantised or other.lists_quantised_weights

    from aria_tiny_lab.tool.request.compare import against_model

    return against_model(sides[reference], other, bodies, dtype, quantised, moe)


def compare(
    a: str | Path,
    b: str | Path,
    text: Text | None = None,
    model: str | None = None,
    dtype: str | None = None,
    timeout: float = 60,
    *,
    quantised: bool = False,
    moe: bool = False,
    request: str | Path | None = None,
) -> Report:
    """`a` is the reference. Servers and models are teacher-forced on `text`, or on the built-in passages.

    `text` is a string, a chat, or a list of them. `moe` says that the model has routers, where no side's config can.
    `request` is a file of the user's own requests, which are followed through their stages.
    """
    a, b = str(a), str(b)
    kinds = [_kind(a, b), _kind(b, a)]
    if set(kinds) == {_Kind.SERVER, _Kind.FILE}:
        raise LabError("Give two server addresses (http://...) or two files, not one of each. Either may be a model.")
    if _Kind.FILE in kinds and (text is not None or model is not None):
        raise LabError("--text and --model are for servers. Saved replies are compared as they are.")
    if _Kind.SERVER not in kinds and model is not None:
        raise LabError("--model says which model to ask a server for, and neither side is a server.")
    if request is not None:
        if text is not None:
            raise LabError("Give --request or --text, and not both.")
        report = _compare_requests([a, b], kinds, request, model, dtype, timeout, quantised, moe)
        names = {"reference": _shown(a), "candidate": _shown(b)}
        return replace(report, provenance=provenance(_DEVICE, dtype=dtype, quantised=quantised, moe=moe) | names)
    prompts = [] if text is None else _stripped(as_prompts(text))
    if set(kinds) == {_Kind.FILE}:
        report = _compare_files(a, b, dtype, quantised, moe)
        about = provenance(_DEVICE, None, dtype, reference=a, candidate=b, quantised=quantised, moe=moe)
        return replace(report, provenance=about)

    from aria_tiny_lab.tool.logprobs import compare_live

    if _Kind.FILE in kinds:
        report, names = compare_live.file_and_model(a, b, kinds[0] == _Kind.FILE, dtype, quantised, moe)
    else:
        reference = compare_live.open_side(a, "A", kinds[0] == _Kind.SERVER, model, "float32", timeout)
        candidate = compare_live.open_side(b, "B", kinds[1] == _Kind.SERVER, model, dtype or "float32", timeout)
        if _Kind.SERVER not in kinds:
            dtype = dtype or "float32"
        report = compare_live.two_sides(reference, candidate, prompts, dtype, quantised, moe)
        names = {"model": reference.model, "reference": reference.name, "candidate": candidate.name}
    return replace(report, provenance=provenance(_DEVICE, dtype=dtype, quantised=quantised, moe=moe) | names)
