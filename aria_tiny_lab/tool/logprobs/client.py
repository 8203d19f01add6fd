"""Requests to one server: its address, its key, time limits and retries."""

import ipaddress
import os
import re
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import httpx

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.tool.logprobs.documents import MAX_BYTES, Json, documents, is_error

OWN_KEY, OPENAI_KEY = "ARIA_LAB_API_KEY", "OPENAI_API_KEY"
_OPENAI_HOST = "api.openai.com"
ATTEMPTS = 3
QUANTISED_BELOW = 15  # bits for each weight
_BACK_OFF_SECONDS = 0.5  # for each attempt so far
_BAD_REQUEST = (400, 422)
_NEEDS_A_KEY = (401, 403)
_NOT_FOUND = 404
SERVER_ERROR = 500  # also how llama.cpp refuses a chat that its template cannot take
_BUSY = (408, 429, 500, 502, 503, 504)
_ENDPOINT = re.compile(r"(/chat)?/completions$|/responses$|/models$")
_NATIVE_ENDPOINT = re.compile(r"/completion$|/api/(generate|chat)$")


class Refused(LabError):
    """The server is up, and does not answer this request."""

    def __init__(self, message: str, status: int = 200) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_of_the_form(self) -> bool:
        """Whether asking in another way may help."""
        return self.status in _BAD_REQUEST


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


def _is_openai(url: httpx.URL) -> bool:
    """Whether this is OpenAI's own API over HTTPS. Its regional hosts, such as eu.api.openai.com, count too."""
    is_its_host = url.host == _OPENAI_HOST or url.host.endswith(f".{_OPENAI_HOST}")
    return is_its_host and url.scheme == "https" and url.port is None  # httpx gives None for the default port


def _key_for(url: httpx.URL, side: str) -> str:
    """Many shells hold OPENAI_API_KEY for other programs, so no other server gets it. An empty key is not sent."""
    if key := os.environ.get(f"{OWN_KEY}_{side}", "").strip():
        return key
    if OWN_KEY in os.environ:
        return os.environ[OWN_KEY].strip()
    return os.environ.get(OPENAI_KEY, "").strip() if _is_openai(url) else ""


def _api_paths(path: str) -> list[str]:
    """Where the OpenAI API may lie, given a server's root, the API's own base, or one of its endpoints."""
    base = _NATIVE_ENDPOINT.sub("", _ENDPOINT.sub("", path))
    if base.endswith("/v1"):
        return [base]
    return [base, f"{base}/v1"] if _ENDPOINT.search(path) else [f"{base}/v1", base]


