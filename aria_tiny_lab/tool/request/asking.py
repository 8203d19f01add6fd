"""Send a user's request to a server as it is, and ask besides for what the stages need: its token ids and logprobs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.tool.logprobs.client import Client, Refused
from aria_tiny_lab.tool.logprobs.documents import Json
from aria_tiny_lab.tool.logprobs.replies import sequences
from aria_tiny_lab.tool.logprobs.side import TOP
from aria_tiny_lab.tool.request.reading import image_parts, request_of
from aria_tiny_lab.tool.request.stages import Exchange

_FEW = 5  # the most logprobs that OpenAI's completions allow
_WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
_ENOUGH_DRAWS = 100  # tokens. With fewer, even a temperature that is half the right one can pass
_MORE_DRAWS = {
    "n": 8,
    "max_tokens": 16,
    "max_completion_tokens": None,
    "min_tokens": 0,
    "stream": False,
    "stream_options": None,
}


def _forms(body: Json) -> Iterator[Json]:
    """Ways to ask, from the one that shows most to the request as it was saved."""
    for top, more in ((TOP, _WITH_IDS), (_FEW, _WITH_IDS), (_FEW, {})):
        yield body | ({"logprobs": True, "top_logprobs": top} if "messages" in body else {"logprobs": top}) | more
    yield body


def _ask(client: Client, body: Json) -> list[Json]:
    body = {name: value for name, value in body.items() if value is not None}
    *others, plain = _forms(body)
    endpoint = "/chat/completions" if "messages" in body else "/completions"
    for form in others:
        try:
            return client.api_stream(endpoint, form)
        except Refused as error:
            if not error.is_of_the_form:
                raise
    return client.api_stream(endpoint, plain)


def _prefill(client: Client, body: Json, reply: list[Json]) -> list[Json]:
    """The logprobs of the prompt are asked for apart, since asking for them changes how vLLM runs a request."""
    ids = sequences(reply, f"The answer of {client.name}")[0].prompt_ids
    if ids and len(ids) > 1 and not any(image_parts(body)):
        fields = {"prompt": ids, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": TOP} | _WITH_IDS
        with suppress(Refused):
            return client.api_stream("/completions", fields | {"model": body["model"]})
    return []


def ask_all(client: Client, bodies: Sequence[Json], adapter: str | None = None) -> list[Exchange]:
    """A few draws say little of a temperature, so a request that samples is asked again if they are too few.

    A request keeps its "model" only if that is the name of the `adapter`.
    """
    context = client.about.get("max_model_len")
    exchanges, sampled, draws = [], [], 0

    def ask(body: Json, with_prefill: bool) -> Exchange:
        has_adapter = adapter is not None and body.get("model") == adapter
        body = body | {"model": adapter if has_adapter else client.model}
        reply = _ask(client, body)
        return Exchange(body, reply, _prefill(client, body, reply) if with_prefill else [], context, has_adapter)

    for body in progress(bodies, "Asking", unit="request", delay=2):
        exchanges.append(ask(body, with_prefill=True))
        if request_of(body).temperature != 0:
            sampled.append(body)
            draws += sum(len(reply.generated) for reply in sequences(exchanges[-1].reply, client.name))
    if sampled and draws < _ENOUGH_DRAWS:
        without_tools = {"tool_choice": "none"} if sampled[0].get("tools") else {}  # a call would be cut off
        with suppress(Refused):
            exchanges.append(ask(sampled[0] | _MORE_DRAWS | without_tools | {"seed": None}, with_prefill=False))
    return exchanges
