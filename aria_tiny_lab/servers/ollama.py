"""Ollama's /v1/completions wraps a text in the chat template and drops the logprobs, so its own endpoint is asked."""

from aria_tiny_lab.servers.client import Client
from aria_tiny_lab.servers.documents import Json
from aria_tiny_lab.servers.side import TOP


def gave(answer: Json) -> bool:
    """Whether an answer of the OpenAI API is Ollama's."""
    return answer.get("system_fingerprint") == "fp_ollama"


def generate(client: Client, text: str, tokens: int = 1) -> Json:
    """Greedy, without the penalty that Ollama applies by default. Empty from any other server."""
    body = {"prompt": text, "raw": True, "stream": False, "logprobs": True, "top_logprobs": TOP}
    options = {"num_predict": tokens, "temperature": 0, "repeat_penalty": 1}
    return client.native("/api/generate", body | {"options": options})
