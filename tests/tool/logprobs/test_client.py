import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from aria_tiny_lab import LabError
from aria_tiny_lab.tool.compare import compare
from aria_tiny_lab.tool.logprobs import client
from aria_tiny_lab.tool.logprobs.client import ATTEMPTS, Client


def echo(body):
    if "max_tokens" not in body or "prompt" not in body:
        return 404, {}  # it has completions alone
    words = [" next"] * body["max_tokens"]
    logprobs = {"tokens": words, "token_logprobs": [-0.31] * len(words)}
    logprobs["top_logprobs"] = [{" next": -0.31, " other": -1.77}] * len(words)
    if body.get("echo"):
        prompt = body["prompt"].split()
        logprobs["tokens"] = prompt + words
        logprobs["token_logprobs"] = [None] + [-0.31] * (len(prompt + words) - 1)
        logprobs["top_logprobs"] = [None] + [{" next": -0.31, " other": -1.77}] * (len(prompt + words) - 1)
    return 200, {"choices": [{"logprobs": logprobs}]}


def complete(server, timeout=60):
    return Client(f"{server.url}/v1", "A", timeout, "mock").api("/completions", {"prompt": "one two", "max_tokens": 1})


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body, wait=None):
        self.server.keys.append(self.headers["Authorization"])
        self.send_response(status)
        if wait:
            self.send_header("Retry-After", wait)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, {"data": [{"id": "mock"}]})

    def do_POST(self):
        self.server.posts += 1
        if answer := self.server.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))):
            self.reply(*answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("ARIA_LAB_API_KEY", "sk-secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.url, mock.answer, mock.keys, mock.posts = f"http://127.0.0.1:{mock.server_port}", echo, [], 0
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize("suffix", ["/", "/v1", "/v1/chat/completions"])
def test_both_servers_score_the_same_text_each_with_its_key(server, monkeypatch, suffix):
    monkeypatch.setenv("ARIA_LAB_API_KEY_B", "sk-other")
    report = compare(server.url, server.url + suffix, "one two three")
    assert report.verdict == "rounding noise" and report.coverage.decoded_tokens
    assert server.keys[:2] == ["Bearer sk-secret", "Bearer sk-other"] and len(set(server.keys)) == 2
    assert "sk-" not in f"{report}{report.provenance}"


def test_a_server_that_allows_fewer_logprobs_is_asked_for_fewer(server):
    server.answer = lambda body: (400, {"error": "at most 5"}) if body.get("logprobs", 0) > 5 else echo(body)
    assert compare(server.url, server.url, "one two").verdict == "rounding noise"


def test_a_busy_server_is_tried_again(server):
    server.answer = lambda body: (503, {}) if server.posts == 1 else echo(body)
    assert complete(server) and server.posts == 2


@pytest.mark.parametrize(
    ("status", "message", "posts"),
    [(500, "After 3 attempts", ATTEMPTS), (401, "Set ARIA_LAB_API_KEY", 1), (404, "HTTP 404", 1), (200, "bad key", 1)],
)
def test_retries_are_bounded_and_an_echoed_key_is_never_shown(server, status, message, posts):
    server.answer = lambda body: (status, {"error": "bad key sk-secret"})
    with pytest.raises(LabError, match=message) as caught:
        complete(server)
    assert "sk-secret" not in str(caught.value) and server.posts == posts
    with pytest.raises(LabError, match=message) as caught:
        compare(server.url, server.url)
    assert "sk-secret" not in str(caught.value)


def test_a_key_that_comes_back_escaped_is_not_shown(server, monkeypatch):
    monkeypatch.setenv("ARIA_LAB_API_KEY", 'ab"c/d+e')
    assert Client(server.url, "A").quoted(r"no ab\"c\/d\u002Be here") == "no [key] here"


def test_a_silent_server_times_out(server):
    done = threading.Event()
    server.answer = lambda body: done.wait(30) and None
    with pytest.raises(LabError, match="timed out after 0.2 s"):
        complete(server, 0.2)
    done.set()


def test_a_password_in_the_address_is_never_shown(server):
    server.answer = lambda body: None  # it hangs up
    with pytest.raises(LabError, match="cannot be reached") as caught:
        compare(*[server.url.replace("//", "//me:hunter2@")] * 2)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("header", ["7", "Thu, 01 Jan 1970 00:00:07 GMT"])
def test_retry_after_is_obeyed_unless_it_is_beyond_the_timeout(server, monkeypatch, header):
    waits = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=waits.append, time=lambda: 0))
    server.answer = lambda body: (429, {}, header) if server.posts % 2 else echo(body)
    assert complete(server) and waits == [0, 7]
    with pytest.raises(LabError, match="asks to wait 7 s"):
        complete(server, 3)


def test_headers_that_drip_do_not_outlast_the_timeout():
    stop, sent = threading.Event(), []

    def drip(listener):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nSlow: ")
            while len(sent) < 1000 and not stop.wait(0.02):
                sent.append(connection.send(b"a"))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, args=(listener,)).start()
        with pytest.raises(LabError, match="timed out after 0.5 s"):
            Client(f"http://127.0.0.1:{listener.getsockname()[1]}", "A", 0.5)
        stop.set()
    assert len(sent) < 1000


@pytest.fixture
def sent(monkeypatch):
    """Every request goes to a mock transport, and is kept in this list. /moved answers with a redirect."""
    requests = []

    def answer(request):
        requests.append(request)
        if request.url.path.startswith("/moved"):
            return httpx.Response(307, headers={"Location": "https://server.invalid/v1/models"})
        return httpx.Response(200, json={"data": [{"id": "mock"}]})

    real_client = httpx.Client
    mocked = {"transport": httpx.MockTransport(answer), "trust_env": False}
    monkeypatch.setattr(httpx, "Client", lambda **options: real_client(**options | mocked))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ambient")
    for name in ("ARIA_LAB_API_KEY", "ARIA_LAB_API_KEY_A"):
        monkeypatch.delenv(name, raising=False)
    return requests


@pytest.mark.parametrize(
    ("address", "is_sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://API.OpenAI.com:443", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.server.invalid/v1", False),
        ("https://server.invalid/api.openai.com", False),
        ("http://127.0.0.1:8000", False),
    ],
)
def test_openais_key_goes_only_to_openai_over_https(sent, address, is_sent):
    Client(address, "A")
    assert [request.headers.get("Authorization") for request in sent] == ["Bearer sk-ambient" if is_sent else None]


@pytest.mark.parametrize(("own_key", "header"), [("sk-own", "Bearer sk-own"), ("", None)])
@pytest.mark.parametrize("address", ["https://api.openai.com", "http://server.invalid"])
def test_the_labs_own_key_goes_to_any_server(sent, monkeypatch, address, own_key, header):
    monkeypatch.setenv("ARIA_LAB_API_KEY", own_key)
    Client(address, "A")
    assert sent[0].headers.get("Authorization") == header


def test_a_redirect_is_not_followed(sent):
    with pytest.raises(LabError, match="redirects the request"):
        Client("https://api.openai.com/moved/v1", "A")
    assert [request.url.host for request in sent] == ["api.openai.com"]
