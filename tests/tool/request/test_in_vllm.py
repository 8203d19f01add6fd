"""One real `vllm serve`, in which a fault can be switched on in each stage."""

import json

import pytest
import talking
import torch

from aria_tiny_lab.cli import run
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.course.bench import Bench
from aria_tiny_lab.course.faults.in_vllm import Switches
from aria_tiny_lab.tool.check.adapters import random_adapter
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.flags import with_flags
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.compare import compare

pytestmark = pytest.mark.vllm
PARSER = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
TEXT = {"prompt": "The ferry left the harbour", "max_tokens": 12}
CALL = {"messages": talking.CHAT, "tools": talking.TOOLS, "temperature": 0, "max_tokens": 20}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talking.write_model(tmp_path_factory.mktemp("model"), talking.JSON_CALL)


@pytest.fixture(scope="module")
def switches():
    with Switches() as switches:
        yield switches


@pytest.fixture(scope="module")
def engine(switches):
    with Bench(edits=switches.edits) as bench:
        yield bench.engine


def saved(tmp_path, *requests):
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    return tmp_path / "requests.jsonl"


class TestServer:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, engine, folder):
        with engine.serving(engine.configure(resolve(folder), 1, torch.float32, 256), PARSER) as server:
            yield server.url

    def test_sound_requests_are_clean_in_every_stage(self, folder, url, tmp_path):
        requests = [CALL, CALL | {"stream": True}, *map(talking.random_request, range(20))]
        report = compare(folder, url, request=saved(tmp_path, *requests))
        assert report.verdict == "rounding noise" and set(report.stages.values()) == {"sound"}, report

    @pytest.mark.parametrize(
        ("switch", "request_", "stage", "words"),
        [
            ("prompt", CALL, "prompt", "lacks '<answer>'"),
            ("model", TEXT | {"temperature": 0}, "model", "generated token 1 "),
            ("top-p", TEXT | {"top_p": 0.2, "seed": 0}, "sampler", "top_p is 0.2"),
            ("temperature", TEXT | {"temperature": 0.8}, "sampler", "fit a temperature of"),
            ("text", TEXT | {"temperature": 0, "stop": "e", "max_tokens": 60}, "text", "first stop string"),
            ("parser", CALL, "parser", "'pass' for '    pass'"),
        ],
    )
    def test_a_fault_is_blamed_on_its_own_stage(self, folder, url, switches, tmp_path, switch, request_, stage, words):
        with switches.on(switch):
            report = compare(folder, url, request=saved(tmp_path, request_))
        assert (report.verdict, report.location) == ("logic bug", stage) and words in str(report), report
        assert [name for name, outcome in report.stages.items() if outcome == "logic bug"] == [stage]


def test_a_check_takes_a_servers_own_flags_and_its_trace_is_judged_elsewhere(engine, folder, tmp_path, capsys):
    line = [
        "vllm",
        "serve",
        "any/model",
        "--port=9",
        "--api-key",
        "secret",
        "--max-model-len",
        "2048",
        "--dtype",
        "float",
    ]
    line += ["--override-generation-config", '{"temperature": 2}']
    settings = with_flags(engine, Settings(folder, requests=[TEXT]), line)
    assert settings.dtype == "float32" and settings.server_args == {}
    assert settings.engine_args == {"max_model_len": 2048, "override_generation_config": {"temperature": 2}}
    report = check_in(engine, settings, keep_trace=tmp_path / "trace")
    assert (report.location, report.cause_kind) == ("sampler", "server defaults"), report
    assert run(["diagnose", str(folder), str(tmp_path / "trace"), "--json", "--out", str(tmp_path)]) == 1
    assert json.loads(capsys.readouterr().out)["cause"] == report.cause
    assert "--request request.json" in (tmp_path / "report.md").read_text()


def test_a_flag_that_vllm_lacks_is_refused_in_its_own_words(engine, folder):
    with pytest.raises(ValueError, match="unrecognized arguments: --no-such-flag"):
        with_flags(engine, Settings(folder), ["--no-such-flag"])


def test_a_request_under_an_adapter_of_a_high_rank_is_clean(engine, folder, tmp_path):
    adapter = random_adapter(resolve(folder).config, 32, seed=0).save(tmp_path / "adapter")
    report = check_in(engine, Settings(folder, lora=adapter, requests=[TEXT | {"temperature": 0}]))
    assert (report.verdict, report.stages["model"]) == ("rounding noise", "sound"), report
