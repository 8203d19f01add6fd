"""Stage 1: which tokens should a request's prompt be, by the model's own template and tokenizer?"""

import copy
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from torch import Tensor

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.tool.findings import Finding, logic_bug
from aria_tiny_lab.tool.logprobs.documents import Json
from aria_tiny_lab.tool.prompt import token_difference
from aria_tiny_lab.tool.request.reading import Request, image_of, image_parts


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    pixels: dict[str, Tensor] = field(default_factory=dict)  # the model's further inputs, if there are images


def _with_parsed_arguments(messages: list[Json]) -> list[Json]:
    """The API holds an earlier call's arguments as a JSON text, and templates expect them as an object."""
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls") or ()):
        with suppress(KeyError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return messages


def _as_parts(content: Json) -> list[Json]:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)
    return [{"type": "image"} if part["type"] == "image_url" else part for part in parts]


def _as_text(content: Json) -> str:
    return "\n".join(part.get("text", "") for part in _as_parts(content))


def _spellings_of_messages(request: Request, has_images: bool) -> Iterator[list[Json]]:
    """A message's content is a text or a list of parts, and a server passes whichever its template takes."""
    messages = _with_parsed_arguments([message.model_dump() for message in request.messages or ()])
    for spell in (_as_parts,) if has_images else (_as_text, _as_parts):
        yield [message | {"content": spell(message["content"])} for message in messages]


def _spellings_of_tools(request: Request) -> Iterator[list[Json] | None]:
    """vLLM writes out the fields that a tool leaves out, as null. With a choice of "none", tools may be dropped."""
    yield request.tools
    if request.tools:
        blank = {"name": None, "description": None, "parameters": None}
        yield [{"type": "function", "function": blank | tool.get("function", {})} for tool in request.tools]
    if request.tools and request.tool_choice == "none":
        yield None


class Prompter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @property
    def tokenizer(self) -> Any:
        if self.checkpoint.tokenizer is None:
            raise LabError(f"{self.checkpoint.name} has no tokenizer, so it cannot read a request.")
        return self.checkpoint.tokenizer

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor

        if getattr(self.checkpoint.config, "vision_config", None) is None:
            raise LabError(f"The request has an image, and {self.checkpoint.name} has no vision tower.")
        return AutoProcessor.from_pretrained(self.checkpoint.folder, trust_remote_code=False)

    def _rendered(self, request: Request, has_images: bool) -> list[str]:
        """Each text that the template may rightly give."""
        has_own = self.tokenizer.chat_template or request.chat_template
        if not (has_own or getattr(self.checkpoint.config, "vision_config", None)):
            raise LabError(f"The request is a chat, and {self.checkpoint.name} has no chat template.")
        templater = self._processor if has_images or not has_own else self.tokenizer
        options = request.model_dump(include={"documents", "chat_template", "reasoning_effort"}, exclude_none=True)
        options |= request.model_dump(include={"add_generation_prompt", "continue_final_message"})
        options |= request.chat_template_kwargs or {}
        texts, errors = [], []
        for messages, tools in itertools.product(
            _spellings_of_messages(request, has_images), _spellings_of_tools(request)
        ):
            try:
                text = templater.apply_chat_template(messages, tools=tools, tokenize=False, **options)
            except (TemplateError, TypeError, ValueError, AttributeError) as error:
                errors.append(error)
                continue
            has_printed_a_list = any(
                message["content"] and isinstance(message["content"], list) and str(message["content"]) in text
                for message in messages
            )
            if not has_printed_a_list:
                texts.append(text)
        if not texts:
            reason = one_line(errors[0]) if errors else "it prints a message's parts as a list"
            raise LabError(f"The model's chat template cannot take this request: {reason}")
        return list(dict.fromkeys(texts))

    def _with_images(self, text: str, body: Json) -> Prompt:
        images = list(map(image_of, image_parts(body)))
        inputs = self._processor(text=[text], images=images, return_tensors="pt", add_special_tokens=False)
        pixels = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        pixels.pop("attention_mask", None)
        return Prompt(pixels.pop("input_ids")[0].tolist(), pixels)

    @quiet_transformers()
    def prompts(self, request: Request, body: Json, which: int = 0) -> list[Prompt]:
        """Each prompt that would be right, the plainest first. `which` picks one of a completion's several."""
        if request.prompts:
            prompt = request.prompts[which]
            if isinstance(prompt, str):
                return [
                    Prompt(self.tokenizer.encode(prompt, add_special_tokens=request.add_special_tokens is not False))
                ]
            if max(prompt) >= self.checkpoint.text_config.vocab_size:
                raise LabError(f"The request has token {max(prompt)}, which {self.checkpoint.name} does not have.")
            return [Prompt(prompt)]
        has_images = any(image_parts(body))
        texts = self._rendered(request, has_images)
        if has_images:
            return [self._with_images(text, body) for text in texts]
        return [
            Prompt(self.tokenizer.encode(text, add_special_tokens=bool(request.add_special_tokens))) for text in texts
        ]


def prompt_used(right: list[Prompt], reply: Reply) -> Prompt:
    """The prompt that the server had, as far as its reply shows."""
    if reply.prompt_ids:
        return next(
            (prompt for prompt in right if prompt.ids == reply.prompt_ids), Prompt(reply.prompt_ids, right[0].pixels)
        )
    return next((prompt for prompt in right if len(prompt.ids) == reply.prompt_length), right[0])


def judge_prompt(right: list[Prompt], reply: Reply, tokenizer: Any, is_chat: bool, what: str) -> Finding | None:
    used = prompt_used(right, reply)
    if used.ids not in [prompt.ids for prompt in right]:
        nearest = min(right, key=lambda prompt: abs(len(prompt.ids) - len(used.ids)))
        names = {token: tokenizer.decode([token]) for token in {*nearest.ids, *used.ids}}
        return token_difference(nearest.ids, used.ids, names, what, is_chat)  # type: ignore[arg-type]
    if reply.prompt_length not in (None, len(used.ids)):
        sentence = (
            f"the server makes {reply.prompt_length} tokens of {what}, and the model's own tokenizer {len(used.ids)}."
        )
        return logic_bug("chat template" if is_chat else "tokens", sentence)
    return None
