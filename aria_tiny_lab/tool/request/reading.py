"""Read OpenAI-style requests as people save them.

An image is never fetched: it is in the request, or in a file beside it.
"""

import base64
import binascii
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, StrictInt, model_validator

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import checked, read_text
from aria_tiny_lab.tool.logprobs.documents import Json, documents

MAX_BYTES = 32 * 2**20
MAX_REQUESTS = 1000
_MAX_PIXELS = 2**24
_TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(min_length=1)]
_Text = Annotated[str, Field(min_length=1)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")
    role: str
    content: str | list[dict[str, Any]] | None = None


class Request(BaseModel):
    """The fields that the stages know. A setting that is None was left to the server. Others are in `model_extra`."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)
    model: str | None = None
    # The prompt:
    prompt: _Text | _TokenIds | Annotated[list[_Text | _TokenIds], Field(min_length=1)] | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    # The sampler:
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[NonNegativeInt, float] | None = None
    allowed_token_ids: _TokenIds | None = None
    bad_words: list[str] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    # The text:
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt = 0
    stop: _Text | list[_Text] = []
    stop_token_ids: list[NonNegativeInt] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    stream: bool = False
    # The parser:
    include_reasoning: bool = True
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError('it needs either "prompt" or "messages"')
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        """A completion may have several, and a chat has none."""
        if self.prompt is None:
            return []
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt  # type: ignore[list-item, return-value]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


def request_of(body: Json) -> Request:
    """Clients write null for what they leave out."""
    return checked(Request, {name: value for name, value in body.items() if value is not None})


def image_parts(body: Json) -> Iterator[Json]:
    for message in body.get("messages") or ():
        if isinstance(message.get("content"), list):
            yield from (part for part in message["content"] if part.get("type") == "image_url")


def image_of(part: Json) -> Image.Image:
    """From a part whose image is a data URL."""
    try:
        encoded = part["image_url"]["url"].partition(",")[2]
        image = Image.open(io.BytesIO(base64.b64decode(encoded)))
        if image.width * image.height > _MAX_PIXELS:
            raise ValueError(f"it has over {_MAX_PIXELS:,} pixels")
        return image.convert("RGB")
    except (OSError, ValueError, binascii.Error, Image.DecompressionBombError) as error:
        raise ValueError(f"an image cannot be read ({one_line(str(error), 100)})") from error


def _as_data_url(address: str, folder: Path) -> str:
    """A request may come from someone else, so it can name no file outside its own folder."""
    if address.startswith("data:"):
        return address
    if "://" in address and not address.startswith("file://"):
        raise ValueError("an image is never fetched. Save it beside the request, and give its file name as the url")
    file = (folder / (unquote(address.removeprefix("file://")) if "://" in address else address)).resolve()
    if not file.is_relative_to(folder.resolve()) or not file.is_file():
        raise ValueError(f"the image {address!r} is not a file in the request's own folder")
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"the image {address!r} is over {MAX_BYTES // 2**20} MiB")
    kind = Image.registered_extensions().get(file.suffix.lower(), "png").lower()
    return f"data:image/{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"


def _whole(body: Json, folder: Path) -> Json:
    """The request as it would be sent, with its images inside it."""
    if not isinstance(body, dict):
        raise ValueError("it is not a JSON object")
    if isinstance(body.get("body"), dict):  # a line of the Batch API's input
        body = body["body"]
    body = body | (body.pop("extra_body", None) or {})  # as the arguments of OpenAI's client hold vLLM's own fields
    request = request_of(body)
    for message in request.messages or ():
        for part in message.content if isinstance(message.content, list) else ():
            if part.get("type") not in ("text", "image_url"):
                raise ValueError(f"it has a part of the type {part.get('type')!r}, and only text and images are judged")
    for part in image_parts(body):
        image = part["image_url"] if isinstance(part["image_url"], dict) else {"url": part["image_url"]}
        part["image_url"] = image | {"url": _as_data_url(str(image["url"]), folder)}
        image_of(part)
    return body


def read_requests(path: str | os.PathLike) -> list[Json]:
    """One request, a list of them, or one on each line."""
    bodies = list(documents(read_text(path, MAX_BYTES), str(path)))
    if not 0 < len(bodies) <= MAX_REQUESTS:
        raise LabError(f"{path} holds {len(bodies)} requests, and must hold from 1 to {MAX_REQUESTS}.")
    requests = []
    for number, body in enumerate(bodies):
        try:
            requests.append(_whole(body, Path(path).parent))
        except (ValueError, KeyError, TypeError) as error:
            which = f"Request {number} of {path}" if len(bodies) > 1 else str(path)
            reason = f"an image has no {error}" if isinstance(error, KeyError) else one_line(str(error))
            raise LabError(f"{which} is not a completions or chat request that can be judged: {reason}.") from error
    return requests