class Client:
    """`side` is "A" or "B": ARIA_LAB_API_KEY_A, if set, is for that server alone.

    With no `model`, the `preferred` one is asked if the server lists it, and otherwise its only one.
    """

    def __init__(
        self, address: str, side: str, timeout: float = 60, model: str | None = None, preferred: str | None = None
    ) -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL as error:
            raise LabError(f"Server {side}'s address is malformed. Write it as http://host:port.") from error
        self.url, self.timeout = url, timeout
        self._api_paths = _api_paths(url.path.rstrip("/"))
        self._root = self._api_paths[0].removesuffix("/v1")
        self._trusts_environment = not _is_loopback(url.host)  # for its proxy and certificates
        self._tls = httpx.create_ssl_context(trust_env=self._trusts_environment)  # slow to make, so it is made once
        self.name = f"{url.scheme}://{url.netloc.decode()}{self._root}"  # with no password or query
        self.key = _key_for(url, side)
        if not (self.key.isascii() and self.key.isprintable()):
            raise LabError("The API key in the environment holds characters that a header cannot carry.")
        self.about: Json = {}  # the model's entry in the server's list
        self.model = model or self._listed_model(preferred)

    def _exchange(self, http: httpx.Client, path: str, body: Json) -> _Answer:
        url, raw = self.url.copy_with(path=path), bytearray()
        with http.stream("POST" if body else "GET", url, json=body) as response:
            for chunk in response.iter_bytes():
                raw += chunk
                if len(raw) > MAX_BYTES:
                    raise LabError(f"{self.name} sent more than {MAX_BYTES // 2**20} MiB. Use a shorter text.")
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
        with httpx.Client(
            headers=headers,
            timeout=self.timeout,
            verify=self._tls,
            trust_env=self._trusts_environment,
            follow_redirects=False,  # so the key and the text go only to the address that was given
        ) as http:
            threading.Thread(target=exchange, daemon=True).start()
            return answer.result(self.timeout)

    def quoted(self, text: str) -> str:
        """A server may echo the key, escaped as JSON or not."""
        spellings = "".join(rf"(?:\\?{re.escape(c)}|\\u(?i:{ord(c):04x}))" for c in self.key)
        return one_line(re.sub(spellings, "[key]", text) if self.key else text, 200)

    def _read(self, text: str) -> list[Json]:
        """One JSON object, or the chunks of a stream."""
        try:
            found = list(documents(text, f"The answer of {self.name}"))
        except LabError as error:  # as from a web page that answers every path
            raise Refused(self.quoted(str(error)), _NOT_FOUND) from None
        if not found or any(is_error(each) or not isinstance(each, dict) for each in found):
            raise Refused(f"{self.name} answered HTTP 200: {self.quoted(text)}")
        return found

    def _request(self, path: str, body: Json = None) -> list[Json]:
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
                status, problem = 0, f"cannot be reached ({self.quoted(repr(error))})"
                continue
            if status == 200:
                return self._read(text)
            if status in _NEEDS_A_KEY:
                advice = f"Set {OWN_KEY} to its API key. {OPENAI_KEY} is sent only to https://{_OPENAI_HOST}."
                raise Refused(f"{self.name} refused the request (HTTP {status}). {advice}", status)
            if httpx.codes.is_redirect(status):
                raise Refused(f"{self.name} redirects the request (HTTP {status}). Give the final address.", status)
            problem = f"answered HTTP {status}: {self.quoted(text)}"
            if status not in _BUSY:
                raise Refused(f"{self.name} {problem}", status)
        message = f"After {ATTEMPTS} attempts, {self.name} {problem}"
        raise Refused(message, status) if status == SERVER_ERROR else LabError(message)

    def api(self, endpoint: str, body: Json = None) -> Json:
        return self.api_stream(endpoint, body)[0]

    def api_stream(self, endpoint: str, body: Json = None) -> list[Json]:
        """An endpoint of the OpenAI API. The first path that answers is kept."""
        refusals = []
        for path in self._api_paths:
            try:
                answer = self._request(path + endpoint, body and {"model": self.model} | body)
            except Refused as error:
                if error.status != _NOT_FOUND:
                    raise
                refusals.append(error)
            else:
                self._api_paths = [path]
                return answer
        raise refusals[0]

    def native(self, endpoint: str, body: Json) -> Json:
        """An endpoint of the server's own, beside that API. Empty if it has none such, or refuses this request."""
        try:
            return self._request(self._root + endpoint, {"model": self.model} | body)[0]
        except Refused:
            return {}

    def _listed_model(self, preferred: str | None) -> str:
        try:
            listed = self.api("/models")["data"]
            (self.about,) = [each for each in listed if each["id"] == preferred] or listed
            return str(self.about["id"])
        except Refused as error:
            if error.status == _NOT_FOUND:
                raise LabError(f"{error} Check the address, or name the model with --model.") from None
            raise
        except LabError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise LabError(f"{self.name} does not list exactly one model. Name one with --model.") from error

    @property
    def bits_per_weight(self) -> float | None:
        """llama.cpp lists its model's size."""
        with suppress(KeyError, TypeError, ZeroDivisionError):
            return 8 * self.about["meta"]["size"] / self.about["meta"]["n_params"]
        return None

    @property
    def lists_quantised_weights(self) -> bool:
        return (self.bits_per_weight or QUANTISED_BELOW) < QUANTISED_BELOW
