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

from aria_tiny_lab.models import hub

COMMIT = "ab" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        content = self.server.files.get(name)
        self.send_response(404 if content is None else 200)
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
    def python(*arguments):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        settings |= {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        return subprocess.run([sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True)

    def fetch(repo):
        done = python("-c", f"from aria_tiny_lab.models import hub; print(*sorted(hub.fetch({repo!r}).iterdir()))")
        return [os.path.basename(path) for path in done.stdout.split()] or done.stderr

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.files, server.python, server.fetch = [], {}, python, fetch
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
