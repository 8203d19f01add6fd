import json
import signal

import httpx
import psutil
import pytest
import support
import torch
from transformers import AutoConfig

from aria_tiny_lab import LabError, check
from aria_tiny_lab.cli import run
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.texts import PASSAGES, PROMPTS
from aria_tiny_lab.incidents.aria import set_fixed
from aria_tiny_lab.tool.compare import compare
from aria_tiny_lab.vllm_engine import engine as vllm, runtime
from aria_tiny_lab.vllm_engine.engine import VllmEngine


def address(server):
    line = next((line for line in server.stdout if '"url"' in line), None)
    assert line, server.stderr.read()
    return line.split('"')[3]


@pytest.mark.parametrize(("installed", "message"), [(None, "not installed"), ("0.19.1", "needs vLLM 0.24.0 or later")])
def test_a_vllm_that_the_plugin_cannot_serve_is_refused(monkeypatch, installed, message):
    monkeypatch.setattr(vllm, "version_of", lambda name: installed)
    assert message in vllm.why_not("cpu")


def test_an_untested_vllm_gets_a_note(monkeypatch):
    for module in (vllm, runtime):
        monkeypatch.setattr(module, "version_of", lambda name: "0.99.0")
    assert "0.99.0 is untested" in VllmEngine().notes[0]


@pytest.mark.vllm
def test_check_names_the_shared_experts_and_leaves_nothing(nothing_left, capsys):
    assert run(["check", "tiny-aria", "--tp", "2", "--tiny", "--workload", "single", "chunked", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["location"].endswith("layers.0.mlp") and "shared_experts counted 2.00 times" in found["cause"]
    assert found["site"].endswith("mlp.shared_experts") and found["cause_kind"] == "branch gain"
    assert [(row["name"], row["verdict"]) for row in found["workloads"]] == [
        ("single", "logic bug"),
        ("chunked", "logic bug"),
    ]
    assert found["trigger"] == "on a single short request; needs TP above 1"
    assert found["provenance"]["verdict_at_tp_1"] == "rounding noise" and "Aria" in found["provenance"]["vllm_class"]


@pytest.mark.vllm
def test_a_refused_argument_and_a_killed_worker_are_named_and_leave_nothing(nothing_left, tmp_path):
    support.small_model(hidden_size=128).save_pretrained(tmp_path)
    with VllmEngine({"no_such_argument": 1}) as engine:
        with pytest.raises(LabError, match=r"(?s)no_such_argument.*The full log is in"):
            engine.start(resolve(tmp_path), 1, torch.float32).__enter__()
        engine.arguments.clear()
        with pytest.raises(LabError, match="was killed by SIGKILL"):
            with engine.start(resolve(tmp_path), 2, torch.float32) as model:
                assert not model.apply(set_fixed)  # only Aria has the bug, and none is forced on others
                psutil.Process(engine.host(engine.device(2)).process.pid).children()[-1].kill()
                model.generate([[5, 6]], 4)


@pytest.mark.vllm
def test_live_servers_stay_on_loopback_are_compared_and_stop_on_ctrl_c(nothing_left, tmp_path):
    servers = [support.launch("serve", "--tp", tp, "--dtype", "float32", "--port", 0, "--json") for tp in (1, 2)]
    try:
        urls = [address(server) for server in servers]
        listening = {c.laddr.ip for p in support.started() for c in p.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        assert compare(*urls, PASSAGES[0]).verdict == "logic bug"
        assert compare(urls[0], urls[0], PASSAGES[1]).verdict == "rounding noise"
        chat = {"messages": [{"role": "user", "content": PROMPTS[0]}], "logprobs": True, "top_logprobs": 5}
        for path, body in (("completions", {"prompt": PROMPTS[0], "logprobs": 5}), ("chat/completions", chat)):
            body |= {"temperature": 0, "max_tokens": 4, "prompt_logprobs": 5}
            for name, url in zip("ab", urls, strict=True):
                reply = httpx.post(f"{url}/v1/{path}", json=body, timeout=120, trust_env=False)
                (tmp_path / name).write_bytes(reply.content)
            assert compare(f"{tmp_path}/a", f"{tmp_path}/b").verdict == "logic bug"
    finally:
        for server in servers:
            server.send_signal(signal.SIGINT)
    assert [(server.communicate()[1].splitlines()[-1], server.returncode) for server in servers] == [
        ("aria-lab: interrupted.", 130)
    ] * 2


@pytest.mark.vllm
def test_a_model_that_is_too_large_is_refused_from_its_config_alone(tmp_path, nothing_left):
    AutoConfig.for_model("llama", hidden_size=16384, num_hidden_layers=900).save_pretrained(tmp_path)
    with pytest.raises(LabError, match=r"needs about \d+.* GiB of memory.*--tiny"):
        check(tmp_path)
