"""Against a mirror on loopback that serves files and cannot list them."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import ROOT

from aria_tiny_lab.core.models import hub

COMMIT = "ab" * 20
NO_PAUSES = "import time; time.sleep = lambda _: None"  # between the client's retries


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        content = self.server.files.get(name)
        if name in self.server.failures:
            content = None
        self.send_response(self.server.failures.get(name, 404 if content is None else 200))
        if content is not None:
            self.send_header("X-Repo-Commit", COMMIT if revision == "main" else revision)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path):
    def python(*arguments, offline="0"):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        settings |= {"HF_HUB_OFFLINE": offline, "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        settings["ARIA_LAB_CACHE"] = str(tmp_path / "lab")
        return subprocess.run([sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True)

    def fetch(repo, offline="0", **options):
        listing = f"print(*sorted(hub.fetch({repo!r}, **{options}).iterdir()))"
        done = python("-c", f"{NO_PAUSES}; from aria_tiny_lab.core.models import hub; {listing}", offline=offline)
        return [os.path.basename(path) for path in done.stdout.split()] or done.stderr

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.files, server.python, server.fetch = [], {}, python, fetch
        server.failures = {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_shards_are_fetched_by_name_and_code_and_pickles_are_not(mirror):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
    wanted = {"config.json": b"{}", "model.safetensors.index.json": index, "one.safetensors": b"1"}
    wanted |= {"tokenizer.json": b"[]", "two.safetensors": b"2"}
    mirror.files = wanted | {"pytorch_model.bin": b"p", "modeling.py": b"m"}
    assert mirror.fetch("team/model") == list(wanted)


def test_a_missing_shard_is_an_error(mirror):
    mirror.files = {"config.json": b"{}", "model.safetensors.index.json": b'{"weight_map": {"a": "one.safetensors"}}'}
    assert "LabError: Cannot get the model 'team/model'" in mirror.fetch("team/model")


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_failure_of_the_hub_is_not_taken_for_a_missing_file(mirror, status):
    mirror.files = {"config.json": b"{}", "model.safetensors": b"1", "tokenizer.json": b"[]"}
    mirror.failures = {"tokenizer.json": status}
    error = mirror.fetch("team/model")
    assert str(status) in error and "The hub failed or could not be reached. Try again" in error


def test_a_model_that_was_fetched_once_survives_an_outage(mirror):
    mirror.files = {"config.json": b"{}", "model.safetensors": b"1"}
    assert mirror.fetch("team/model") == list(mirror.files)
    mirror.failures = dict.fromkeys([*mirror.files, *hub._OPTIONAL_FILES, *hub._BESIDE_THE_CONFIG], 503)
    assert mirror.fetch("team/model") == mirror.fetch("team/model", offline="1") == list(mirror.files)


def test_what_vllm_reads_beside_the_config_is_fetched_and_mistrals_weights_only_for_vllm(mirror):
    small = {"config.json": b"{}", "hf_quant_config.json": b"[]", "params.json": b"{ }"}
    mirror.files = small | {"model.safetensors": b"1", "consolidated.safetensors": b"2"}
    assert mirror.fetch("team/model", weights=False) == list(small)
    assert "consolidated.safetensors" not in mirror.fetch("team/model")
    assert mirror.fetch("team/model", for_vllm=True) == sorted(mirror.files)


def test_the_donor_is_pinned_and_then_needs_no_network(mirror):
    mirror.files = {name: name.encode() for name in ("config.json", *hub._DONOR_FILES)}
    assert mirror.fetch(hub.DONOR) == sorted(mirror.files)
    assert all(hub._DONOR_REVISION in path for path in mirror.paths if "/resolve/" in path)
    mirror.paths.clear()
    assert mirror.fetch(hub.DONOR) == sorted(mirror.files) and mirror.paths == []


def test_a_build_without_the_donor_fails_once_in_two_lines(mirror):
    done = mirror.python(ROOT / "scripts" / "build_book.py")
    first, second = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert hub.DONOR in first and "404" in first and "No chapter was run" in second and "memory" not in done.stderr
