"""Put a stream's chunks together again, into the reply that would have come without streaming."""

from aria_tiny_lab.core.reply import TEXT_FIELDS
from aria_tiny_lab.tool.logprobs.documents import Json

_OF_THE_PROMPT = ("usage", "prompt_logprobs", "prompt_token_ids", "custom_id")


def _is_unfinished(choice: Json) -> bool:
    return "finish_reason" in choice and not choice["finish_reason"]


def _add_fields(whole: Json, chunk: Json) -> None:
    whole.update({name: chunk[name] for name in _OF_THE_PROMPT if chunk.get(name)})


def _add_tool_call(calls: list[Json], part: Json) -> None:
    """OpenAI sends a call in parts that share an index. A call with no index is whole."""
    index = part.get("index")
    call = next((call for call in calls if index is not None and call.get("index") == index), None)
    if call is None:
        calls.append(part)
        return
    function = call["function"]
    joined_parts = {name: (function.get(name) or "") + (text or "") for name, text in part["function"].items()}
    calls[calls.index(call)] = call | {"function": function | joined_parts}


def _add_message(whole: Json, chunk: Json) -> None:
    if chunk.get("restates"):
        whole["message"] = {}
    delta = chunk.get("delta") or {"content": chunk.get("text")}
    for name in TEXT_FIELDS:
        if delta.get(name) is not None:
            message = whole.setdefault("message", {})
            message[name] = message.get(name, "") + delta[name]
    for part in delta.get("tool_calls") or ():
        calls = whole.setdefault("message", {}).setdefault("tool_calls", [])
        _add_tool_call(calls, part | {"function": part.get("function") or {}})


def _add_choice(whole: Json, chunk: Json) -> None:
    _add_fields(whole, chunk)
    _add_message(whole, chunk)
    whole["finish_reason"] = chunk.get("finish_reason")
    if "stop_reason" in chunk:
        whole["stop_reason"] = chunk["stop_reason"]
    if chunk.get("token_ids"):
        whole.setdefault("token_ids", []).extend(chunk["token_ids"])
    for name, entries in (chunk.get("logprobs") or {}).items():
        if not entries:
            continue
        if chunk.get("restates"):
            whole["logprobs"][name] = []
        whole["logprobs"].setdefault(name, []).extend(entries)


class _Stream:
    def __init__(self) -> None:
        self.body: Json = {"choices": []}
        self.choices: dict[int, Json] = {}  # by index

    def goes_on_with(self, chunk: Json) -> bool:
        """Not if it is a whole message, or belongs to a choice that has finished."""
        if any("message" in choice for choice in chunk["choices"]):
            return False
        known = [self.choices.get(choice.get("index", 0)) for choice in chunk["choices"]]
        return all(choice is None or _is_unfinished(choice) for choice in known)

    def add(self, chunk: Json) -> None:
        _add_fields(self.body, chunk)
        for choice in chunk["choices"]:
            index = choice.get("index", 0)
            if index not in self.choices:
                self.choices[index] = {"index": index, "logprobs": {}}
                self.body["choices"].append(self.choices[index])
            _add_choice(self.choices[index], choice)


def _is_chunk(body: Json) -> bool:
    if any("message" in choice for choice in body["choices"]):
        return False
    if "id" in body and any(map(_is_unfinished, body["choices"])):  # a completion's chunk has no delta
        return True
    return all("delta" in choice for choice in body["choices"])


def joined(bodies: list[Json]) -> list[Json]:
    """Whole replies pass as they are. Streams are told apart by their ids, and else by where each finishes."""
    whole = []
    streams: dict[str | None, _Stream] = {}
    for body in bodies:
        stream = streams.get(body.get("id"))
        if stream and stream.goes_on_with(body):
            stream.add(body)
        elif _is_chunk(body):
            stream = streams[body.get("id")] = _Stream()
            stream.add(body)
            whole.append(stream.body)
        else:
            whole.append(body)
    return whole
