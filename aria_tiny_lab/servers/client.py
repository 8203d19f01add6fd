"""Teacher-force a text on OpenAI-compatible servers."""

import os
import re
import time
from typing import Any

import httpx

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.progress import progress
from aria_tiny_lab.servers import replies
from aria_tiny_lab.servers.replies import Reply

KEYS = ("ARIA_LAB_API_KEY", "OPENAI_API_KEY")
ATTEMPTS = 3
_BUSY = (408, 429, 500, 502, 503, 504)
# Ways to ask for the logprobs of a prompt, best first. Both servers must answer the same one.
_FORMS: tuple[dict[str, Any], ...] = (
    {"echo": True, "logprobs": 20, "return_tokens_as_token_ids": True},  # as text, tokens can overwrite each other
    {"echo": True, "logprobs": 5},
    {"prompt_logprobs": 5},
)


class _Unsupported(LabError):
    """The server is up, and does not answer this form of request."""


class Client:
    """`side` is "A" or "B": ARIA_LAB_API_KEY_A, if set, is for that server alone."""

    def __init__(self, address: str, side: str, timeout: float = 60, model: str | None = None) -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL as error:
            raise LabError(f"Server {side}'s address is malformed. Write it as http://host:port.") from error
        path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self.url, self.timeout = url.copy_with(path=f"{path}/v1"), timeout
        self.name = f"{url.scheme}://{url.netloc.decode()}{path}"  # with no password or query
        self.key = next(filter(None, (os.environ.get(name, "").strip() for name in (f"{KEYS[0]}_{side}", *KEYS))), "")
        if not (self.key.isascii() and self.key.isprintable()):
            raise LabError("The API key in the environment holds characters that a header cannot carry.")
        self.model = model or self._only_model()

    def _attempt(self, path: str, body: dict[str, Any] | None) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        proxied = self.url.host not in ("localhost", "127.0.0.1", "::1")
        url, deadline, raw = self.url.copy_with(path=self.url.path + path), time.monotonic() + self.timeout, bytearray()
        with httpx.stream(
            "POST" if body else "GET", url, json=body, headers=headers, timeout=self.timeout, trust_env=proxied
        ) as response:
            for chunk in response.iter_bytes():
                raw += chunk
                if len(raw) > replies.MAX_BYTES:
                    raise LabError(f"{self.name} sent more than {replies.MAX_BYTES // 2**20} MiB. Use a shorter text.")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the reply is still arriving")
        return response.status_code, raw.decode(errors="replace")

    def _quoted(self, text: str) -> str:
        """A server may echo the key, escaped as JSON or not."""
        spellings = "".join(rf"(?:\\?{re.escape(c)}|\\u(?i:{ord(c):04x}))" for c in self.key)
        return one_line(re.sub(spellings, "[key]", text) if self.key else text, 200)

    def _request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        for attempt in range(ATTEMPTS):
            time.sleep(0.5 * attempt)
            try:
                status, text = self._attempt(path, body)
            except httpx.TimeoutException:
                raise LabError(f"{self.name} timed out after {self.timeout:g} s. Raise --timeout.") from None
            except httpx.HTTPError as error:
                problem = f"cannot be reached ({self._quoted(repr(error))})"
                continue
            problem = f"answered HTTP {status}: {self._quoted(text)}"
            if status == 200:
                found = next(replies.documents(text, f"The answer of {self.name}"), None)
                if replies.is_error(found):
                    raise LabError(f"{self.name} {problem}")
                return found
            if status in (401, 403):
                raise LabError(f"{self.name} refused the request (HTTP {status}). Set {KEYS[0]} to its API key.")
            if status not in _BUSY:
                raise (_Unsupported if status in (400, 422) else LabError)(f"{self.name} {problem}")
        raise LabError(f"After {ATTEMPTS} attempts, {self.name} {problem}")

    def _only_model(self) -> str:
        try:
            (entry,) = self._request("/models")["data"]
            return str(entry["id"])
        except LabError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise LabError(f"{self.name} does not list exactly one model. Name one with --model.") from error

    def score(self, text: str, form: dict[str, Any]) -> Reply:
        body = {"model": self.model, "prompt": text, "max_tokens": 1, "temperature": 0} | form
        answer = self._request("/completions", body)
        try:
            reply = replies.parse(answer, f"The answer of {self.name}")[0]
        except LabError as error:
            raise _Unsupported(self._quoted(str(error))) from None
        if len(reply.tokens) < 2:
            raise _Unsupported(f"{self.name} does not return the logprobs of a prompt. Compare saved replies instead.")
        return reply if reply.given else Reply(reply.tokens, reply.logprobs, len(reply.tokens) - 1)


def score_both(a: Client, b: Client, texts: list[str]) -> tuple[list[Reply], list[Reply]]:
    refusals = []
    for form in _FORMS:
        try:
            pairs = [(a.score(text, form), b.score(text, form)) for text in progress(texts, "Scoring", unit="text")]
            if any(type(ours.tokens[-1]) is not type(theirs.tokens[-1]) for ours, theirs in pairs):
                raise _Unsupported("One server names tokens by id, and the other by text.")
            return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]
        except _Unsupported as error:
            refusals.append(error)
    raise refusals[0]
