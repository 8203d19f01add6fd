"""A real llama.cpp on loopback, against the hub model in transformers."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from aria_tiny_lab import LabError
from aria_tiny_lab.cli import run
from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.course.llama_cpp import llama_server, smollm2_gguf
from aria_tiny_lab.tool.compare import compare
from aria_tiny_lab.tool.logprobs.replies import load

pytestmark = pytest.mark.llama_cpp
OPENMP_FILES = "__KMP_REGISTERED_LIB_*"  # in /dev/shm
SHORT = PASSAGES[0][:100]


@pytest.fixture(scope="module")
def float16():
    with llama_server(smollm2_gguf()) as url:
        yield url


def test_float16_is_clean_at_every_position(float16, tmp_path, capsys):
    (tmp_path / "text").write_text(" ".join(PASSAGES[:3]) + " Déjà vu, 日本語 🙂 twice 🙂.")
    status = run(["compare", DONOR, float16, "--text", str(tmp_path / "text"), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (status, found["verdict"]) == (0, "rounding noise"), found["notes"]
    assert found["coverage"]["comparisons"] >= 200
    assert found["coverage"]["decoded_tokens"] >= 8
    assert not found["coverage"]["dropped"] and not found["coverage"]["not_exercised"]


def test_its_formats_and_streams_read_alike(float16, tmp_path):
    request = {"prompt": "Bread rises because", "max_tokens": 4, "temperature": 0, "cache_prompt": False}
    read = []
    for path, asking in (("/completion", {"n_probs": 5}), ("/v1/completions", {"logprobs": 5})):
        for stream in (False, True):
            body = request | asking | {"stream": stream}
            (tmp_path / "reply").write_bytes(httpx.post(float16 + path, json=body, timeout=60, trust_env=False).content)
            read.append(load(tmp_path / "reply"))
    assert len(read[0][0].tokens) == 4 and read == [read[0]] * 4


def test_a_text_beyond_its_context_is_refused_with_the_cause(float16):
    with pytest.raises(LabError, match="exceeds the available context"):
        compare(float16, float16, "word " * 1100)


def test_a_wrong_rope_base_is_a_logic_bug():
    with llama_server(smollm2_gguf(), "--rope-freq-base", "10000") as url:
        report = compare(DONOR, url, SHORT)
    assert report.verdict == "logic bug" and report.location != "prompt", report


def test_sound_q4_0_is_no_fault_since_the_server_lists_the_size_of_its_weights():
    with llama_server(smollm2_gguf("Q4_0")) as url:
        report = compare(DONOR, url, SHORT)
    assert report.verdict == "inconclusive" and "To settle it" in str(report), report


def test_a_doubled_bos_is_named_and_the_server_leaves_no_file():
    before = set(Path("/dev/shm").glob(OPENMP_FILES))
    with llama_server(smollm2_gguf(), "--override-kv", "tokenizer.ggml.add_bos_token=bool:true") as url:
        report = compare(DONOR, url, "<|im_start|>user\nWhy does bread rise?")
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", "prompt", "doubled BOS"), report
    assert "'<|im_start|>' twice" in report.cause
    assert set(Path("/dev/shm").glob(OPENMP_FILES)) <= before


def test_the_server_ends_with_a_caller_that_is_killed(float16, nothing_left):
    code = "import os\nfrom aria_tiny_lab.course.llama_cpp import llama_server, smollm2_gguf\n"
    code += "with llama_server(smollm2_gguf()): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL


def test_a_server_that_cannot_start_says_why(tmp_path, nothing_left):
    with pytest.raises(LabError, match="did not start"), llama_server(tmp_path / "absent.gguf"):
        pass
