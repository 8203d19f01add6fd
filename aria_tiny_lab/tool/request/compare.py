"""`compare --request`: a user's own requests, put to a server or read beside their saved replies."""

from pathlib import Path

import torch

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.files import read_text
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.tool.logprobs.client import Client
from aria_tiny_lab.tool.logprobs.documents import MAX_BYTES, Json, documents
from aria_tiny_lab.tool.logprobs.replies import whole_replies
from aria_tiny_lab.tool.reference import require_room_for
from aria_tiny_lab.tool.report import Report
from aria_tiny_lab.tool.request.asking import ask_all
from aria_tiny_lab.tool.request.prompt import Prompter
from aria_tiny_lab.tool.request.reading import request_of
from aria_tiny_lab.tool.request.stages import Exchange, judge_exchanges


def _saved(path: str | Path, bodies: list[Json]) -> list[Exchange]:
    replies = whole_replies(list(documents(read_text(path, MAX_BYTES), str(path))), str(path))
    if len(replies) != len(bodies):
        raise LabError(f"{path} holds {len(replies)} replies, for {len(bodies)} requests. Give one for each, in order.")
    return [Exchange(body, [reply]) for body, reply in zip(bodies, replies, strict=True)]


def against_model(
    model: str, other: Client | str, bodies: list[Json], dtype: str | None, quantised: bool, moe: bool
) -> Report:
    """`other` is a server, or the file of its replies."""
    checkpoint = resolve(model)
    require_room_for(checkpoint, torch.float32)
    for body in bodies:  # a request that the model cannot take is refused before anything is sent
        Prompter(checkpoint).prompts(request_of(body), body)
    exchanges = ask_all(other, bodies) if isinstance(other, Client) else _saved(other, bodies)
    return judge_exchanges(checkpoint, checkpoint.load(), exchanges, dtype, quantised, moe)
