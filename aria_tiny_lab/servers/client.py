"""Teacher-force a text on OpenAI-compatible servers."""

import ipaddress
import os
import re
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import httpx

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.progress import progress
from aria_tiny_lab.servers import replies
from aria_tiny_lab.servers.replies import Json, Reply

OWN_KEY, AMBIENT_KEY = "ARIA_LAB_API_KEY", "OPENAI_API_KEY"
ATTEMPTS = 3
_BACK_OFF_SECONDS = 0.5  # for each attempt so far
_BUSY = (408, 429, 500, 502, 503, 504)
# Ways to ask for the logprobs of a prompt, best first. Both servers must answer the same one.
_FORMS: tuple[dict[str, Json], ...] = (
    {"echo": True, "logprobs": 20, "return_tokens_as_token_ids": True},  # as text, tokens can overwrite each other
    {"echo": True, "logprobs": 5},
    {"prompt_logprobs": 5},
)


class _Unsupported(LabError):
    """The server is up, and does not answer this form of request."""


class _Answer(NamedTuple):
    status: int
    text: str
    retry_after: float  # seconds


def _retry_after(header: str) -> float:
    """It is given as seconds or as a date."""
    if header.strip().isdecimal():
        return float(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _key_variable(side: str) -> str:
    """An empty ARIA_LAB_API_KEY means that no key is sent."""
    if os.environ.get(f"{OWN_KEY}_{side}", "").strip():
        return f"{OWN_KEY}_{side}"
    return OWN_KEY if OWN_KEY in os.environ else AMBIENT_KEY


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
        self.key = os.environ.get(_key_variable(side), "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise LabError("The API key in the environment holds characters that a header cannot carry.")
        if self.key and _key_variable(side) == AMBIENT_KEY and not _is_loopback(url.host):
            how = ", over plain HTTP" if url.scheme == "http" else ""
            print(f"{AMBIENT_KEY} is sent to {self.name}{how}. Set {OWN_KEY} empty to send no key.", file=sys.stderr)
        self.model = model or self._only_model()

    def _exchange(self, http: httpx.Client, path: str, body: Json) -> _Answer:
        url, raw = self.url.copy_with(path=self.url.path + path), bytearray()
        with http.stream("POST" if body else "GET", url, json=body) as response:
            for chunk in response.iter_bytes():
                raw += chunk
                if len(raw) > replies.MAX_BYTES:
                    raise LabError(f"{self.name} sent more than {replies.MAX_BYTES // 2**20} MiB. Use a shorter text.")
        wait = _retry_after(response.headers.get("Retry-After", ""))
        return _Answer(response.status_code, raw.decode(errors="replace"), wait)

    def _attempt(self, path: str, body: Json) -> _Answer:
        """httpx limits each read and not their sum, so a thread does the reading while this one watches the clock."""
        answer: Future[_Answer] = Future()

        def exchange() -> None:
            try:
                answer.set_result(self._exchange(http, path, body))
            except Exception as error:
                answer.set_exception(error)

        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with httpx.Client(headers=headers, timeout=self.timeout, trust_env=not _is_loopback(self.url.host)) as http:
            threading.Thread(target=exchange, daemon=True).start()
            return answer.result(self.timeout)

    def _quoted(self, text: str) -> str:
        """A server may echo the key, escaped as JSON or not."""
        spellings = "".join(rf"(?:\\?{re.escape(c)}|\\u(?i:{ord(c):04x}))" for c in self.key)
        return one_line(re.sub(spellings, "[key]", text) if self.key else text, 200)

    def _request(self, path: str, body: Json = None) -> Json:
        wait = 0.0
        for attempt in range(ATTEMPTS):
            if wait > self.timeout:
                raise LabError(f"{self.name} is busy, and asks to wait {wait:.0f} s. Try later, or raise --timeout.")
            time.sleep(max(wait, _BACK_OFF_SECONDS * attempt))
            try:
                status, text, wait = self._attempt(path, body)
            except (httpx.TimeoutException, TimeoutError):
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
                raise LabError(f"{self.name} refused the request (HTTP {status}). Set {OWN_KEY} to its API key.")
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

    def score(self, text: str, form: dict[str, Json]) -> Reply:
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
